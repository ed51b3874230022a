import os
import subprocess
from pathlib import Path

import pytest
from huggingface_hub import constants as hub_constants
from hypothesis import settings

import conceptserve
import synthetic
import toy
from helpers import REPOSITORY, require_program
from processes import Gateway, Redis

# On a CPU with bfloat16 the default bundle would use it, and tests compare logits closely.
os.environ.setdefault("ONEDNN_MAX_CPU_ISA", "AVX512_CORE")
# Tests also call timm directly, which fails on a timeout that is too large for poll().
hub_constants.HF_HUB_ETAG_TIMEOUT = min(hub_constants.HF_HUB_ETAG_TIMEOUT, 600)
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


SLOWEST_FILES = (
    "explorer",
    "interfaces",
    "model_kinds",
    "cli",
    "faults",
    "service",
    "architectures",
)


def pytest_collection_modifyitems(items):
    """The longest files start first, so that both test processes end together."""
    ranks = {f"test_{name}": index for index, name in enumerate(SLOWEST_FILES)}
    items.sort(key=lambda item: ranks.get(item.path.stem, len(ranks)))


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    # A persistent cache lets the `figures` tests reuse the labeller's embeddings.
    directory = os.environ.get("CONCEPTSERVE_TEST_CACHE") or tmp_path_factory.mktemp("cache")
    os.environ["CONCEPTSERVE_CACHE_DIR"] = str(directory)


@pytest.fixture(scope="session")
def real_data():
    """Public data sets that cannot be committed; docs/development.md lists them."""
    if not (directory := os.environ.get("CONCEPTSERVE_TEST_DATA")):
        pytest.skip("set CONCEPTSERVE_TEST_DATA to test on the real data sets")
    return Path(directory).resolve()


@pytest.fixture(scope="session")
def explainer():
    return conceptserve.Explainer.load(precision="float32")


@pytest.fixture(scope="session")
def toy_data(tmp_path_factory):
    root = tmp_path_factory.mktemp("toy")
    synthetic.write_mask_dataset(root / "patches")
    synthetic.write_image_directory(root / "reference", 40, synthetic.make_gray_crop)
    for label, colors in (("warm", ["red", "green"]), ("cold", ["blue"])):
        synthetic.write_image_directory(
            root / "classes" / label,
            8,
            lambda seed, colors=colors: synthetic.make_patched_image(seed, colors)[0],
        )
    return root


@pytest.fixture(scope="session")
def bake_toy(toy_data, tmp_path_factory):
    def bake(model=None, **changes):
        settings = {
            "concepts": toy_data / "patches",
            "classes": toy_data / "classes",
            "reference": toy_data / "reference",
            "labels": toy.LABELS,
            "preprocessing": toy.PREPROCESSING,
            "allow_low_accuracy": True,
            "engine": "torch",
            "out": tmp_path_factory.mktemp("bundle") / "toy",
        }
        return conceptserve.bake(model or toy.Planted(), **settings | changes)

    return bake


@pytest.fixture(scope="session")
def toy_bundle(bake_toy):
    return bake_toy()


@pytest.fixture(scope="session")
def discovered_bundle(bake_toy):
    return bake_toy(discover=True, discovery={"concepts": 4, "names": False})


@pytest.fixture(scope="session")
def embedded():
    with Gateway("--precision", "float32") as server:
        yield server


@pytest.fixture
def redis_server():
    require_program("redis-server")
    with Redis() as server:
        yield server


@pytest.fixture(scope="session")
def clone(tmp_path_factory):
    """A repository of the files that git would keep, as they are now."""
    directory = tmp_path_factory.mktemp("clone")
    git = [require_program("git"), "-c", "user.name=test", "-c", "user.email=test@example.org"]
    subprocess.run([*git, "init", "-q", directory], check=True)
    for command in (["add", "-A"], ["commit", "-qm", "test"]):
        locations = [f"--git-dir={directory}/.git", f"--work-tree={REPOSITORY}"]
        subprocess.run([*git, *locations, *command], cwd=REPOSITORY, check=True)
    subprocess.run([*git, "checkout", "-q", "."], cwd=directory, check=True)
    return directory
