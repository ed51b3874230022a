"""`RedisCache` on real Redis servers: cluster, Sentinel and replica promotion."""

import uuid
from contextlib import ExitStack, closing

import pytest
import redis

from conceptserve.serving.cache import result_cache
from helpers import require_program
from processes import ChildProcess, Redis, find_free_port, wait_until

KEYS = [f"key{index}" for index in range(30)]
SERVER_FLAGS = "--requirepass", "hush", "--masterauth", "hush", "--repl-diskless-sync-delay", 0


@pytest.fixture
def enter_context(monkeypatch):
    require_program("redis-server")
    monkeypatch.setattr(result_cache, "_RECONNECT_INTERVAL", 0.1)
    with ExitStack() as stack:
        yield stack.enter_context


@pytest.fixture
def start_redis(enter_context, tmp_path_factory):
    def start_redis(*arguments):
        server = enter_context(
            Redis("--dir", tmp_path_factory.mktemp("redis"), *SERVER_FLAGS, *arguments)
        )
        server.ask = redis.Redis("127.0.0.1", server.port, password="hush").execute_command
        return server

    return start_redis


@pytest.fixture
def open_cache(enter_context):
    def open_cache(url):
        errors = []
        return enter_context(
            closing(result_cache.RedisCache(url, "p:", 60, lambda: errors.append(1)))
        ), errors

    return open_cache


@pytest.fixture
def replicated_pair(start_redis):
    primary = start_redis()
    replica = start_redis("--replicaof", "127.0.0.1", primary.port)
    wait_until(lambda: is_synchronized(replica), 10)
    return primary, replica


def is_synchronized(replica):
    return replica.ask("INFO", "replication").get("master_link_status") == "up"


def can_cache_all_keys(redis_cache):
    body = uuid.uuid4().bytes
    for key in KEYS:
        redis_cache.put(key, body)
    return all(redis_cache.get(key) == body for key in KEYS)


def test_redis_cache_discovers_cluster_and_survives_seed_node_failure(start_redis, open_cache):
    bus_ports = [find_free_port() for _ in range(4)]
    settings = "--cluster-enabled", "yes", "--cluster-node-timeout", 1000, "--cluster-port"
    *primaries, replica = nodes = [start_redis(*settings, bus_port) for bus_port in bus_ports]
    for node, slots in zip(primaries, [(0, 4999), (5000, 9999), (10000, 16383)], strict=True):
        node.ask("CLUSTER", "ADDSLOTSRANGE", *slots)
    for epoch, node in enumerate(nodes, 1):
        node.ask("CLUSTER", "SET-CONFIG-EPOCH", epoch)
    for node in nodes[1:]:
        node.ask("CLUSTER", "MEET", "127.0.0.1", nodes[0].port, bus_ports[0])
    wait_until(lambda: all(b"state:ok" in node.ask("CLUSTER", "INFO") for node in nodes), 20)
    replica.ask("CLUSTER", "REPLICATE", nodes[0].ask("CLUSTER", "MYID"))
    wait_until(lambda: is_synchronized(replica), 10)
    wait_until(lambda: all(b"slave" in node.ask("CLUSTER", "NODES") for node in nodes), 20)

    redis_cache, errors = open_cache(f"redis://:hush@127.0.0.1:{nodes[0].port}/0")
    assert can_cache_all_keys(redis_cache)
    assert not errors
    assert all(node.ask("DBSIZE") for node in primaries)
    nodes[0].process.kill()
    assert not can_cache_all_keys(redis_cache)
    wait_until(lambda: can_cache_all_keys(redis_cache), 30)
    assert replica.ask("ROLE")[0] == b"master"


def test_redis_cache_follows_sentinel_failover(
    replicated_pair, enter_context, open_cache, tmp_path
):
    (primary, replica), port = replicated_pair, find_free_port()
    (tmp_path / "sentinel.conf").write_text(
        f"bind 127.0.0.1\nport {port}\nrequirepass other\n"
        f"sentinel monitor results 127.0.0.1 {primary.port} 1\nsentinel auth-pass results hush\n"
        "sentinel down-after-milliseconds results 500\nsentinel failover-timeout results 2000\n"
    )
    sentinel = enter_context(
        ChildProcess(["redis-server", "sentinel.conf", "--sentinel"], cwd=tmp_path)
    )
    sentinel.wait_for(lambda: "+slave" in sentinel.output)
    stopped = enter_context(Redis())
    stopped.stop()
    hosts = f"127.0.0.1:{stopped.port},127.0.0.1:{port}"
    redis_cache, errors = open_cache(
        f"redis+sentinel://:hush@{hosts}/results/2?sentinel_password=other"
    )
    assert can_cache_all_keys(redis_cache)
    assert not errors
    primary.process.kill()
    primary.process.wait()
    wait_until(lambda: can_cache_all_keys(redis_cache), 30)
    assert replica.ask("INFO", "keyspace")["db2"]["keys"] == len(KEYS)


def test_sentinel_failure_is_logged_without_passwords(start_redis, open_cache, caplog):
    server = start_redis()
    url = f"redis+sentinel://:hush@127.0.0.1:{server.port}/results?sentinel_password=mistaken"
    redis_cache, errors = open_cache(url)
    assert errors
    assert redis_cache.get("key0") is None
    assert "AuthenticationError" in caplog.text
    assert "hush" not in caplog.text
    assert "mistaken" not in caplog.text


def test_redis_cache_logs_demotion_and_switches_to_new_primary(replicated_pair, open_cache, caplog):
    primary, replica = replicated_pair
    redis_cache, _ = open_cache(f"redis://:hush@127.0.0.1:{primary.port}")
    assert can_cache_all_keys(redis_cache)
    replica.ask("REPLICAOF", "NO", "ONE")
    primary.ask("REPLICAOF", "127.0.0.1", replica.port)
    wait_until(lambda: can_cache_all_keys(redis_cache), 10)
    assert caplog.text.count("ReadOnlyError") == 1
    assert replica.ask("GET", "p:key0").endswith(redis_cache.get("key0"))


def test_redis_cache_logs_full_server_once_and_serves_reads(
    start_redis, open_cache, caplog, tmp_path_factory
):
    socket = tmp_path_factory.mktemp("s") / "r"
    server = start_redis("--unixsocket", socket)
    open_cache(f"unix://:hush@{socket}")[0].put("old", b"{}")
    server.ask("CONFIG", "SET", "maxmemory", 1)
    redis_cache, errors = open_cache(f"redis://127.0.0.1:{server.port}?password=hush")
    assert not can_cache_all_keys(redis_cache)
    assert redis_cache.get("old") == b"{}"
    assert len(errors) == len(KEYS)
    assert caplog.text.count("Redis refused a command") == 1


def test_redis_cache_logs_wrong_password_at_startup(start_redis, open_cache, caplog):
    server = start_redis()
    redis_cache, _ = open_cache(f"redis://:mistaken@127.0.0.1:{server.port}")
    assert "AuthenticationError" in caplog.text
    assert "mistaken" not in caplog.text
    server.ask("CONFIG", "SET", "requirepass", "mistaken")
    wait_until(lambda: can_cache_all_keys(redis_cache), 10)
