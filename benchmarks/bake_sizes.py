"""A bake on few photos and on ten times as many, and the explorer's start on each bundle.

.venv/bin/python benchmarks/bake_sizes.py words FOLDER_OF_2000_PHOTOS
.venv/bin/python benchmarks/bake_sizes.py hugging-face FOLDER_OF_2000_PHOTOS

Each bake is the whole command. The cache has the models that earlier bakes converted, but no photo.
"""

import argparse
import os
import subprocess
import tempfile
import time
from pathlib import Path

from conceptserve.bundle.storage import open_bundle
from conceptserve.core.storage.disk_cache import get_cache_directory
from conceptserve.images.files import find_files
from processes import BIN, Explorer

CONCEPT_COUNT = 5
FLAGS = {
    # In 200 varied images, no word reaches the default minimum of 20 samples.
    "words": ["--words", "everyday", "--photos", "photos", "--min-samples", "10"],
    "hugging-face": ["--model", "microsoft/resnet-50", "--concepts", "photos"],
}


def measure_bake(flags, images, directory):
    for index, image in enumerate(images):
        link = directory / "photos" / f"concept {index % CONCEPT_COUNT}" / f"{index}{image.suffix}"
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(image.resolve())
    (directory / "cache").mkdir()
    (directory / "cache/graphs").symlink_to(get_cache_directory() / "graphs")
    command = [BIN / "conceptserve", "bake", *flags, "--out", "bundle"]
    env, start_time = {"CONCEPTSERVE_CACHE_DIR": str(directory / "cache")}, time.perf_counter()
    process = subprocess.Popen(
        command, cwd=directory, env=os.environ | env, stdout=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit("the bake failed")
    bake_seconds, start_time = time.perf_counter() - start_time, time.perf_counter()
    with Explorer(directory / "bundle"):
        startup_seconds = time.perf_counter() - start_time
    concept_count = len(open_bundle(directory / "bundle").manifest.concepts)
    cells = len(images), concept_count, f"{bake_seconds:.0f} s", f"{usage.ru_maxrss / 2**20:.1f} GB"
    print("", *cells, f"{startup_seconds:.1f} s", "", sep=" | ", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=FLAGS)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--counts", type=int, nargs="+", default=[200, 2000])
    args = parser.parse_args()
    images = find_files(args.photos)
    print("| Photos | Concepts | Bake | Memory | The explorer's start |\n|---|---|---|---|---|")
    for count in args.counts:
        with tempfile.TemporaryDirectory() as directory:
            measure_bake(FLAGS[args.what], images[:count], Path(directory))


if __name__ == "__main__":
    main()
