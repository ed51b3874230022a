"""Measurement of a faster mode's agreement with exact float32, and of top-class margins."""

from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from typing import Literal, NamedTuple

import numpy as np

from conceptserve.core.arrays import Array, Batch, arange, get_array_namespace
from conceptserve.core.progress import StageCallback
from conceptserve.core.records import Record
from conceptserve.engines.base import Inference, Mode
from conceptserve.images.geometry import ImageMetadata
from conceptserve.models.spec import ModelSpec

MIN_IMAGES = 500
MAX_IMAGES = 1000
MIN_SAME_TOP_1 = 0.99
MIN_SHARED_FILTERS = 0.97
_TOP_FILTER_COUNT = 20
# Only this many top classes can become the top class, so errors in other logits are ignored.
_LEADING_CLASS_COUNT = 5
_Comparison = tuple[bool, float, float, float]
"""One image's `same_top_1`, `shared_filters`, `logit_error` and `margin_error`."""


class Agreement(Record):
    """How closely one engine in a faster mode matched exact float32, for one model."""

    engine: str
    precision: str
    decoding: Literal["exact", "fast"] = "exact"
    photos: int
    """The number of images compared. With fast decoding, only those that it applied to."""
    enlarged: bool = False
    """Whether images too small for fast decoding were upscaled first."""
    same_top_1: float
    """The fraction of images whose top class is unchanged."""
    shared_filters: float
    """The mean fraction of an image's 20 most active filters that remain in its top 20."""
    logit_error: float | None = None
    """The maximum root mean square change of an image's logits, including the probe image."""
    margin_error: float | None = None
    """The largest change of the difference between two of an image's leading logits.
    Records from before format 3 have none, and so allow no mode."""

    @property
    def mode(self) -> Mode:
        return Mode(self.precision, self.decoding == "fast")

    @property
    def is_acceptable(self) -> bool:
        """Whether the agreement meets the thresholds at which `auto` may use the mode."""
        return (
            self.photos >= MIN_IMAGES
            and self.margin_error is not None
            and self.same_top_1 >= MIN_SAME_TOP_1
            and self.shared_filters >= MIN_SHARED_FILTERS
        )


class ProbeOutput(NamedTuple):
    """The outputs of one image's forward pass that are compared between modes."""

    logits: Array
    features: Array


def select_effective_agreements(agreements: Iterable[Agreement]) -> tuple[Agreement, ...]:
    """Select one record for each engine and mode from `agreements`, which is oldest first.

    The latest record with at least `MIN_IMAGES` images takes precedence, or else the latest.
    """
    ordered = sorted(agreements, key=lambda record: record.photos >= MIN_IMAGES)
    return tuple({(record.engine, record.mode): record for record in ordered}.values())


def compute_logit_error(logits: Array, expected: Array) -> float:
    """Return the maximum over rows of the RMS difference between `logits` and `expected`."""
    return float(np.sqrt(np.square(logits - expected).mean(axis=-1)).max())


def measure_agreement(
    exact: Inference,
    faster: Inference,
    spec: ModelSpec,
    readers: Sequence[Callable[[], bytes]],
    stage: StageCallback,
    get_stored_output: Callable[[int], ProbeOutput] | None = None,
) -> Agreement:
    """Compare the `faster` mode of a model with its `exact` float32 mode on the same images.

    Each of `readers` returns the bytes of one image. `get_stored_output` returns the output of
    `exact` for an index into `readers`, which saves a forward pass.
    """
    mode = faster.mode
    advance = stage(f"Trying {mode.precision} with {mode.decoding} decoding", len(readers))

    def compare_batch(batch: list[int]) -> list[_Comparison]:
        files = {index: readers[index]() for index in batch}
        pixels, entries = faster.preprocess(list(files.values()))
        pairs = zip(batch, entries, strict=True)
        is_fast = {i: e.fast_path == "full" for i, e in pairs if isinstance(e, ImageMetadata)}
        indices = {row: i for row, i in enumerate(is_fast) if is_fast[i] == mode.fast}
        advance(len(batch))
        if not indices:
            return []
        if get_stored_output:
            expected = list(map(get_stored_output, indices.values()))
        else:
            exact_pixels, _ = exact.preprocess([files[i] for i in indices.values()])
            expected = _compute_outputs(exact, exact_pixels)
        actual = _compute_outputs(faster, pixels[list(indices)])
        return [_compare_outputs(*pair, spec) for pair in zip(expected, actual, strict=True)]

    rows = list(chain.from_iterable(faster.batcher.map(compare_batch, range(len(readers)))))
    columns = np.transpose(rows or [(False, 0.0, np.nan, np.nan)])
    same_top_1, shared_filters, errors, margin_errors = columns
    return Agreement(
        engine=faster.name,
        precision=mode.precision,
        decoding=mode.decoding,
        photos=len(rows),
        same_top_1=same_top_1.mean(),
        shared_filters=shared_filters.mean(),
        logit_error=errors.max() if np.isfinite(errors).all() else None,
        margin_error=margin_errors.max() if np.isfinite(errors).all() else None,
    )


def _compute_outputs(inference: Inference, pixels: Array) -> list[ProbeOutput]:
    outputs = inference.engine.run(pixels)
    return list(map(ProbeOutput, outputs.logits, outputs.features))


def _compare_outputs(expected: ProbeOutput, actual: ProbeOutput, spec: ModelSpec) -> _Comparison:
    totals = (output.features.sum(axis=(0, 1)) for output in (expected, actual))
    expected_top, actual_top = (np.argsort(-total)[:_TOP_FILTER_COUNT] for total in totals)
    return (
        expected.logits.argmax() == actual.logits.argmax(),
        np.isin(expected_top, actual_top).mean(),
        compute_logit_error(actual.logits, expected.logits),
        compute_margin_error(actual.logits, expected.logits, spec),
    )


def compute_margins(logits: Batch, spec: ModelSpec) -> Batch:
    """Return each image's gap between its two largest logits, given `(batch, classes)` logits.

    A sigmoid thresholds each label at zero, so its margin is at most the smallest absolute logit.
    """
    xp = get_array_namespace(logits)
    is_top = arange(logits.shape[1], logits) == logits.argmax(axis=1)[:, None]
    margins = xp.amax(logits, axis=1) - xp.amax(xp.where(is_top, -np.inf, logits), axis=1)
    if spec.output == "sigmoid":
        return xp.minimum(margins, xp.amin(abs(logits), axis=1))
    return margins


def compute_margin_error(actual: Array, expected: Array, spec: ModelSpec) -> float:
    """Return the largest change of any gap that `compute_margins` could select, for one image.

    `actual` and `expected` are its `(classes,)` logits in a faster mode and in exact float32.
    """
    errors = actual - expected
    gap_error = np.ptp(errors[np.argsort(-expected)[:_LEADING_CLASS_COUNT]])
    return float(max(gap_error, np.abs(errors).max()) if spec.output == "sigmoid" else gap_error)
