"""The mean breakdown of a logit or a margin over a group of images."""

from collections.abc import Sequence
from itertools import chain

import numpy as np

from conceptserve.bundle.storage import Bundle
from conceptserve.core.arrays import Array
from conceptserve.core.errors import OptionError
from conceptserve.explain.explainer import Explainer, ExplanationTrace
from conceptserve.explorer.queries import Json
from conceptserve.explorer.queries.breakdown import build_breakdown
from conceptserve.explorer.queries.classes import ClassQueries
from conceptserve.explorer.queries.concepts import ConceptQueries, get_label


def read_contrast(classes: ClassQueries, indices: Sequence[int]) -> Json | None:
    """Return the mean stored breakdown of the predicted class's margin over the true class.

    The images `indices` share a label and a prediction. It is None if no logits are stored.
    """
    gallery = classes.concepts.require_gallery()
    entries = [gallery.index.photos[index] for index in indices]
    if not (margins := [entry.logits[1] - entry.logits[0] for entry in entries if entry.logits]):
        return None
    true, predicted = _read_mean_contributions(classes, indices)
    pair = entries[0].predicted, entries[0].label
    return _build_contrast(gallery.bundle, predicted - true, margins, pair, from_thumbnails=False)


def explain_label_errors(classes: ClassQueries, indices: Sequence[int]) -> Json | None:
    """Return the mean breakdown of one label's logit over the images `indices`, if it is stored."""
    gallery = classes.concepts.require_gallery()
    entries = [gallery.index.photos[index] for index in indices]
    if not (logits := [entry.logits[0] for entry in entries if entry.logits]):
        return None
    means, _ = _read_mean_contributions(classes, indices)
    baseline = float(gallery.bundle.arrays.cavs.baseline[get_label(entries[0])])
    return build_breakdown(gallery.bundle, means, float(np.mean(logits)), baseline)


def measure_contrast(
    explainer: Explainer, queries: ConceptQueries, indices: Sequence[int], target: int, versus: int
) -> Json:
    """Explain the gallery's images `indices`, and return the mean breakdown of the margin."""
    if max(target, versus) >= len(explainer.spec.labels):
        raise OptionError(f"The model has no class {max(target, versus)}.")
    gallery, bundle = queries.require_gallery(), queries.bundle

    def explain_image(trace: ExplanationTrace) -> tuple[float, Array]:
        # A result lists only the detected concepts, but undetected ones contribute too.
        _, contributions = explainer.scorer.attribute(trace.detections, trace.gradients[None])
        return float(trace.logits[target] - trace.logits[versus]), contributions[0]

    def explain_batch(batch: list[int]) -> list[tuple[float, Array]]:
        inputs = [gallery.preprocess_thumbnail(index) for index in batch]
        traces = explainer.trace_preprocessed(inputs, concepts=1, target=target, versus=versus)
        return list(map(explain_image, traces))

    columns = [bundle.concept_indices[key] for key in explainer.bundle.concept_indices]
    margins, sums = [], np.zeros(len(bundle.concept_indices))
    for margin, contributions in chain.from_iterable(explainer.batcher.map(explain_batch, indices)):
        margins.append(margin)
        sums[columns] += contributions
    means, from_thumbnails = sums / len(margins), not queries.is_held_out
    return _build_contrast(bundle, means, margins, (target, versus), from_thumbnails)


def _read_mean_contributions(classes: ClassQueries, indices: Sequence[int]) -> Array:
    """Return the mean contributions to the true and the predicted class, as `(2, concepts)`."""
    gallery = classes.concepts.require_gallery()
    pairs = np.array([gallery.read_contribution_pair(index) for index in indices], np.float32)
    return classes.merge_gallery_rows(pairs.mean(axis=0))


def _build_contrast(
    bundle: Bundle, means: Array, margins: list[float], pair: tuple[int, int], from_thumbnails: bool
) -> Json:
    target_baseline, versus_baseline = bundle.arrays.cavs.baseline[list(pair)]
    baseline = float(target_baseline - versus_baseline)
    breakdown = build_breakdown(bundle, means, float(np.mean(margins)), baseline)
    return breakdown | {"photos": len(margins), "from_thumbnails": from_thumbnails}
