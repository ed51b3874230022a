import pytest

from conceptserve.core.errors import DataError
from conceptserve.sources.name_lists import read_labels, read_names
from datasets_on_disk import write_files


def parse_labels(directory, content, name="l.txt"):
    return read_labels(write_files(directory, {name: content}) / name)


@pytest.mark.parametrize(
    "text",
    [
        "a\nb\n",
        "1 b\n0 a",
        "# my classes\na\nb",
        "#classes\n\na\n\n# more\nb  # the second\n# end",
        "0 a\n#1 old\n1 b",
        "label\na\nb",
        "Class Name\na\nb",
        "id name\n1 a\n2 b",
        "id,name\n1,b\n0,a",
        "name;index\nb;1\na;0",
        ",label\n0,a\n1,b",
        "label,name,supercategory\n0,a,x\n1,b,x",
        "name,count\na,1\nb,0",
        "wnid\tname\nn1\ta\nn2\tb",
        "nr,bezeichnung\n0,a\n1,b",
        "My classes,,\n\nid,name,colour\n0,a,#ff0000\n1,b,#00ff00",
        "0,a,255,0,0\n1,b,0,255,0",
        "0, a, 255, 0, 0\n1, b, 0, 255, 0",
        "0 a 255 0 0\n1 b 0 255 0",
        "a,255,0,0\nb,0,255,0",
        "255 0 0 a\n0 255 0 b",
        "0,a,#ff0000\n1,b,#00ff00",
        "b,1\na,0",
        "id,name\n1.0,b\n0.0,a",
        "sep=,\n0,a,255,0,0\n1,b,0,255,0",
        "1. a\n2. b",
        '"a",\n"b",',
        "{0: 'a',\n 1: 'b'}",
        '["a", "b"]',
    ],
)
def test_read_labels_parses_text_layouts(tmp_path, text):
    assert parse_labels(tmp_path, text) == ["a", "b"]


@pytest.mark.parametrize(
    "data",
    [
        ["a", "b"],
        {"b": 1, "a": 0},
        {"0": ["n1", "a"], "1": "b"},
        [{"id": 2, "name": "b"}, {"id": 1, "name": "a"}],
        [{"label": "a"}, {"label": "b"}],
        [[1, "b"], [0, "a"]],
        {"1": {"name": "b"}, "0": {"name": "a"}},
        {"model_type": "vit", "id2label": {"0": "a", "1": "b"}},
        {"categories": [{"id": 0, "name": "a", "supercategory": "x"}, {"id": 1, "name": "b"}]},
    ],
)
def test_read_labels_parses_json_layouts(tmp_path, data):
    assert parse_labels(tmp_path, data, "l.json") == ["a", "b"]


def test_read_labels_parses_yaml_names_as_strings(tmp_path):
    assert parse_labels(tmp_path, "nc: 2\nnames:\n  0: no\n  1: '7'", "l.yaml") == ["no", "7"]


@pytest.mark.parametrize(
    "names",
    [
        ["10 mm bolt", "12 mm bolt"],
        ["10 mm bolt", "12 mm nut", "washer"],
        ["1 euro", "2 euro"],
        ["0 stars", "1 star", "2 stars"],
        ["1:18 scale", "1:43 scale"],
        ["#8 screw", "#10 screw", "washer"],
        ["#food", "#travel"],
        ["#", "[", "{", ",", "a"],
        ["[UNK]", "C#"],
        ["0", "1", "10", "2"],
        ["tench, Tinca tinca", "goldfish, Carassius auratus", "stingray"],
        ["bottle", "label"],
    ],
)
def test_read_labels_preserves_names_with_or_without_ids(tmp_path, names):
    assert parse_labels(tmp_path, "\n".join(names)) == names
    for separator in (": ", "\t"):
        numbered = "\n".join(f"{n}{separator}{name}" for n, name in enumerate(names))
        assert parse_labels(tmp_path, numbered) == names


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a\n#b\nc", "comment or a name"),
        ("# only this", "no names"),
        ("0 a\n1 b\nc", "not on 'c'"),
        ("Report\na:1,2,3::\nb:4,5,6::", "colour on most lines"),
        ("```\na\nb\n```", "not a list of names"),
        ("0: a\n0: b", "same id"),
        ("2 door\n2 seat\n4 door", "ids or part of the names"),
        ("10 speed bike\n18 wheeler", "from 0 without a gap"),
        ("0,tench,fish\n1,robin,bird", "which column"),
        ("id,name\n0,a\n,b\n2,c", "not an id"),
        ("item {\n id: 1\n name: 'a'\n}", "not a list of names"),
        ([{"id": 0, "wnid": "n1"}], 'no "name"'),
        ([{"id": 0, "name": "a"}, {"name": "b"}], "not to 'b'"),
        ({"a": 0, "b": 0}, "same id"),
        ({str(n): f"flower {n}" for n in range(1, 12)}, "ImageFolder"),
    ],
)
def test_read_labels_rejects_ambiguous_list(tmp_path, content, message):
    with pytest.raises(DataError, match=message):
        parse_labels(tmp_path, content, "l.txt" if isinstance(content, str) else "l.json")


@pytest.mark.parametrize(
    "text", ["7,a b,1,2,3", "id,name,r,g,b\n7,a b,1,2,3", "7 a b 1 2 3", "7;a b;#010203"]
)
def test_read_names_preserves_ids_and_colors(tmp_path, text):
    name_list = read_names(write_files(tmp_path, {"l.txt": text}) / "l.txt")
    assert (name_list.names, name_list.colors) == ({7: "a b"}, {7: (1, 2, 3)})
