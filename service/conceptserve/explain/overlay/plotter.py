"""The state that a result from `Explainer.explain` retains for `Result.plot`."""

import os
import threading
import weakref
from collections import deque
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from conceptserve.core.arrays import Array
from conceptserve.core.errors import ImageError
from conceptserve.core.options import OverlayOptions
from conceptserve.core.result import ExampleImage, Heatmap, Result
from conceptserve.explain.examples import ExampleFinder
from conceptserve.explain.overlay.chart import MAX_CHART_PATCHES, PatchesByConcept
from conceptserve.explain.overlay.regions import MAX_CHARTED_CONCEPTS
from conceptserve.explain.overlay.render import draw_overlay
from conceptserve.images.decoding.decoder import ImageSource, snapshot_image
from conceptserve.images.decoding.pixel_formats import is_tensor

MAX_RETAINED_BYTES = 2**28
"""The total size of the in-memory images that results retain. The oldest are evicted first."""


def find_default_patches(finder: ExampleFinder, result: Result) -> PatchesByConcept:
    """Return what a local overlay shows without `examples`: patches of the nameless concepts."""
    charted = result.concepts[:MAX_CHARTED_CONCEPTS]
    ids = [concept.id for concept in charted if concept.description]
    if result.examples or not result.target or not ids or not finder.gallery:
        return {}
    patches = {key: finder.find_patches(key, MAX_CHART_PATCHES, result.target.index) for key in ids}
    return {key: [ExampleImage(image=patch.image) for patch in patches[key]] for key in ids}


class HeatmapGrids(NamedTuple):
    """A result's heat maps, before they are turned into lists."""

    grids: Array
    box: list[int]


class Plotter:
    """One result's image and heat maps. It references the bundle, but never the model."""

    _retained: deque[tuple["weakref.ref[Plotter]", int]] = deque()
    _retained_bytes = 0
    _lock = threading.Lock()

    def __init__(
        self, finder: ExampleFinder, image: ImageSource, heatmaps: HeatmapGrids | None
    ) -> None:
        self._rules = finder.bundle.manifest.model.preprocessing
        self._finder, self._heatmaps = finder, heatmaps
        self._image: ImageSource | None = None
        if isinstance(image, str | os.PathLike):
            self._image = Path(image).absolute()
            self._file_version = _get_file_version(self._image)
        else:
            self._store_image(image)

    def get_heatmap(self, index: int) -> Heatmap | None:
        if self._heatmaps is None:
            return None
        grids, box = self._heatmaps
        rows, columns = grids[index].shape
        return Heatmap(rows=rows, columns=columns, values=grids[index].ravel().tolist(), box=box)

    def plot(
        self, result: Result, image: ImageSource | None, options: OverlayOptions
    ) -> Image.Image:
        concepts = list(result.concepts)
        for index, concept in enumerate(concepts[:MAX_CHARTED_CONCEPTS]):
            heatmap = concept.heatmap or self.get_heatmap(index)
            concepts[index] = concept.model_copy(update={"heatmap": heatmap})
        result = result.model_copy(update={"concepts": concepts})
        source = self._get_retained_image() if image is None else image
        patches = find_default_patches(self._finder, result)
        return draw_overlay(source, result, options, self._rules, patches)

    def _get_retained_image(self) -> ImageSource:
        if (image := self._image) is None:
            raise ImageError("This result no longer holds its image: pass it, as in plot(image).")
        if isinstance(image, Path) and _get_file_version(image) != self._file_version:
            raise ImageError(f"{image} has changed or was deleted: pass the original to plot().")
        return image

    def _store_image(self, image: ImageSource) -> None:
        """Retain a copy of `image`, because a caller may reuse one buffer for every frame."""
        if isinstance(image, Image.Image):
            self._image, size = snapshot_image(image), 4 * image.width * image.height
        elif isinstance(image, bytes | bytearray | memoryview):
            self._image, size = bytes(image), len(image)
        elif is_tensor(image):
            self._image, size = image.detach().to("cpu", copy=True), image.nbytes
        else:
            self._image = array = np.array(image)
            size = array.nbytes
        with Plotter._lock:
            Plotter._retained.append((weakref.ref(self), size))
            Plotter._retained_bytes += size
            while Plotter._retained_bytes > MAX_RETAINED_BYTES and len(Plotter._retained) > 1:
                oldest, size = Plotter._retained.popleft()
                Plotter._retained_bytes -= size
                if plotter := oldest():
                    plotter._image = None


def _get_file_version(file: Path) -> tuple[int, int] | None:
    try:
        status = file.stat()
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size
