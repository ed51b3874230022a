import numpy as np
import pytest
from PIL import ExifTags, Image
from torchvision.datasets import ImageFolder

import synthetic
from conceptserve.core.errors import DataError
from conceptserve.images.decoding.decoder import decode_image
from conceptserve.images.decoding.pixel_rules import PixelRules
from conceptserve.images.encoding import encode_image
from conceptserve.images.files import find_files
from conceptserve.models.spec import ModelSpec
from conceptserve.sources.class_labels.python_dataset import write_dataset
from conceptserve.sources.class_labels.reader import read_classes, summarize_classes
from datasets_on_disk import IMAGE, load_dataset, write_files

NUMERIC_NAMES = [str(n) for n in range(12)]
LETTER_LABELS = list("abcdefghijkl")


def create_spec(labels, synonyms=None):
    return ModelSpec.model_construct(
        output="softmax", labels=tuple(labels), synonyms=synonyms or {}
    )


def write_class_directories(root, names):
    return write_files(root, {f"{name}/photo.png": IMAGE for name in names})


def read_class_indices(root, spec):
    return {files[0].parent.name: index for index, files in read_classes(root, spec).items()}


@pytest.mark.parametrize(
    ("names", "labels"),
    [
        (NUMERIC_NAMES, NUMERIC_NAMES),
        (NUMERIC_NAMES, LETTER_LABELS),
        (NUMERIC_NAMES, sorted(NUMERIC_NAMES)),
        (["0", "1", "2"], LETTER_LABELS),
        (["1", "2"], ["1", "2", "3"]),
        (["1", "2", "3"], ["a", "b", "c"]),
    ],
)
def test_read_classes_rejects_ambiguous_numeric_names(tmp_path, names, labels):
    with pytest.raises(DataError, match=r"label:\d+ or index:\d+.*class_numbers\.txt"):
        read_classes(write_class_directories(tmp_path, names), create_spec(labels))


@pytest.mark.parametrize(
    ("names", "spec", "expected"),
    [
        (["0", "2"], create_spec("abc"), [0, 2]),
        (["1", "2", "3"], create_spec("123"), [0, 1, 2]),
        ([f"{n:02}" for n in range(12)], create_spec(LETTER_LABELS), list(range(12))),
        (["2", "10"], create_spec(LETTER_LABELS, {0: ("n01",)}), [2, 10]),
        (["label:1", "index:1"], create_spec("123"), [0, 1]),
        (
            ["parachute", "Tinca_tinca"],
            create_spec(["tench, Tinca tinca", "parachute, chute"]),
            [1, 0],
        ),
    ],
)
def test_read_classes_resolves_unambiguous_names(tmp_path, names, spec, expected):
    assert read_class_indices(write_class_directories(tmp_path, names), spec) == dict(
        zip(names, expected, strict=True)
    )


def test_read_classes_rejects_name_shared_by_two_labels(tmp_path):
    with pytest.raises(DataError, match="classes 0 and 1"):
        read_classes(
            write_class_directories(tmp_path, ["crane"]),
            create_spec(["crane, bird", "crane, machine"]),
        )


def test_read_classes_applies_class_numbers_file(tmp_path):
    torchvision_dataset = ImageFolder(write_class_directories(tmp_path, NUMERIC_NAMES))
    for numbering, labels, expected in (
        ("imagefolder", LETTER_LABELS, torchvision_dataset.class_to_idx),
        ("label", torchvision_dataset.classes, torchvision_dataset.class_to_idx),
        ("index\n", torchvision_dataset.classes, {name: int(name) for name in NUMERIC_NAMES}),
    ):
        assert (
            read_class_indices(
                write_files(tmp_path, {"class_numbers.txt": numbering}), create_spec(labels)
            )
            == expected
        )
    with pytest.raises(DataError, match="indices are only 0 to 2"):
        read_classes(tmp_path, create_spec("abc"))


@pytest.mark.parametrize("link", ["a/up", "a/deep/up", "all"])
@pytest.mark.parametrize("target", ["data/train", "data"])
def test_readers_ignore_symlink_to_ancestor_directory(tmp_path, link, target):
    root = write_class_directories(tmp_path / "data/train", "ab")
    (root / link).parent.mkdir(exist_ok=True)
    (root / link).symlink_to(tmp_path / target)
    expected = [root / "a/photo.png", root / "b/photo.png"]
    assert read_classes(root, create_spec("ab")) == {0: expected[:1], 1: expected[1:]}
    assert [example.image for example in load_dataset(root).examples] == expected


def test_find_files_follows_symlink_to_external_directory(tmp_path):
    write_class_directories(tmp_path, ["elsewhere", "train/a"])
    (tmp_path / "train/a/more").symlink_to(tmp_path / "elsewhere")
    assert len(find_files(tmp_path / "train/a")) == 2


def test_summarize_classes_detects_duplicates_by_content(tmp_path):
    # These BMP files have equal sizes, so only their content distinguishes them.
    images = {f"a/{n}.bmp": synthetic.make_crop(n, (16, 16)) for n in range(10)}
    copies = {"a/copy.bmp": images["a/0.bmp"], "b/x.bmp": images["a/1.bmp"], "b/y.png": IMAGE}
    summary = summarize_classes(
        read_classes(write_files(tmp_path, images | copies), create_spec("ab"))
    )
    assert (summary.image_counts, summary.undersized_classes) == ({0: 10, 1: 2}, (1,))
    (shared,) = summary.shared_images
    assert (shared.classes, shared.files) == ((0, 1), (tmp_path / "a/1.bmp", tmp_path / "b/x.bmp"))


