import json
import pickle
import shutil
import tarfile

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO

import synthetic
from conceptserve.core.errors import DataError
from conceptserve.sources import fetch
from conceptserve.sources.formats.registry import READERS
from datasets_on_disk import (
    CORNERS,
    IMAGE,
    SQUARE,
    assert_masks,
    load_dataset,
    read_masks,
    write_files,
)

SQUARE_RLE = coco_mask.encode(np.asfortranarray(SQUARE.astype(np.uint8)))


def create_coco_files(**annotation):
    return {
        "photos/a.png": IMAGE,
        "labels.json": {
            "images": [{"id": 1, "file_name": "photos\\a.png", "width": 60, "height": 40}],
            "annotations": [{"image_id": 1, "category_id": 7, **annotation}],
            "categories": [{"id": 7, "name": "no"}],
        },
    }


def create_yolo_files(line, names="names:\n  7: no\n"):
    return {"train/images/a.png": IMAGE, "train/labels/a.txt": line, "data.yaml": names}


def create_mask_files(mask, names):
    return {"images/a.jpg": IMAGE, "masks/a.png": mask, "classes.txt": names}


def create_cvat_mask_files(mask, extra_labels=""):
    labels = "# label:color_rgb:parts:actions\nbackground:0,0,0::\nyes:9,9,200::\nno:250,50,83::\n"
    return {
        "JPEGImages/a.jpg": IMAGE,
        "SegmentationClass/a.png": mask,
        "SegmentationObject/a.png": SQUARE,
        "labelmap.txt": labels + extra_labels,
    }


YOLO_BOX = "1 0.5 0.5 0.5 0.5\n"
VOC_XML = (
    "<annotation><object><name>no</name><bndbox><xmin>16</xmin><ymin>11</ymin>"
    "<xmax>45</xmax><ymax>30</ymax></bndbox></object></annotation>"
)
COLOR_MASK = SQUARE[..., None] * [250, 50, 83]
YOLO_FILES = {"images/a.jpg": IMAGE, "labels/a.txt": YOLO_BOX}

