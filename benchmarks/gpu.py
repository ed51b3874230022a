"""Checks the GPU path against the CPU's answers, then times it beside a plain pipeline.

.venv/bin/python benchmarks/gpu.py PHOTOS [--timed FOLDER_OF_JPEGS] [--model WEIGHTS]

With --model it needs no network. It uses neither Java, Redis nor OpenVINO.
"""

import argparse
import io
import statistics
import time
from collections import Counter, deque
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import timm
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset

from conceptserve import Explainer
from conceptserve.core.options import Options
from conceptserve.core.progress import QuietProgress
from conceptserve.engines import agreement, hardware
from conceptserve.images.files import find_files
from conceptserve.models import loading

CHECKED_IMAGE_COUNT = 64


def check_results(expected, actual, name):
    """Exit unless `actual` matches the CPU's float32 results, `expected`, within tolerance."""
    max_errors = Counter()
    for reference, result in zip(expected, actual, strict=True):
        contributions = {concept.id: concept.contribution for concept in result.concepts}
        errors = {
            "logit": abs(reference.target.logit - result.target.logit),
            "contribution": max(
                (
                    abs(concept.contribution - contributions.get(concept.id, 0))
                    for concept in reference.concepts
                ),
                default=0,
            ),
        }
        max_errors |= Counter(errors)
    print(
        f"{name} against the CPU on {len(actual)} photos, largest differences: {dict(max_errors)}"
    )
    if max_errors["logit"] > 0.001 or max_errors["contribution"] > 0.01:
        raise SystemExit(f"{name} differs from the CPU.")


class DecodedImages(Dataset):
    def __init__(self, images, preprocessing):
        self.photos = images
        self.transform = timm.data.create_transform(
            preprocessing.size[0],
            crop_pct=preprocessing.size[0] / (preprocessing.resize or preprocessing.size)[0],
            interpolation=preprocessing.interpolation,
        )

    def __len__(self):
        return len(self.photos)

    def __getitem__(self, index):
        return self.transform(Image.open(io.BytesIO(self.photos[index])).convert("RGB"))


def measure_baseline_rate(model, preprocessing, images, workers):
    """Return predictions per second of an eager DataLoader pipeline, excluding worker startup."""
    settings = {"num_workers": workers, "persistent_workers": workers > 0, "pin_memory": True}
    loader = DataLoader(DecodedImages(images, preprocessing), 64, **settings)

    def predict():
        with torch.inference_mode():
            for batch in loader:
                model(batch.cuda(non_blocking=True)).softmax(1).topk(5).indices.tolist()

    return len(images) / measure_seconds(predict, rounds=1)


def measure_seconds(function, rounds=3):
    function()
    times = []
    for _ in range(rounds):
        start_time = time.perf_counter()
        function()
        times.append(time.perf_counter() - start_time)
    return statistics.median(times)


def explain_all(explainer, images):
    if not deque(explainer.stream(images), maxlen=1)[0].summary:
        raise SystemExit("An answer has no explanation.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="500 or more, to judge the faster modes by")
    parser.add_argument("--timed", type=Path, help="JPEGs to time; default: the same")
    parser.add_argument("--bundle")
    parser.add_argument("--model")
    parser.add_argument("--count", type=int, default=12_800)
    args = parser.parse_args()
    load_explainer = partial(Explainer.load, args.bundle, model=args.model, engine="torch")
    files = find_files(args.photos)
    exact = load_explainer(device="cuda", precision="float32")
    print(
        f"{torch.cuda.get_device_name()}, {hardware.count_cpus()} cores, torch {torch.__version__}"
    )
    expected = load_explainer(device="cpu", precision="float32").explain(
        files[:CHECKED_IMAGE_COUNT]
    )
    check_results(expected, exact.explain(files[:CHECKED_IMAGE_COUNT]), "float32")

    timed_images = [file.read_bytes() for file in find_files(args.timed or args.photos)]
    images = list(islice(cycle(timed_images), args.count))
    model = loading.restore_model(exact.spec, exact.bundle.weights, args.model).cuda()
    baselines = {
        workers: measure_baseline_rate(model, exact.spec.preprocessing, images[:count], workers)
        for workers, count in ((0, 256), (hardware.count_cpus(), 6144))
    }
    for workers, rate in baselines.items():
        print(f"plain eager pipeline, {workers} loader processes: {rate:.0f} predictions a second")

    print("\n| Precision | Decoding | Same top class | Filters shared | A second | Ratio | Lone |")
    print("|---|---|---|---|---|---|---|")
    for precision, decoding in (("float32", "exact"), ("float16", "exact"), ("float16", "fast")):
        explainer = load_explainer(device="cuda", precision=precision, decoding=decoding)
        readers = [file.read_bytes for file in files]
        comparison = agreement.measure_agreement(
            exact.inference, explainer.inference, exact.spec, readers, QuietProgress().stage
        )
        subset = images if decoding == "fast" else images[: args.count // 5]
        rate = len(subset) / measure_seconds(partial(explain_all, explainer, subset))
        latency = measure_seconds(
            partial(explainer.run, [(timed_images[0], Options())]), rounds=101
        )
        print(
            f"| {precision} | {decoding} | {comparison.same_top_1:.1%} of {comparison.photos} | "
            f"{comparison.shared_filters:.1%} | {rate:.0f} | "
            f"{rate / max(baselines.values()):.2f}× | "
            f"{1000 * latency:.1f} ms |"
        )


if __name__ == "__main__":
    main()
