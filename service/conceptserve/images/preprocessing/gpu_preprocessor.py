"""Preprocessing for a GPU. Baseline JPEGs are decoded on it, and other images on CPU threads.

Its color conversion and resizing match those of libjpeg and Pillow.
"""

import logging
import math
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import lru_cache
from importlib.util import find_spec
from itertools import batched, chain, groupby

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from conceptserve.core.arrays import Pixels, as_batch
from conceptserve.core.errors import ImageError
from conceptserve.images.decoding.decoder import ImageSource
from conceptserve.images.decoding.pixel_formats import build_srgb_lookup_table
from conceptserve.images.geometry import ImageMetadata, get_reversed_axes
from conceptserve.images.preprocessing.config import Preprocessing
from conceptserve.images.preprocessing.fast_jpeg import JpegFile
from conceptserve.images.preprocessing.preprocessor import CpuPreprocessor, PreprocessedBatch

log = logging.getLogger(__name__)

# The decoder does not write to its input buffer.
warnings.filterwarnings("ignore", "The given buffer is not writable", module=__name__)

_PADDING_MULTIPLE = 128
"""Images are padded to multiples of this, so that similar sizes are resized in one batch."""
_MAX_BATCH_PIXELS = 50_000_000
_CHECKS_PER_TASK = 4
_LOG_INTERVAL_SECONDS = 60
# Clipping to the RGB gamut changes the luma of the most saturated blocks.
_BLOCK_TOLERANCE = 12
_LOOKUP_LEVEL_COUNT = 52  # Every fifth level.


def can_decode_on_gpu(preprocessing: Preprocessing) -> bool:
    """Return whether a GPU can decode and resize JPEGs for `preprocessing`."""
    has_decoder = find_spec("torchcodec") is not None
    has_filter = preprocessing.interpolation in FILTERS
    return preprocessing.supports_fast_decoding and has_filter and has_decoder