LAYOUTS = {
    "yolo with a comment": YOLO_FILES | {"classes.txt": "# my classes\nyes\nno"},
    "yolo with a header": YOLO_FILES | {"classes.txt": "label\nyes\nno"},
    "yolo that was moved": create_yolo_files(
        YOLO_BOX, "path: /gone/set\ntrain: ../train/images\nnames: [yes, no]"
    ),
    "cvat yolo": {
        "obj.data": "classes = 2\ntrain = data/train.txt\nnames = data/obj.names",
        "obj.names": "yes\nno\n",
        "train.txt": "data/obj_train_data/a.jpg\n",
        "obj_train_data/a.jpg": IMAGE,
        "obj_train_data/a.txt": YOLO_BOX,
    },
    "cvat colour masks": create_cvat_mask_files(COLOR_MASK),
    "cvat index masks": create_cvat_mask_files(SQUARE * 2),
    "colours in a table": create_mask_files(COLOR_MASK, "0,yes,9,9,200\n1,no,250,50,83"),
    "colours beside number masks": create_mask_files(SQUARE * 2, "1,yes,2,2,2\n2,no,250,50,83"),
    "labelImg yolo": {"a.jpg": IMAGE, "a.txt": YOLO_BOX, "classes.txt": "yes\nno"},
    "labelImg voc": {"a.jpg": IMAGE, "a.xml": VOC_XML},
    "labelImg create ml": {
        "a.jpg": IMAGE,
        "a.json": [
            {
                "image": "a.jpg",
                "annotations": [
                    {"label": "no", "coordinates": {"x": 30, "y": 20, "width": 30, "height": 20}}
                ],
            }
        ],
    },
    "roboflow voc": {"train/a_jpg.rf.1f.jpg": IMAGE, "train/a_jpg.rf.1f.xml": VOC_XML},
    "voc in annotations": {"images/x/a.jpg": IMAGE, "annotations/x/a.xml": VOC_XML},
    "coco below other json": {"info.json": {}}
    | {f"train/{name}": data for name, data in create_coco_files(segmentation=[CORNERS]).items()},
    "polygons": create_coco_files(segmentation=[CORNERS, [1, 2, 3, 4]]),
    "boxes": create_coco_files(segmentation=[], bbox=[15, 10, 30, 20]),
    "packed runs": create_coco_files(
        segmentation=SQUARE_RLE | {"counts": SQUARE_RLE["counts"].decode()}
    ),
    "plain runs": create_coco_files(
        segmentation={"size": [40, 60], "counts": [610, *[20] * 59, 610]}
    ),
    "yolo boxes": create_yolo_files("7 0.5 0.5 0.5 0.5\n\n"),
    "yolo segments": create_yolo_files("0 .25 .25 .75 .25 .75 .75 .25 .75", "names: [no]"),
    "voc boxes": {
        "JPEGImages/a.jpg": IMAGE,
        "Annotations/a.xml": "<a><object><name>no</name><bndbox><xmin>16</xmin><ymin>11</ymin>"
        "<xmax>45</xmax><ymax>30</ymax></bndbox></object></a>",
    },
    "labelme": {
        "a.png": IMAGE,
        "a.json": {
            "imagePath": "..\\moved\\a.png",
            "shapes": [{"label": "no", "shape_type": "rectangle", "points": [[44, 29], [15, 10]]}],
        },
    },
    "lines": create_mask_files(SQUARE * 2, "background\nyes\nno\n\n"),
    "ids": create_mask_files(SQUARE * 9, "0: void\n9: no"),
    "from one": create_mask_files(SQUARE * 2, "yes\nno"),
    "labelme's list": create_mask_files(SQUARE * 1, "__ignore__\n_background_\nno\nyes"),
    "black and white": create_mask_files(SQUARE * 255, "no"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_read_dataset_yields_same_mask_for_every_layout(tmp_path, layout):
    (example,) = load_dataset(write_files(tmp_path, LAYOUTS[layout])).examples
    assert_masks(pickle.loads(pickle.dumps(example)), {"no": SQUARE})


def test_voc_scales_boxes_to_resized_image(tmp_path):
    xml_with_size = VOC_XML.replace(
        "<object>", "<size><width>60</width><height>40</height></size><object>"
    )
    write_files(tmp_path, {"a.jpg": synthetic.make_crop(0, (30, 20)), "a.xml": xml_with_size})
    assert_masks(load_dataset(tmp_path).examples[0], {"no": SQUARE})


@pytest.mark.parametrize(
    "files",
    [
        create_mask_files(SQUARE * 1, "a\nb\nc"),
        create_mask_files(np.where(SQUARE, 0, 255), "1 a\n2 b\n3 c"),
    ],
)
def test_masks_reader_requires_first_id_for_ambiguous_numbering(tmp_path, files):
    with pytest.raises(DataError, match="first_id"):
        load_dataset(write_files(tmp_path, files))
    one_based, zero_based = (
        read_masks(load_dataset(tmp_path, first_id=first_id).examples[0]) for first_id in (1, 0)
    )
    assert one_based.keys() != zero_based.keys()


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (create_mask_files(SQUARE * 5, "background\na\nb"), "the value 5"),
        (create_mask_files(SQUARE[..., None] * [9, 0, 0], "background\na"), "in colour"),
        (create_mask_files(SQUARE, "background\n\na"), "Line 2 .* is empty"),
        (create_coco_files(category_id=8, bbox=[0, 0, 1, 1]), "category id 8"),
        (create_coco_files(), "malformed"),
        (create_cvat_mask_files(SQUARE[..., None] * [1, 2, 3]), "colour 1,2,3"),
        (create_cvat_mask_files(COLOR_MASK, "twin:250,50,83::"), "same colour"),
        ({"SegmentationClass/a.png": COLOR_MASK, "labelmap.txt": "no:250,50,83::"}, "Save images"),
        (YOLO_FILES | {"classes.txt": "label\nno"}, "a class and not a header"),
        ({"images/a.jpg": IMAGE, "labels/b.txt": YOLO_BOX, "classes.txt": "a\nb"}, "the same name"),
        ({"data.yaml": "path: /gone\ntrain: images\nnames: [a]"}, "Set `path:`"),
        (
            create_yolo_files(YOLO_BOX, "names: [a, b]") | {"old.yaml": "names: [b, a]"},
            "different classes",
        ),
        (create_yolo_files("3 0.5 0.5 0.5 0.5"), "class 3"),
        ({"JPEGImages/a.jpg": IMAGE, "SegmentationClass/a.png": SQUARE}, "class_names.txt"),
        ({"images/a.jpg": IMAGE, "annotations/a.png": SQUARE}, "no concept"),
    ],
)
def test_read_dataset_rejects_inconsistent_annotations(tmp_path, files, message):
    with pytest.raises(DataError, match=message):
        read_masks(load_dataset(write_files(tmp_path, files)).examples[0])


