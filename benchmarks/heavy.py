"""Memory, fairness and readiness while one client sends the heaviest legal requests.

    .venv/bin/python benchmarks/heavy.py [--backend embedded] [--interface grpc] [--seconds 4]

Each backend runs with its default settings. One process sends each kind of heavy request in turn,
and then all kinds at once. This one sends small JPEGs, asks /readyz, and follows the memory of all
the server's processes. It exits with 1 if a figure is past its limit or a request fails.
"""

import argparse
import asyncio
import multiprocessing
import statistics
import threading
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from itertools import cycle

import aiohttp
import grpc
import psutil
from PIL import Image

import load
from conceptserve.images.encoding import encode_image
from heavy_requests import REJECTED_STATUSES, HeavyRequests
from inputs import make_largest_files
from processes import Gateway

MAX_ADDED_BYTES, MAX_P99_SECONDS, MAX_PROBE_SECONDS = 1.5e9, 2.0, 0.5
ALL, EVERY_FORMAT = "all at once", "every format"
KINDS = (
    EVERY_FORMAT,
    "64 flat PNGs",
    "64 phone JPEGs",
    "6 MB phone JPEGs",
    "base64 and tensors",
    "47 MB uploads",
    ALL,
)
SMALL_JPEG = encode_image(Image.effect_mandelbrot((640, 480), (-2, -1, 1, 1), 50).convert("RGB"))
FILES = {}


def send_heavy(url, grpc_address, interface, kind, seconds):
    """Send requests of `kind`, retrying rejected ones, and return the count of each status.

    EVERY_FORMAT sends each format once. The other kinds repeat until a timeout.
    """
    counts = Counter()

    async def run_client(requests):
        for send in requests:
            while (status := await send()) in REJECTED_STATUSES:
                counts["refused"] += 1
                await asyncio.sleep(1)  # The value of Retry-After.
            counts[status] += 1

    async def run():
        async with HeavyRequests.connect(FILES, url, grpc_address) as heavy:
            clients = []
            for name, (count, requests) in heavy.get_workloads(interface).items():
                request_iterator = iter(requests) if kind == EVERY_FORMAT else cycle(requests)
                clients += [
                    run_client(request_iterator) for _ in range(count if kind in (name, ALL) else 0)
                ]
            with suppress(TimeoutError):
                timeout = {EVERY_FORMAT: None, ALL: 2 * seconds}.get(kind, seconds)
                await asyncio.wait_for(asyncio.gather(*clients), timeout)

    # gRPC reports cancelled calls to their loop later, so the loop is left open.
    asyncio.new_event_loop().run_until_complete(run())
    return counts


def run_in_new_process(*job):
    """Run `job` in a child whose exit closes every connection before the next measurement."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(*job).result()


def measure_resident_memory(processes):
    """Return the total RSS in bytes, excluding shared file-backed pages, which are reclaimable."""
    total = 0
    for process in processes:
        with suppress(psutil.Error):
            total += (info := process.memory_info()).rss - info.shared
    return total


def measure_peak_memory(server, done):
    peak = 0
    while not done.is_set():
        processes = server.list_process_tree()
        for _ in range(10):
            peak = max(peak, measure_resident_memory(processes))
            time.sleep(0.02)
    return peak


async def monitor_server(server, interface, heavy_future):
    """Await `heavy_future`; return its counts, the JPEG and probe latencies, and peak memory."""
    done = threading.Event()
    connection = load.connect_grpc(server.grpc_address)
    if interface == "rest":
        connection = load.connect_rest(f"{server.url}/v1/explain", b"summary")

    async def measure_latencies(request):
        """Call `request` ten times a second (open loop). A failure has infinite latency."""

        async def measure_request():
            start_time = time.perf_counter()
            try:
                await request()
            except (RuntimeError, aiohttp.ClientError, grpc.RpcError):
                return float("inf")
            return time.perf_counter() - start_time

        calls = []
        while not done.is_set():
            calls.append(asyncio.create_task(measure_request()))
            await asyncio.sleep(0.1)
        return await asyncio.gather(*calls)

    async with connection as send, aiohttp.ClientSession(raise_for_status=True) as http:

        async def probe():
            async with http.get(f"{server.url}/readyz") as response:
                await response.read()

        monitors = asyncio.gather(
            measure_latencies(lambda: send(load.make_unique(SMALL_JPEG))),
            measure_latencies(probe),
            asyncio.to_thread(measure_peak_memory, server, done),
        )
        try:
            counts = await asyncio.wrap_future(heavy_future)
        finally:
            done.set()
        return counts, *await monitors


def measure_interface(server, idle_bytes, interface, sender, args):
    """Print a line for each kind of request, and return whether all are within the limits."""
    all_latencies, passed = [], True
    for kind in args.kind or KINDS:
        job = (
            run_in_new_process,
            send_heavy,
            server.url,
            server.grpc_address,
            interface,
            kind,
            args.seconds,
        )
        counts, latencies, probe_latencies, peak = asyncio.run(
            monitor_server(server, interface, sender.submit(*job))
        )
        print(
            f"  {kind:19} memory +{(peak - idle_bytes) / 1e6:4.0f} MB, "
            f"slowest JPEG {max(latencies):.2f} s, "
            f"slowest /readyz {max(probe_latencies):.2f} s, heavy: {dict(counts)}",
            flush=True,
        )
        all_latencies += latencies
        passed &= peak - idle_bytes <= MAX_ADDED_BYTES and max(probe_latencies) <= MAX_PROBE_SECONDS
        passed &= counts.keys() <= {"200", "refused"}
    p99 = statistics.quantiles(all_latencies, n=100, method="inclusive")[-1]
    print(
        f"  {len(all_latencies)} small JPEGs: "
        f"median {statistics.median(all_latencies):.2f} s, p99 {p99:.2f} s"
    )
    return passed and p99 < MAX_P99_SECONDS and max(all_latencies) < float("inf")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", action="append", choices=("embedded", "torchserve"))
    parser.add_argument("--interface", action="append", choices=("rest", "grpc"))
    parser.add_argument("--kind", action="append", choices=KINDS)
    parser.add_argument("--seconds", type=float, default=4, help="for each kind of request")
    args = parser.parse_args()
    FILES.update(make_largest_files())
    passed = True
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as sender:
        sender.submit(int).result()  # Fork before gRPC starts any threads.
        for backend in args.backend or ("embedded", "torchserve"):
            with Gateway("--backend", backend, "--log-level", "warning") as server:
                time.sleep(6)  # Until the server has released the memory that loading used.
                idle_bytes = measure_resident_memory(server.list_process_tree())
                for interface in args.interface or ("rest", "grpc"):
                    print(f"{backend}, {interface}; {idle_bytes / 1e6:.0f} MB when idle")
                    passed &= measure_interface(server, idle_bytes, interface, sender, args)
                passed &= "Traceback" not in server.output
                print(*[line for line in server.output.splitlines() if '"level"' in line][-9:])
    raise SystemExit(int(not passed))


if __name__ == "__main__":
    main()
