"""An exported archive contains the model's dependencies and no other user files."""

import json
import sys
import zipfile

import pytest
from typer.testing import CliRunner

import synthetic
import toy
from conceptserve import Explainer
from conceptserve.bundle.storage import open_bundle
from conceptserve.cli import app
from helpers import FIXTURES

NETS = """
import toy
import shared_layers
from . import constants

class Net(toy.Planted):
    def forward(self, images):
        from .blocks import pooling
        return super().forward(images)

    def training_step(self):
        from . import secrets
"""
IMPORTED_FILES = {
    "export_project/__init__.py": "",
    "export_project/blocks/pooling.py": "",
    "export_project/constants.py": "",
    "export_project/nets.py": NETS,
    "shared_layers.py": "",
}
OTHER_FILES = {"export_project/secrets.py": "KEY = 1", "export_project/blocks/train.py": ""}


def run_export(*arguments):
    result = CliRunner().invoke(app, ["export", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


def test_export_ships_and_lists_only_imported_files(toy_bundle, tmp_path, monkeypatch):
    for name, source in (IMPORTED_FILES | OTHER_FILES).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(source)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    result = run_export(toy_bundle.path, "--model", "export_project.nets:Net", "--out", "toy.mar")
    with zipfile.ZipFile("toy.mar") as archive:
        sources = [name for name in archive.namelist() if name.endswith(".py")]
    project_files = [name for name in sources if not name.startswith("conceptserve/")]
    assert sorted(project_files) == list(IMPORTED_FILES)
    assert [line.strip() for line in result.stdout.splitlines()[2:]] == list(IMPORTED_FILES)


@pytest.mark.parametrize("version", [1, 2])
def test_export_removes_local_paths_of_earlier_format(version, tmp_path):
    original = open_bundle(FIXTURES / f"format-{version}/taught")
    result = run_export(original.path, "--model", "toy:Staged", "--out", tmp_path / "toy.mar")
    with zipfile.ZipFile(tmp_path / "toy.mar") as archive:
        names = [name for name in archive.namelist() if name.startswith("bundle/")]
        archive.extractall(tmp_path, names)
    assert sorted(names) == sorted(f"bundle/{file.name}" for file in original.served_files)
    exported = open_bundle(tmp_path / "bundle")
    assert exported.digest in result.stderr
    stored_recipe = json.dumps(exported.manifest.stored_recipe)
    assert original.recipe.classes[0] not in exported.recipe.classes
    assert "data/" not in stored_recipe
    actual, expected = (
        Explainer.load(bundle, model=toy.Staged(), engine="torch")
        .explain(synthetic.make_patched_image(1, ["red", "blue"])[0])
        .model_dump(exclude={"model"})
        for bundle in (exported, original)
    )
    assert actual == expected
