"""Interrupted bakes, distributed bakes on Ray, and remote data sources."""

import io
import os
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import snapshot_download
from PIL import Image

import conceptserve
import synthetic
import toy
from conceptserve import Explainer
from conceptserve.bundle.arrays import flatten_arrays
from conceptserve.bundle.recipe import read_recipe
from conceptserve.bundle.storage import open_bundle
from conceptserve.core.errors import BundleError, DataError
from conceptserve.core.progress import QuietProgress
from conceptserve.sources.formats.registry import read_dataset
from conceptserve.sources.labeller.model import Labeller
from conceptserve.sources.labeller.vocabulary import DEFAULT_LABELLER
from helpers import SUPPORT, run_cli, serve_http
from processes import BIN, ChildProcess, find_free_port


@pytest.fixture
def list_store_files(tmp_path, monkeypatch):
    monkeypatch.setenv("CONCEPTSERVE_CACHE_DIR", str(tmp_path / "cache"))
    return lambda: list(tmp_path.glob("cache/activations/*/*/*.safetensors"))


@pytest.mark.slow
def test_killed_bake_resumes_to_same_digest(
    bake_toy, toy_data, list_store_files, tmp_path, monkeypatch
):
    dataset = synthetic.write_mask_dataset(tmp_path / "big", 400)
    (tmp_path / "recipe.toml").write_text(f"""
        concepts = "{dataset}"
        model.architecture = "toy:Planted"
        model.preprocessing = {{ size = 96, mean = [0, 0, 0], std = [1, 1, 1] }}
    """)
    command = "bake", tmp_path / "recipe.toml", "--engine", "torch", "--threads", 1, "--out"
    with ChildProcess([BIN / "conceptserve", *command, tmp_path / "resumed"], cwd=SUPPORT) as child:
        child.wait_for(lambda: len(list_store_files()) > 40)
        child.process.kill()
    assert not (tmp_path / "resumed").exists()
    damaged, *intact = list_store_files()
    damaged.write_bytes(damaged.read_bytes()[:-50])
    inodes = [file.stat().st_ino for file in intact]
    settings = {"recipe": tmp_path / "recipe.toml", "engine": "torch", "threads": 1}
    resumed = conceptserve.bake(out=tmp_path / "resumed", **settings)
    assert [file.stat().st_ino for file in intact] == inodes
    monkeypatch.setenv("CONCEPTSERVE_CACHE_DIR", str(tmp_path / "empty"))
    assert conceptserve.bake(out=tmp_path / "straight", **settings).digest == resumed.digest


@pytest.mark.slow
def test_store_enforces_size_limit_and_can_be_cleared(bake_toy, list_store_files):
    with pytest.raises(DataError, match="--store-gb"):
        bake_toy(store_gb=0.001)
    bake_toy()
    # Files used just before a bake starts are exempt from its eviction.
    for file in list_store_files():
        os.utime(file, (0, file.stat().st_mtime - 1))
    bake_toy(layer="features.3", store_gb=0.01)
    assert 7e6 < sum(file.stat().st_size for file in list_store_files()) <= 1e7
    run_cli("cache", "--clear")
    assert list_store_files() == []


def test_bake_reports_full_disk_with_resume_hint(bake_toy, list_store_files, monkeypatch):
    def raise_disk_full(path, data):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", raise_disk_full)
    with pytest.raises(DataError, match=r"No space left.*the same command to resume"):
        bake_toy()


@pytest.fixture
def ray_cluster(list_store_files, tmp_path, monkeypatch):
    """A Ray cluster on loopback, and its two worker nodes."""
    # Even with usage statistics disabled, Ray queries cloud metadata addresses unless this file
    # names the provider. The last variable restricts it to loopback on any system.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("PYTHONPATH", str(SUPPORT))
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    import ray
    from ray.cluster_utils import Cluster

    node_options = {"node_ip_address": "127.0.0.1", "object_store_memory": 2**27}
    cluster = Cluster(
        initialize_head=True,
        head_node_args={"num_cpus": 0, "include_dashboard": False, **node_options},
    )
    try:
        yield cluster, [cluster.add_node(num_cpus=1, **node_options) for _ in range(2)]
    finally:
        ray.shutdown()
        cluster.shutdown()


@pytest.fixture(scope="module")
def labeller_directory():
    return snapshot_download(
        DEFAULT_LABELLER, allow_patterns=["*.json", "*.model", "*.safetensors"]
    )


@pytest.mark.figures
def test_labeller_runs_on_ray_and_results_are_cached(
    bake_toy, labeller_directory, ray_cluster, monkeypatch
):
    monkeypatch.setattr(Labeller, "encode", lambda *_: pytest.fail("The driver ran the labeller."))
    settings = {"concepts": [], "reference": "", "labeller": labeller_directory, "min_samples": 4}
    distributed, resumed = bake_toy(ray=ray_cluster[0].address, **settings), bake_toy(**settings)
    assert [concept.name for concept in distributed.manifest.concepts] == [
        concept.name for concept in resumed.manifest.concepts
    ]
    assert any(concept.model_labelled for concept in distributed.manifest.concepts)


