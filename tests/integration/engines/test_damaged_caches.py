"""Disk cache entries are validated, and recomputed if corrupt or stale."""

import os
import shutil
from dataclasses import replace

import fsspec
import numpy as np
import pytest

import toy
from conceptserve.baking.store import ActivationStore, StoredActivations
from conceptserve.core import version
from conceptserve.core.errors import DataError
from conceptserve.core.options import Runtime
from conceptserve.core.progress import QuietProgress
from conceptserve.core.storage import remote
from conceptserve.core.storage.array_store import ArrayStore
from conceptserve.engines.base import make_one_hot_grad_outputs
from conceptserve.engines.openvino.graph_cache import load_classifier_graph
from conceptserve.models.spec import create_probe_pixels
from conceptserve.sources.labeller.model import Labeller
from specs import build_spec, open_cpu_engine


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("CONCEPTSERVE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def edit_source(tmp_path, monkeypatch):
    """Yield a function that edits a module in the package copy from which cache keys derive."""
    package = shutil.copytree(
        version._PACKAGE_DIRECTORY,
        tmp_path / "package",
        ignore=shutil.ignore_patterns("__pycache__"),
    )
    monkeypatch.setattr(version, "_PACKAGE_DIRECTORY", package)

    def append_line(name):
        path = package / name
        path.write_text(path.read_text() + "EDITED = True\n")  # Raises if the module has moved.
        version.compute_code_digest.cache_clear()

    yield append_line
    version.compute_code_digest.cache_clear()


def zero_second_half(file):
    """Simulate blocks lost in a crash, preserving the size and timestamps of `file`."""
    data, status = file.read_bytes(), file.stat()
    file.write_bytes(data[: len(data) // 2].ljust(len(data), b"\0"))
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))


def count_conversions(model, spec):
    calls = []
    load_classifier_graph(spec, lambda: calls.append(1) or model)
    return len(calls)


def test_graph_cache_reconverts_corrupt_graph(cache_directory):
    spec = build_spec(model := toy.Planted(), library="timm")
    pixels, grad_outputs = (
        create_probe_pixels(spec.preprocessing),
        make_one_hot_grad_outputs([0, 1]),
    )
    expected = open_cpu_engine(model, spec, engine="openvino").engine.run(pixels, grad_outputs)
    files = list(cache_directory.glob("graphs/*/*"))
    assert {"head.npy", "model.bin", "model.xml"} <= {file.name for file in files}
    for file in files:
        zero_second_half(file)
        assert [count_conversions(model, spec) for _ in range(2)] == [1, 0], file.name
    actual = open_cpu_engine(model, spec, engine="openvino").engine.run(pixels, grad_outputs)
    np.testing.assert_equal(vars(actual), vars(expected))


def test_graph_cache_reconverts_after_relevant_source_change(edit_source):
    spec = build_spec(model := toy.Planted(), library="timm")
    assert count_conversions(model, spec) == 1
    edit_source("serving/http/app.py")
    assert count_conversions(model, spec) == 0
    edit_source("models/execution/features.py")
    assert count_conversions(model, spec) == 1


def test_activation_store_key_depends_only_on_relevant_source(edit_source):
    spec = build_spec(toy.Planted())
    store = ActivationStore.from_spec(spec, "torch-cpu")
    for name in ("methods/tcav.py", "serving/http/app.py", "cli/bake.py"):
        edit_source(name)
    assert ActivationStore.from_spec(spec, "torch-cpu") == store
    for name in (
        "images/decoding/pixel_formats.py",
        "models/execution/features.py",
        "engines/openvino/winograd.py",
        "baking/stages/forward.py",
        "sources/dataset.py",
    ):
        edit_source(name)
        assert store != (store := ActivationStore.from_spec(spec, "torch-cpu"))


def test_activation_store_detects_corruption_of_any_byte(cache_directory):
    values = np.arange(1, 7, dtype=np.float32).reshape(1, 2, 3)
    entry = StoredActivations(*[values] * 4, values.astype(np.uint8), np.array([640, 480, 1]))
    store = ActivationStore(ArrayStore(cache_directory))
    store.put("key", replace(entry, gradients=np.zeros(0, np.float32)))
    assert store.get("key").gradients.size == 0
    store.put("key", entry)
    np.testing.assert_equal(vars(store.get("key")), vars(entry))
    (file,) = cache_directory.glob("*/*")
    original = file.read_bytes()
    for offset in range(len(original)):
        file.write_bytes(original[:offset] + bytes([original[offset] ^ 1]) + original[offset + 1 :])
        assert store.read_geometry("key") is None, offset
        with pytest.raises(DataError, match="damaged"):
            store.get("key")


def test_bake_recomputes_corrupt_activations(bake_toy, cache_directory):
    first = bake_toy()
    for file in list(cache_directory.glob("activations/*/*/*"))[::3]:
        zero_second_half(file)
    assert bake_toy().manifest.files == first.manifest.files


@pytest.mark.parametrize("damaged", ["copy/data/photo", "*.json"])
def test_resolve_local_path_downloads_corrupt_copy_again(cache_directory, tmp_path, damaged):
    url = f"memory://{tmp_path.name}/data"
    fsspec.filesystem("memory").pipe(f"{url}/photo", b"all of the photo")
    inode = (remote.resolve_local_path(url) / "photo").stat().st_ino
    assert (remote.resolve_local_path(url) / "photo").stat().st_ino == inode
    (file,) = cache_directory.glob(f"remote/*/{damaged}")
    zero_second_half(file)
    assert (remote.resolve_local_path(url) / "photo").read_bytes() == b"all of the photo"


def test_labeller_store_key_follows_code_that_determines_embeddings(edit_source, tmp_path):
    (directory := tmp_path / "labeller").mkdir()
    (directory / "config.json").write_text('{"model_type": "siglip"}')
    (directory / "preprocessor_config.json").write_text('{"size": {"height": 224}}')
    (directory / "model.safetensors").touch()

    def open_store():
        return Labeller.open(str(directory), Runtime(), QuietProgress()).store

    store = open_store()
    edit_source("serving/http/app.py")
    assert open_store() == store
    for name in ("sources/labeller/model.py", "models/siglip.py"):
        edit_source(name)
        assert store != (store := open_store())
