"""Where an image's time goes, beside the floor: decoding plus the forward pass.

.venv/bin/python benchmarks/stages.py FOLDER_OF_JPEGS [OTHER_BUNDLE...]
"""

import argparse
import json
import statistics
import subprocess
import tempfile
import time
from collections import defaultdict
from itertools import batched, cycle, islice
from pathlib import Path

from conceptserve import Explainer
from conceptserve.core.options import Options
from conceptserve.core.threads import get_blas_controller, map_ordered
from inputs import make_variants, read_images
from processes import BIN

ROUNDS = 6


def print_row(title, explainer, images, rounds=ROUNDS, **options):
    """Print per-image stage times on one core, in full batches, with JSON serialization."""
    size, times = explainer.batcher.size, defaultdict(list)
    variants = [("bare", Options(explain=False)), ("whole", Options(**options))]
    for batch in islice(batched(cycle(images), size), rounds + 1):
        variants.reverse()  # Alternate the order: the second run has a warm CPU cache.
        for name, run_options in variants:
            stages, start_time = {}, time.perf_counter()
            for result in explainer.run(
                [(image, run_options) for image in batch], stages.__setitem__
            ):
                result.model_dump_json()
            times[name].append(time.perf_counter() - start_time)
            for stage, seconds in stages.items() if run_options.explain else ():
                times[stage].append(seconds)
    ms = {name: 1000 * statistics.median(samples[1:]) / size for name, samples in times.items()}
    ratio = sum(times["whole"][1:]) / sum(times["bare"][1:])
    cells = " | ".join(f"{ms[name]:.1f}" for name in ("decode", "model", "concepts"))
    print(f"| {title} | {cells} | {ratio:.2f}× |", flush=True)


def print_default_rows(images):
    explainer = Explainer.load(threads=1)
    for title, files in (variants := make_variants(images)).items():
        print_row(title, explainer, files)
    exact = Explainer.load(threads=1, decoding="exact")
    print_row("12 megapixels, exact decoding", exact, variants["12 megapixels"])
    print_row("with heat maps", explainer, images, heatmaps=True)


def compare_cli_with_floor(images, directory, count=1000):
    for index, image in enumerate(islice(cycle(images), count)):
        (directory / f"{index}.jpg").write_bytes(image)
    inference, files = Explainer.load().inference, sorted(directory.glob("*.jpg"))

    def run_forward_passes(subset):
        batches = batched(subset, inference.batcher.size)
        list(
            map_ordered(
                lambda batch: len(inference.engine.run(inference.preprocess(batch)[0]).logits),
                batches,
                inference.batcher.concurrency,
            )
        )

    run_forward_passes(files[:8])
    start_time = time.perf_counter()
    run_forward_passes(files)
    floor_seconds, start_time, arrivals = time.perf_counter() - start_time, time.perf_counter(), []
    command = [BIN / "conceptserve", "explain", directory, "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as child:
        lines = [(arrivals.append(time.perf_counter()), line)[1] for line in child.stdout]
    if len(lines) != count or not json.loads(lines[-1])["summary"]:
        raise SystemExit("the command failed")
    print(
        f"`explain` on {count} photos runs at "
        f"{floor_seconds / (arrivals[-1] - arrivals[0]):.0%} of the "
        f"floor after its first answer, "
        f"and at {floor_seconds / (arrivals[-1] - start_time):.0%} with its start."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("bundles", nargs="*")
    parser.add_argument("--bundles-only", action="store_true", help="Skip the default bundle.")
    parser.add_argument("--rounds", type=int, default=ROUNDS, help="Batches for each other bundle.")
    args = parser.parse_args()
    images = read_images(args.photos)
    subset = images[: 4 * (ROUNDS + 1)]
    print("| Input | Decode, ms | Model, ms | Concepts, ms | Against a bare prediction |")
    print("|---|---|---|---|---|")
    with get_blas_controller().limit(limits=1):
        if not args.bundles_only:
            print_default_rows(subset)
        for bundle in args.bundles:
            print_row(
                (explainer := Explainer.load(bundle, threads=1)).spec.name,
                explainer,
                subset,
                args.rounds,
            )
    if not args.bundles_only:
        with tempfile.TemporaryDirectory() as directory:
            compare_cli_with_floor(images, Path(directory))


if __name__ == "__main__":
    main()