@pytest.mark.parametrize(
    "labels",
    [
        {"a/1.txt": YOLO_BOX},
        {"a/1.txt": "a caption"},
        {"a/1.json": {"objects": []}},
        {"a/1.xml": "<annotation><object><name>no</name><polygon/></object></annotation>"},
        {"a/1.xml": "<annotation><object>"},
        {"a/1_mask.png": SQUARE},
        {"boxes/1.txt": YOLO_BOX},
        {"_annotations.csv": "filename,class\n1.jpg,no"},
        {"export.xml": '<annotations><image name="a/1.jpg"><box/></image></annotations>'},
        {"via.json": {"1": {"filename": "1.jpg", "regions": []}}},
    ],
)
def test_read_dataset_rejects_unrecognized_label_files(tmp_path, labels):
    write_files(tmp_path, {"a/1.jpg": IMAGE, "b/2.jpg": IMAGE, **labels})
    with pytest.raises(DataError, match=f'(?s){next(iter(labels))}.*format = "folders"'):
        load_dataset(tmp_path)
    assert [key.name for key in load_dataset(tmp_path, format="folders").concepts] == ["a", "b"]


def test_read_dataset_ignores_non_label_text_files(tmp_path):
    notes = {"README.txt": "1.jpg is mine", "classes.txt": "a\nb", "info.json": {"year": 1}}
    dataset = load_dataset(write_files(tmp_path, {"a/1.jpg": IMAGE, "b/2.jpg": IMAGE, **notes}))
    assert [key.name for key in dataset.concepts] == ["a", "b"]


def test_read_dataset_requires_format_for_mixed_directory(tmp_path):
    write_files(tmp_path, LAYOUTS["labelImg yolo"] | {"b.jpg": IMAGE, "b.xml": VOC_XML})
    with pytest.raises(DataError, match=r"leaves out the labels in .*b\.xml"):
        load_dataset(tmp_path)
    for format_name, image_name in (("yolo", "a.jpg"), ("voc", "b.jpg")):
        dataset = load_dataset(tmp_path, format=format_name)
        assert ([example.image.name for example in dataset.examples], dataset.skipped) == (
            [image_name],
            (),
        )


@pytest.mark.parametrize(("name", "message"), [("yolo5", "formats are"), ("coco", "format 'coco'")])
def test_read_dataset_rejects_unknown_or_mismatched_format(tmp_path, name, message):
    with pytest.raises(DataError, match=message):
        load_dataset(write_files(tmp_path, LAYOUTS["labelImg voc"]), format=name)


def test_voc_reports_corrupted_label_file_and_unlabeled_image(tmp_path):
    write_files(
        tmp_path, LAYOUTS["labelImg voc"] | {"b.jpg": IMAGE, "b.xml": VOC_XML[:50], "c.jpg": IMAGE}
    )
    skipped = [name for name, _ in load_dataset(tmp_path).skipped]
    assert skipped == [str(tmp_path / "b.xml"), str(tmp_path / "c.jpg")]


def test_yolo_uses_class_order_per_labelimg_directory(tmp_path):
    write_files(tmp_path / "monday", LAYOUTS["labelImg yolo"])
    write_files(tmp_path / "tuesday", LAYOUTS["labelImg yolo"] | {"classes.txt": "no\nyes"})
    assert [list(read_masks(example)) for example in load_dataset(tmp_path).examples] == [
        ["no"],
        ["yes"],
    ]


@pytest.mark.parametrize(
    ("layout", "subpath"),
    [
        ("roboflow voc", "train"),
        ("cvat yolo", "obj_train_data"),
        ("cvat yolo", "obj.data"),
        ("yolo boxes", "train"),
    ],
)
def test_read_dataset_accepts_path_of_single_split(tmp_path, layout, subpath):
    (example,) = load_dataset(write_files(tmp_path, LAYOUTS[layout]) / subpath).examples
    assert_masks(example, {"no": SQUARE})


