"""A batch's options as an array with one row per image, which can be moved to a device."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from conceptserve.core.arrays import Array, Batch, arange, cast, get_array_namespace
from conceptserve.core.errors import OptionError
from conceptserve.core.options import Options
from conceptserve.images.geometry import ImageMetadata
from conceptserve.models.spec import ModelSpec

DecodedRequests = Sequence[tuple[ImageMetadata, Options]]

NO_CLASS = -1
# The columns of `encode_options`.
TARGET_COLUMN, VERSUS_COLUMN, ALL_CONCEPTS_COLUMN, FRAME_COLUMNS = 0, 1, 2, slice(3, 7)


class OutputSizes(NamedTuple):
    """The maximum of each option over the images of a batch."""

    top_k: int
    concept_count: int
    explain: bool = True
    all_concepts: bool = False
    heatmaps: bool = False


def resolve_class_indices(options: Options, spec: ModelSpec) -> tuple[int, int]:
    """Return the target and contrast class indices (NO_CLASS if unset), or raise OptionError."""
    if spec.output == "regression":
        if options.versus is not None:
            raise OptionError(
                f"`versus` needs classes, but {spec.name} is a regression model. "
                "Select an output with `target`."
            )
        # Outputs have different units, so the largest is no better a default than the first.
        return spec.classes.get_index(0 if options.target is None else options.target), NO_CLASS
    if options.target is None and options.versus is None:
        return NO_CLASS, NO_CLASS
    target, versus = (
        NO_CLASS if name is None else spec.classes.get_index(name)
        for name in (options.target, options.versus)
    )
    if versus != NO_CLASS and (versus == target or len(spec.labels) == 1):
        raise OptionError(f"`versus` ({options.versus!r}) must differ from the target class.")
    return target, versus


def encode_options(requests: DecodedRequests, spec: ModelSpec) -> Array:
    """Return a (batch, 7) array: target, contrast class, `concepts == "all"` and visible box."""
    rows = []
    for meta, options in requests:
        target, versus = resolve_class_indices(options, spec)
        rows.append((target, versus, options.concepts == "all", *meta.view.visible_fractions))
    return np.array(rows, np.float32)


def compute_output_sizes(requests: DecodedRequests, concept_count: int) -> OutputSizes:
    explained = [options for _, options in requests if options.explain]
    limits = {options.concepts for options in explained}
    counts = [concept_count if limit == "all" else limit for limit in limits]
    return OutputSizes(
        top_k=max([options.top_k for _, options in requests]),
        concept_count=max(counts, default=0),
        explain=bool(explained),
        all_concepts="all" in limits,
        heatmaps=any(options.heatmaps for options in explained),
    )


def select_target_and_contrast(batch_options: Batch, logits: Batch) -> tuple[Batch, Batch]:
    """Return each image's target and contrast class, both of shape (batch,).

    The default target is the class with the largest logit, other than the contrast class.
    """
    xp = get_array_namespace(logits)
    target = cast(batch_options[:, TARGET_COLUMN], "int64")
    versus = cast(batch_options[:, VERSUS_COLUMN], "int64")
    eligible = xp.where(arange(logits.shape[1], logits) == versus[:, None], -np.inf, logits)
    return xp.where(target == NO_CLASS, eligible.argmax(axis=1), target), versus


def compute_grad_outputs(batch_options: Batch, logits: Batch) -> Batch:
    """Return (batch, classes) weights: 1 for the target, and -1 for the contrast class."""
    classes = arange(logits.shape[1], logits)
    target, versus = select_target_and_contrast(batch_options, logits)
    return cast(classes == target[:, None], "float32") - cast(classes == versus[:, None], "float32")
