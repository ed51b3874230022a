"""Two replicas sharing Redis, under mixed REST and gRPC load, with faults injected in turn.

    .venv/bin/python benchmarks/soak.py FOLDER_OF_JPEGS [--minutes 30]

One replica runs each backend, and each also gets the heaviest legal requests of every kind. It
exits with 1 if an answer belongs to another image, a request is lost, or a replica's memory is not
flat over the last two thirds of the run.
"""

import argparse
import asyncio
import json
import random
import signal
import time
from collections import Counter
from contextlib import suppress
from itertools import combinations, cycle
from pathlib import Path
from statistics import median
from urllib.parse import urlsplit

import aiohttp
import grpc
import psutil
import redis

from conceptserve import Explainer
from conceptserve.images.files import find_files
from conceptserve.v1 import explain_pb2, explain_pb2_grpc
from heavy_requests import REJECTED_STATUSES, HeavyRequests
from inputs import make_largest_files
from load import make_unique
from processes import Gateway, Redis

CLIENTS, OVERLOAD_REQUESTS, TIMEOUT = 12, 240, 60
RETRYABLE = {*REJECTED_STATUSES, "no connection"}
BACKENDS = "embedded", "torchserve"
COMPONENTS = "gateway", "decoders", "TorchServe"
HEAVY_TIMEOUT, HEAVY_PAUSE, IDLE_SECONDS, SAMPLE_INTERVAL = 12, 2, 7, 60
# Memory growth fails the run only if it exceeds both limits.
MAX_GROWTH_RATIO, MAX_GROWTH_MB = 0.01, 10


class Soak:
    def __init__(self, directory):
        self.photos = [file.read_bytes() for file in find_files(directory)]
        results = Explainer.load(precision="float32").explain(self.photos, explain=False)
        self.logits = [result.predictions[0].logit for result in results]
        self.heavy_files, self.store = make_largest_files(), Redis()
        self.active_requests, self.unpaused = 0, asyncio.Event()
        self.unpaused.set()
        self.replicas = [self.start(backend) for backend in BACKENDS]
        self.counts, self.memory, self.random = Counter(), [], random.Random(0)

    def start(self, backend):
        settings = f"--backend {backend} --redis {self.store.url} --threads 1 --queue-size 24"
        return Gateway(*settings.split(), "--precision", "float32", "--log-level", "warning")

    async def send(self, image):
        """Send `image` to a random replica, and return the status and the top logit."""
        replica = self.random.choice(self.replicas)
        try:
            if self.random.random() < 0.5:
                async with self.http.post(f"{replica.url}/v1/explain", data=image) as response:
                    body = json.loads(await response.read())
                return str(response.status), response.ok and body["predictions"][0]["logit"]
            async with grpc.aio.insecure_channel(replica.grpc_address) as channel:
                stub = explain_pb2_grpc.ExplainServiceStub(channel)
                grpc_response = await stub.Explain(explain_pb2.ExplainRequest(image=image))
            return "200", grpc_response.predictions[0].logit
        except grpc.aio.AioRpcError as error:
            return error.code().name, None
        except aiohttp.ClientConnectorError:
            return "no connection", None
        except aiohttp.ClientError as error:
            return type(error).__name__, None

    async def request(self, retry=True):
        index, random_value = self.random.randrange(len(self.photos)), self.random.random()
        original = self.photos[index]
        image = (
            original[:2000]
            if random_value < 0.05
            else original
            if random_value < 0.35
            else make_unique(original)
        )
        try:
            async with asyncio.timeout(TIMEOUT):
                while (outcome := await self.send(image))[0] in RETRYABLE:
                    self.counts[f"refused: {outcome[0]}"] += 1
                    if not retry:
                        return
                    await asyncio.sleep(0.2)
        except TimeoutError:
            outcome = "no answer", None
        if random_value < 0.05 and outcome[0] in ("400", "INVALID_ARGUMENT"):
            self.counts["bad images refused"] += 1
        elif outcome[0] != "200":
            self.counts[f"LOST: {outcome[0]}"] += 1
        else:
            is_correct = random_value >= 0.05 and abs(outcome[1] - self.logits[index]) < 0.001
            self.counts["answered" if is_correct else "WRONG"] += 1

    async def repeat_until(self, deadline, request):
        while time.monotonic() < deadline:
            await self.unpaused.wait()
            self.active_requests += 1
            await request()
            self.active_requests -= 1

    async def run_heavy_client(self, replica, deadline):
        """Cycle through the heavy requests, canceling each after HEAVY_TIMEOUT seconds."""
        async with HeavyRequests.connect(
            self.heavy_files, replica.url, replica.grpc_address
        ) as heavy:
            workloads = [
                *heavy.get_workloads("rest").values(),
                *heavy.get_workloads("grpc").values(),
            ]
            sends = [send for _, requests in workloads for send in requests]
            self.random.shuffle(sends)
            send_iterator = cycle(sends)

            async def send_request():
                try:
                    status = await asyncio.wait_for(next(send_iterator)(), HEAVY_TIMEOUT)
                except TimeoutError:
                    status = "left by its caller"
                except aiohttp.ClientError as error:
                    status = type(error).__name__
                expected = status in ("200", "left by its caller", *REJECTED_STATUSES)
                self.counts[f"{'heavy' if expected else 'LOST, heavy'}: {status}"] += 1
                await asyncio.sleep(HEAVY_PAUSE)

            await self.repeat_until(deadline, send_request)

    async def measure_memory(self, minute):
        """Sample memory with the clients paused, so that only retained memory is counted."""
        self.unpaused.clear()
        while self.active_requests:  # noqa: ASYNC110
            await asyncio.sleep(0.1)
        await asyncio.sleep(IDLE_SECONDS)
        sizes = [size for replica in self.replicas for size in measure_component_memory(replica)]
        self.memory.append((minute, sizes))
        print(f"minute {minute:4.1f}:", *(f"{size:7.1f}" for size in sizes), flush=True)
        self.unpaused.set()

    async def inject_overload(self):
        await asyncio.gather(*(self.request(retry=False) for _ in range(OVERLOAD_REQUESTS)))

    async def inject_impatient_and_slow_clients(self):
        for replica in self.replicas * 20:
            _, writer = await asyncio.open_connection("127.0.0.1", urlsplit(replica.url).port)
            writer.write(
                b"POST /v1/explain HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9999\r\n\r\n"
            )
            with suppress(TimeoutError):
                await asyncio.wait_for(self.send(make_unique(self.photos[0])), 0.05)
            asyncio.get_running_loop().call_later(5, writer.close)

    async def inject_redis_stopped(self):
        self.store.stop()
        await asyncio.sleep(5)
        self.store = await asyncio.to_thread(Redis, port=self.store.port)

    async def inject_redis_hung(self):
        self.store.process.send_signal(signal.SIGSTOP)
        await asyncio.sleep(5)
        self.store.process.send_signal(signal.SIGCONT)

    async def inject_redis_full(self):
        for limit in (1, 0):
            redis.Redis.from_url(self.store.url).config_set("maxmemory", limit)
            await asyncio.sleep(3)

    async def kill(self, name):
        for process in self.replicas[1].list_process_tree():
            if name in " ".join(process.cmdline()) and process.name() != "sh":
                process.kill()
        await asyncio.sleep(20)

    async def inject_worker_killed(self):
        await self.kill("model_service_worker")

    async def inject_jvm_killed(self):
        await self.kill("ModelServer")

    async def run(self, seconds):
        start_time = last_sample_time = time.monotonic()
        deadline = start_time + seconds
        connector = aiohttp.TCPConnector(limit=0, force_close=True)
        async with aiohttp.ClientSession(connector=connector) as self.http:
            clients = asyncio.gather(
                *(self.repeat_until(deadline, self.request) for _ in range(CLIENTS))
            )
            # Restart first, so that all memory samples come from the same processes.
            for index, backend in enumerate(BACKENDS):
                await asyncio.sleep(3)
                await asyncio.to_thread(self.replicas[index].stop)
                self.counts[f"SIGTERM, exit {self.replicas[index].process.returncode}"] += 1
                self.replicas[index] = await asyncio.to_thread(self.start, backend)
            heavy = asyncio.gather(
                *(self.run_heavy_client(replica, deadline) for replica in self.replicas)
            )
            print(f"MB of each replica's {', '.join(COMPONENTS)}")
            faults = "overload impatient_and_slow_clients redis_stopped redis_hung redis_full"
            for fault in cycle([*faults.split(), "worker_killed", "jvm_killed"]):
                if time.monotonic() > deadline - 25:
                    break
                await getattr(self, f"inject_{fault}")()
                self.counts[f"fault: {fault}"] += 1
                await asyncio.sleep(4)
                if time.monotonic() > last_sample_time + SAMPLE_INTERVAL:
                    await self.measure_memory((time.monotonic() - start_time) / 60)
                    last_sample_time = time.monotonic()
            await asyncio.gather(clients, heavy)


