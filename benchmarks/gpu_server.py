"""Checks the real server on a GPU against the CPU, and times it, its stages and a bake.

PYTHONPATH=service python benchmarks/gpu_server.py [JPEGS] [--model WEIGHTS] [--device cpu]

It runs from the source tree on Python 3.12, which stock CUDA images have, as well as on 3.14.
It never uses the network, so models must be given as files or be in the Hugging Face cache. It
uses neither Redis nor OpenVINO. It exits with 1 if any answer is wrong or missing, or if a part
cannot run. `stock` and `torchserve` need Java and the dev extra's TorchServe packages.
"""

import argparse
import io
import json
import os
import re
import shutil
import sys
import tempfile
from contextlib import contextmanager
from functools import partial
from importlib.resources import files
from importlib.util import find_spec
from itertools import cycle, islice
from pathlib import Path

import httpx
from PIL import Image

import load
from conceptserve.engines import hardware
from conceptserve.images.encoding import encode_image
from gpu_clients import connect_with_check, fetch_results, get_connectors, measure_throughput
from inputs import read_images
from processes import Gateway

# A path, because the name "default" resolves only when the package is installed.
DEFAULT_BUNDLE = Path(__file__).resolve().parents[1] / "artifacts" / "default"
PARTS = ("stock", "embedded", "torchserve", "stages", "bake")
TITLES = "Server | Interface | Mode | A second | Against stock | Median | Batch"


def make_default_images(count):
    """Return `count` distinct 640×480 JPEGs, cropped from scikit-image's sample images."""
    names = "chelsea.png", "coffee.png", "astronaut.png", "rocket.jpg", "motorcycle_left.png"
    images = []
    for index, name in enumerate(islice(cycle(names), count)):
        image = Image.open(io.BytesIO((files("skimage") / "data" / name).read_bytes()))
        crop_fraction = 0.4 * index / count
        box = crop_fraction * image.width, 0, image.width, (1 - crop_fraction) * image.height
        images.append(
            encode_image(image.convert("RGB").resize((640, 480), box=box), "JPEG", quality=92)
        )
    return images


@contextmanager
def start_server(args, *flags):
    """Yield a server that must exit with 0. Print its warnings, such as CUDA graph failures."""
    flags += "--device", args.device, "--engine", "torch", "--queue-size", 4096
    flags += ("--model", args.model) * bool(args.model)
    command = sys.executable, "-m", "conceptserve", "serve", args.bundle
    with Gateway(*flags, command=command) as server:
        server.processes = httpx.get(f"{server.url}/metrics").text.count("\nconceptserve_ready")
        try:
            yield server
            server.process.terminate()
            if status := server.process.wait(90):
                raise SystemExit(f"The server ended with {status}.")
        finally:
            for line in re.findall(r'^.*"level": "(?:warning|error)".*$', server.output, re.M)[:20]:
                print("The server logged:", json.loads(line)["message"], file=sys.stderr)


def print_row(server, interface, mode, throughput, stock_rate, batch_size):
    ratio = f"{throughput.per_second / stock_rate:.2f}×" if stock_rate else ""
    timing = f"{throughput.per_second:,.0f} | {ratio} | {throughput.median_ms:.0f} ms"
    print(f"| {server} | {interface} | {mode} | {timing} | {batch_size:.1f} |", flush=True)


def measure_stock(args, images):
    """Print stock TorchServe's bare rate at each of `args.stock`, and return the highest."""
    from conceptserve.bundle.storage import open_bundle
    from stock import build_stock_archive, start_stock_server

    rates, bundle = [], open_bundle(args.bundle)
    with tempfile.TemporaryDirectory() as directory:
        archive = build_stock_archive(bundle, Path(directory, "stock"), weights=args.model)
        for workers, batch_size in args.stock:
            with start_stock_server(archive, images[0], workers, batch_size) as server:
                connect = partial(load.connect_rest, server.url, b":")
                run = partial(measure_throughput, connect, images, args, 2 * workers * batch_size)
                run()  # The server responds as soon as its first worker has started.
                throughput = run()
            print_row(f"stock, {workers} workers", "REST", "bare", throughput, None, batch_size)
            rates.append(throughput.per_second)
    return max(rates)


def verify_and_measure(backend, server, images, expected, args, stock_rate):
    counters = "conceptserve_batch_size_sum", "conceptserve_batch_size_count"
    title = f"{backend}, {server.processes} processes"
    # With TorchServe, one process feeds a worker for every few cores.
    worker_count = server.processes if backend == "embedded" else hardware.count_cpus() // 3
    clients = args.clients * max(1, worker_count)
    for name, connect in get_connectors(server).items():
        actual = fetch_results(connect, images)
        # Near ties are recomputed in exact mode, so a faster mode must preserve every top class.
        if [r.target.index for r in actual] != [r.target.index for r in expected]:
            raise SystemExit(f"Over {name}, some top classes differ from the CPU's.")
        before = [server.metric(counter) for counter in counters]
        logits = {image: r.predictions[0].logit for image, r in zip(images, actual, strict=True)}
        checked = partial(connect_with_check, connect, logits)
        throughput = measure_throughput(checked, images, args, clients)
        image_count, batch_count = (
            server.metric(c) - b for c, b in zip(counters, before, strict=True)
        )
        mode = f"{actual[0].model.precision}, {actual[0].model.decoding}"
        print_row(title, name, mode, throughput, stock_rate, image_count / batch_count)
    for index in range(server.processes if server.processes > 1 else 0):
        if not server.metric("conceptserve_images_total", process=str(index)):
            raise SystemExit(f"Process {index} answered nothing.")


