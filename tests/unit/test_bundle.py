import dataclasses
import json
import os
import shutil

import numpy as np
import pytest
import torch

from conceptserve.bundle.arrays import BundleArrays, flatten_arrays, unflatten_arrays
from conceptserve.bundle.manifest import compute_manifest_digest
from conceptserve.bundle.merging import ConceptMerger
from conceptserve.bundle.origin import Origin
from conceptserve.bundle.recipe import read_recipe
from conceptserve.bundle.storage import open_bundle, write_bundle
from conceptserve.core.errors import BundleError
from helpers import REPOSITORY


@pytest.fixture
def bundle_directory(toy_bundle, tmp_path):
    return shutil.copytree(toy_bundle.path, tmp_path / "copy")


def rewrite_manifest(bundle_directory, mutate):
    """Apply `mutate` to the manifest, and recompute its digest so that the digest check passes."""
    manifest = json.loads((bundle_directory / "manifest.json").read_text())
    mutate(manifest)
    (bundle_directory / "manifest.json").write_text(
        json.dumps(manifest | {"digest": compute_manifest_digest(manifest)})
    )


@pytest.mark.parametrize("name", ["manifest.json", "arrays.safetensors", "weights.safetensors"])
@pytest.mark.parametrize("corruption", ["flip", "truncate", "delete"])
def test_open_bundle_rejects_corrupted_or_missing_file(bundle_directory, name, corruption):
    data = (bundle_directory / name).read_bytes()
    (bundle_directory / name).unlink()
    if corruption != "delete":
        flipped = data.replace(b"warm", b"worm") if name.endswith("json") else data[:-1] + b"\x07"
        (bundle_directory / name).write_bytes(flipped if corruption == "flip" else data[:100])
    with pytest.raises(BundleError):
        open_bundle(bundle_directory)


@pytest.mark.parametrize(
    ("mutate", "message"),
    [
        (lambda manifest: manifest.update(format=99), "upgrade"),
        (lambda manifest: manifest["concepts"][0].update(later=1), "later: unknown key: upgrade"),
        (
            lambda manifest: manifest.update(stored_recipe=manifest["recipe"]),
            "stored_recipe: unknown key",
        ),
        (lambda manifest: manifest["files"].update({"../secret": "0" * 64}), "files"),
        (
            lambda manifest: manifest["model"]["architecture"].update(
                library="timm", name="hf-hub:a/b"
            ),
            "name",
        ),
        (lambda manifest: manifest["model"]["architecture"].update(name="os:abort"), "name"),
        (lambda manifest: manifest["concepts"].pop(), "invalid shape"),
    ],
)
def test_open_bundle_rejects_invalid_manifest_with_valid_digest(bundle_directory, mutate, message):
    rewrite_manifest(bundle_directory, mutate)
    with pytest.raises(BundleError, match=message):
        open_bundle(bundle_directory)


def test_open_bundle_rejects_symlink_to_external_file(bundle_directory):
    (bundle_directory / "weights.safetensors").rename(bundle_directory.parent / "outside")
    (bundle_directory / "weights.safetensors").symlink_to(bundle_directory.parent / "outside")
    with pytest.raises(BundleError, match="outside the bundle"):
        open_bundle(bundle_directory)


def test_bundle_digest_ignores_manifest_line_endings(bundle_directory, toy_bundle):
    file = bundle_directory / "manifest.json"
    file.write_bytes(file.read_bytes().replace(b"\n", b"\r\n"))
    assert open_bundle(bundle_directory).digest == toy_bundle.digest


def test_write_bundle_leaves_no_files_on_failure(toy_bundle, tmp_path, monkeypatch):
    invalid_filters = dataclasses.replace(
        toy_bundle.arrays.filters, caf=toy_bundle.arrays.filters.caf + 99
    )
    with pytest.raises(BundleError, match=r"filters\.caf"):
        write_bundle(
            tmp_path / "new",
            toy_bundle.manifest,
            dataclasses.replace(toy_bundle.arrays, filters=invalid_filters),
            {},
        )

    def raise_disk_full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(BundleError, match="No space left"):
        write_bundle(tmp_path / "new", toy_bundle.manifest, toy_bundle.arrays, {})
    assert not list(tmp_path.iterdir())


def test_default_bundle_meets_size_limit_and_matches_recipe():
    bundle = open_bundle()
    assert sum(file.stat().st_size for file in bundle.served_files) < 25_000_000
    assert bundle.weights is None
    assert not [c.name for c in bundle.manifest.concepts if "-" in c.name and not c.model_labelled]
    expected, _ = Origin().extract_paths(read_recipe(REPOSITORY / "artifacts/default.toml"))
    assert bundle.manifest.recipe == expected


def test_unflatten_rejects_unknown_array(toy_bundle):
    arrays = flatten_arrays(toy_bundle.arrays) | {"cavs.later": np.zeros(1, np.float32)}
    with pytest.raises(BundleError, match=r"unknown array 'cavs\.later': upgrade"):
        unflatten_arrays(BundleArrays, arrays, {})


@pytest.mark.parametrize("to_array", [np.array, torch.tensor])
@pytest.mark.parametrize("members", [[[0], [1]], [[3], [1]], [[1, 4], [2], [0, 5, 3]]])
def test_merger_matches_naive_reductions(to_array, members):
    rows, influences = np.random.default_rng(0).normal(size=(2, 7, 6))
    values = to_array(rows)
    merger = ConceptMerger(members, values)
    sums = [[sum(row[columns]) for columns in members] for row in rows]
    maxima = [[max(row[columns]) for columns in members] for row in rows]
    strongest = [
        [row[columns][magnitudes[columns].argmax()] for columns in members]
        for row, magnitudes in zip(rows, abs(influences), strict=True)
    ]
    np.testing.assert_allclose(merger.take_sum(values).tolist(), sums)
    assert merger.take_max(values).tolist() == maxima
    assert merger.take_max(values > 0).tolist() == (np.array(maxima) > 0).tolist()
    assert merger.take_strongest(values, to_array(influences)).tolist() == strongest
    assert values.tolist() == rows.tolist()
