"""Class-label tables: multi-label layouts, labelling tools' exports, and path resolution."""

from types import SimpleNamespace

import pytest

from conceptserve.core.errors import DataError
from conceptserve.methods.tasks import NO_LABEL
from conceptserve.models.spec import ModelSpec
from conceptserve.sources.class_labels.reader import read_class_names, read_classes
from datasets_on_disk import IMAGE, write_files

IMAGES = dict.fromkeys(["a.png", "b.png", "c.png"], IMAGE)
LABEL_STUDIO_HEADER = "annotation_id,annotator,choice,created_at,id,image,lead_time,updated_at"


def create_spec(output="softmax", labels=("cat", "dog", "hot dog")):
    split = SimpleNamespace(mirrored=False)
    return ModelSpec.model_construct(name="net", labels=labels, output=output, split=split)


def read_paths(directory, table, spec, files=IMAGES):
    classes = read_classes(write_files(directory, files | {"t.csv": table}) / "t.csv", spec)
    return {
        index: [path.relative_to(directory).as_posix() for path in paths]
        for index, paths in classes.items()
    }


@pytest.mark.parametrize(
    "table",
    [
        "image,label\na.png,cat\na.png,dog\nb.png,dog\nc.png,",
        "image,label\na.png,cat\na.png,dog\nb.png,dog\nb.png,\nc.png,",
        "image,labels\na.png,cat dog\nb.png,dog\nc.png,",
        "image,labels\na.png,0 1\nb.png,1\nc.png,",
        "image,Finding Labels,age\na.png,cat|dog,3\nb.png,dog,4\nc.png,,5",
        "image,tags\na.png,cat; dog\nb.png,dog\nc.png,",
        'image,labels\na.png,"cat, dog"\nb.png,dog\nc.png,',
        "image,labels\na.png,cat,dog\nb.png,dog\nc.png",
        "image,labels\na.png,\"['cat', 'dog']\"\nb.png,['dog']\nc.png,[]",
        "image,labels\na.png,['cat' 'dog']\nb.png,['dog']\nc.png,[]",
        'image,labels\na.png,"[0, 1]"\nb.png,[1]\nc.png,[]',
        "image,labels\na.png,[0 1]\nb.png,[1]\nc.png,[]",
        'image,choice\na.png,"{""choices"": [""cat"", ""dog""]}"\nb.png,dog\nc.png,',
        "filename, cat, dog\na.png, 1, 1\nb.png, 0, 1\nc.png, 0, 0",
        "dog,image,source,cat,is_valid\nTRUE,a.png,x,TRUE,0\n1.0,b.png,y,0.0,1\n0,c.png,z,FALSE,0",
        "Input,Labels,\nimage,cat,dog\na.png,1E+00,1\nb.png,0E+00,1\nc.png,0,0",
        "image,cat,dog\na.png,1,1\nb.png,-1,1\nc.png,-1,-1",
        "image,cat,dog\na.png,1,1\nb.png,,1\nc.png,,",
    ],
)
def test_read_classes_parses_multi_label_layouts(tmp_path, table):
    expected = {0: ["a.png"], 1: ["a.png", "b.png"], NO_LABEL: ["c.png"]}
    assert read_paths(tmp_path, table, create_spec("sigmoid")) == expected


def test_read_classes_does_not_split_multi_word_label(tmp_path):
    table = "image,labels\na.png,hot dog\nb.png,hot dog|cat\nc.png,dog hot dog"
    expected = {2: ["a.png", "b.png", "c.png"], 0: ["b.png"], 1: ["c.png"]}
    assert read_paths(tmp_path, table, create_spec("sigmoid")) == expected


def test_read_classes_retains_all_zero_column_only_for_multi_label(tmp_path):
    table = "image,cat,dog\na.png,1,0\nb.png,1,0"
    assert read_paths(tmp_path, table, create_spec("sigmoid")) == {0: ["a.png", "b.png"], 1: []}
    assert read_paths(tmp_path, table, create_spec()) == {0: ["a.png", "b.png"]}


def test_read_classes_parses_indicator_column_for_single_output(tmp_path):
    table, spec = "image,cat\na.png,1\nb.png,0", create_spec("sigmoid", ("cat",))
    assert read_paths(tmp_path, table, spec) == {0: ["a.png"], NO_LABEL: ["b.png"]}


