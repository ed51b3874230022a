"""Tests of the helpers that many other tests depend on."""

from itertools import permutations

import pytest

from helpers import assert_same, run_cli


def test_assert_same_distinguishes_null_zero_empty_and_absent():
    results = [{}, *({"score": value} for value in (None, 0, 0.0, 0.002, False, "", [], {}))]
    for actual, expected in permutations(results, 2):
        with pytest.raises(AssertionError):
            assert_same([actual], [expected])
    assert_same({"scores": [0.5, None]}, {"scores": [0.5005, None]})


def test_run_cli_ignores_import_path_of_test_process(tmp_path, monkeypatch):
    (package := tmp_path / "conceptserve").mkdir()
    (package / "__init__.py").write_text("raise SystemExit('This copy must not be imported.')")
    monkeypatch.syspath_prepend(tmp_path)
    assert run_cli("--version").stdout.startswith("conceptserve ")
