import asyncio
import shutil
import sys
import time
from pathlib import Path

import pytest
import redis

from conceptserve.core.errors import OptionError
from conceptserve.core.options import Options
from conceptserve.core.result import ModelInfo
from conceptserve.serving.cache import result_cache
from conceptserve.serving.cache.redis_connection import RedisConnector
from helpers import run_cli

MODEL = ModelInfo(name="m", bundle="b", precision="float32")


def test_cache_key_depends_on_image_model_and_every_option():
    overrides = {
        "top_k": 1,
        "concepts": "all",
        "target": "a",
        "versus": "a",
        "heatmaps": True,
        "explain": False,
        "examples": 1,
    }
    assert overrides.keys() == Options.model_fields.keys()
    keys = [
        result_cache.compute_cache_key("image", MODEL, Options(**{name: value}))
        for name, value in overrides.items()
    ]
    keys += [
        result_cache.compute_cache_key(image, MODEL, Options()) for image in ("image", "other")
    ]
    keys += [
        result_cache.compute_cache_key("image", MODEL, Options(target=target))
        for target in (0, "0")
    ]
    assert {"bundle", "precision", "decoding"} <= ModelInfo.model_fields.keys()
    for field in ModelInfo.model_fields:
        keys.append(
            result_cache.compute_cache_key(
                "image", MODEL.model_copy(update={field: "x"}), Options()
            )
        )
    assert len(set(keys)) == len(keys)


def test_cache_key_depends_on_source_code_but_not_install_path(tmp_path):
    def compute_key_in_copy():
        code = f"""
from conceptserve.serving.cache.result_cache import *
assert {str(tmp_path)!r} in compute_cache_key.__code__.co_filename
print(compute_cache_key("image", ModelInfo(**{dict(MODEL)}), Options()))"""
        return run_cli("-c", code, executable=sys.executable, cwd=tmp_path).stdout.strip()

    package_copy = shutil.copytree(
        Path(result_cache.__file__).parents[2], tmp_path / "conceptserve"
    )
    assert compute_key_in_copy() == result_cache.compute_cache_key("image", MODEL, Options())
    with (package_copy / "explain/summary.py").open("a") as source:
        source.write("CHANGED = True\n")
    assert compute_key_in_copy() != result_cache.compute_cache_key("image", MODEL, Options())


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("redis://:12/hush@127.0.0.1", "percent-encoded"),
        ("redis://:12?hush@127.0.0.1", "percent-encoded"),
        ("redis://127.0.0.1?pasword=hush", "unknown parameter"),
        ("redis://:hush@127.0.0.1?decode_responses=true", "unknown parameter"),
        ("redis://:hush@127.0.0.1?ssl=true", "rediss://"),
        ("redis://:hush@127.0.0.1?ssl_ca_certs=ca.pem", "rediss://"),
        ("rediss://:hush@127.0.0.1?ssl_ca_certs=absent.pem", "No such file"),
        ("rediss://:hush@127.0.0.1?ssl_cert_reqs=yes", "none, optional or required"),
        ("redis://:hush@127.0.0.1?protocol=4", "2 or 3"),
        ("redis://:hush@127.0.0.1?socket_timeout=soon", "must be like"),
        ("redis://:hush@127.0.0.1/results", "must be like"),
        ("redis://:hush@127.0.0.1:1,127.0.0.1:2", "must be like"),
        ("redis+sentinel://:hush@127.0.0.1", "must be like"),
        ("127.0.0.1:6379", "must be like"),
    ],
)
def test_redis_connector_rejects_invalid_url_without_leaking_password(url, message):
    with pytest.raises(OptionError, match=message) as exc_info:
        RedisConnector(url).check_certificates()
    assert "hush" not in str(exc_info.value)


def test_memory_cache_enforces_size_limit_and_ttl():
    cache = result_cache.MemoryCache(size=10, ttl=0.2)
    for key, body in (("a", b"123456"), ("b", b"123456"), ("huge", bytes(11))):
        cache.put(key, body)
    assert [cache.get(key) for key in ("a", "b", "huge")] == [None, b"123456", None]
    time.sleep(0.25)
    assert cache.get("b") is None


def test_redis_cache_sets_ttl_and_treats_invalid_entries_as_misses(redis_server):
    cache, client = (
        result_cache.RedisCache(redis_server.url, "p:", 60),
        redis.Redis.from_url(redis_server.url),
    )
    cache.put("a", b"{}")
    assert 0 < client.ttl("p:a") <= 60
    client.set("p:moved", client.get("p:a"))
    client.set("p:junk", b'{"predictions": []}')
    client.lpush("p:list", 1)
    assert [cache.get(key) for key in ("moved", "junk", "list", "a")] == [None, None, None, b"{}"]


@pytest.mark.parametrize("cancel_count", [1, 2])
def test_single_flight_cancels_task_only_when_all_callers_cancel(cancel_count):
    async def run_scenario():
        single_flight, release, finished = result_cache.SingleFlight(), asyncio.Event(), []

        async def compute_result():
            await release.wait()
            finished.append("done")
            return "answer"

        callers = [asyncio.create_task(single_flight.run("key", compute_result)) for _ in range(2)]
        await asyncio.sleep(0.01)
        for caller in callers[:cancel_count]:
            caller.cancel()
        await asyncio.sleep(0.01)
        release.set()
        results = await asyncio.gather(*callers[cancel_count:])
        await asyncio.sleep(0.01)
        return results, finished

    assert asyncio.run(run_scenario()) == (
        ([("answer", True)], ["done"]) if cancel_count == 1 else ([], [])
    )
