"""Small on-disk datasets with one rectangular region whose mask is known."""

import json

import numpy as np

import synthetic
from conceptserve.images.decoding.decoder import decode_image
from conceptserve.sources.config import Source
from conceptserve.sources.formats.registry import read_dataset

SQUARE = np.zeros((40, 60), bool)
SQUARE[10:30, 15:45] = True
CORNERS = [15, 10, 45, 10, 45, 30, 15, 30]


def load_dataset(path, **settings):
    return read_dataset(path, Source(path="", **settings))


def read_masks(example):
    """Return the full-resolution boolean masks of `example`, keyed by concept name."""
    masks = {}
    for annotation in example.annotations:
        for labels in annotation.iter_label_maps(decode_image(example.read()).image.size):
            for value in np.unique(labels.values):
                if key := labels.names.get(value):
                    masks[key.name] = (labels.values == value) | masks.get(key.name, False)
    return masks


def assert_masks(example, expected):
    actual = read_masks(example)
    assert actual.keys() == expected.keys()
    assert all(np.array_equal(actual[name], mask) for name, mask in expected.items())


def write_files(root, files):
    for name, content in files.items():
        (path := root / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, np.ndarray):
            synthetic.save_image(content.astype(np.uint8), path)
        else:
            text = content if isinstance(content, str) else json.dumps(content)
            # CRLF and a byte order mark, as Notepad writes.
            path.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    return root


IMAGE = synthetic.make_crop(0, (60, 40))