@dataclass(eq=False)
class GpuPreprocessor:
    """Preprocesses batches into tensors on a GPU.

    `use_stream` gives each batch a CUDA stream, so that its copies overlap another's compute.
    """

    preprocessing: Preprocessing
    fast: bool
    device: torch.device
    thread_count: int
    use_stream: Callable[[], AbstractContextManager[None]]

    def __post_init__(self) -> None:
        self._next_warning_time = 0.0
        self._cpu_preprocessor = CpuPreprocessor(self.preprocessing, fast=False)
        # Some cores stay free, so that the thread that holds the GIL is not preempted.
        self._pool = ThreadPoolExecutor(max(1, 3 * self.thread_count // 4), "decode")

    def __call__(self, images: Sequence[ImageSource]) -> PreprocessedBatch:
        entries: dict[int, ImageMetadata | ImageError] = {}
        jpegs = self._select_gpu_jpegs(images) if self.fast else {}
        with self.use_stream():
            shape = len(images), *self.preprocessing.shape
            windows = torch.empty(shape, dtype=torch.uint8, device=self.device)
            for group in _split_by_pixel_limit(jpegs):
                for row in self._decode_jpegs(group, windows):
                    entries[row] = ImageMetadata(group[row].view, group[row].orientation, "full")
            if cpu_rows := [row for row in range(len(images)) if row not in entries]:
                batches = ([images[row]] for row in cpu_rows)
                pixels, results = zip(*self._pool.map(self._cpu_preprocessor, batches), strict=True)
                entries.update(zip(cpu_rows, chain(*results), strict=True))
                valid_rows = [i for i in sorted(entries) if isinstance(entries[i], ImageMetadata)]
                decoded_rows = [row for row in cpu_rows if row in valid_rows]
                windows[decoded_rows] = self._upload_array(np.concatenate(pixels))
                windows = windows[valid_rows]
        return as_batch(windows), [entries[row] for row in range(len(images))]

    def _select_gpu_jpegs(self, images: Sequence[ImageSource]) -> dict[int, JpegFile]:
        jpegs = enumerate(JpegFile.from_source(image, self.preprocessing) for image in images)
        decodable = ((row, jpeg) for row, jpeg in jpegs if jpeg and jpeg.header.is_gpu_decodable)
        return {i: jpeg for i, jpeg in decodable if _count_padded_pixels(jpeg) <= _MAX_BATCH_PIXELS}

    def _decode_jpegs(self, jpegs: dict[int, JpegFile], windows: Tensor) -> list[int]:
        """Decode `jpegs` into their rows of `windows`, and return the rows that pass verification.

        On damaged data nvJPEG stops without an error, and the rest of its output holds a previous
        image, possibly another user's. So the CPU concurrently decodes each file's block means, at
        a third of the cost of decoding and resizing, and the two must agree.
        """
        tasks = self._pool.map(_decode_block_means, batched(jpegs.values(), _CHECKS_PER_TASK))
        try:
            images = decode_jpegs(list(jpegs.values()), self.device)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:  # One unparsable file fails the whole batch.
            if time.monotonic() >= self._next_warning_time:
                self._next_warning_time = time.monotonic() + _LOG_INTERVAL_SECONDS
                log.warning("nvJPEG failed, so the CPU decodes this batch: %s", str(error)[:300])
            return []
        groups: dict[tuple[object, ...], list[tuple[int, Tensor, Pixels]]] = defaultdict(list)
        for (row, jpeg), image, means in zip(jpegs.items(), images, chain(*tasks), strict=True):
            width, height = jpeg.header.size
            if means is not None and image.shape == (3, height, width):
                key = _get_padded_size(jpeg), jpeg.header.chroma_subsampling, jpeg.orientation
                groups[key].append((row, image, means))
        checks: list[tuple[list[int], Tensor]] = []
        for group in groups.values():
            group.sort(key=lambda member: jpegs[member[0]].header.size)
            rows, group_images, expected = map(list, zip(*group, strict=True))
            group_jpegs = [jpegs[row] for row in rows]
            windows[rows], is_valid = self._resize_and_verify(group_jpegs, group_images, expected)
            checks.append((rows, is_valid))
        flags = (zip(rows, is_valid.tolist(), strict=True) for rows, is_valid in checks)
        return [row for row, is_valid in chain(*flags) if is_valid]

    def _resize_and_verify(
        self, jpegs: list[JpegFile], images: list[Tensor], block_means: list[Pixels]
    ) -> tuple[Tensor, Tensor]:
        width, height = _get_padded_size(jpegs[0])
        planes = torch.zeros(len(jpegs), 3, height, width, device=self.device)
        expected = np.full((len(jpegs), height // 8, width // 8), np.nan, np.float32)
        start = 0
        for (columns, rows), run in groupby(jpeg.header.size for jpeg in jpegs):
            stop = start + len(list(run))
            planes[start:stop, :, :rows, :columns] = torch.stack(images[start:stop])
            full_blocks = np.s_[: rows // 8, : columns // 8]
            expected[start:stop, *full_blocks] = np.array(block_means[start:stop])[:, *full_blocks]
            start = stop
        luma = compute_luma(planes)
        errors = (functional.avg_pool2d(luma, 8)[:, 0] - self._upload_array(expected)).abs()
        subsampling = jpegs[0].header.chroma_subsampling or (False, False)
        planes = upsample_chroma(planes, luma, subsampling)
        indices_by_profile = defaultdict(list)
        for index, jpeg in enumerate(jpegs):
            if jpeg.header.icc_profile and self.preprocessing.colour_profiles:
                indices_by_profile[jpeg.header.icc_profile, jpeg.header.mode].append(index)
        for profile, indices in indices_by_profile.items():
            if (table := get_srgb_lookup_table(*profile, self.device)) is not None:
                planes[indices] = to_srgb(planes[indices], table)
        windows = resize_to_windows(planes, jpegs, self.preprocessing)
        return windows, ~(errors > _BLOCK_TOLERANCE).flatten(1).any(dim=1)

    def _upload_array(self, array: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(array)
        staged = tensor.pin_memory() if self.device.type == "cuda" else tensor
        return staged.to(self.device, non_blocking=True)


def decode_jpegs(jpegs: Sequence[JpegFile], device: torch.device) -> list[Tensor]:
    """Return the `(3, height, width)` RGB pixels of each of `jpegs`, as stored and not oriented."""
    from torchcodec.decoders import decode_jpeg  # Its Linux build loads CUDA's libraries.

    # torchcodec always applies the EXIF orientation, but the bundle may ignore it.
    data = [torch.frombuffer(jpeg.hide_metadata(), dtype=torch.uint8) for jpeg in jpegs]
    if device.type == "cuda":
        # The hardware decoder does not wait for this stream, whose pending work may still use the
        # memory that the outputs are allocated from.
        torch.cuda.current_stream(device).synchronize()
    return list(decode_jpeg(data, mode="RGB", device=device))


def _decode_block_means(jpegs: Sequence[JpegFile]) -> list[Pixels | None]:
    return [jpeg.decode_block_means() for jpeg in jpegs]


def _get_padded_size(jpeg: JpegFile) -> tuple[int, ...]:
    return tuple(length + -length % _PADDING_MULTIPLE for length in jpeg.header.size)


def _count_padded_pixels(jpeg: JpegFile) -> int:
    return math.prod(_get_padded_size(jpeg))


def _split_by_pixel_limit(jpegs: dict[int, JpegFile]) -> Iterator[dict[int, JpegFile]]:
    """Split the JPEGs into groups that fit on the device at full size."""
    group: dict[int, JpegFile] = {}
    pixel_count = 0
    for row, jpeg in jpegs.items():
        if group and pixel_count + _count_padded_pixels(jpeg) > _MAX_BATCH_PIXELS:
            yield group
            group, pixel_count = {}, 0
        group[row] = jpeg
        pixel_count += _count_padded_pixels(jpeg)
    if group:
        yield group


def _evaluate_bicubic(x: Tensor) -> Tensor:
    inner, outer = (1.5 * x - 2.5) * x * x + 1, ((2.5 - 0.5 * x) * x - 4) * x + 2
    return torch.where(x < 1, inner, outer * (x < 2))


FILTERS: dict[str, Callable[[Tensor], Tensor]] = {
    "bilinear": lambda x: (1 - x).clip(min=0),
    "bicubic": _evaluate_bicubic,
}


def compute_luma(planes: Tensor) -> Tensor:
    """Return the `(batch, 1, height, width)` luma of `(batch, 3, height, width)` RGB `planes`."""
    red, green, blue = planes[:, :1], planes[:, 1:2], planes[:, 2:]
    return (red * 0.299).add_(green, alpha=0.587).add_(blue, alpha=0.114)  # ITU-R BT.601.


def upsample_chroma(planes: Tensor, luma: Tensor, chroma_subsampling: tuple[bool, bool]) -> Tensor:
    """Upsample the chroma of `planes` as libjpeg does.

    nvJPEG repeats each chroma sample where libjpeg interpolates; a 1-2-1 blur makes them equal.
    Without it, the top class of one image in sixty changes.
    """
    if not any(chroma_subsampling):
        return planes
    pad_x, pad_y = map(int, chroma_subsampling)
    chroma = functional.pad(planes - luma, [pad_x, pad_x, pad_y, pad_y], "replicate")
    window = 1 + pad_y, 1 + pad_x
    chroma = functional.avg_pool2d(functional.avg_pool2d(chroma, window, 1), window, 1)
    return _round_to_eight_bits(chroma.add_(luma))


@lru_cache(maxsize=64)
def get_srgb_lookup_table(profile: bytes, mode: str, device: torch.device) -> Tensor | None:
    """Return the lookup table of the ICC `profile` on `device`, or None if `profile` is sRGB."""
    table = build_srgb_lookup_table(profile, mode, _LOOKUP_LEVEL_COUNT)
    return None if table is None else torch.tensor(table).permute(3, 0, 1, 2).float().to(device)


def to_srgb(planes: Tensor, table: Tensor) -> Tensor:
    """Convert `planes` to sRGB through a `table` from `get_srgb_lookup_table`."""
    grid = planes.permute(0, 2, 3, 1)[None] / 127.5 - 1
    converted = functional.grid_sample(table[None], grid, padding_mode="border", align_corners=True)
    return _round_to_eight_bits(converted[0].transpose(0, 1))


def resize_to_windows(
    planes: Tensor, jpegs: Sequence[JpegFile], preprocessing: Preprocessing
) -> Tensor:
    """Resize, crop and orient padded `(batch, channels, height, width)` planes to model inputs.

    All of `jpegs` must have the same orientation.
    """
    if len(preprocessing.mean) == 1:
        planes = _round_to_eight_bits(compute_luma(planes))
    views, orientation = [jpeg.view for jpeg in jpegs], jpegs[0].orientation
    is_transposed = orientation > 4
    lengths = [(view.image_size, view.scaled_size, view.window_offset) for view in views]
    geometry = planes.new_tensor(lengths).view(-1, 3, 2, 1, 1)

    def compute_weights(axis: int) -> Tensor:
        """Return `(batch, window, stored)` weights for a stored axis (0 is x), zero in padding."""
        size, scaled, offset = geometry[:, :, axis ^ is_transposed].unbind(1)
        scale, window_length = size / scaled, views[0].window_size[axis ^ is_transposed]
        centers = torch.arange(window_length, device=size.device)[:, None] + offset + 0.5
        pixels = torch.arange(planes.shape[3 - axis], device=size.device) + 0.5
        positions = size - pixels if get_reversed_axes(orientation)[axis] else pixels
        distances = (positions - centers * scale).abs_().div_(scale.clip(min=1))
        weights = FILTERS[preprocessing.interpolation](distances).mul_(pixels < size)
        is_visible = (centers > 0) & (centers < scaled)
        return weights.mul_(is_visible / weights.sum(dim=2, keepdim=True).clip(min=1e-6))

    x_weights, y_weights = compute_weights(0), compute_weights(1)
    rows = _round_to_eight_bits(planes.flatten(1, 2) @ x_weights.mT).unflatten(1, planes.shape[1:3])
    scaled = _round_to_eight_bits(y_weights[:, None] @ rows).permute(0, 2, 3, 1)
    mask = y_weights.any(dim=2)[:, :, None, None] & x_weights.any(dim=2)[:, None, :, None]
    padded = torch.where(mask, scaled, planes.new_tensor(preprocessing.padding_color)).byte()
    return padded.transpose(1, 2) if is_transposed else padded


def _round_to_eight_bits(values: Tensor) -> Tensor:
    """Round half up and clamp in place, as Pillow does after each pass."""
    return values.add_(0.5).floor_().clamp_(0, 255)
