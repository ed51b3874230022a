"""How the time of each analysis grows with the number of images, and what `examples` costs.

.venv/bin/python benchmarks/features.py BUNDLE CLASS_IMAGES [--counts 100 800]

BUNDLE needs a gallery. The images are random crops of CLASS_IMAGES, which has one subdirectory for
each class. Commands include their start-up, and do not run the labeller.
"""

import argparse
import subprocess
import tempfile
import time
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import grpc
import httpx
import numpy as np

from conceptserve import Explainer
from conceptserve.images.decoding.decoder import decode_image
from conceptserve.images.files import find_files
from conceptserve.v1 import explain_pb2, explain_pb2_grpc
from interfaces import compare_latencies
from processes import BIN, Explorer, Gateway, wait_until

EXAMPLE_COUNT = 3


def write_crops(files, count, directory):
    """Write `count` distinct crops of `files`, each in a subdirectory named like its parent."""
    rng = np.random.default_rng(0)
    for index, file in enumerate(islice(cycle(rng.permutation(files)), count)):
        image = decode_image(file).image
        left, top = (rng.uniform(0, 0.15, 2) * image.size).astype(int).tolist()
        (directory / file.parent.name).mkdir(parents=True, exist_ok=True)
        image.crop((left, top, *image.size)).save(directory / file.parent.name / f"{index}.jpg")


def run_command(*arguments, allowed_statuses=(0,)):
    command = [BIN / "conceptserve", *arguments, "--json"]
    process = subprocess.run(command, capture_output=True, text=True)
    if process.returncode not in allowed_statuses or not process.stdout:
        raise SystemExit(f"{arguments[0]} exited with {process.returncode}: {process.stderr}")


def load_held_out(bundle, directory):
    """Start the explorer, and return once it has loaded and audited the images."""
    with Explorer(bundle, "--test", directory) as server:

        def get_finished_job():
            time.sleep(0.2)
            job = server.http.get(f"{server.url}api/job").json()
            return job["state"] != "running" and job

        if (job := wait_until(get_finished_job, timeout=3600))["state"] != "done":
            raise SystemExit(f"The explorer's job failed: {job['error']}")


def measure_analyses(args, explainer, directory):
    ignored = max(explainer.bundle.manifest.concepts, key=lambda concept: concept.samples)
    repair = "--ignore", ignored.id, "--out", directory.with_suffix(".bundle")
    analyses = {
        "Bare predictions": lambda: explainer.explain(find_files(directory), explain=False),
        "audit": partial(run_command, "audit", args.bundle, directory, "--no-marks"),
        "compare": partial(
            run_command, "compare", args.bundle, args.bundle, "--audit", directory, "--no-marks"
        ),
        # A refused repair has done the fitting and the proof.
        "repair": partial(
            run_command, "repair", args.bundle, directory, *repair, allowed_statuses=(0, 1)
        ),
        "explore --test": partial(load_held_out, args.bundle, directory),
    }
    seconds = {}
    for name, run in analyses.items():
        start_time = time.perf_counter()
        run()
        seconds[name] = time.perf_counter() - start_time
    return seconds


def measure_examples(bundle, explainer, images):
    with (
        Gateway(bundle, "--examples", "--cache-mb", 0) as server,
        httpx.Client(base_url=server.url) as http,
        grpc.insecure_channel(server.grpc_address) as channel,
    ):
        stub = explain_pb2_grpc.ExplainServiceStub(channel)
        interfaces = {
            "Library": lambda count, image: explainer.explain(image, examples=count),
            "REST": lambda count, image: http.post(
                "/v1/explain", params={"examples": count}, content=image
            ).raise_for_status(),
            "gRPC": lambda count, image: stub.Explain(
                explain_pb2.ExplainRequest(image=image, examples=count)
            ),
        }
        print("| Interface | Option | An image | Against none |\n|---|---|---|---|")
        for name, call in interfaces.items():
            variants = {f"examples={count}": partial(call, count) for count in (0, EXAMPLE_COUNT)}
            compare_latencies(name, variants, images)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle")
    parser.add_argument("images", type=Path)
    parser.add_argument("--counts", type=int, nargs=2, default=(100, 800))
    args = parser.parse_args()
    explainer, files = Explainer.load(args.bundle), find_files(args.images)
    explainer.warm_up()
    measure_examples(
        args.bundle, explainer, [file.read_bytes() for file in files[:: 1 + len(files) // 30]]
    )
    runs = []
    with tempfile.TemporaryDirectory() as root:
        for count in args.counts:
            write_crops(files, count, directory := Path(root, str(count)))
            runs.append(measure_analyses(args, explainer, directory))
    small, large = runs
    added = {name: large[name] - small[name] for name in small}
    print(
        "\n| Analysis | {} images | {} images | Each added image |\n|---|---|---|---|".format(
            *args.counts
        )
    )
    for name, seconds in added.items():
        ratio = seconds / added["Bare predictions"]
        print(f"| {name} | {small[name]:.1f} s | {large[name]:.1f} s | {ratio:.1f}× |")


if __name__ == "__main__":
    main()
