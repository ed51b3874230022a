"""The memory budget of responses, from a request's admission until its last byte is sent.

A request reserves its estimated response size before any image runs, so a rejected request costs
no inference. The finished response replaces the estimate with its exact size.
"""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from statistics import fmean

from conceptserve.bundle.manifest import Manifest
from conceptserve.core.errors import OverloadedError, TooLargeError
from conceptserve.core.options import Options, OverlayOptions
from conceptserve.explain.examples import MAX_ILLUSTRATED_CONCEPTS, PATCH_SIZE, SIMILAR_IMAGE_SIZE
from conceptserve.methods.contributions import MAX_BASIS
from conceptserve.serving.admission.memory import MB

# Only responses up to this size may use the last tenth of the buffer, so that clients that do not
# read large responses cannot block ordinary requests.
_SMALL_RESPONSE_BYTES = 128 * 2**10
_LARGE_RESPONSE_FRACTION = 0.9
# The JSON bytes of each part of a result, without labels, concept ids, names and categories.
_RESULT_BYTES, _PREDICTION_BYTES = 1040, 85
_VOTE_AND_TCAV_BYTES, _DETECTION_BYTES, _HEATMAP_BYTES, _HEATMAP_CELL_BYTES = 310, 220, 60, 6
# A JPEG of a detailed image in base64, and the other fields of an example.
_EXAMPLE_PIXEL_BYTES, _EXAMPLE_BYTES = 0.55, 900


class ResponseBuffer:
    """Counts the bytes that the responses of one process have reserved, up to `capacity`.

    `on_release` is called with each reservation's peak size when it is closed.
    """

    def __init__(self, capacity: int, on_release: Callable[[int], None]) -> None:
        self.capacity, self.used_bytes, self.on_release = capacity, 0, on_release


class ResponseReservation(AbstractContextManager["ResponseReservation"]):
    """The bytes that one response has reserved in `buffer`. It is closed on context exit.

    `copy_count` copies of the response exist while the transport sends it.
    """

    def __init__(self, buffer: ResponseBuffer, copy_count: int = 1) -> None:
        self._buffer, self._copy_count = buffer, copy_count
        self.reserved_bytes = self._peak_bytes = 0
        self.is_pipelined = False
        """Whether earlier responses of its stream are unsent. It then never counts as small."""

    def reserve(self, size: int) -> None:
        """Reserve memory for a response of `size` bytes.

        Raise TooLargeError if it exceeds the limit, or OverloadedError if the buffer is too full.
        """
        buffer, required = self._buffer, size * self._copy_count
        limit = buffer.capacity
        if self.is_pipelined or required > _SMALL_RESPONSE_BYTES:
            limit = int(limit * _LARGE_RESPONSE_FRACTION)
        if required > limit:
            raise TooLargeError(
                f"The response would need about {math.ceil(required / MB):,} MB, and the limit is "
                f"{limit // MB:,} MB. Send fewer images per request, lower `concepts` or `top_k`, "
                "omit `heatmaps` or `examples`, or raise the server's --request-memory-mb."
            )
        if buffer.used_bytes - self.reserved_bytes + required > limit:
            raise OverloadedError(
                f"Response buffer full: {buffer.used_bytes:,} of {limit:,} bytes in use and "
                f"{required:,} required (--request-memory-mb); try again."
            )
        self.resize(size)

    def resize(self, size: int) -> None:
        """Set the reservation to `size` bytes that already exist, without checking the limit."""
        required = size * self._copy_count
        self._buffer.used_bytes += required - self.reserved_bytes
        self.reserved_bytes, self._peak_bytes = required, max(self._peak_bytes, required)

    def close(self) -> None:
        """Release the reservation. Further calls have no effect."""
        self.resize(0)
        self._buffer.on_release(self._peak_bytes)
        self._peak_bytes = 0

    def __exit__(self, *exc_info: object) -> None:
        self.close()


class ResultSizeEstimator:
    """Estimates the JSON size of one bundle's results from the options alone."""

    def __init__(self, manifest: Manifest) -> None:
        concepts, labels = manifest.concepts, manifest.model.labels
        self._concept_count, self._label_count = len(concepts), len(labels)
        self._label_bytes = fmean(len(label.encode()) for label in labels)
        self._name_bytes = fmean(len(f"{c.id}{c.name}{c.category}".encode()) for c in concepts)
        self._cell_count = math.prod(manifest.model.split.map_grid)

    def estimate_bytes(self, options: Options) -> int:
        """Return the approximate size of one image's result for `options`."""
        prediction_count = min(options.top_k, self._label_count)
        size = _RESULT_BYTES + prediction_count * (_PREDICTION_BYTES + self._label_bytes)
        if options.explain:
            listed_count = detected_count = self._concept_count
            if options.concepts != "all":
                listed_count = min(options.concepts, listed_count)
                detected_count = min(listed_count, MAX_BASIS)
            detection_bytes = _DETECTION_BYTES + self._name_bytes
            if options.heatmaps:
                detection_bytes += _HEATMAP_BYTES + _HEATMAP_CELL_BYTES * self._cell_count
            size += listed_count * (_VOTE_AND_TCAV_BYTES + 2 * self._name_bytes)
            size += detected_count * detection_bytes
            patch_count = min(detected_count, MAX_ILLUSTRATED_CONCEPTS)
            pixel_count = patch_count * PATCH_SIZE**2 + SIMILAR_IMAGE_SIZE**2
            field_bytes = (patch_count + 1) * (_EXAMPLE_BYTES + self._label_bytes)
            size += options.examples * (_EXAMPLE_PIXEL_BYTES * pixel_count + field_bytes)
        return math.ceil(size)


def estimate_overlay_bytes(options: OverlayOptions) -> int:
    """Return the approximate size of an encoded overlay."""
    bytes_per_pixel = 2 if options.format == "png" else 0.25
    return math.ceil(bytes_per_pixel * options.size**2)
