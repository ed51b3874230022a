"""REST and gRPC clients that load a server from several processes, and check its responses."""

import asyncio
import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from itertools import cycle

import aiohttp
import grpc
from google.protobuf.json_format import MessageToDict

import load
from conceptserve import Result
from conceptserve.v1 import explain_pb2, explain_pb2_grpc

# The kernel assigns each connection to one process, so several are needed to reach every process.
CHANNEL_COUNT = 16
# At 16-bit precision, a logit varies slightly with the batch size.
LOGIT_TOLERANCE = 0.1


@asynccontextmanager
async def connect_rest(url):
    """Yield a function that maps an image to its top logit and a lazy parser of its `Result`."""
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:

        async def explain(image):
            async with session.post(f"{url}/v1/explain", data=image) as response:
                body = await response.read()
            if response.status != 200 or b'"not_explained":null' not in body:
                raise RuntimeError(f"{response.status}: {body[:300]}")
            logit = float(re.search(rb'"logit":([^,}]+)', body)[1])
            return logit, partial(Result.model_validate_json, body)

        yield explain


@asynccontextmanager
async def connect_grpc(address):
    """Yield the gRPC equivalent of the function that `connect_rest` yields."""
    channel_options = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]
    async with AsyncExitStack() as stack:
        channels = [
            grpc.aio.insecure_channel(address, channel_options) for _ in range(CHANNEL_COUNT)
        ]
        open_channels = [await stack.enter_async_context(channel) for channel in channels]
        stubs = cycle([explain_pb2_grpc.ExplainServiceStub(channel) for channel in open_channels])

        async def explain(image):
            try:
                response = await next(stubs).Explain(explain_pb2.ExplainRequest(image=image))
            except grpc.aio.AioRpcError as error:  # AioRpcError cannot be pickled.
                raise RuntimeError(f"{error.code()}: {error.details()}") from None
            if not response.summary:
                raise RuntimeError("an answer without an explanation")
            return response.predictions[0].logit, partial(convert_to_result, response)

        yield explain


def convert_to_result(message):
    options = {"preserving_proto_field_name": True, "always_print_fields_with_no_presence": True}
    return Result.model_validate(MessageToDict(message, **options))


def get_connectors(server):
    return {
        "REST": partial(connect_rest, server.url),
        "gRPC": partial(connect_grpc, server.grpc_address),
    }


def fetch_results(connect, images):
    """Send all `images` concurrently, so that they share batches and reach every process."""

    async def run():
        async with connect() as explain:
            responses = await asyncio.gather(
                *(explain(load.make_unique(image)) for image in images)
            )
        return [parse_result() for _, parse_result in responses]

    return asyncio.run(run())


@asynccontextmanager
async def connect_with_check(connect, logits):
    """Yield a function that sends an uncached image, and checks it against `logits[image]`."""
    async with connect() as explain:

        async def send(image):
            logit, _ = await explain(load.make_unique(image))
            if abs(logit - logits[image]) > LOGIT_TOLERANCE:
                raise RuntimeError(f"an image got the logit {logit}, and not {logits[image]}")

        yield send


def run_load_generator(connect, images, clients, seconds, barrier):
    barrier.wait(120)
    return load.measure_throughput(connect(), images, clients, seconds, vary=bytes)


def measure_throughput(connect, images, args, clients):
    """Send `images`, unchanged, from `args.loaders` processes."""
    spawn, process_count = multiprocessing.get_context("spawn"), args.loaders
    with spawn.Manager() as manager, ProcessPoolExecutor(process_count, spawn) as pool:
        job_args = connect, images, max(1, clients // process_count), args.seconds
        barrier = manager.Barrier(process_count)
        futures = [
            pool.submit(run_load_generator, *job_args, barrier) for _ in range(process_count)
        ]
        throughputs = [future.result() for future in futures]
    return load.Throughput(
        sum(s.per_second for s in throughputs), max(s.median_ms for s in throughputs)
    )