def test_coco_reads_all_sibling_exports(tmp_path):
    for task in range(25):
        write_files(tmp_path / f"task {task}", create_coco_files(bbox=[15, 10, 30, 20]))
    assert [list(read_masks(example)) for example in load_dataset(tmp_path).examples] == [
        ["no"]
    ] * 25


def create_coco_document(category, *file_names, **annotation):
    return {
        "images": [
            {"id": index, "file_name": name, "width": 60, "height": 40}
            for index, name in enumerate(file_names)
        ],
        "annotations": [
            {"image_id": index, "category_id": 1, "segmentation": [], "bbox": [15, 10, 30, 20]}
            | annotation
            for index in range(len(file_names))
        ],
        "categories": [{"id": 1, "name": category}],
    }


def list_labeled_images(root, path=""):
    """Return the relative path and the concept of each example whose image exists."""
    return sorted(
        (example.image.relative_to(root).as_posix(), *read_masks(example))
        for example in load_dataset(root / path).examples
        if example.image.is_file()
    )


CVAT_SPLITS = {
    f"annotations/instances_{split}.json": create_coco_document(split, "0.png", "1.png")
    for split in ("train", "night_train", "rainy_night_train", "day_1")
} | {f"images/train/{index}.png": IMAGE for index in range(2)}


def test_coco_matches_split_with_underscores_to_directory(tmp_path):
    splits = ("day_1", "night_train", "rainy_night_train")
    write_files(tmp_path, CVAT_SPLITS | {f"images/{split}/0.png": IMAGE for split in splits})
    assert list_labeled_images(tmp_path) == [
        *((f"images/{split}/0.png", split) for split in splits),
        ("images/train/0.png", "train"),
        ("images/train/1.png", "train"),
    ]


def test_coco_reports_split_without_images(tmp_path):
    dataset = load_dataset(write_files(tmp_path, CVAT_SPLITS))
    assert [key.name for key in dataset.concepts] == ["train"]
    assert [file for file, _ in dataset.skipped] == [
        str(tmp_path / f"annotations/instances_{split}.json")
        for split in ("day_1", "night_train", "rainy_night_train")
    ]


def test_coco_matches_subset_file_to_shorter_split_name(tmp_path):
    document = create_coco_document("bolt", "a.png")
    files = {f"annotations/instances_{name}.json": document for name in ("val", "small_val")}
    write_files(tmp_path, files | {"val/a.png": IMAGE})
    assert list_labeled_images(tmp_path, "annotations/instances_small_val.json") == [
        ("val/a.png", "bolt")
    ]


def test_coco_reads_files_at_every_depth(tmp_path):
    files = {
        "result.json": create_coco_document("top", "a.png"),
        "images/a.png": IMAGE,
        "valid/_annotations.coco.json": create_coco_document("valid", "a.png"),
        "valid/a.png": IMAGE,
        "tasks/1/annotations/instances_default.json": create_coco_document("task", "a.png"),
        "tasks/1/images/default/a.png": IMAGE,
    }
    assert list_labeled_images(write_files(tmp_path, files)) == [
        ("images/a.png", "top"),
        ("tasks/1/images/default/a.png", "task"),
        ("valid/a.png", "valid"),
    ]
    assert list_labeled_images(tmp_path, "tasks") == [("tasks/1/images/default/a.png", "task")]


@pytest.mark.parametrize("layout", ["lines", "cvat index masks", "voc boxes", "yolo with a header"])
def test_reader_reads_nested_and_top_level_exports(tmp_path, layout):
    for directory in ("", "valid", "tasks/1"):
        write_files(tmp_path / directory, LAYOUTS[layout])
    assert [concept for _, concept in list_labeled_images(tmp_path)] == ["no"] * 3


def test_masks_reader_uses_nearest_class_list(tmp_path):
    files = create_mask_files(SQUARE * 1, "background\ntop")
    write_files(tmp_path, files)
    write_files(tmp_path / "other", files | {"classes.txt": "background\nnested"})
    write_files(tmp_path / "valid", {name: files[name] for name in ("images/a.jpg", "masks/a.png")})
    assert [concept for _, concept in list_labeled_images(tmp_path)] == ["top", "nested", "top"]


