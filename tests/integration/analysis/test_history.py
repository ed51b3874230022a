"""The gateway's result log and the `conceptserve history` command."""

import asyncio
import base64
import gzip
import json
import re
import shlex
import shutil
from pathlib import Path

import httpx
import pandas as pd
import pytest
from typer.testing import CliRunner

import synthetic
from conceptserve import AsyncClient
from conceptserve.cli import app
from conceptserve.core.errors import DataError, OptionError
from conceptserve.serving.gateway import Gateway
from conceptserve.serving.http.app import create_app
from conceptserve.serving.registry import ModelRegistry
from conceptserve.serving.settings import Settings
from helpers import FIXTURES, REPOSITORY, assert_same, parse_json_lines
from snippets import read_snippet_for_server

FORMAT_1_LOG = FIXTURES / "format-1/result-log.jsonl"
WARM, COLD = (
    synthetic.encode_image(synthetic.make_patched_image(5, c)[0])
    for c in (["red", "green"], ["blue"])
)
OPTIONS = [
    {},
    {"concepts": 0},
    {"concepts": 1, "heatmaps": True},
    {"concepts": "all", "top_k": 1},
    {"explain": False, "heatmaps": True},
    {"target": "warm"},
    {"target": "cold", "concepts": 1},
    {"versus": "cold"},
    {"explain": False, "versus": "warm"},
]


def run_with_gateway(bundle, send_requests, **settings):
    """Return the result of `send_requests(client)` against an in-process gateway."""

    async def run_client():
        gateway_settings = Settings(model="toy:Planted", engine="torch", **settings)
        registry = ModelRegistry([f"toy={bundle.path}"], gateway_settings)
        gateway = Gateway(registry, gateway_settings)
        await registry.start()
        client, transport = AsyncClient(), httpx.ASGITransport(create_app(gateway))
        client._http = httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1")
        try:
            return await send_requests(client)
        finally:
            await registry.stop()
            gateway.close()

    return asyncio.run(run_client())


async def send_every_option(client):
    results = [await client.explain(WARM, **options) for options in OPTIONS]
    return results + await client.explain_many([COLD, b"broken", WARM], caller_id="Zoë-17")


@pytest.fixture(scope="module")
def logged_session(toy_bundle, tmp_path_factory):
    log = tmp_path_factory.mktemp("served") / "results.jsonl"
    return run_with_gateway(toy_bundle, send_every_option, result_log=log), log


