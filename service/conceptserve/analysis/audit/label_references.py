"""Choosing the images whose labels are examined, and embedding them and their references.

The labeller is slow, so the number of images that it runs on is bounded.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain, zip_longest
from typing import NamedTuple

import numpy as np

from conceptserve.analysis.audit.sample import AuditSample, sample_indices
from conceptserve.bundle.gallery import Gallery
from conceptserve.core.arrays import Array, Pixels
from conceptserve.core.progress import StageCallback
from conceptserve.core.threads import map_ordered
from conceptserve.sources.labeller.model import Labeller, LabellerInput, compute_store_key

# The model agrees with some wrong labels, so as many near misses as errors are candidates too.
_CANDIDATES_PER_ERROR = 2
_CANDIDATE_FRACTION = 0.15
_CANDIDATE_LIMITS = 300, 1000
_RANDOM_IMAGES_PER_CLASS = 10
_RANDOM_IMAGE_LIMITS = 60, 300
_MAX_GALLERY_IMAGES = 1200
_MAX_GALLERY_IMAGES_PER_CLASS = 30
# Gallery images that are not cached are embedded only to bring a class up to this size.
_MIN_IMAGES_PER_CLASS = 8
_MAX_UNCACHED_GALLERY_IMAGES = 100


class Selection(NamedTuple):
    images: Array
    """The indices of the examined images: the candidates, and then a random sample."""
    weights: Array
    """The number of audited images that each one represents."""
    omitted_error_count: int
    """The number of misclassified images that are not examined."""


class References(NamedTuple):
    """The examined images, followed by images of the gallery."""

    embeddings: Array
    """(examined images + gallery images, features)."""
    gallery: Gallery | None
    gallery_rows: list[int]

    @property
    def gallery_labels(self) -> list[int]:
        return [self.gallery.index.photos[r].label for r in self.gallery_rows if self.gallery]


def select_images(samples: Sequence[AuditSample]) -> Selection:
    """Select the images that the model disputes most, and a sample of each class's others."""
    margins: Array = np.max([sample.margins for sample in samples], axis=0)
    limit = np.clip(round(_CANDIDATE_FRACTION * len(margins)), *_CANDIDATE_LIMITS)
    count = min(_CANDIDATES_PER_ERROR * np.count_nonzero(margins > 0), limit)
    candidates, others = np.split(np.argsort(-margins, kind="stable"), [count])
    others = sample_indices(others, len(others))
    classes = [others[s.labels[others] == label] for s in samples for label in np.unique(s.labels)]
    count = np.clip(max(count, _RANDOM_IMAGES_PER_CLASS * len(classes)), *_RANDOM_IMAGE_LIMITS)
    random = list(dict.fromkeys(_interleave_groups([c[:count].tolist() for c in classes])))[:count]
    images = np.array([*candidates, *random], int)
    weights = np.ones(len(images))
    weights[len(candidates) :] = len(others) / max(len(random), 1)
    return Selection(images, weights, int(np.count_nonzero(np.delete(margins, images) > 0)))


def embed_references(
    labeller: Labeller, sample: AuditSample, images: Array, stage: StageCallback
) -> References:
    """Embed the audited `images`, and the gallery's images of the classes that they involve."""
    advance, threads = (
        stage("Checking the labels", len(images)),
        sample.explainer.batcher.concurrency,
    )

    def embed_window(window: Pixels) -> tuple[str, Array]:
        image = LabellerInput.from_window(window)
        return compute_store_key(image.thumbnail), labeller.embed_regions([image])[0][0].copy()

    keys, embeddings = set(), []
    for key, embedding in map_ordered(
        lambda image: embed_window(sample.load_window(image)), images.tolist(), threads
    ):
        keys.add(key)
        embeddings.append(embedding)
        advance(1)
    gallery = Gallery.from_bundle(sample.explainer.bundle)
    if sample.binary_label is not None or not (gallery and gallery.has_array("labeller_keys")):
        return References(np.array(embeddings), None, [])

    sizes, cached_rows, uncached_rows = Counter(sample.labels[images].tolist()), [], []
    classes = {*sizes, *sample.predicted[images].tolist()}
    for row, key in _iter_gallery_rows(gallery, classes):
        label = gallery.index.photos[row].label
        if key in keys:  # An audited image is no reference for itself.
            continue
        if entry := labeller.store.read(key, ["regions"]):
            cached_rows.append(row)
            embeddings.append(entry["regions"][0].astype(np.float32))
            sizes[label] += 1
        elif sizes[label] < _MIN_IMAGES_PER_CLASS:
            uncached_rows.append(row)
            sizes[label] += 1
    del uncached_rows[_MAX_UNCACHED_GALLERY_IMAGES:]
    embeddings += map_ordered(
        lambda row: embed_window(gallery.preprocess_thumbnail(row)[0])[1], uncached_rows, threads
    )
    return References(np.array(embeddings), gallery, cached_rows + uncached_rows)


def _iter_gallery_rows(gallery: Gallery, classes: set[int]) -> Iterator[tuple[int, str]]:
    """Yield a random sample of the entries of `classes`, with their store keys."""
    labels, keys = (
        np.array([i.label for i in gallery.index.photos]),
        gallery.read_array("labeller_keys"),
    )
    groups = (np.flatnonzero(labels == label) for label in sorted(classes))
    rows = _interleave_groups(
        [sample_indices(g, _MAX_GALLERY_IMAGES_PER_CLASS).tolist() for g in groups]
    )
    return ((row, keys[row].tobytes().hex()) for row in rows[:_MAX_GALLERY_IMAGES])


def _interleave_groups(groups: Sequence[list[int]]) -> list[int]:
    return [item for item in chain.from_iterable(zip_longest(*groups)) if item is not None]