def test_yolo_never_applies_top_level_names_to_nested_export(tmp_path):
    write_files(tmp_path, YOLO_FILES | {"data.yaml": "names: [a, b]"})
    write_files(tmp_path / "other", YOLO_FILES | {"data.yaml": "names: [b, a]"})
    assert list_labeled_images(tmp_path) == [("images/a.jpg", "b"), ("other/images/a.jpg", "a")]
    write_files(tmp_path / "third", YOLO_FILES | {"classes.txt": "b\na"})
    with pytest.raises(DataError, match=r"third/classes.txt and .*data.yaml list different"):
        load_dataset(tmp_path)


@pytest.mark.parametrize(
    "file_name",
    [
        "images\\1/1f-a b.png",
        "..\\..\\label-studio\\label-studio\\media\\upload\\4\\1f-a b.png",
        "../../label-studio/data/media/upload/4/1f-a b.png",
        "C:\\Users\\me\\media\\upload\\4\\1f-a b.png",
        "/data/upload/4/1f-a b.png",
        "/data/local-files/?d=bolts%5C1f-a%20b.png",
        "https://storage.example/bolts/1f-a%20b.png?signature=a/b",
        "s3://bucket/bolts/1f-a b.png",
    ],
)
def test_coco_resolves_label_studio_path(tmp_path, file_name):
    files = {"result.json": create_coco_document("no", file_name), "images/1f-a b.png": IMAGE}
    assert list_labeled_images(write_files(tmp_path, files)) == [("images/1f-a b.png", "no")]


def test_coco_resolves_unencoded_label_studio_path(tmp_path):
    document = create_coco_document("no", "/data/local-files/?d=bolts/a+b.png")
    write_files(tmp_path, {"result.json": document, "images/a+b.png": IMAGE})
    assert list_labeled_images(tmp_path) == [("images/a+b.png", "no")]


def test_createml_resolves_external_path(tmp_path):
    (entry,) = LAYOUTS["labelImg create ml"]["a.json"]
    write_files(tmp_path, {"a.jpg": IMAGE, "a.json": [entry | {"image": "C:\\Users\\me\\a.jpg"}]})
    assert list_labeled_images(tmp_path) == [("a.jpg", "no")]


def test_coco_never_resolves_two_paths_to_one_image(tmp_path):
    document = create_coco_document("no", "/data/day/a.png", "/data/night/a.png")
    write_files(tmp_path, {"result.json": document, "images/a.png": IMAGE})
    with pytest.raises(DataError, match=r"day/a\.png and /data/night/a\.png both resolve to"):
        load_dataset(tmp_path)
    write_files(tmp_path, {"images/day/a.png": IMAGE, "images/night/a.png": IMAGE})
    assert list_labeled_images(tmp_path) == [
        ("images/day/a.png", "no"),
        ("images/night/a.png", "no"),
    ]


def test_coco_keeps_directories_of_relative_path(tmp_path):
    write_files(
        tmp_path, {"a.json": create_coco_document("no", "night/a.png"), "images/a.png": IMAGE}
    )
    with pytest.raises(DataError, match="not beside it"):
        load_dataset(tmp_path)


def create_rotated_box_files(format_name, rotation):
    if format_name == "coco":
        document = create_coco_document("no", "a.png", attributes={"rotation": rotation})
        return {"a.png": IMAGE, "annotations/instances_default.json": document}
    attributes = "".join(
        f"<attribute><name>{name}</name><value>{value}</value></attribute>"
        for name, value in {"track_id": 7, "rotation": rotation}.items()
    )
    xml = VOC_XML.replace("</object>", f"<attributes>{attributes}</attributes></object>")
    return {"JPEGImages/a.png": IMAGE, "Annotations/a.xml": xml}


@pytest.mark.parametrize("format_name", ["coco", "voc"])
@pytest.mark.parametrize("rotation", [0.0, 30.0, 90.0, 315.5])
def test_reader_applies_cvat_box_rotation(tmp_path, format_name, rotation):
    (example,) = load_dataset(
        write_files(tmp_path, create_rotated_box_files(format_name, rotation))
    ).examples
    # Pillow rotates anticlockwise.
    expected = np.asarray(Image.fromarray(SQUARE).rotate(-rotation))
    actual = read_masks(example)["no"]
    assert (actual & expected).sum() / (actual | expected).sum() > 0.95


