"""The rate of each stage of a batch in one process, and the time of each stage of a bake."""

import os
import tempfile
import time
from collections import Counter
from functools import partial
from itertools import cycle, islice, pairwise
from pathlib import Path

import torch

import conceptserve
from conceptserve.bundle.storage import open_bundle
from conceptserve.core.options import Options
from conceptserve.core.progress import QuietProgress
from gpu import measure_seconds

ROUNDS = 5


def measure_stage_rates(args, images):
    """Return images per second by stage, for full batches on one thread."""
    settings = {"model": args.model, "device": args.device, "engine": "torch"}
    explainer = conceptserve.Explainer.load(args.bundle, **settings)
    inference, batch = explainer.inference, list(islice(cycle(images), explainer.batcher.size))
    pixels, _ = inference.preprocess(batch)
    gpu_engine = inference.device_engine
    run_model = gpu_engine.run_on_device if gpu_engine else inference.engine.run

    def measure_rate(function, *arguments):
        def run():
            function(*arguments)
            if gpu_engine:
                torch.cuda.synchronize(gpu_engine.device)

        return len(batch) / measure_seconds(run, ROUNDS)

    requests, stage_seconds = [(image, Options()) for image in batch], Counter()
    run_batch = partial(explainer.run_json, requests, cores=1)
    rates = {
        "Decoding and resizing": measure_rate(inference.preprocess, batch),
        "The model, without CUDA graphs": measure_rate(run_model, pixels, None),
        "All stages, to JSON": measure_rate(run_batch),
    }
    for _ in range(ROUNDS):
        run_batch(lambda stage, seconds: stage_seconds.update({stage: seconds}))
    # On a GPU the scorer is in the model's graph, so the concept stage only builds the results.
    titles = {"concepts": "Scoring concepts and building results"}
    if gpu_engine:
        titles = {"model": "The model and the scorer", "concepts": "Building results"}
    return rates | {title: ROUNDS * len(batch) / stage_seconds[s] for s, title in titles.items()}


class StageTimer(QuietProgress):
    """A `Progress` that records when each stage starts."""

    def __init__(self):
        self.starts = [("Loading", 0, time.perf_counter())]

    def stage(self, title, total):
        self.starts.append((title, total, time.perf_counter()))
        return super().stage(title, total)

    def print_table(self):
        """Print the total, and each stage that took a twentieth of it."""
        self.stage("", 0)
        total_seconds = self.starts[-1][2] - self.starts[0][2]
        print("\n| Stage of the bake | Items | Seconds |\n|---|---|---|")
        for (title, total, start), (*_, end) in pairwise(self.starts):
            if end - start >= total_seconds / 20:
                print(f"| {title} | {total or ''} | {end - start:.1f} |")
        print(f"| All | | {total_seconds:.1f} |")


def measure_bake(args, images):
    """Bake `images`, sorted by the model's predictions, with the labeller and an empty cache."""
    architecture = open_bundle(args.bundle).manifest.model.architecture
    settings = {"device": args.device, "engine": "torch", "labeller": args.labeller}
    if args.model:
        settings |= {"weights": args.model, "transform": "pretrained"}
    with tempfile.TemporaryDirectory() as name:
        os.environ["CONCEPTSERVE_CACHE_DIR"] = str(Path(name, "cache"))
        (directory := Path(name, "images")).mkdir()
        for index, image in enumerate(images):
            (directory / f"{index}.jpg").write_bytes(image)
        timer, out = StageTimer(), Path(name, "bundle")
        bundle = conceptserve.bake(
            architecture.reference, classes=directory, out=out, progress=timer, **settings
        )
        timer.print_table()
        concepts = bundle.manifest.concepts
    named_count = sum(concept.model_labelled for concept in concepts)
    print(f"The labeller named {named_count} of {len(concepts)} concepts.")
    if not named_count:
        raise SystemExit("The labeller named no concept.")