def measure_servers(args, images):
    from conceptserve import Explainer
    from gpu import check_results

    settings = {"device": "cpu", "engine": "torch", "precision": "float32"}
    expected = list(Explainer.load(args.bundle, model=args.model, **settings).stream(images))
    backends = [backend for backend in ("embedded", "torchserve") if backend in args.parts]
    for backend in backends:
        with start_server(args, "--backend", backend, "--precision", "float32") as server:
            for interface, connect in get_connectors(server).items():
                title = f"{backend}, float32 over {interface}"
                check_results(expected, fetch_results(connect, images), title)
    print(f"\n| {TITLES} |\n{'|---' * 7}|")
    stock_rate = measure_stock(args, images) if "stock" in args.parts else None
    for backend in backends:
        for count in args.processes if backend == "embedded" else [0]:
            flags = ("--processes", count) * bool(count)
            with start_server(args, "--backend", backend, *flags) as server:
                verify_and_measure(backend, server, images, expected, args, stock_rate)


def measure_cache_hits(args, images):
    """Return the REST rate without the model: that of the gateway and the load generators."""
    with start_server(args) as server:
        connect, clients = get_connectors(server)["REST"], args.clients * server.processes
        measure_throughput(connect, images, args, clients)  # Each process has its own cache.
        return measure_throughput(connect, images, args, clients).per_second


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, nargs="?", help="default: crops of five photos")
    parser.add_argument("--bundle", default=str(DEFAULT_BUNDLE))
    parser.add_argument("--model", type=os.path.abspath, help="the bundle's weights, as a file")
    parser.add_argument("--labeller", help="the labeller's directory, for the bake")
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument(
        "--processes", type=int, nargs="+", default=[0, 1], help="0 is the server's default"
    )
    parser.add_argument(
        "--stock",
        type=int,
        nargs=2,
        metavar=("WORKERS", "BATCH"),
        action="append",
        help="repeatable",
    )
    parser.add_argument("--count", type=int, default=64, help="how many of the photos to use")
    parser.add_argument("--seconds", type=float, default=15, help="for each row")
    parser.add_argument("--clients", type=int, help="for each process: 128, or 8 on a CPU")
    parser.add_argument("--loaders", type=int, default=max(1, hardware.count_cpus() // 5))
    args = parser.parse_args()
    cores, is_cpu = hardware.count_cpus(), args.device == "cpu"
    args.clients = args.clients or (8 if is_cpu else 128)
    # The stock handler decodes on the CPU, so it needs a worker for nearly every core.
    args.stock = args.stock or [(cores, 8), (max(1, cores - args.loaders), 32)]
    has_torchserve = shutil.which("java") and find_spec("ts") and find_spec("model_archiver")
    if {"stock", "torchserve"} & {*args.parts} and not has_torchserve:
        parser.error("Install Java, torchserve and torch-model-archiver, or name other --parts.")
    return args


def main():
    args = parse_arguments()
    os.environ |= {"HF_HUB_OFFLINE": "1", "no_proxy": "127.0.0.1"}
    if args.device == "cpu":  # Stock TorchServe takes any GPU that it finds.
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    # Imported lazily, so that the load generator processes do not import torch.
    import torch

    import gpu_stages

    if args.device != "cpu" and not hardware.count_gpus():
        raise SystemExit(f"There is no GPU. {hardware.describe_missing_gpu()} Try --device cpu.")
    name = "No GPU" if args.device == "cpu" else torch.cuda.get_device_name(args.device)
    print(f"{name}, {hardware.count_cpus()} cores, torch {torch.__version__}")
    count = args.count
    images = read_images(args.photos)[:count] if args.photos else make_default_images(count)
    if {"stock", "embedded", "torchserve"} & {*args.parts}:
        measure_servers(args, images)
    if "stages" in args.parts:
        rates = gpu_stages.measure_stage_rates(args, images)
        rates["The server, on cache hits"] = measure_cache_hits(args, images)
        print("\n| Stage | Images a second |\n|---|---|")
        for stage, rate in rates.items():
            print(f"| {stage} | {rate:,.0f} |", flush=True)
    if "bake" in args.parts:
        gpu_stages.measure_bake(args, images)


if __name__ == "__main__":
    main()