def measure_component_memory(replica):
    """Return the RSS of each of COMPONENTS, in MB."""
    sizes, (gateway, *children) = [0, 0, 0], replica.list_process_tree()
    for process in (gateway, *children):
        with suppress(psutil.Error):
            component = (
                0 if process is gateway else 1 if "process_pool" in str(process.cmdline()) else 2
            )
            sizes[component] += process.memory_info().rss / 2**20
    return sizes


def has_memory_growth(minutes, sizes):
    """Return whether the Theil-Sen trend over the run's last two thirds exceeds both limits."""
    samples = [pair for pair in zip(minutes, sizes, strict=True) if pair[0] >= minutes[-1] / 3]
    if len(samples) < 3:
        raise SystemExit("The run was too short to follow its memory.")
    minutes, sizes = zip(*samples, strict=True)
    # Use medians, since a sample may be taken during process startup.
    slopes = [(b[1] - a[1]) / (b[0] - a[0]) for a, b in combinations(samples, 2)]
    growth, median_size = median(slopes) * (minutes[-1] - minutes[0]), median(sizes)
    print(
        f"{median_size:.0f} MB, {growth:+.1f} MB from minute {minutes[0]:.0f} to {minutes[-1]:.0f}"
    )
    return growth > max(MAX_GROWTH_RATIO * median_size, MAX_GROWTH_MB)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--minutes", type=float, default=30)
    args = parser.parse_args()
    soak = Soak(args.photos)
    try:
        asyncio.run(soak.run(60 * args.minutes))
    finally:
        for process in (*soak.replicas, soak.store):
            process.stop()
    for name, count in sorted(soak.counts.items()):
        print(f"{count:7} {name}")
    has_growth, minutes = False, [minute for minute, _ in soak.memory]
    for index, backend in enumerate(BACKENDS):
        # Decoders and TorchServe are killed throughout the run, so only the gateway is checked.
        print(f"{backend} gateway: ", end="")
        has_growth |= has_memory_growth(
            minutes, [sizes[index * len(COMPONENTS)] for _, sizes in soak.memory]
        )
    has_failures = any(name.startswith(("LOST", "WRONG")) for name in soak.counts)
    raise SystemExit(int(has_failures or has_growth or soak.counts["SIGTERM, exit 0"] != 2))


if __name__ == "__main__":
    main()