def run_history(*arguments):
    result = CliRunner().invoke(app, ["history", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == 0
    return result


def query_history(*arguments):
    return parse_json_lines(run_history(*arguments, "--json").stdout)


def create_log_line(logged_session, day, **changes):
    """Return the session's first log line, dated `day` and with `changes` applied."""
    head, tail = logged_session[1].read_text().splitlines()[0].split("\t")
    fields = json.loads(head[:-1] + "}") | {"time": f"2027-01-{day:02}T12:00:00.000+00:00"}
    return f"{json.dumps(fields | {'request_id': f'day-{day}'} | changes)[:-1]},\t{tail}\n"


def test_result_log_has_top_contributions_for_any_options(logged_session):
    results, log = logged_session
    expected = [(concept.name, concept.contribution) for concept in results[0].concepts]
    assert {name for name, _ in expected} >= {"red", "green"}
    for record, result in zip(
        parse_json_lines(log.read_text()), results[: len(OPTIONS)], strict=False
    ):
        assert [
            (entry["name"], entry["contribution"]) for entry in record["contributions"]
        ] == expected
        assert record["result"] == result.model_dump()


def test_result_log_does_not_change_responses(logged_session, toy_bundle):
    for logged, unlogged in zip(
        logged_session[0], run_with_gateway(toy_bundle, send_every_option), strict=True
    ):
        if not isinstance(unlogged, Exception):
            assert_same(logged.model_dump(), unlogged.model_dump())


def test_logged_contributions_ignore_concepts_all(discovered_bundle, tmp_path):
    images = [
        synthetic.encode_image(synthetic.make_patched_image(seed, ["blue"])[0]) for seed in range(3)
    ]

    async def send_requests(client):
        return [[await client.explain(image, concepts=n) for image in images] for n in (10, "all")]

    results = run_with_gateway(
        discovered_bundle, send_requests, result_log=(log := tmp_path / "log")
    )
    detected, all_concepts = (
        [[concept.id for concept in result.concepts if concept.contribution] for result in group]
        for group in results
    )
    assert detected != all_concepts
    records = parse_json_lines(log.read_text())
    assert [[entry["id"] for entry in r["contributions"]] for r in records] == 2 * detected


def test_gateway_logs_one_large_result_per_loop_iteration(toy_bundle, tmp_path, monkeypatch):
    iteration, write_iterations = 0, []

    async def count_iterations():
        nonlocal iteration
        while True:
            iteration += 1
            await asyncio.sleep(0)

    async def send_batch(client):
        await client.explain(WARM)
        counter = asyncio.create_task(count_iterations())
        await client.explain_many([WARM] * 8)
        counter.cancel()

    monkeypatch.setattr("conceptserve.serving.gateway.LARGE_RESULT_BYTES", 0)
    monkeypatch.setattr(
        "conceptserve.serving.observability.logs.ResultLog.write",
        lambda *args: write_iterations.append(iteration),
    )
    run_with_gateway(toy_bundle, send_batch, result_log=tmp_path / "log")
    assert len(set(write_iterations)) == len(write_iterations) == 9


def test_result_log_respects_explain_share(toy_bundle, tmp_path):
    async def send_requests(client):
        for explain in None, False, True:
            await client.explain(WARM, explain=explain, concepts=0)

    run_with_gateway(
        toy_bundle, send_requests, result_log=(log := tmp_path / "log"), explain_share=0
    )
    assert [bool(record["contributions"]) for record in parse_json_lines(log.read_text())] == [
        0,
        0,
        1,
    ]
    assert "without an explanation of the predicted class: 2" in run_history(log).stderr


def test_caller_id_header_overrides_body_id(toy_bundle, tmp_path):
    image = {
        "name": "x",
        "datatype": "BYTES",
        "shape": [1],
        "data": [base64.b64encode(WARM).decode()],
    }

    async def send_requests(client):
        for headers in {"X-Caller-Id": "h" * 300}, {}:
            body = {"id": "body", "inputs": [image]}
            await client._http.post("/v2/models/toy/infer", json=body, headers=headers)
        await client.explain(WARM)
        body = json.dumps({"id": "a\ud800", "inputs": [image]})
        response = await client._http.post("/v2/models/toy/infer", content=body)
        assert response.json()["id"] == "a\ud800"
        with pytest.raises(OptionError, match="caller_id"):
            await client.explain(WARM, caller_id="two\nlines")

    run_with_gateway(toy_bundle, send_requests, result_log=(log := tmp_path / "log"))
    caller_ids = [record["caller_id"] for record in parse_json_lines(log.read_text())]
    assert caller_ids == ["h" * 256, "body", None, "a\\ud800"]


def test_documented_client_call_succeeds(embedded, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("photo.jpg").write_bytes(WARM)
    before = embedded.metric("conceptserve_images_total", code="ok")
    exec(read_snippet_for_server("history.md", "caller_id=", embedded), {})
    assert embedded.metric("conceptserve_images_total", code="ok") == before + 1


def test_history_filters_by_concept_and_caller_and_reports_batch_index(logged_session):
    results, log = logged_session
    assert len(query_history(log, "--concept", "RED")) == len(OPTIONS) + 1
    (match,) = query_history(log, "--concept", results[0].concepts[0].id, "--caller-id", "Zoë-17")
    assert (match["batch_index"], match["label"]) == (2, "warm")
    (match,) = query_history(log, "--concept", "blue")
    target, blue = results[-3].target, results[-3].concepts[0]
    assert (match["batch_index"], match["contribution"]) == (0, blue.contribution)
    share = min(blue.contribution / (target.logit - target.baseline), 1)
    assert match["share"] == pytest.approx(share, abs=1e-3)


def test_history_averages_per_class_and_uses_latest_concept_name(logged_session, tmp_path):
    def create_line(day, *concepts, **changes):
        keys = "id", "name", "contribution"
        entries = [dict(zip(keys, concept, strict=True), category="object") for concept in concepts]
        return create_log_line(logged_session, day, lift=10, contributions=entries, **changes)

    (log := tmp_path / "log").write_text(
        create_line(2, ("1", "stripes", 6), ("2", "grass", 0.5), ("3", "road", -3))
        + create_line(1, ("1", "zebra #1", 3), ("2", "grass", 1))
        + create_line(3)
        + create_line(4, label="empty")
    )
    columns = "label", "results", "concept", "drove", "mean_contribution"
    assert [tuple(row[key] for key in columns) for row in query_history(log)] == [
        ("warm", 3, "stripes", 2, 3),
        ("warm", 3, "grass", 1, 0.5),
        ("empty", 1, None, None, None),
    ]
    assert len(query_history(log, "--top", 1, "--label", "warm")) == 1
    assert [row["request_id"] for row in query_history(log, "--concept", "object/grass")] == [
        "day-1"
    ]
    assert "added a little to 1 more" in run_history(log, "--concept", "grass").stderr
    assert len(query_history(log, "--concept", "grass", "--min-share", 0)) == 2
    assert query_history(log, "--concept", "road", "--min-share", 0) == []


def test_history_bounds_contributions_that_older_formats_omit(logged_session, tmp_path):
    def create_line(day, contributions, listed_count, log_format=2):
        """Return a line whose `result` lists the first `listed_count` of `contributions`."""
        entries = [
            {"id": name, "name": name, "category": "object", "contribution": value}
            for name, value in contributions.items()
        ]
        record = json.loads(
            create_log_line(logged_session, day, lift=10, contributions=entries[:5])
        )
        result = record.pop("result")
        result["concepts"] = entries[:listed_count]
        omitted = sum(entry["contribution"] for entry in entries[listed_count:])
        result["target"] |= {"logit": 10, "baseline": 0, "omitted": omitted}
        del record["log_format"]
        if log_format == 1:
            keys = "time", "request_id", "model", "image_sha256"
            return json.dumps({key: record[key] for key in keys} | {"result": result}) + "\n"
        return f'{json.dumps(record)[:-1]},\t"result":{json.dumps(result)}}}\n'

    six_contributions = dict(zip("abcdef", (9, 8, -7, -6, 3, 2), strict=True))
    (log := tmp_path / "log").write_text(
        create_line(1, six_contributions, 10)
        + create_line(2, six_contributions, 10, log_format=1)
        + create_line(3, {"a": 3}, 0)
    )
    columns = "drove", "mean_contribution", "not_logged", "mean_min", "mean_max"

    def get_statistics():
        return {
            r["concept"]: tuple(r[key] for key in columns) for r in query_history(log, "--top", 9)
        }

    assert get_statistics()["f"] == (2, pytest.approx(4 / 3, abs=1e-5), None, None, None)
    assert "older server" not in run_history(log).stderr + run_history(log, "--concept", "f").stderr
    with log.open("a") as file:
        file.write(
            create_line(4, six_contributions, 0)
            + create_line(5, six_contributions, 0, log_format=1)
        )
    assert get_statistics()["f"] == (2, None, 1, (4 - 3) / 4, (4 + 3) / 4)
    assert get_statistics()["a"] == (4, 30 / 4, None, None, None)
    assert "predicted class: 1." in run_history(log).stderr
    assert "contributions: 1. The log cannot tell" in run_history(log, "--concept", "f").stderr
    for arguments in (["c"], ["f", "--min-share", 0.31]):
        assert "older server" not in run_history(log, "--concept", *arguments).stderr


def test_history_recovers_lines_appended_to_truncated_line(logged_session, tmp_path):
    truncated = create_log_line(logged_session, 1)
    (log := tmp_path / "log").write_text(
        truncated[:60]
        + create_log_line(logged_session, 2)
        + truncated[:-40]
        + truncated[:-99]
        + create_log_line(logged_session, 3)
    )
    assert {row["request_id"] for row in query_history(log, "--concept", "red")} == {
        "day-2",
        "day-3",
    }
    assert "not results: 3." in run_history(log).stderr
    with log.open("ab") as file:
        file.write('{"time":"é'.encode()[:-1] + b"\n")
    assert "not results: 4." in run_history(log).stderr


def test_history_reads_released_format_2_log():
    """Both lines log the same image: with `concepts=64`, then with `concepts=1`."""
    log = FIXTURES / "result-log-format-2.jsonl"
    concepts = parse_json_lines(log.read_text())[0]["result"]["concepts"]
    statistics = {row["concept_id"]: row for row in query_history(log, "--top", 64)}
    assert statistics.keys() == {c["id"] for c in concepts if c["contribution"] > 0}
    for rank, concept in enumerate(concepts):
        row, expected = statistics.get(concept["id"]), concept["contribution"]
        if row and rank < 5:
            assert row["mean_contribution"] == expected
        elif row:
            assert (row["mean_contribution"], row["not_logged"]) == (None, 1)
            assert row["mean_min"] < expected < row["mean_max"]


def test_history_reads_rotated_files_and_replicas_once_within_time_range(logged_session, tmp_path):
    def create_novelty_line(day):
        return create_log_line(logged_session, day, novelty={"score": 0.99, "unfamiliar": day != 6})

    for name in "a [1]", "b":
        (tmp_path / name).mkdir()
    (log := tmp_path / "a [1]/results.jsonl").write_text(
        create_novelty_line(5) + create_novelty_line(6)
    )
    log.with_suffix(".jsonl.1").write_text(create_novelty_line(4))
    log.with_suffix(".jsonl-20270103.gz").write_bytes(
        gzip.compress(create_novelty_line(3).encode())
    )
    log.with_suffix(".jsonl.2").touch()
    log.with_suffix(".jsonl.bak").write_text(create_novelty_line(1))
    (tmp_path / "b/results.jsonl").write_text(create_novelty_line(2))

    def query_days(*arguments):
        rows = query_history(log, tmp_path / "b", log, "--unfamiliar", *arguments)
        return [int(row["request_id"][4:]) for row in rows]

    assert query_days() == [5, 4, 3, 2]
    assert query_days("--since", "2027-01-03T13:00+01:00", "--until", "2027-01-05T12:00") == [4, 3]
    assert query_days("--model", "other") == []
    assert query_history(log, "--unfamiliar")[0]["time"] == "2027-01-05T12:00:00.000+00:00"


def test_history_reads_mixed_formats_and_skips_invalid_lines(logged_session, tmp_path):
    (format_1_record,) = parse_json_lines(FORMAT_1_LOG.read_text())
    other_class = json.loads(json.dumps(format_1_record))
    other_class["result"]["target"]["label"] = "warm"
    valid_line = create_log_line(logged_session, 1)
    lines = [
        FORMAT_1_LOG.read_text(),
        json.dumps(other_class) + "\n",
        "not JSON\n",
        "[1]\n",
        valid_line,
    ]
    lines += [valid_line[:-40] + "\n", json.dumps(json.loads(valid_line)) + "\n", valid_line[:60]]
    (log := tmp_path / "log").write_text("".join(lines))
    top_concept = format_1_record["result"]["concepts"][0]
    (match,) = query_history(log, "--concept", top_concept["name"])
    assert (match["request_id"], match["contribution"]) == ("first", top_concept["contribution"])
    assert (match["label"], match["batch_index"]) == ("cold", None)
    assert len(query_history(log, "--concept", "red", "--model", "toy")) == 2
    stderr = run_history(log).stderr
    assert "searched: 4." in stderr
    assert "predicted class: 1." in stderr
    assert "not results: 4." in stderr


@pytest.mark.parametrize(
    ("arguments", "error", "cause"),
    [
        ([FORMAT_1_LOG.with_name("missing")], DataError, "no result log at"),
        ([FORMAT_1_LOG, "--since", "yesterday"], OptionError, "not a time"),
        ([FORMAT_1_LOG, "--since", "1h", "--until", "2h"], OptionError, "earlier than"),
        ([FORMAT_1_LOG, "--concept", "a", "--unfamiliar"], OptionError, "mutually exclusive"),
        ([FORMAT_1_LOG, "--output", "rows.xlsx"], OptionError, ".csv or .parquet"),
    ],
)
def test_history_rejects_invalid_arguments(arguments, error, cause):
    with pytest.raises(error, match=cause):
        run_history(*arguments)


def test_documented_history_commands_run(logged_session, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cat = {"id": "1", "name": "cat", "category": "object", "contribution": 9}
    Path("results.jsonl").write_text(
        create_log_line(logged_session, 1, contributions=[cat], caller_id="=A1")
    )
    for directory in "replica-a", "replica-b", "logs":
        Path(directory).mkdir()
        shutil.copy("results.jsonl", directory)
    guide = (REPOSITORY / "docs/history.md").read_text()
    results = [
        run_history(*shlex.split(c)) for c in re.findall(r"^conceptserve history (.*)", guide, re.M)
    ]
    assert "cat" in results[0].stdout
    (row,) = pd.read_csv("cat.csv", parse_dates=["time"]).itertuples()
    assert (row.time.day, row.caller_id, row.contribution) == (1, "'=A1", 9)
    assert all(f"`{key}`" in guide for key in parse_json_lines(logged_session[1].read_text())[0])
