"""The API keys file, the result log, and the metrics that processes share."""

import asyncio
import json
import os
import re
import resource
import shutil
from pathlib import Path

import pytest

from conceptserve.core.errors import StartError, UnauthenticatedError
from conceptserve.core.result import Result
from conceptserve.serving.admission.access import AccessControl
from conceptserve.serving.observability import logs, metrics
from conceptserve.serving.settings import Settings
from conceptserve.serving.worker_group import WorkerGroup
from helpers import FIXTURES, parse_json_lines
from processes import wait_until


def create_access_control(directory, text):
    (directory / "keys").write_text(text, encoding="utf-8")
    return AccessControl(Settings(api_keys_file=directory / "keys"))


def test_keys_file_ignores_comments(tmp_path):
    access = create_access_control(
        tmp_path, "# production keys\nkeyA\n#oldkey\n\n keyB\t# alice\nkey#C\n"
    )
    for key in ("keyA", "keyB", "key#C"):
        access.check_key({"x-api-key": key})
    for key in ("# production keys", "#oldkey", "oldkey", "keyB\t# alice", "key", ""):
        with pytest.raises(UnauthenticatedError):
            access.check_key({"authorization": f"Bearer {key}"})


def test_access_control_rejects_keys_file_with_only_comments(tmp_path):
    with pytest.raises(StartError, match="contains no keys"):
        create_access_control(tmp_path, "#oldkey\n")


@pytest.mark.parametrize("line", ["hush alice", "hush,other", '"hush"', "hush\u200b"])
def test_keys_file_error_reports_line_number_without_content(tmp_path, line):
    with pytest.raises(StartError, match="Line 2 ") as exc_info:
        create_access_control(tmp_path, f"first\n{line}\n")
    assert "hush" not in str(exc_info.value).replace(str(tmp_path), "")


MINIMAL_RESULT = (
    Result(
        model={"name": "m", "bundle": "0", "precision": "float32"},
        image={"width": 1, "height": 1, "view": [0, 0, 1, 1]},
        predictions=[{"label": "cat", "index": 0, "probability": 1, "logit": 0}],
    )
    .model_dump_json()
    .encode()
)


def test_result_log_has_mode_600_before_and_after_rotation(tmp_path, request):
    umask = os.umask(0o022)
    request.addfinalizer(lambda: os.umask(umask))
    log = logs.ResultLog(path := tmp_path / "results")
    log.write("m", "before", MINIMAL_RESULT)
    wait_until(path.read_text)
    rotated = path.rename(tmp_path / "results.1")
    log.write("m", "after", MINIMAL_RESULT)
    log.close()
    for file, digest in ((rotated, "before"), (path, "after")):
        assert json.loads(file.read_text())["image_sha256"] == digest
        assert file.stat().st_mode & 0o777 == 0o600


def read_digests(path):
    return [line["image_sha256"] for line in parse_json_lines(path.read_text())]


def get_counter_value(name):
    return metrics.REGISTRY.get_sample_value(f"conceptserve_result_log_{name}_total")


@pytest.fixture
def small_log_limits(monkeypatch):
    monkeypatch.setattr(logs, "_RETRY_INTERVAL", 0.02)
    monkeypatch.setattr(logs, "MAX_PENDING_BYTES", 8000)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs Linux's /dev/full")
def test_result_log_buffers_up_to_limit_while_disk_is_full(tmp_path, small_log_limits, caplog):
    (path := tmp_path / "results").symlink_to("/dev/full")
    initial_errors, initial_dropped = get_counter_value("errors"), get_counter_value("dropped")
    log = logs.ResultLog(path)
    for index in range(100):
        log.write("m", f"{index:02}", MINIMAL_RESULT)
    wait_until(lambda: get_counter_value("errors") > initial_errors + 2, 5)
    buffered_count = 100 - int(get_counter_value("dropped") - initial_dropped)
    assert 5 < buffered_count < 20
    path.unlink()
    wait_until(lambda: path.exists() and path.read_text(), 5)
    log.write("m", "later", MINIMAL_RESULT)
    log.close()
    assert read_digests(path) == [*(f"{index:02}" for index in range(buffered_count)), "later"]
    assert caplog.text.count("No space left on device") == 1


