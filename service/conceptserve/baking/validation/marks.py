"""Warning of a mark that only one class's images have, since a model is likely to learn it."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from conceptserve.baking.runner import ShardRunner
from conceptserve.baking.stages.images import BakeImage
from conceptserve.bundle.gallery import Gallery
from conceptserve.bundle.storage import Bundle
from conceptserve.core.arrays import Pixels
from conceptserve.explain.reasons import describe_position
from conceptserve.explain.summary import SEEN_THRESHOLD
from conceptserve.methods import overlays
from conceptserve.methods.tasks import NO_LABEL
from conceptserve.sources.labeller.vocabulary import is_mark

_MIN_FREQUENCY, _MAX_OTHER_FREQUENCY = 0.8, 0.03


def report_class_marks(
    runner: ShardRunner, classes: Mapping[int, Sequence[BakeImage]], bundle: Bundle
) -> None:
    """Add a note for each of `classes` whose images share an overlay or a concept for a mark."""
    spec = bundle.manifest.model
    if spec.output == "regression":
        return

    def load_thumbnails(label: int) -> list[Pixels]:
        images = classes[label][: overlays.MAX_IMAGES]
        return [image.read_activations(runner.context).thumbnail for image in images]

    marks = {}
    for label, overlay in overlays.find_overlays(
        filter(classes.get, classes), load_thumbnails
    ).items():
        if not (overlay.is_central or overlay.is_aligned):
            position = describe_position(overlay.box, overlay.mask.shape[::-1])
            marks[label] = f"the same mark {position}", overlay.frequency, overlay.other_frequency
    if gallery := Gallery.from_bundle(bundle):
        marks = dict(_iter_mark_concepts(gallery)) | marks
    marks.pop(NO_LABEL, None)
    for label, (mark, frequency, other_frequency) in marks.items():
        runner.progress.note(
            f"Possible shortcut: {frequency:.0%} of the photos of "
            f"{spec.classes.get_unique_label(label)} show {mark}, and {other_frequency:.0%} of the "
            "others. `conceptserve audit` tests whether the model relies on it."
        )


def _iter_mark_concepts(gallery: Gallery) -> Iterator[tuple[int, tuple[str, float, float]]]:
    """Yield a class with a mark's phrase, and its frequency in that class and in the others."""
    labels = np.array([image.label for image in gallery.index.photos])
    for index, concept in enumerate(gallery.bundle.manifest.concepts):
        if not is_mark(concept):
            continue
        is_seen = gallery.read_confidence(np.s_[:, index]) >= SEEN_THRESHOLD
        for label in np.unique(labels[is_seen]).tolist():
            own, others = is_seen[labels == label], is_seen[labels != label]
            if min(len(own), len(others)) < overlays.MIN_IMAGES:
                continue
            if own.mean() >= _MIN_FREQUENCY and others.mean() <= _MAX_OTHER_FREQUENCY:
                yield label, (concept.phrase or concept.name, own.mean(), others.mean())
