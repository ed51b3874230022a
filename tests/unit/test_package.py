import re
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions

import grimp
import pytest

import conceptserve
from conceptserve import engines
from conceptserve.core import errors, version
from conceptserve.serving.backends import archive
from helpers import REPOSITORY


def run_in_subprocess(code):
    return subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    ).stdout


def test_package_exports_expected_public_names():
    assert conceptserve.__all__ == [
        "AsyncClient", "Client", "ConceptServeError", "Explainer", "ImageError", "Result", "bake",
        "repair", "teach",
    ]  # fmt: skip
    assert all(getattr(conceptserve, name).__name__ == name for name in conceptserve.__all__)


def test_error_from_code_restores_every_error_type():
    error_types = [
        value
        for value in vars(errors).values()
        if isinstance(value, type) and issubclass(value, Exception)
    ]
    assert len(error_types) > 10
    for error_type in error_types:
        assert type(errors.ConceptServeError.from_code(error_type.code, "why")) is error_type


def test_cli_and_client_do_not_import_numerical_libraries():
    module_names = run_in_subprocess(
        "import sys, conceptserve.cli; conceptserve.Client; print(*sys.modules)"
    )
    assert not {"torch", "numpy", "PIL", "openvino"} & set(module_names.split())


def test_archive_requirements_match_handler_imports():
    graph = grimp.build_graph("conceptserve", include_external_packages=True, cache_dir=None)
    handler = (REPOSITORY / "handlers/torchserve.py").read_text()
    direct_imports = re.findall(r"^from (conceptserve\S+) import", handler, re.MULTILINE)
    transitive_imports = set().union(*map(graph.find_upstream_modules, direct_imports))
    distributions = packages_distributions()
    imported = {
        distributions[name][0].lower().replace("_", "-")
        for name in transitive_imports & distributions.keys()
    }
    requirements = set(re.findall(r"^[\w-]+", archive.format_requirements(), re.MULTILINE))
    # pydantic-core is a transitive dependency of pydantic.
    assert imported - {"conceptserve", "torch", "pydantic-core"} == requirements


@pytest.mark.slow
def test_cold_start_selects_openvino_and_preserves_logging_config(tmp_path):
    code = f"""
import logging, os, conceptserve
os.environ["CONCEPTSERVE_CACHE_DIR"] = {str(tmp_path)!r}
inference = conceptserve.Explainer.load(device="cpu").inference
print(inference.name, logging.root.level, logging.root.handlers)
"""
    assert run_in_subprocess(code).strip() == "openvino-cpu 30 []"


def test_warm_start_avoids_torch_import_and_network_access(explainer):
    code = """
import sys
calls = []
sys.addaudithook(lambda event, _: event in ("socket.connect", "socket.getaddrinfo") and calls.append(event))
import conceptserve, numpy
conceptserve.Explainer.load().explain(numpy.zeros((9, 9, 3), "uint8"))
print("torch" in sys.modules, sys.modules.get("openvino_telemetry"), calls)
"""  # noqa: E501
    assert explainer.inference.name == "openvino-cpu"
    assert run_in_subprocess(code).strip() == "False None []"


def test_wheel_lists_every_package():
    settings = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["tool"]["setuptools"]
    root = REPOSITORY / "service"
    expected = {".".join(file.parent.relative_to(root).parts) for file in root.rglob("*.py")}
    assert set(settings["packages"]) == expected | settings["package-dir"].keys()


def test_code_digest_covers_sub_packages_and_no_sibling(tmp_path, monkeypatch):
    monkeypatch.setattr(version, "_PACKAGE_DIRECTORY", tmp_path)
    compute_digest = version.compute_code_digest.__wrapped__
    (tmp_path / "engines/nested").mkdir(parents=True)
    initial_digest = compute_digest(engines)
    (tmp_path / "sibling.py").write_text("VALUE = 1")
    assert compute_digest(engines) == initial_digest
    (tmp_path / "engines/nested/module.py").write_text("VALUE = 1")
    assert compute_digest(engines) != initial_digest