@pytest.mark.slow
def test_ray_bake_with_killed_worker_matches_local_bake(bake_toy, toy_bundle, ray_cluster):
    cluster, workers = ray_cluster

    class WorkerKillingProgress(QuietProgress):
        def stage(self, title, total):
            return lambda steps: (
                len(workers) == 2 and cluster.remove_node(workers.pop(), allow_graceful=False)
            )

    distributed = bake_toy(ray=cluster.address, progress=WorkerKillingProgress())
    assert len(workers) == 1
    for name, array in flatten_arrays(toy_bundle.arrays).items():
        np.testing.assert_allclose(
            flatten_arrays(distributed.arrays)[name], array, atol=1e-4, err_msg=name
        )


@pytest.mark.slow
def test_bake_reads_and_writes_s3(bake_toy, toy_bundle, toy_data, monkeypatch):
    import fsspec

    port = find_free_port()
    settings = {
        "ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "ACCESS_KEY_ID": "a",
        "SECRET_ACCESS_KEY": "b",
    }
    for name, value in (
        settings | {"EC2_METADATA_DISABLED": "true", "DEFAULT_REGION": "eu-west-1"}
    ).items():
        monkeypatch.setenv(f"AWS_{name}", value)
    with ChildProcess([BIN / "moto_server", "-H", "127.0.0.1", "-p", port]) as server:
        server.wait_for(lambda: "Running on" in server.output)
        s3 = fsspec.filesystem("s3")
        s3.mkdir("bucket", region_name="eu-west-1")
        s3.put(str(toy_data / "patches"), "bucket/patches", recursive=True)
        bundle = bake_toy(concepts="s3://bucket/patches", out="s3://bucket/bundle")
        assert bundle.manifest.files == toy_bundle.manifest.files
        explainer = Explainer.load("s3://bucket/bundle", model=toy.Planted(), engine="torch")
        assert (
            explainer.explain(synthetic.make_patched_image(500, ["red"])[0]).concepts[0].name
            == "red"
        )
        with pytest.raises(BundleError, match="never overwritten"):
            bake_toy(out="s3://bucket/bundle")
        s3.pipe("bucket/bundle/arrays.safetensors", b"changed")
        with pytest.raises(BundleError, match="changed or damaged"):
            open_bundle("s3://bucket/bundle")


@pytest.mark.slow
def test_dry_run_prints_summary_and_writes_no_bundle(explainer, toy_data, tmp_path):
    arguments = (
        "--concepts",
        toy_data / "patches",
        "--min-samples",
        29,
        "--out",
        "bundle",
        "--dry-run",
    )
    output = run_cli("bake", *arguments, cwd=tmp_path, env={"COLUMNS": "200"}).stdout
    for expected in ("mask folders", "dropped: under 29", "kept", "Expected time", "GB"):
        assert expected in output
    assert [file.name for file in tmp_path.iterdir()] == ["bundle-masks.png"]
    assert Image.open(tmp_path / "bundle-masks.png").width > 1000


def build_dataset_archives():
    image = synthetic.encode_image(synthetic.make_crop(0, (300, 300)), "JPEG")
    with tarfile.open(fileobj=(dtd := io.BytesIO()), mode="w:gz") as tar_file:
        (member := tarfile.TarInfo("dtd/images/banded/1.jpg")).size = len(image)
        tar_file.addfile(member, io.BytesIO(image))
    labels = '{"images": [{"id": 1, "file_name": "1.jpg"}], "annotations": [], "categories": [{"id": 1, "name": "cat"}]}'  # noqa: E501
    files = {"/dtd-r1.0.1.tar.gz": dtd.getvalue()}
    for name, member, data in (
        ("/val2017.zip", "val2017/1.jpg", image),
        ("/annotations_trainval2017.zip", "annotations/instances_val2017.json", labels),
    ):
        with zipfile.ZipFile(file := io.BytesIO(), "w") as zip_file:
            zip_file.writestr(member, data)
        files[name] = file.getvalue()
    return files


def test_fetch_resumes_prints_license_and_writes_recipe(tmp_path):
    files, ranges = build_dataset_archives(), []

    def handle_request(request):
        data, range_header = files[request.path], request.headers.get("Range")
        ranges.append(range_header)
        if len(ranges) == 1:
            return 200, {"ETag": '"1"', "Content-Length": len(data)}, data[:5000]
        return (
            (206, {"ETag": '"1"'}, data[int(range_header[6:-1]) :])
            if range_header
            else (200, {}, data)
        )

    with serve_http(handle_request) as url:
        assert "resume" in run_cli("fetch", tmp_path, "--mirror", url, status=1).stderr
        assert "CC BY 4.0" in run_cli("fetch", tmp_path, "--mirror", url).stderr
        run_cli("fetch", tmp_path, "--mirror", url)
    assert ranges == [None, "bytes=5000-", None, None]
    sources = read_recipe(tmp_path / "recipe.toml").concepts
    concept_keys = [
        str(key)
        for source in sources[:2]
        for key in read_dataset(tmp_path / source.path, source).concepts
    ]
    assert concept_keys == ["texture/banded", "object/cat"]
