"""Time `conceptserve history` on a generated result log. A million results take 7 GB of disk.

python benchmarks/history.py PHOTOS [--results 1000000] [--folder SCRATCH]
"""

import argparse
import os
import subprocess
import sys
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path
from tempfile import TemporaryDirectory

from conceptserve import Explainer
from conceptserve.images.files import find_files
from conceptserve.serving.observability.logs import ResultLog

FILE_COUNT = 4


def generate_log(images: list[Path], count: int, directory: Path) -> str:
    """Write a 7-day log of `count` results of `images`; return the most frequent top concept."""
    results = Explainer.load().explain(images)
    log = ResultLog(sample := directory / "sample")
    for index, result in enumerate(results):
        body = result.model_dump_json().encode()
        log.write("default", f"{index:064x}", body, body)
    log.close()
    record_suffixes = [
        line[line.index(b',"caller_id"') :] for line in sample.read_bytes().splitlines(True)
    ]
    start, step = datetime.now(UTC) - timedelta(days=7), timedelta(days=7) / count
    for file_index in range(FILE_COUNT):
        with (directory / f"results.jsonl{f'.{file_index}' * bool(file_index)}").open("wb") as file:
            for index in range(file_index, count, FILE_COUNT):
                timestamp = (start + index * step).isoformat(timespec="milliseconds")
                file.write(f'{{"time":"{timestamp}","request_id":"{index:032x}"'.encode())
                file.write(record_suffixes[index % len(record_suffixes)])
    names = [result.concepts[0].name for result in results if result.concepts]
    return max(names, key=names.count)


def measure_query(log: Path, query: list[str]) -> str:
    # A child inherits its parent's peak RSS, so the command runs under a small wrapper process.
    wrapper_code = (
        "import resource, subprocess, sys;"
        "subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL);"
        "used = resource.getrusage(resource.RUSAGE_CHILDREN);"
        "print(f'{used.ru_utime + used.ru_stime:.1f} s of CPU, {used.ru_maxrss / 1024:.0f} MB')"
    )
    command = [sys.executable, "-m", "conceptserve", "history", str(log), *query]
    start_time = time.perf_counter()
    usage = subprocess.check_output([sys.executable, "-c", wrapper_code, *command], text=True)
    return f"{time.perf_counter() - start_time:.1f} s, {usage.strip()}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="A folder; its first 100 photos are used.")
    parser.add_argument("--results", type=int, default=1_000_000)
    parser.add_argument("--folder", type=Path, help="Where to write the log for the time being.")
    args = parser.parse_args()
    with TemporaryDirectory(dir=args.folder) as directory:
        concept = generate_log(find_files(args.photos)[:100], args.results, Path(directory))
        os.sync()
        print(
            "the first, which may read the disk: "
            f"{measure_query(Path(directory, 'results.jsonl'), [])}"
        )
        for query in [], ["--concept", concept], ["--unfamiliar", "--since", "3d"]:
            name = " ".join(query) or "top concepts"
            print(f"{name}: {measure_query(Path(directory, 'results.jsonl'), query)}", flush=True)


if __name__ == "__main__":
    main()
