"""Novelty's share of a request, on one core and one image at a time.

.venv/bin/python benchmarks/novelty.py FOLDER_OF_JPEGS [BUNDLE]
"""

import argparse
import statistics
import time
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path

from conceptserve import Explainer
from conceptserve.core.options import Options
from conceptserve.core.threads import get_blas_controller
from inputs import read_images

ROUNDS = 300
WARM_UP_ROUNDS = 10


def measure_request(explainer, image):
    """Return a request's total seconds, with serialization, and the seconds after the model."""
    stages, start_time = {}, time.perf_counter()
    (result,) = explainer.run([(image, Options())], stages.__setitem__)
    result.model_dump_json()
    total = time.perf_counter() - start_time
    return total, total - stages["decode"] - stages["model"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("bundle", nargs="?")
    args = parser.parse_args()
    with_novelty = Explainer.load(args.bundle, threads=1)
    if with_novelty.bundle.novelty_reference is None:
        raise SystemExit("This bundle has no familiar photos.")
    without_novelty = Explainer(
        replace(with_novelty.bundle, novelty_reference=None), with_novelty.inference
    )
    explainers, request_seconds, added_seconds = [with_novelty, without_novelty], [], []
    with get_blas_controller().limit(limits=1):
        for image in islice(cycle(read_images(args.photos)), WARM_UP_ROUNDS + ROUNDS):
            explainers.reverse()  # Alternate the order: the second run has a warm CPU cache.
            times = {explainer: measure_request(explainer, image) for explainer in explainers}
            request_seconds.append(times[without_novelty][0])
            # The model stage is excluded, because its jitter exceeds the cost of novelty.
            added_seconds.append(times[with_novelty][1] - times[without_novelty][1])
    request_ms, added_ms = (
        1000 * statistics.median(samples[WARM_UP_ROUNDS:])
        for samples in (request_seconds, added_seconds)
    )
    print(
        f"Novelty adds {added_ms:.3f} ms to a request of {request_ms:.1f} ms: "
        f"{added_ms / request_ms:.1%}."
    )


if __name__ == "__main__":
    main()
