"""Research data sets that have their own layouts: Broden, ADE20K and COCO-Stuff."""

import re
from collections import defaultdict
from dataclasses import replace
from functools import cache
from pathlib import Path

from conceptserve.core.errors import DataError
from conceptserve.core.text import read_text
from conceptserve.images.files import find_shallowest_matches
from conceptserve.methods.concept import ConceptKey
from conceptserve.sources.config import Source
from conceptserve.sources.dataset import Dataset, Example, is_unlabelled, merge_datasets
from conceptserve.sources.formats import masks
from conceptserve.sources.name_lists import read_names
from conceptserve.sources.tables import read_records


def read_broden(root: Path, source: Source) -> Dataset | None:
    """Read Broden (Bau et al. 2017), whose index.csv is in `root` or one of its subdirectories.

    The index has one column for each category, which contains label ids or mask file names.
    """
    files = find_shallowest_matches(root, "index.csv", 1)
    if not (index := next((f for f in files if f.with_name("label.csv").is_file()), None)):
        return None
    root = index.parent
    keys: dict[str, dict[int, ConceptKey]] = defaultdict(dict)
    for row in read_records(root / "label.csv"):
        # The suffixes "-c" and "-s" only distinguish color and scene names from object names.
        name = re.sub("-[cs]$", "", row["name"]).replace("_", " ")
        for column in re.findall(r"(\w+)\(", row["category"]):
            category = "colour" if column == "color" else column
            keys[column][int(row["number"])] = ConceptKey(category, name)

    @cache
    def get_scope(*columns: str) -> frozenset[ConceptKey]:
        """Return the concepts in `columns`. Each image is labelled for only some categories."""
        return frozenset(key for column in columns for key in keys[column].values())

    examples = []
    for row in read_records(index):
        columns = [column for column in keys if row.get(column, "") not in ("", "0")]
        image_concepts, annotations = [], []
        for column in columns:
            for entry in row[column].split(";"):
                if not entry.isdecimal():
                    annotations.append(masks.PackedMask(root / "images" / entry, keys[column]))
                elif int(entry) in keys[column]:
                    image_concepts.append(keys[column][int(entry)])
                elif int(entry):
                    raise DataError(f"{index} has the {column} {entry}, which label.csv lacks.")
        image, scope = root / "images" / row["image"], get_scope(*columns)
        examples.append(Example(image, tuple(image_concepts), tuple(annotations), scope))
    textures = frozenset(keys.get("texture", {}).values())
    return Dataset("Broden", tuple(sorted(get_scope(*keys))), examples, open_world=textures)


def read_ade20k(root: Path, source: Source) -> Dataset | None:
    """Read ADE20K, whose objectInfo150.txt is in `root` or one of its subdirectories.

    Mask values are 1 to 150, with 0 for unlabelled. Each image may also have a scene label.
    """
    if not (info_files := find_shallowest_matches(root, "objectInfo150.txt", 1)):
        return None
    root = info_files[0].parent
    names = {int(row["idx"]): row["name"].split(",")[0] for row in read_records(info_files[0])}
    pairs = masks.match_images_to_masks(root / "images", root / "annotations")
    # The test split has no masks.
    pairs = {image: mask for image, mask in pairs.items() if mask or image.parent.name != "testing"}
    dataset = masks.build_mask_dataset("ADE20K", pairs, masks.build_id_legend(names, source))
    if not (root / "sceneCategories.txt").is_file():
        return dataset
    words = read_text(root / "sceneCategories.txt").split()
    scenes = {
        stem: ConceptKey("scene", name.replace("_", " "))
        for stem, name in zip(words[::2], words[1::2], strict=True)
        if name != "misc"
    }
    scope = frozenset([*dataset.concepts, *scenes.values()])
    for i, image in enumerate(image for image, mask in pairs.items() if mask):
        if scene := scenes.get(image.stem):
            dataset.examples[i] = replace(dataset.examples[i], image_concepts=(scene,), scope=scope)
    return replace(dataset, concepts=tuple(sorted(scope)))


def read_coco_stuff(root: Path, source: Source) -> Dataset | None:
    """Read COCO-Stuff: labels.txt with *_img/ and *_label/, or with images/ and annotations/.

    A mask value is the id in labels.txt minus one, so 0 is `person`; 255 is unlabelled.
    """
    splits = [(path, path.with_name(path.name[:-3] + "label")) for path in root.glob("*_img")]
    splits.append((root / "images", root / "annotations"))
    splits = [split for split in sorted(splits) if all(map(Path.is_dir, split))]
    if not (root / "labels.txt").is_file() or not any(masks.find_masks(m) for _, m in splits):
        return None
    names = read_names(root / "labels.txt").names
    if not masks.is_coco_stuff(names) and source.first_id is None:
        raise DataError(
            f"{root} has the layout of COCO-Stuff, whose first concept has the value 0, but "
            "other labels. Set first_id (--first-id) to 0 or 1."
        )
    min_id = min(value for value, name in names.items() if not is_unlabelled(name))
    shifted = {value - min_id + (source.first_id or 0): name for value, name in names.items()}
    legend = masks.build_id_legend(shifted, source)
    matches = (masks.match_images_to_masks(*split) for split in splits)
    return merge_datasets([masks.build_mask_dataset("COCO-Stuff", m, legend) for m in matches])
