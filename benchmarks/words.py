"""Time a cold-cache bake without concept flags, against the two models' forward passes.

.venv/bin/python benchmarks/words.py CLASS_DIRECTORIES [--converted]

With --converted, the cache starts with previously converted models, but no activations.
"""

import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import conceptserve
from conceptserve.core.options import Runtime
from conceptserve.core.progress import QuietProgress
from conceptserve.core.storage.disk_cache import get_cache_directory
from conceptserve.core.threads import map_ordered
from conceptserve.images.files import find_files
from conceptserve.sources.labeller.model import Labeller
from conceptserve.sources.labeller.vocabulary import DEFAULT_LABELLER

TIMED_IMAGE_COUNT = 40


class Stopwatch(QuietProgress):
    """A progress reporter that records the time of each progress update, by stage."""

    def __init__(self):
        self.ticks = {}

    def stage(self, title, total):
        ticks = self.ticks.setdefault(title, [])
        return lambda steps: ticks.append((time.perf_counter(), steps))

    def note(self, message):
        pass


def measure_seconds_per_image(run, pixels, threads):
    run(pixels)
    start_time = time.perf_counter()
    outputs = list(map_ordered(run, [pixels] * (TIMED_IMAGE_COUNT // len(pixels)), threads))
    return (time.perf_counter() - start_time) / (len(outputs) * len(pixels))


if __name__ == "__main__":
    image_count = len(find_files(classes := Path(sys.argv[1])))
    with tempfile.TemporaryDirectory() as temp_directory:
        if "--converted" in sys.argv:
            Path(temp_directory, "cache").mkdir()
            Path(temp_directory, "cache/graphs").symlink_to(get_cache_directory() / "graphs")
        os.environ["CONCEPTSERVE_CACHE_DIR"] = f"{temp_directory}/cache"
        bake, stopwatch = conceptserve.bake, Stopwatch()
        start_time = time.perf_counter()
        bundle = bake(classes=classes, progress=stopwatch, out=f"{temp_directory}/bundle")
        bake_seconds = time.perf_counter() - start_time

        explainer = conceptserve.Explainer.load(bundle, precision="float32", many=True)
        threads, pixels = explainer.batcher.concurrency, np.zeros((4, 224, 224, 3), np.uint8)
        labeller = Labeller.open(DEFAULT_LABELLER, Runtime(precision="float32"), QuietProgress())
        model_seconds = measure_seconds_per_image(explainer.engine.run, pixels, threads)
        labeller_seconds = measure_seconds_per_image(labeller.encode, pixels, threads)
    # Skip the first steps, which include model conversion (once per cache).
    steady = stopwatch.ticks["Running the labeller"][2 * threads - 1 :]
    rate = sum(steps for _, steps in steady[1:]) / (steady[-1][0] - steady[0][0])
    print(
        f"Labelling: {rate:.2f} photos a second, "
        f"{rate * labeller_seconds:.0%} of the forward pass's speed"
    )
    floor_seconds = image_count * (model_seconds + labeller_seconds)
    print(
        f"The bake: {bake_seconds:.0f} s, {bake_seconds / floor_seconds:.2f} times "
        f"the two forward passes ({floor_seconds:.0f} s)"
    )
    print(
        {
            title: round(ticks[-1][0] - start_time, 1)
            for title, ticks in stopwatch.ticks.items()
            if ticks
        }
    )
