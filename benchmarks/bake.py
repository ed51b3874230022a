"""How fast a bake is, and how it grows. Each figure is a ratio from one run.

.venv/bin/python benchmarks/bake.py floor DATASET
.venv/bin/python benchmarks/bake.py captum TEXTURES CLASSES REFERENCE
.venv/bin/python benchmarks/bake.py growth PHOTOS [--images 3000] [--concepts 60] [--factor 10]
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time
import warnings
from contextlib import contextmanager
from itertools import batched
from pathlib import Path

import numpy as np
from PIL import Image

import conceptserve
from conceptserve.core.threads import map_ordered
from conceptserve.images.decoding.decoder import decode_image
from conceptserve.images.files import find_files, list_subdirectories
from conceptserve.sources.config import Source
from conceptserve.sources.formats.registry import read_dataset
from processes import BIN


@contextmanager
def use_empty_store():
    """Yield a cache directory with the converted model but no activations, and an explainer."""
    with tempfile.TemporaryDirectory() as directory:
        os.environ["CONCEPTSERVE_CACHE_DIR"] = directory
        yield (
            Path(directory),
            conceptserve.Explainer.load(precision="float32", device="cpu", engine="openvino"),
        )


def measure_seconds(function):
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time


def measure_floor(args):
    files = [example.image for example in read_dataset(args.paths[0], Source(path="")).examples]
    with use_empty_store() as (directory, explainer):
        engine, preprocess = explainer.engine, explainer.spec.preprocessing.apply

        def run_forward_pass(batch):
            engine.run(np.stack([preprocess(decode_image(file).image)[0] for file in batch]))

        run_forward_pass(files[: explainer.batcher.size])
        floor_seconds = measure_seconds(
            lambda: list(
                map_ordered(
                    run_forward_pass,
                    batched(files, explainer.batcher.size),
                    explainer.batcher.concurrency,
                )
            )
        )
        bake_seconds = measure_seconds(
            lambda: conceptserve.bake(concepts=args.paths[0], out=directory / "bundle")
        )
    print(
        f"{len(files)} images: decoding and the model {floor_seconds:.1f} s, "
        f"the bake {bake_seconds:.1f} s"
    )
    print(f"the bake runs at {floor_seconds / bake_seconds:.0%} of the floor")
    command = [sys.executable, "-c", "import conceptserve; conceptserve.bake"]
    import_seconds = measure_seconds(lambda: subprocess.run(command, check=True))
    print(
        f"with {import_seconds:.1f} s to import its libraries, "
        f"at {floor_seconds / (bake_seconds + import_seconds):.0%}"
    )


def measure_captum(args):
    """Compare a bake with Captum's TCAV of each texture against 20 random sets, for each class."""
    import timm
    import torch
    from captum.concept import TCAV, Concept

    textures, classes, reference = args.paths
    with use_empty_store() as (directory, explainer):
        sources = {"concepts": textures, "classes": classes, "reference": reference}
        bake_seconds = measure_seconds(
            lambda: conceptserve.bake(**sources, out=directory / "bundle")
        )
        model = timm.create_model("resnet18.tv_in1k", pretrained=True).eval()
        transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))

        def load_tensors(files):
            return torch.stack([transform(Image.open(file).convert("RGB")) for file in files])

        def run_captum():
            pool, rng = find_files(reference), random.Random(0)
            sets = [
                find_files(texture_directory) for texture_directory in list_subdirectories(textures)
            ]
            texture_count = len(sets)
            sets += [rng.sample(pool, 50) for _ in range(20)]
            concepts = [
                Concept(i, str(i), load_tensors(files).split(10)) for i, files in enumerate(sets)
            ]
            pairs = [
                [concept, random_concept]
                for concept in concepts[:texture_count]
                for random_concept in concepts[texture_count:]
            ]
            tcav = TCAV(model, ["layer4"], save_path=str(directory / "captum"))
            for class_directory in list_subdirectories(classes):
                tcav.interpret(
                    load_tensors(find_files(class_directory)),
                    pairs,
                    explainer.spec.classes.get_index(class_directory.name),
                )

        with warnings.catch_warnings(action="ignore"):
            captum_seconds = measure_seconds(run_captum)
    print(
        f"Captum {captum_seconds:.0f} s, the bake {bake_seconds:.1f} s: "
        f"{captum_seconds / bake_seconds:.1f} times as fast"
    )


def measure_growth(args):
    """Measure bake time and memory on random crops, each with four regions of random concepts."""
    sources, measurements = [file.read_bytes() for file in find_files(args.paths[0])[:1000]], []
    with tempfile.TemporaryDirectory() as root_name:
        root = Path(root_name)
        for subdirectory in ("images", "masks"):
            (root / subdirectory).mkdir()
        (root / "classes.txt").write_text(
            "\n".join(["unlabelled", *(f"c{n}" for n in range(args.concepts))])
        )

        def write_sample(index):
            rng = np.random.default_rng(index)
            image = decode_image(sources[index % len(sources)]).image
            left, top = rng.uniform(0, 0.2, 2) * image.size
            image.resize((256, 256), box=(left, top, *image.size)).save(
                root / f"images/{index}.jpg"
            )
            mask = rng.integers(1, args.concepts + 1, (2, 2)).astype(np.uint16)
            Image.fromarray(np.kron(mask, np.ones((56, 56), np.uint16))).save(
                root / f"masks/{index}.png"
            )

        for count in dict.fromkeys((args.images, args.factor * args.images)):
            list(
                map_ordered(
                    write_sample, range(len(find_files(root / "images")), count), os.cpu_count()
                )
            )
            with use_empty_store() as (directory, _):
                command = [BIN / "conceptserve", "bake", "--concepts", root, "--min-samples", "2"]
                start_time = time.perf_counter()
                child = subprocess.Popen(
                    [*command, "--out", directory / "b"], stderr=subprocess.DEVNULL
                )
                peak = 0
                while child.poll() is None:
                    # VmHWM is the child's peak RSS; rusage would include this process's peak.
                    status = Path(f"/proc/{child.pid}/status").read_text().partition("VmHWM:")[2]
                    peak = max(peak, int(status.split()[0]) if status else 0)
                    time.sleep(0.2)
                if child.returncode:
                    raise SystemExit("the bake failed")
            measurements.append((time.perf_counter() - start_time, peak / 1e6))
            print(
                f"{count} images: {measurements[-1][0]:.0f} s, {measurements[-1][1]:.2f} GB",
                flush=True,
            )
    print("ratios of time and memory:", np.divide(measurements[-1], measurements[0]).round(2))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("what", choices=["floor", "captum", "growth"])
    parser.add_argument("paths", type=Path, nargs="+")
    parser.add_argument("--images", type=int, default=3000)
    parser.add_argument("--concepts", type=int, default=60)
    parser.add_argument("--factor", type=int, default=10)
    args = parser.parse_args()
    globals()[f"measure_{args.what}"](args)
