"""How much longer /v1/overlay takes than /v1/explain, on a server with one thread and no cache.

python benchmarks/overlay.py PHOTOS [--count 100] [--side 4000]
"""

import argparse
import io
import time
from pathlib import Path
from statistics import median

import httpx
from PIL import Image, ImageOps

from conceptserve.images.files import find_files
from processes import Gateway

REQUESTS = (
    "explain",
    "overlay",
    "overlay?chart=false",
    "overlay?format=webp",
    "overlay?format=png",
)
WARM_UP_ROUNDS = 5


def read_image(file: Path, side: int | None) -> bytes:
    if side is None:
        return file.read_bytes()
    image = ImageOps.contain(Image.open(file).convert("RGB"), (side, side))
    image.save(buffer := io.BytesIO(), "JPEG", quality=90)
    return buffer.getvalue()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="A folder of photos.")
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--side", type=int, help="Resize the photos to this longer side first.")
    args = parser.parse_args()
    seconds: dict[str, list[float]] = {request: [] for request in REQUESTS}
    with (
        Gateway("--threads", 1, "--cache-mb", 0) as server,
        httpx.Client(base_url=f"{server.url}/v1/", timeout=60) as client,
    ):
        for file in find_files(args.photos)[: args.count + WARM_UP_ROUNDS]:
            image = read_image(file, args.side)
            for request in REQUESTS:  # Interleaved, so that background load affects all equally.
                start_time = time.perf_counter()
                response = client.post(request, content=image).raise_for_status()
                seconds[request].append(time.perf_counter() - start_time)
                assert response.headers["X-Cache"] == "miss"
    medians = {request: median(times[WARM_UP_ROUNDS:]) for request, times in seconds.items()}
    for request, latency in medians.items():
        print(f"{request:22}{1000 * latency:6.1f} ms {latency / medians['explain'] - 1:+6.0%}")


if __name__ == "__main__":
    main()
