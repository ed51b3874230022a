"""The server's other figures, each beside its baseline in one run.

.venv/bin/python benchmarks/service.py FOLDER_OF_JPEGS

The ONNX Runtime baseline runs where `onnx` and `onnxruntime` are installed.
"""

import argparse
import statistics
import subprocess
import tempfile
import time
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path

import httpx

import load
from conceptserve.bundle.storage import open_bundle
from inputs import read_images, resize_to_12_megapixels
from processes import BIN, Gateway
from stock import CLIENTS, build_stock_archive, start_stock_server


def print_row(title, value, baseline, unit):
    print(
        f"| {title} | {value:.3g} {unit} | {baseline:.3g} {unit} | {value / baseline:.3g}× |",
        flush=True,
    )


def measure_command(*command):
    start_time = time.perf_counter()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start_time


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--seconds", type=float, default=8)
    parser.add_argument("--stock", type=int, nargs=2, default=(2, 8), help="Workers and batch.")
    args = parser.parse_args()
    images, seconds = read_images(args.photos), args.seconds
    large_images = [resize_to_12_megapixels(image) for image in images[:8]]

    def measure_rate(url, payloads=images, expected_bytes=b":", **load_settings):
        return load.measure_throughput(
            load.connect_rest(url, expected_bytes), payloads, CLIENTS, seconds, **load_settings
        ).per_second

    help_seconds = [measure_command(BIN / "conceptserve", "--help") for _ in range(9)]
    print(f"`--help` takes {statistics.median(help_seconds):.2f} s.\n")
    print("| Measure | Ours | Baseline | Ratio |\n|---|---|---|---|")
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        archive = build_stock_archive(open_bundle(), directory / "torch")
        Gateway().stop()  # Warm the disk caches.
        start_time = time.perf_counter()
        url = stack.enter_context(Gateway()).url + "/v1/explain"
        startup_seconds, start_time = time.perf_counter() - start_time, time.perf_counter()
        stock_server = stack.enter_context(start_stock_server(archive, images[0], *args.stock))
        print_row(
            "Start to ready, against stock", startup_seconds, time.perf_counter() - start_time, "s"
        )

        miss_rate = statistics.mean(
            measure_rate(url, expected_bytes=b'"unexplained"') for _ in range(2)
        )
        print_row(
            "Cache hits against misses",
            hit_rate := measure_rate(url, vary=bytes),
            miss_rate,
            "a second",
        )
        with Gateway("--processes", 2) as multiprocess_server:
            multiprocess_rate = measure_rate(f"{multiprocess_server.url}/v1/explain")
            print_row(
                "`--processes 2` against one process", multiprocess_rate, miss_rate, "a second"
            )
            # Warm each process's cache.
            measure_rate(f"{multiprocess_server.url}/v1/explain", vary=bytes)
            print_row(
                "The same for cache hits",
                measure_rate(f"{multiprocess_server.url}/v1/explain", vary=bytes),
                hit_rate,
                "a second",
            )
        median, p99 = load.measure_open_loop(
            load.connect_rest(url, b":"), images, 0.7 * miss_rate, 4 * seconds
        )
        print_row("99th percentile against the median, at 70% of capacity", p99, median, "ms")
        measure_rate(stock_server.url)
        stock_rate = measure_rate(stock_server.url, large_images)
        print_row(
            "12-megapixel JPEGs against stock",
            measure_rate(url, large_images),
            stock_rate,
            "a second",
        )
        with Gateway("--decoding", "exact") as exact:
            exact_rate = measure_rate(f"{exact.url}/v1/explain", large_images)
            print_row("The same with `--decoding exact`", exact_rate, stock_rate, "a second")
        if find_spec("onnxruntime"):
            with start_stock_server(
                build_stock_archive(open_bundle(), directory / "onnx", onnx=True),
                images[0],
                *args.stock,
            ) as onnx:
                measure_rate(onnx.url)
                print_row(
                    "Against TorchServe with ONNX Runtime",
                    measure_rate(url),
                    measure_rate(onnx.url),
                    "a second",
                )

        # Time one request, and assume that throughput scales linearly with the worker count.
        explanations, workers = (
            stock_server.url.replace("predictions", "explanations"),
            args.stock[0],
        )
        start_time = time.perf_counter()
        httpx.post(explanations, content=images[0], timeout=300).raise_for_status()
        print_row(
            "Against TorchServe's Captum explanations",
            miss_rate,
            workers / (time.perf_counter() - start_time),
            "a second",
        )


if __name__ == "__main__":
    main()