def test_log_file_leaves_no_partial_line_after_short_write(tmp_path, small_log_limits):
    # RLIMIT_FSIZE is process-wide, so the limit exceeds the size of any file that pytest writes.
    limit, original_limits = 2**30, resource.getrlimit(resource.RLIMIT_FSIZE)
    (path := tmp_path / "results").touch()
    os.truncate(path, (start := limit - 10) - 1)
    with path.open("ab") as sparse_file:
        sparse_file.write(b"\n")
    file, initial_errors = logs.LogFile(path), get_counter_value("errors")
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, original_limits[1]))
    try:
        for line in (b"first", b"second", b"third"):
            file.append(line)
        wait_until(lambda: get_counter_value("errors") > initial_errors, 5)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)
    file.close()
    with path.open("rb") as written:
        written.seek(start)
        assert written.read() == b"first\nsecond\nthird\n"
    path.unlink()


def test_log_file_inserts_newline_after_truncated_line(tmp_path):
    (path := tmp_path / "results").write_bytes(b"whole\ntrunc")
    file = logs.LogFile(path)
    file.append(b"first")
    wait_until(lambda: path.read_bytes().endswith(b"first\n"), 5)
    with path.open("ab") as other_process:
        other_process.write(b"crashed")
    file.append(b"second")
    file.close()
    assert path.read_bytes() == b"whole\ntrunc\nfirst\ncrashed\nsecond\n"


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs Linux's /dev/full")
def test_result_log_waits_for_capacity_unless_disk_fails(tmp_path, small_log_limits):
    async def count_dropped(path):
        log, dropped_before = logs.ResultLog(path), get_counter_value("dropped")
        for index in range(100):
            await log.wait_for_capacity(len(MINIMAL_RESULT))
            log.write("m", str(index), MINIMAL_RESULT)
        log.close()
        return get_counter_value("dropped") - dropped_before

    assert asyncio.run(count_dropped(tmp_path / "results")) == 0
    assert read_digests(tmp_path / "results") == [str(index) for index in range(100)]
    assert asyncio.run(count_dropped(Path("/dev/full"))) > 80


def test_result_log_closes_deleted_file_when_idle(tmp_path, small_log_limits):
    def is_file_open():
        links = (os.path.realpath(descriptor) for descriptor in Path("/proc/self/fd").iterdir())
        return any(str(tmp_path) in link for link in links)

    log = logs.ResultLog(tmp_path / "results")
    assert is_file_open()
    (tmp_path / "results").unlink()
    wait_until(lambda: not is_file_open(), 5)
    log.close()


def test_worker_metrics_tolerate_deleted_or_unwritable_directory(tmp_path):
    def get_process_labels(group):
        return set(re.findall(rb'conceptserve_ready{process="(\d)"}', group.render_metrics()))

    first, second = (WorkerGroup(index, [1, 1], tmp_path / "shared") for index in (0, 1))
    for _ in range(2):
        assert get_process_labels(first) == {b"0"}
        assert get_process_labels(second) == {b"0", b"1"}
        shutil.rmtree(first.metrics_directory)
    first.metrics_directory.touch()
    assert get_process_labels(first) == {b"0"}


def iter_leaves(value, path=()):
    """Yield (path, value) for each scalar in the JSON document `value`."""
    if isinstance(value, dict | list):
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            yield from iter_leaves(child, (*path, key))
    else:
        yield path, value


def test_result_log_round_trip_preserves_format_1_fields(tmp_path):
    (released,) = parse_json_lines((FIXTURES / "format-1/result-log.jsonl").read_text())
    result = Result.model_validate(released["result"])
    log = logs.ResultLog(tmp_path / "results")
    token = logs.request_id.set(released["request_id"])
    log.write(released["model"], released["image_sha256"], result.model_dump_json().encode())
    logs.request_id.reset(token)
    log.close()
    (written,) = parse_json_lines((tmp_path / "results").read_text())
    timestamps = [line.pop("time") for line in (released, written)]
    assert (
        len({"".join("0" if c.isdecimal() else c for c in timestamp) for timestamp in timestamps})
        == 1
    )
    assert dict(iter_leaves(released)).items() <= dict(iter_leaves(written)).items()
