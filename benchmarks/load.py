"""Load generators for REST and gRPC."""

import asyncio
import random
import statistics
import time
import uuid
from contextlib import asynccontextmanager
from dataclasses import dataclass
from itertools import cycle, islice

import aiohttp
import grpc

from conceptserve.serving.backends.jvm import TorchServeClient
from conceptserve.v1 import explain_pb2, explain_pb2_grpc


@dataclass(frozen=True)
class Throughput:
    per_second: float
    median_ms: float


def make_unique(image):
    """Append a random trailer to `image`, which changes its cache key but not its pixels."""
    # HEIF and AVIF require the trailer to be a valid `free` box.
    return image + b"\0\0\0\x29free" + uuid.uuid4().hex.encode() + b"\n"


@asynccontextmanager
async def connect_rest(url, expected_bytes):
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:

        async def send(image):
            async with session.post(url, data=image) as response:
                body = await response.read()
            if response.status != 200 or expected_bytes not in body:
                raise RuntimeError(f"{response.status}: {body[:300]}")

        yield send


@asynccontextmanager
async def connect_grpc(address):
    async with grpc.aio.insecure_channel(address) as channel:
        stub = explain_pb2_grpc.ExplainServiceStub(channel)

        async def send(image):
            if not (await stub.Explain(explain_pb2.ExplainRequest(image=image))).summary:
                raise RuntimeError("an answer without an explanation")

        yield send


@asynccontextmanager
async def connect_stock_grpc(port):
    predictions = TorchServeClient(port, "model")
    yield lambda image: predictions(data=image)
    await predictions.close()


def measure_throughput(connection, images, clients, seconds, vary=make_unique):
    """Measure closed-loop throughput for `seconds`, after a warm-up of `seconds / 5`."""

    async def run():
        image_iterator, latencies, response_times = cycle(images), [], []
        window_start = time.perf_counter() + seconds / 5
        window_end = window_start + seconds

        async def run_client(send):
            while (sent_at := time.perf_counter()) < window_end:
                await send(vary(next(image_iterator)))
                if window_start <= (received_at := time.perf_counter()) < window_end:
                    latencies.append(received_at - sent_at)
                    response_times.append(received_at)

        async with connection as send:
            await asyncio.gather(*(run_client(send) for _ in range(clients)))
        # Responses arrive in batches, so a count over the window would be quantized by batch size.
        rate = statistics.linear_regression(response_times, range(len(response_times))).slope
        return Throughput(rate, 1000 * statistics.median(latencies))

    return asyncio.run(run())


def measure_open_loop(connection, images, request_rate, seconds):
    """Return the median and p99 latency in ms, under Poisson arrivals at `request_rate`."""

    async def run():
        rng, arrival_time = random.Random(0), time.perf_counter()

        async def measure_request(send, image, start_time):
            await send(make_unique(image))
            return 1000 * (time.perf_counter() - start_time)

        async with connection as send:
            calls = []
            for image in islice(cycle(images), round(request_rate * seconds)):
                arrival_time += rng.expovariate(request_rate)
                await asyncio.sleep(arrival_time - time.perf_counter())
                calls.append(asyncio.create_task(measure_request(send, image, arrival_time)))
            latencies = await asyncio.gather(*calls)
        return statistics.median(latencies), statistics.quantiles(latencies, n=100)[-1]

    return asyncio.run(run())