FLAT_LAYOUT = {"train/1.jpg": IMAGE, "train/2.png": IMAGE, "test/1.jpg": IMAGE}


@pytest.mark.parametrize(
    "table",
    [
        "file,label\n1.jpg,b\n2.png,a",
        "id,label,source\n1,1,x\n2,0,y",
        "1.jpg\tb\n2.png\ta",
        "Tier;Bild\nb;train\\1.jpg\na;train\\2.png\n;\n",
        "Exported today,,\n,image_id,kind\n1,1,1.0\n2,2,0.0\n3,9,",
        "path,class\n/kaggle/input/train/1.jpg,b\n/kaggle/input/train/2.png,a",
    ],
)
def test_read_classes_parses_csv_layouts(tmp_path, table):
    write_files(tmp_path, FLAT_LAYOUT | {"train.csv": table})
    expected = {1: [tmp_path / "train/1.jpg"], 0: [tmp_path / "train/2.png"]}
    assert read_classes(tmp_path / "train.csv", create_spec("ab")) == expected


def test_read_classes_prefers_decimal_label_to_index(tmp_path):
    write_files(tmp_path, FLAT_LAYOUT | {"t.csv": "file,label\n2.png,1.0"})
    assert list(read_classes(tmp_path / "t.csv", create_spec(["1.0", "1.5"]))) == [0]


def test_read_classes_parses_parquet_table(tmp_path):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    parquet.write_table(arrow.table({"id": [1, 2], "label": [1, None]}), tmp_path / "train.parquet")
    actual = read_classes(write_files(tmp_path, FLAT_LAYOUT) / "train.parquet", create_spec("ab"))
    assert actual == {1: [tmp_path / "train/1.jpg"]}


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("file,label\n1.jpg,a", "could be .*test.* or .*train"),
        ("file,label\n7.jpg,a", "No column"),
        ("file,kind,colour\n2.png,a,b", "the header `label`"),
        ("file,label\n2.png,z", "no class 'z'"),
        ("file,label\n2.png,1", "label:1 or index:1"),
    ],
)
def test_read_classes_rejects_ambiguous_table(tmp_path, table, message):
    write_files(tmp_path, FLAT_LAYOUT | {"labels.csv": table})
    with pytest.raises(DataError, match=message):
        read_classes(tmp_path / "labels.csv", create_spec("1ab"))


def test_read_classes_retains_missing_paths_under_image_directory(tmp_path):
    write_files(tmp_path, FLAT_LAYOUT | {"meta/labels.csv": "file,label\n7.jpg,a\n1.jpg,a"})
    actual = read_classes(
        tmp_path / "meta/labels.csv", create_spec("ab"), image_directory=tmp_path / "test"
    )
    assert actual == {0: [tmp_path / "test/7.jpg", tmp_path / "test/1.jpg"]}


def test_read_classes_parses_flickr_table(real_data):
    root = real_data / "flickr/train"
    rows = [line.split(",") for line in (root / "labels.csv").read_text().splitlines()[1:]]
    actual = read_classes(root, create_spec(f"class {n}" for n in range(1000)))
    assert {path: index for index, paths in actual.items() for path in paths} == {
        root / "images" / file: int(label) for file, label, *_ in rows
    }


def test_bake_counts_same_images_from_table_and_class_directories(
    bake_toy, toy_bundle, toy_data, tmp_path
):
    rows = ["file,label"]
    for index, path in enumerate(find_files(toy_data / "classes")):
        (tmp_path / f"photo{index}{path.suffix}").symlink_to(path)
        rows.append(f"photo{index},{path.parent.name}")
    bundle = bake_toy(classes=write_files(tmp_path, {"t.csv": "\n".join(rows)}) / "t.csv")
    assert bundle.manifest.photos == toy_bundle.manifest.photos


@pytest.mark.parametrize(
    "rules",
    [
        PixelRules(value_range=(0, 4095)),
        PixelRules(value_range=(0, 4095), exif="ignore", transparency="ignore"),
    ],
)
def test_write_dataset_preserves_decoded_pixels_under_pixel_rules(rules, tmp_path):
    twelve_bit_values = IMAGE[..., 0].astype(np.uint16) * 16
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    (extensionless_path := tmp_path / "1.2.840").write_bytes(
        encode_image(Image.fromarray(IMAGE), exif=exif)
    )
    images = [
        *(Image.fromarray(twelve_bit_values.astype(dtype)) for dtype in ("u2", "i4", "f4")),
        encode_image(Image.fromarray(twelve_bit_values), "PNG"),
        Image.fromarray(np.dstack([IMAGE, IMAGE[..., 0]])),
        *(Image.fromarray(IMAGE).convert(mode) for mode in ("P", "CMYK", "HSV")),
        Image.open(extensionless_path),
        extensionless_path,
    ]
    (files,) = read_classes(
        write_dataset([(image, "a") for image in images]), create_spec("ab")
    ).values()
    for image, file in zip(images, files, strict=True):
        assert np.array_equal(decode_image(file, rules).image, decode_image(image, rules).image), (
            image
        )
