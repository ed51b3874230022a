import os
import time

import fsspec
import pytest
from PIL import Image
from typer.testing import CliRunner

from conceptserve.cli import app
from conceptserve.core.storage.disk_cache import measure_size, trim_cache
from conceptserve.core.storage.remote import resolve_local_path
from conceptserve.core.storage.staging import stage_output, write_atomically
from conceptserve.sources.class_labels.python_dataset import write_dataset


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("CONCEPTSERVE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def write_color_dataset(*colors):
    return write_dataset([(Image.new("RGB", (9, 9), color), "warm") for color in colors])


def copy_remote_file(name):
    fsspec.filesystem("memory").pipe(f"/disk-cache/{name}/image.png", b"pixels")
    return resolve_local_path(f"memory://disk-cache/{name}")


def reset_timestamps(directory):
    for path in directory.rglob("*"):
        os.utime(path, (1, 1))


def list_files(directory):
    return [path for path in directory.rglob("*") if path.is_file()]


def test_cache_clear_deletes_all_image_copies(cache_directory, tmp_path):
    write_color_dataset("red")
    copy_remote_file("cleared")
    (linked_directory := tmp_path / "other-disk/model").mkdir(parents=True)
    (linked_directory / "entry.safetensors").write_bytes(b"thumbnail")
    (cache_directory / "activations").symlink_to(linked_directory.parent)
    assert CliRunner().invoke(app, ["cache", "--clear"]).exit_code == 0
    assert list_files(tmp_path) == []


def test_trim_evicts_unused_datasets_and_remote_copies(cache_directory):
    unused_table, unused_copy = write_color_dataset("red", "blue"), copy_remote_file("unused")
    copy_remote_file("used")
    reset_timestamps(cache_directory)
    start_time = time.time()
    used_table, used_copy = write_color_dataset("red"), copy_remote_file("used")
    trim_cache(measure_size(cache_directory) * 1.01e-9, start_time)
    assert unused_table.exists()
    assert unused_copy.exists()

    trim_cache(0, start_time)
    assert not unused_copy.exists()
    assert (used_copy / "image.png").read_bytes() == b"pixels"
    listed_image = used_table.parent / used_table.read_text().splitlines()[1].split(",")[0]
    assert set(list_files(used_table.parent)) == {used_table, listed_image}


def test_trim_evicts_table_before_referenced_images(cache_directory):
    table = write_color_dataset("red", "blue")
    reset_timestamps(cache_directory)
    trim_cache((measure_size(cache_directory) - 1) * 1e-9, time.time())
    assert (table.exists(), len(list_files(cache_directory))) == (False, 2)


def test_stage_output_replaces_path_only_on_success(tmp_path):
    (path := tmp_path / "table.csv").write_text("old")

    def write_text(text, error=None):
        with stage_output(path) as staging_path:
            staging_path.write_text(text)
            assert path.read_text() == "old"
            if error:
                raise error

    with pytest.raises(KeyboardInterrupt):
        write_text("partial", KeyboardInterrupt)
    write_text("new")
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "new")


def test_write_atomically_removes_staging_file_on_failure(tmp_path):
    (path := tmp_path / "directory").mkdir()
    with pytest.raises(IsADirectoryError):
        write_atomically(path, b"data")
    assert list(tmp_path.iterdir()) == [path]
