"""Pascal VOC, also as CVAT, labelImg and Roboflow write it: masks, or boxes in XML files."""

import re
from pathlib import Path
from xml.etree import ElementTree

from conceptserve.core.errors import DataError
from conceptserve.images import files
from conceptserve.sources import label_files, name_lists, shapes
from conceptserve.sources.config import Source
from conceptserve.sources.dataset import Dataset, merge_datasets
from conceptserve.sources.formats import masks

_VOC_CLASS_NAMES = (
    "background aeroplane bicycle bird boat bottle bus car cat chair cow diningtable dog horse "
    "motorbike person pottedplant sheep sofa train tvmonitor"
)
_NAME_LIST_FILENAMES = (
    "labelmap.txt",
    "class_names.txt",
    "classes.txt",
    "labels.txt",
    "class_id_to_name.json",
)
_XML_DIRECTORY_NAMES = ("Annotations", "annotations", "ANNOTATIONS", "labels", "xmls")


def read(root: Path, source: Source) -> Dataset | None:
    """Read JPEGImages/ below `root` with its masks or boxes, or else any images with XML files."""
    splits = []
    if files.find_shallowest_matches(root, "JPEGImages"):
        for directory in files.find_directories(root, "JPEGImages"):
            if masks.find_masks(directory.with_name("SegmentationClass")):
                splits.append(_read_masks(directory, source))
            elif boxes := _read_boxes(directory, source):
                splits.append(boxes)
    elif files.find_shallowest_matches(root, "SegmentationClass", 1):
        raise DataError(
            f"{root} has masks in SegmentationClass/, but no images in JPEGImages/. In CVAT, "
            'export with "Save images".'
        )
    if splits:
        return merge_datasets(splits)
    return _read_boxes(root, source) if files.find_files(root, {".xml"}) else None


def _read_masks(directory: Path, source: Source) -> Dataset:
    pairs = masks.match_images_to_masks(directory, directory.with_name("SegmentationClass"))
    # Most of VOC's images are for other tasks, so those without a mask are not reported.
    pairs = {image: mask for image, mask in pairs.items() if mask}
    has_voc_filenames = all(re.fullmatch(r"(20\d\d_)?\d{6}", image.stem) for image in pairs)
    candidates = (base / name for base in directory.parents[:2] for name in _NAME_LIST_FILENAMES)
    names_file = files.find_first_file(candidates)
    if names_file and names_file.suffix == ".json":
        legend = masks.build_id_legend(name_lists.read_names(names_file).names, source)
    elif names_file:
        legend = masks.infer_legend(names_file, pairs, source)
    elif has_voc_filenames and "VOC" in str(directory).upper():
        legend = masks.build_id_legend(dict(enumerate(_VOC_CLASS_NAMES.split())), source)
    else:
        raise DataError(f"{directory.parent} needs a class_names.txt that names the masks' values.")
    return masks.build_mask_dataset("Pascal VOC", pairs, legend)


def _read_boxes(directory: Path, source: Source) -> Dataset | None:
    """Read the XML file of each image in `directory`, from a parallel directory or its own."""
    images, skipped, unlabelled = {}, [], []
    for image in files.find_files(directory):
        if not (file := label_files.find_label_file(image, ".xml", _XML_DIRECTORY_NAMES)):
            unlabelled.append(image)
            continue
        try:
            images[image] = _read_xml(file)
        except (OSError, ElementTree.ParseError, ValueError, LookupError) as error:
            skipped.append((str(file), f"It cannot be read as Pascal VOC: {error}"))
    if skipped and not images:
        raise DataError(
            f"No XML file in {directory} can be used. The first is {skipped[0][0]}. "
            f'{skipped[0][1]}. If they contain no labels, set format = "folders" in a recipe.'
        )
    skipped += label_files.report_unlabelled(unlabelled, source)
    return shapes.shapes_dataset("Pascal VOC boxes", images, skipped, source) if images else None


def _read_xml(file: Path) -> shapes.NamedShapes:
    document = ElementTree.parse(file).getroot()
    objects = document.findall("object")
    if not objects and (document.tag != "annotation" or document.find(".//bndbox") is not None):
        raise ValueError("it has no <object> directly inside an <annotation>")
    # The image may have been resized since it was labelled. labelImg sometimes writes 0.
    width = round(float(document.findtext("size/width") or 0))
    height = round(float(document.findtext("size/height") or 0))
    size = (width, height) if width and height else None
    return shapes.NamedShapes([_parse_box(element) for element in objects], size)


def _parse_box(element: ElementTree.Element) -> tuple[str, shapes.Outline]:
    name = element.findtext("name", "").strip()
    sides = [element.findtext(f"bndbox/{side}", "") for side in ("xmin", "ymin", "xmax", "ymax")]
    if not name or not all(sides):
        raise ValueError("an <object> lacks its <name> or a side of its <bndbox>")
    left, top, right, bottom = map(float, sides)
    angle = shapes.parse_rotation(element.findtext("attributes/attribute[name='rotation']/value"))
    # VOC coordinates are 1-based and inclusive.
    return name, shapes.box_outline(left - 1, top - 1, right, bottom, angle)