@pytest.mark.parametrize("format_name", ["coco", "voc"])
def test_reader_rejects_non_numeric_rotation(tmp_path, format_name):
    with pytest.raises(DataError, match="rotation='left'; expected an angle"):
        load_dataset(write_files(tmp_path, create_rotated_box_files(format_name, "left")))


def test_coco_does_not_rotate_segmentation(tmp_path):
    write_files(tmp_path, create_coco_files(segmentation=[CORNERS], attributes={"rotation": 30.0}))
    assert_masks(load_dataset(tmp_path).examples[0], {"no": SQUARE})


def test_voc_reads_all_roboflow_splits(tmp_path):
    for split in ("train", "valid", "test"):
        write_files(tmp_path / split, LAYOUTS["labelImg voc"])
    assert [list(read_masks(example)) for example in load_dataset(tmp_path).examples] == [
        ["no"]
    ] * 3


@pytest.mark.parametrize("split", ["images/train", "[images/train, images/gone]", "train.txt"])
@pytest.mark.parametrize("path", ["../datasets/bolts", "bolts", "{root}/datasets/bolts"])
def test_yolo_resolves_ultralytics_path_key(tmp_path, path, split):
    files = {
        "images/train/a.jpg": IMAGE,
        "labels/train/a.txt": YOLO_BOX,
        "train.txt": "./images/train/a.jpg\n",
        "images/unlisted/b.jpg": IMAGE,
        "labels/unlisted/b.txt": YOLO_BOX,
    }
    write_files(tmp_path / "datasets/bolts", files)
    config = f"path: {path.format(root=tmp_path)}\ntrain: {split}\nnames: [yes, no]"
    write_files(tmp_path, {"project/bolts.yaml": config})
    for source_path in ("project/bolts.yaml", "project"):
        (example,) = load_dataset(tmp_path / source_path).examples
        assert_masks(example, {"no": SQUARE})


def test_cvat_palette_mask_is_matched_by_color(tmp_path):
    write_files(tmp_path, create_cvat_mask_files(SQUARE))
    mask = Image.fromarray(SQUARE.astype(np.uint8))
    mask.putpalette([0, 0, 0, 250, 50, 83])
    mask.save(tmp_path / "SegmentationClass/a.png")
    assert_masks(load_dataset(tmp_path).examples[0], {"no": SQUARE})


def test_voc_reads_steel_dataset_as_boxes(real_data):
    dataset = load_dataset(real_data / "steel/train")
    assert (dataset.format, len(dataset.examples), dataset.skipped) == ("Pascal VOC boxes", 300, ())
    directory_names = sorted(directory.name for directory in (real_data / "steel/train").iterdir())
    assert [key.name for key in dataset.concepts] == directory_names
    for example in dataset.examples[::30]:
        assert read_masks(example)[example.image.parent.name].any()


def test_read_dataset_uses_registered_custom_reader(tmp_path, monkeypatch):
    expected = load_dataset(write_files(tmp_path / "known", LAYOUTS["boxes"]))
    monkeypatch.setitem(READERS, "mine", lambda path, source: expected if path.is_file() else None)
    assert load_dataset(write_files(tmp_path, {"data.mine": "?"}) / "data.mine") is expected


def test_unpack_archive_extracts_only_configured_directory(tmp_path):
    image_path = write_files(tmp_path, {"a.jpg": IMAGE}) / "a.jpg"
    (downloads := tmp_path / "data/.downloads").mkdir(parents=True)
    with tarfile.open(downloads / "dtd.tar.gz", "w:gz") as archive:
        for name in ("dtd/images/banded/a.jpg", "dtd/other.jpg", "dtd/images/../../../../out.jpg"):
            archive.add(image_path, name)
    fetch._unpack_archive(
        downloads / "dtd.tar.gz", fetch.PUBLIC_DATASETS["dtd"].archives[0], downloads.parent, False
    )
    assert sorted(tmp_path.rglob("*.jpg")) == [image_path, tmp_path / "data/dtd/banded/a.jpg"]