@pytest.mark.parametrize(
    ("output", "table", "message"),
    [
        ("softmax", "image,labels\na.png,cat dog", 'a.png the labels cat, dog.*output = "sigmoid"'),
        ("softmax", "image,cat,dog\na.png,1,1", "a.png the labels cat, dog"),
        ("sigmoid", "image,cat,dog\na.png,1,0\nb.png,-1,1", "'cat' .* '-1' in data row 2"),
        ("sigmoid", "image,cat,dog\na.png,1,0\nb.png,,1", "'cat' .* '' in data row 2"),
        ("sigmoid", "image,cat,dog\na.png,0.7,0", "'cat' .* '0.7' in data row 1"),
        ("sigmoid", "image,cat,dgo\na.png,0,1", "no class 'dgo'"),
        ("sigmoid", "image,labels\na.png,cat|dgo", "no class 'dgo'"),
        ("sigmoid", "image,cat,dog\na.png,0,0", "No row .* has a label"),
    ],
)
def test_read_classes_rejects_ambiguous_labels(tmp_path, output, table, message):
    with pytest.raises(DataError, match=message):
        read_paths(tmp_path, table, create_spec(output))


@pytest.mark.parametrize(
    ("url", "path"),
    [
        ("/data/upload/7/0a1b2c3d-{}.png", "images/0a1b2c3d-{}.png"),
        ("/data/upload/7/0a1b2c3d-{}.png", "images/{}.png"),
        ("/data/local-files/?d=my%20pets/{}.png", "my pets/{}.png"),
        ("/data/local-files/?d=cats&dogs/a+{}.png", "cats&dogs/a+{}.png"),
        ("/data/local-files/?d=pets/a+{}.png", "pets/a {}.png"),
        ("/storage-data/uploaded/?filepath=upload/7/a%20{}.png", "images/a {}.png"),
        ("https://example.org/bucket/{}.png", "{}.png"),
        ("https://example.org/bucket/a%20{}.png", "a {}.png"),
        ("https://example.org/bucket/a%20{}.png", "a%20{}.png"),
        ("s3://bucket/a#{}.png", "a#{}.png"),
    ],
)
def test_read_classes_parses_label_studio_export(tmp_path, url, path):
    # The ids 1 and 2 are also the image stems, in reverse order.
    rows = [f"1,1,cat,2025,1,{url.format(2)},1.5,2025", f"2,1,dog,2025,2,{url.format(1)},3.2,2025"]
    table, files = "\n".join([LABEL_STUDIO_HEADER, *rows]), {path.format(n): IMAGE for n in (1, 2)}
    expected = {0: [path.format(2)], 1: [path.format(1)]}
    assert read_paths(tmp_path, table, create_spec(), files) == expected


def test_read_classes_resolves_signed_url_despite_malformed_url(tmp_path):
    table = "image,label,source\nhttps://example.org/a.png?signature=x/b,cat,https://["
    assert read_paths(tmp_path, table, create_spec()) == {0: ["a.png"]}


@pytest.mark.parametrize("output", ["softmax", "sigmoid"])
def test_read_classes_parses_one_or_all_roboflow_splits(tmp_path, output):
    table = "filename, Unlabeled, cat, dog\na.png, 0, 1, 0\nb.png, 0, 0, 1\nc.png, 1, 0, 0"
    train, valid = (
        write_files(tmp_path / split, IMAGES | {"_classes.csv": table})
        for split in ("train", "valid")
    )
    spec = create_spec(output)
    assert read_classes(train, spec) == {0: [train / "a.png"], 1: [train / "b.png"]}
    assert read_classes(tmp_path, spec)[1] == [train / "b.png", valid / "b.png"]
    assert read_class_names(tmp_path) == {"cat", "dog"}


@pytest.mark.parametrize(
    ("cells", "paths"),
    [
        (["1.png", "extra/1.png"], ["1.png", "extra/1.png"]),
        (["/home/me/data/1.png", "2.png"], ["1.png", "2.png"]),
        (["/mnt/1.png", "C:\\Users\\me\\2.png"], ["images/1.png", "images/2.png"]),
        (["/a/x/1.png", "/a/b/c/y/z/1.png"], ["x/1.png", "y/z/1.png"]),
        (["s3://day/1.png", "s3://night/1.png"], ["day/1.png", "night/1.png"]),
    ],
)
def test_read_classes_resolves_paths_of_different_depths(tmp_path, cells, paths):
    table = f"image,label\n{cells[0]},cat\n{cells[1]},dog"
    classes = read_paths(tmp_path, table, create_spec(), dict.fromkeys(paths, IMAGE))
    assert classes == {0: paths[:1], 1: paths[1:]}


@pytest.mark.parametrize(
    ("cells", "files"),
    [
        (["train/1.png", "test/2.png"], ["train/1.png", "train/2.png"]),
        (["1.png", "test/2.png"], ["train/1.png", "train/2.png", "test/3.png"]),
        (["1.png", "other/1.png"], ["1.png"]),
    ],
)
def test_read_classes_does_not_substitute_same_named_image(tmp_path, cells, files):
    table = f"image,label\n{cells[0]},cat\n{cells[1]},dog"
    classes = read_paths(tmp_path, table, create_spec(), dict.fromkeys(files, IMAGE))
    assert classes == {0: files[:1], 1: cells[1:]}
