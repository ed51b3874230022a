"""What the bundle knows about the training images, from which a shortcut must have been learnt."""

import io
from collections.abc import Mapping, Sequence
from functools import cached_property, partial

import numpy as np
from PIL import Image

from conceptserve.analysis.audit.map_statistics import MapStatistics, compute_concept_maps
from conceptserve.analysis.audit.sample import AuditSample, sample_indices
from conceptserve.bundle.gallery import Gallery
from conceptserve.core.arrays import Array, Pixels
from conceptserve.core.threads import map_ordered
from conceptserve.explain.explainer import Explainer
from conceptserve.explain.gallery_parts import encode_thumbnail
from conceptserve.methods.overlays import MAX_IMAGES, Overlay, find_overlays

_MIN_IMAGES_PER_CLASS = 8
_MIN_SAMPLE_SIZE = 64


def compress_like_gallery(window: Pixels) -> Pixels:
    """Give `window` the size and the JPEG artifacts of a thumbnail, so that their pixels match."""
    return np.atleast_3d(np.asarray(Image.open(io.BytesIO(encode_thumbnail(window))), np.uint8))


class TrainingImages:
    """The gallery, and a sample of its images of the classes `labels` for the model to run on.

    Without a gallery the sample is empty.
    """

    def __init__(self, explainer: Explainer, labels: Sequence[int]) -> None:
        self._explainer, self._gallery = explainer, Gallery.from_bundle(explainer.bundle)
        self._entries = self._gallery.index.photos if self._gallery else ()
        self._entry_labels = np.array([entry.label for entry in self._entries], int)
        self._labels = [label for label in labels if len(self._find_entries(label))]
        count = max(_MIN_IMAGES_PER_CLASS, _MIN_SAMPLE_SIZE // max(len(self._labels), 1))
        groups = (sample_indices(self._find_entries(label), count) for label in self._labels)
        self._sampled = np.array([entry for group in groups for entry in group], int)

    def select(self, label: int) -> Array:
        """Return the mask of the sampled images that have the class `label`."""
        entries = (self._entries[index] for index in self._sampled)
        return np.array([label in (entry.labels or (entry.label,)) for entry in entries], bool)

    def load_window(self, image: int) -> Pixels:
        """Return the model's input for the index `image` of the sample."""
        return self._load_entry(self._sampled[image])

    @cached_property
    def maps(self) -> MapStatistics:
        """The statistics of the sample, which must not be empty."""

        def run_batch(images: list[int]) -> MapStatistics:
            outputs = self._explainer.engine.run(np.stack(list(map(self.load_window, images))))
            return MapStatistics.from_maps(compute_concept_maps(self._explainer, outputs))

        batches = self._explainer.batcher.map(run_batch, range(len(self._sampled)))
        return MapStatistics.concatenate(list(batches))

    @cached_property
    def overlays(self) -> Mapping[int, Overlay]:
        """The overlay of each class that has one."""
        # Other classes are needed to show that an overlay belongs to one.
        others = np.setdiff1d(self._entry_labels, self._labels)[: max(2 - len(self._labels), 0)]
        map_classes = partial(map_ordered, threads=self._explainer.batcher.concurrency)
        return find_overlays([*self._labels, *others.tolist()], self.load_class, map_classes)

    def load_class(self, label: int) -> list[Pixels]:
        """Return the images of the class `label` that `Overlay.examples` indexes."""
        return list(map(self._load_entry, sample_indices(self._find_entries(label), MAX_IMAGES)))

    def compute_frequencies(self, sample: AuditSample, label: int) -> Array:
        """Return the (2, concepts) mean confidence in the class `label`, and in the others.

        Unless the gallery has enough images of both, the predictions for `sample` stand in for it.
        """
        count, others = len(self._find_entries(label)), self._entry_labels != label
        if count < _MIN_IMAGES_PER_CLASS or not others.any():
            groups = sample.predicted == label, sample.predicted != label
            return np.array([sample.confidence[g].sum(axis=0) / max(g.sum(), 1) for g in groups])
        own = self._confidence_sums[label]
        rest = np.sum(list(self._confidence_sums.values()), axis=0) - own
        return np.array([own / count, rest / others.sum()])

    @cached_property
    def _confidence_sums(self) -> dict[int, Array]:
        sums = {}
        for label in np.unique(self._entry_labels).tolist():
            assert self._gallery is not None
            rows = self._find_entries(label)
            sums[label] = self._gallery.read_confidence(slice(rows[0], rows[-1] + 1)).sum(axis=0)
        return sums

    def _load_entry(self, entry: int) -> Pixels:
        assert self._gallery is not None
        return self._gallery.preprocess_thumbnail(int(entry))[0]

    def _find_entries(self, label: int) -> Array:
        return np.flatnonzero(self._entry_labels == label)