SAMPLE_FORMATS = {
    "coco": "COCO instances",
    "coco_panoptic": "COCO panoptic",
    "coco_stuff": "COCO-Stuff",
    "voc": "Pascal VOC",
    "ade20k": "ADE20K",
    "yolo_seg": "YOLO",
    "labelme": "LabelMe",
    "labelme_export_coco": "COCO instances",
    "labelme_export_voc": "Pascal VOC",
    "roboflow_coco": "COCO instances",
}


@pytest.mark.parametrize("name", SAMPLE_FORMATS)
@pytest.mark.slow
def test_bake_accepts_real_sample_of_every_format(real_data, bake_toy, name):
    assert load_dataset(real_data / "formats" / name).format == SAMPLE_FORMATS[name]
    manifest = bake_toy(concepts=real_data / "formats" / name, min_samples=1).manifest
    assert len(manifest.concepts) >= 3
    assert manifest.photos["skipped"] == 0
    assert not [
        concept.name
        for concept in manifest.concepts
        if concept.name.startswith(("_", "unlabel", "backg"))
    ]


@pytest.mark.parametrize(
    "pattern", ["coco/annotations/*.json", "labelme_export_coco/*.json", "roboflow_coco/*/*.json"]
)
def test_coco_masks_match_pycocotools(real_data, pattern):
    (file,) = (real_data / "formats").glob(pattern)
    coco = COCO(file)
    for example, image in zip(load_dataset(file).examples, coco.dataset["images"], strict=True):
        expected = {}
        for entry in coco.imgToAnns[image["id"]]:
            if (name := coco.cats[entry["category_id"]]["name"]) != "_background_":
                expected[name] = coco.annToMask(entry).astype(bool) | expected.get(name, False)
        assert_masks(example, expected)


def test_panoptic_mask_areas_match_published_areas(real_data):
    file = real_data / "formats/coco_panoptic/annotations/panoptic_val2017.json"
    data = json.loads(file.read_text())
    person_areas = {
        entry["image_id"]: sum(
            segment["area"] for segment in entry["segments_info"] if segment["category_id"] == 1
        )
        for entry in data["annotations"]
    }
    for example in load_dataset(file).examples[:25]:
        assert np.sum(read_masks(example).get("person", 0)) == person_areas[int(example.image.stem)]


@pytest.mark.parametrize(
    ("name", "stem", "expected"),
    [
        ("coco_stuff", "000000000785", {"person", "skis", "snow"}),
        ("voc", "2007_000032", {"aeroplane", "person"}),
        ("ade20k", "ADE_val_00000001", {"sky", "building", "grass"}),
        ("yolo_seg", "000000000025", {"giraffe"}),
    ],
)
def test_read_dataset_maps_real_class_ids_to_expected_names(real_data, name, stem, expected):
    (example,) = [
        example
        for example in load_dataset(real_data / "formats" / name).examples
        if example.image.stem == stem
    ]
    assert expected <= read_masks(example).keys()


def test_broden_reader_parses_real_index_tables(real_data, bake_toy, tmp_path):
    root = shutil.copytree(
        real_data / "formats/broden_tables", tmp_path / "b", copy_function=shutil.copyfile
    )
    root.chmod(0o755)
    index_rows = (root / "index_excerpt.csv").read_text().splitlines()
    index_rows += [
        "d/1.jpg,train,224,224,112,112,,,,,,237;276",
        "o/1.jpg,val,224,224,112,112,,,,o/1_material.png,,",
    ]
    (root / "index.csv").write_text("\n".join(index_rows))
    label_ids = {"color": 1, "object": 1197, "part": 12, "material": 13}
    for seed, row in enumerate(index_rows[1:]):
        synthetic.save_image(
            synthetic.make_crop(seed, (224, 224)), root / "images" / row.split(",")[0]
        )
        for name in (n for cell in row.split(",") for n in cell.split(";") if n.endswith(".png")):
            label_id = next(n for column, n in label_ids.items() if f"_{column}" in name)
            mask = np.zeros((112, 112, 3), np.uint8)
            mask[:56, :, :2] = label_id % 256, label_id // 256
            synthetic.save_image(mask, root / "images" / name)
    keys = [concept.key for concept in bake_toy(concepts=root, min_samples=1).manifest.concepts]
    assert {key.category for key in keys} == {
        "colour",
        "object",
        "part",
        "material",
        "scene",
        "texture",
    }
    assert {("colour", "black"), ("texture", "blotchy"), ("texture", "dotted")} < set(keys)
