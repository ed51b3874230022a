"""Explained responses a second against other servers' bare predictions, in one run.

.venv/bin/python benchmarks/throughput.py FOLDER_OF_JPEGS
"""

import argparse
import statistics
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import load
from conceptserve.bundle.storage import open_bundle
from conceptserve.engines import hardware
from inputs import read_images
from processes import Gateway
from stock import CLIENTS, build_stock_archive, list_candidate_settings, start_stock_server

BASELINES = ("stock", "peer")
SERVER_FLAGS = {
    "embedded": ("--backend", "embedded"),
    "torchserve": ("--backend", "torchserve"),
    "torch-engine": ("--engine", "torch"),
}
SERVERS = (*BASELINES, *SERVER_FLAGS)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--bundle", default="default")
    parser.add_argument("--onnx", type=Path, help="The bundle's ONNX file, for the baselines.")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--seconds", type=float, default=10, help="Allow 200 answers or more.")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--servers", nargs="+", choices=SERVERS, default=SERVERS)
    parser.add_argument("--other", type=Path, help="Another install's command, to run as well.")
    parser.add_argument("--rest-only", action="store_true")
    repeatable = "Given several times, or not at all, the fastest is found first."
    for name, fields in (("--stock", "WORKERS BATCH"), ("--peer", "WORKERS STREAMS BATCH WAIT_MS")):
        names = tuple(fields.split())
        parser.add_argument(
            name, type=int, nargs=len(names), metavar=names, action="append", help=repeatable
        )
    return parser.parse_args()


def find_fastest_settings(name, start, choices, images, seconds):
    """Return the element of `choices` that gives baseline `name` the highest throughput."""
    rates = {}
    for settings in choices if len(choices) > 1 else ():
        with start(settings) as server:
            load.measure_throughput(
                load.connect_rest(server.url, b":"), images, CLIENTS, max(3, seconds / 3)
            )
            throughput = load.measure_throughput(
                load.connect_rest(server.url, b":"), images, CLIENTS, seconds
            )
        rates[settings] = throughput.per_second
        print(f"{name} at {settings}: {throughput.per_second:.1f}/s", flush=True)
    best = max(rates, key=rates.get, default=choices[0])
    print(f"{name} runs at {best}", flush=True)
    return best


def prepare_baseline(name, args, images, directory):
    """Return a function that starts baseline `name` with its fastest settings."""
    bundle = open_bundle(args.bundle)
    if name == "stock":
        archive = build_stock_archive(bundle, directory / name, args.onnx)
        choices = [tuple(values) for values in args.stock or list_candidate_settings()]

        def start(settings):
            return start_stock_server(archive, images[0], *settings)
    else:
        import peer

        start = partial(
            peer.Peer, peer.export_model(bundle, directory / name, args.onnx), images[0]
        )
        choices = [
            peer.PeerSettings(*values) for values in args.peer or peer.list_candidate_settings()
        ]
    return partial(start, find_fastest_settings(name, start, choices, images, args.seconds))


def get_connectors(name, server):
    """Map each interface of `server` to a function that connects to it."""
    if name in BASELINES:
        rest = {"REST": lambda: load.connect_rest(server.url, b":")}
        return (
            rest
            if name == "peer"
            else rest | {"gRPC": lambda: load.connect_stock_grpc(server.grpc_port)}
        )
    return {
        "REST": lambda: load.connect_rest(f"{server.url}/v1/explain", b'"unexplained"'),
        "gRPC": lambda: load.connect_grpc(server.grpc_address),
    }


def main():
    args = parse_arguments()
    images = read_images(args.photos)

    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        start_gateway = partial(Gateway, args.bundle, "--precision", args.precision)
        launchers = {
            name: prepare_baseline(name, args, images, directory)
            if name in BASELINES
            else partial(start_gateway, *SERVER_FLAGS[name])
            for name in args.servers
        }
        if args.other:
            launchers["other"] = partial(start_gateway, command=(args.other, "serve"))
        servers = {name: stack.enter_context(start()) for name, start in launchers.items()}
        routes = {
            (name, interface): connect
            for name, server in servers.items()
            for interface, connect in get_connectors(name, server).items()
            if interface == "REST" or not args.rest_only
        }
        # Interleave the routes, so that background load affects all equally.
        rates = {route: [] for route in routes}
        for _ in range(args.rounds):
            for route, connect in routes.items():
                throughput = load.measure_throughput(connect(), images, CLIENTS, args.seconds)
                rates[route].append(throughput.per_second)

        for route, samples in rates.items():
            print(*route, *(f"{rate:.2f}" for rate in samples))
        medians = {route: statistics.median(samples) for route, samples in rates.items()}
        titles = "Answers a second | Against stock | Against the peer | Lone request | Memory"
        print(f"\n{len(images)} photos, {hardware.count_cpus()} cores\n")
        print(f"| Server | Interface | {titles} |\n{'|---' * 7}|")
        for (name, interface), rate in medians.items():
            baselines = medians.get(("stock", interface)), medians.get(("peer", "REST"))
            ratios = " | ".join(
                f"{rate / baseline_rate:.2f}×" if baseline_rate else ""
                for baseline_rate in baselines
            )
            latency_ms = load.measure_throughput(
                routes[name, interface](), images, 1, args.seconds / 2
            ).median_ms
            memory = servers[name].measure_memory() / 2**20
            cells = f"{rate:.1f} | {ratios} | {latency_ms:.0f} ms | {memory:.0f} MB"
            print(f"| {name} | {interface} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
