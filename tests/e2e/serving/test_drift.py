import json
import re
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import pytest
import yaml

import synthetic
import toy
from conceptserve import Explainer
from conceptserve.analysis import drift
from conceptserve.bundle.storage import open_bundle
from conceptserve.images.files import find_files
from helpers import REPOSITORY, SUPPORT, require_program, run_cli
from processes import ChildProcess, Gateway, find_free_port, wait_until

TOY = "--model", "toy:Planted", "--engine", "torch"
RULES = (REPOSITORY / "deploy/prometheus/rules.yaml").read_text()


@contextmanager
def run_prometheus(directory, *servers):
    """Yield a function that lists firing drift alerts, with a 5m window and no `for` delay."""
    _, group = yaml.safe_load(RULES.replace("[1h]", "[5m]").replace("for: 15m", "for: 0s"))[
        "groups"
    ]
    targets = [{"targets": [server.url[7:] for server in servers]}]
    config = {
        "global": {"scrape_interval": "300ms", "evaluation_interval": "300ms"},
        "rule_files": ["rules.yaml"],
        "scrape_configs": [{"job_name": "conceptserve", "static_configs": targets}],
    }
    (directory / "rules.yaml").write_text(json.dumps({"groups": [group]}))
    (directory / "prometheus.yml").write_text(json.dumps(config))
    address = f"127.0.0.1:{find_free_port()}"
    flags = "--config.file=prometheus.yml", "--storage.tsdb.path=data"

    def query_value(query):
        response = httpx.get(f"http://{address}/api/v1/query", params={"query": query})
        samples = response.json()["data"]["result"] if response.is_success else []
        return float(samples[0]["value"][1]) if samples else -1

    def get_firing_alerts(image_count):
        wait_until(
            lambda: query_value("model:conceptserve_explained:increase1h") >= image_count, 30
        )
        time.sleep(1)
        alerts = httpx.get(f"http://{address}/api/v1/alerts").json()["data"]["alerts"]
        return [alert["annotations"]["summary"] for alert in alerts if alert["state"] == "firing"]

    with ChildProcess(
        [require_program("prometheus"), f"--web.listen-address={address}", *flags], cwd=directory
    ) as prometheus:
        prometheus.wait_for(lambda: query_value("sum(up)") == len(servers))
        yield get_firing_alerts


def replay_images(server, images):
    with httpx.Client(timeout=60) as client, ThreadPoolExecutor(8) as pool:
        responses = pool.map(
            lambda image: client.post(f"{server.url}/v1/explain", content=image), images
        )
        assert all(response.is_success for response in responses)


def test_bake_traffic_reference_matches_served_traffic(bake_toy, toy_data):
    for model in (toy.Planted(), toy.Deep()):
        bundle = bake_toy(model, traffic=toy_data / "classes")
        explainer = Explainer.load(bundle, model=model, engine="torch")
        served = drift.measure_traffic(
            explainer, find_files(toy_data / "classes"), lambda _: None
        ).traffic
        assert served.seen == bundle.manifest.traffic.seen
        assert sum(served.seen.values()) >= 20
        assert served.unexplained == pytest.approx(bundle.manifest.traffic.unexplained, abs=0.01)


@pytest.mark.slow
def test_drift_command_detects_drift_and_writes_new_reference(toy_bundle, tmp_path):
    blue = synthetic.write_image_directory(
        tmp_path / "blue", 100, lambda s: synthetic.make_patched_image(s, ["blue"])[0]
    )
    output_directory = tmp_path / "new"
    process = run_cli(
        "drift",
        toy_bundle.path,
        blue,
        *TOY,
        "--json",
        "--fail",
        "--out",
        output_directory,
        status=1,
    )
    assert re.fullmatch(r"blue is up \d+-fold", json.loads(process.stdout)["summary"])
    bundle = open_bundle(output_directory)
    assert bundle.manifest.traffic.photos == 100
    assert bundle.manifest.photos["familiar"] == len(bundle.novelty_reference.kept) == 100
    sparse_traffic = bundle.manifest.traffic.model_copy(update={"photos": 1, "seen": {}})
    for traffic in (bundle.manifest.traffic, sparse_traffic):
        sample = drift.TrafficSample(traffic, {}, {})
        assert not drift.compare_traffic(bundle, sample).data["drifted"]


def test_alert_rules_use_drift_module_thresholds():
    for limit in (
        drift.MIN_RATIO,
        drift.MIN_CHANGE,
        drift.MIN_UNEXPLAINED_RISE,
        drift.MIN_UNFAMILIAR,
    ):
        assert f" >= {limit}\n" in RULES


@pytest.mark.slow
def test_drift_alert_aggregates_replicas_and_cache_hits(toy_bundle, tmp_path):
    reference_images = [
        synthetic.encode_image(synthetic.make_gray_crop(seed)) for seed in range(1000, 1040)
    ]
    blue = synthetic.encode_image(synthetic.make_patched_image(1, ["blue"])[0])
    arguments = toy_bundle.path, *TOY, "--log-level", "error"
    with (
        Gateway(*arguments, cwd=SUPPORT) as first,
        Gateway(*arguments, cwd=SUPPORT) as second,
        run_prometheus(tmp_path, first, second) as get_firing_alerts,
    ):
        for server in (first, second):
            replay_images(server, reference_images * 3)
        assert get_firing_alerts(230) == []
        replay_images(second, [blue] * 100)
        assert second.metric("conceptserve_concept_seen_total", concept="blue") == 100
        assert second.metric("conceptserve_unexplained_ratio_count") == 220
        assert second.metric("conceptserve_novelty_total", result="unchecked") == 220
        (alert,) = get_firing_alerts(330)
    assert re.fullmatch(r"blue is up \d+-fold in toy\.", alert)


@pytest.mark.figures
def test_drift_alert_fires_for_imagewoof_but_not_coco(real_data, tmp_path):
    with Gateway() as server, run_prometheus(tmp_path, server) as get_firing_alerts:
        replay_images(
            server, [file.read_bytes() for file in find_files(real_data / "coco/dev/images")]
        )
        assert get_firing_alerts(460) == []
        replay_images(server, [file.read_bytes() for file in find_files(real_data / "imagewoof")])
        print(alerts := get_firing_alerts(960))
        assert any(alert.startswith("dog is up") for alert in alerts)
