"""Queries about a bundle that do not depend on the pending edits."""

from collections import defaultdict
from typing import Literal

import numpy as np

from conceptserve.bundle.gallery import Gallery, GalleryImage
from conceptserve.bundle.storage import Bundle
from conceptserve.core.arrays import Array
from conceptserve.core.errors import NotFoundError
from conceptserve.explorer.queries import Json, round_values
from conceptserve.methods.discovery.grouping import group_concepts
from conceptserve.methods.tasks import NO_LABEL, Task, get_task
from conceptserve.methods.tcav import ClassResults

Outcome = Literal["correct", "confused", "false_negative", "false_positive"]


def get_outcome(entry: GalleryImage, task: Task) -> Outcome | None:
    """Return the outcome for the entry's class or label. A regression entry has none."""
    if task == "regression":
        return None
    if task == "single_label":
        return "correct" if entry.predicted == entry.label else "confused"
    if entry.label == NO_LABEL:
        return "false_positive"
    # Galleries before format 3 store only the probability.
    if entry.predicted_labels is None:
        return "correct" if get_probability(entry) > 0.5 else "false_negative"
    return "correct" if entry.label in entry.predicted_labels else "false_negative"


def is_image_correct(entry: GalleryImage, task: Task) -> bool:
    """Return whether the entry's image has the right class, or all the right labels."""
    return get_outcome(entry, task) == "correct" and entry.labels == entry.predicted_labels


def get_label(entry: GalleryImage) -> int:
    """Return the class, label or regression output that the entry is listed under."""
    return entry.predicted if entry.label == NO_LABEL else entry.label


def get_probability(entry: GalleryImage) -> float:
    """Return the probability of `get_label(entry)`, for an entry that is not a regression's."""
    probability = entry.predicted_probability if entry.label == NO_LABEL else entry.probability
    assert probability is not None
    return probability


def _select_classes(results: ClassResults, gallery: Gallery) -> ClassResults:
    """Return the rows for the classes of `gallery`. A class that the bake lacked has no effects."""
    labels = sorted({entry.label for entry in gallery.index.photos} - {NO_LABEL})
    stored_rows = {label: row for row, label in enumerate(results.classes.tolist())}
    rows = [stored_rows.get(label, -1) for label in labels]

    def select_rows(array: Array, default: float) -> Array:
        return np.concatenate([array, np.full((1, *array.shape[1:]), default, array.dtype)])[rows]

    return ClassResults(
        classes=np.array(labels),
        photos=select_rows(results.photos, 0),
        score=select_rows(results.score, 0.5),
        influence=select_rows(results.influence, 0),
        p_value=select_rows(results.p_value, 1),
        q_value=select_rows(results.q_value, 1),
    )


class ConceptQueries:
    """Queries on a bundle's arrays and a gallery. A `label` is a class's index."""

    def __init__(self, bundle: Bundle, held_out: Gallery | None = None) -> None:
        self.bundle, self.gallery = bundle, held_out or Gallery.from_bundle(bundle)
        self.is_held_out = held_out is not None
        self.tcav = (
            _select_classes(bundle.arrays.tcav, held_out) if held_out else bundle.arrays.tcav
        )
        """The bake's TCAV results, with a row for each class of the gallery."""
        concepts = bundle.manifest.concepts
        self.concept_ids = [concept.id for concept in concepts]
        self.class_rows = {label: row for row, label in enumerate(self.tcav.classes.tolist())}
        """Each class's row in the TCAV arrays."""
        self.discovery_classes = np.array([c.found_in if c.is_discovered else -1 for c in concepts])
        """The class in which each concept was discovered, or -1."""
        self.is_tested = np.array([concept.tested for concept in concepts])
        self.mean_contributions = self.gallery.read_mean_contributions() if self.gallery else None
        """Shape (classes, concepts), if the gallery has them."""
        self.class_images: dict[int, list[int]] = defaultdict(list)
        """The indices of each class's gallery entries."""
        self.false_positives: dict[int, list[int]] = defaultdict(list)
        """For a multi-label model, the indices of each label's false-positive entries."""
        self.task = get_task(bundle.manifest.model)
        if self.gallery:
            self.groups = np.array([self.gallery.index.groups[key] for key in self.concept_ids])
            self.silhouettes = self.gallery.index.silhouettes
            for index, entry in enumerate(self.gallery.index.photos):
                indices = self.false_positives if entry.label == NO_LABEL else self.class_images
                indices[get_label(entry)].append(index)
        else:
            recipe, vectors = bundle.manifest.recipe, bundle.arrays.cavs.vectors
            settings = recipe.discovery.grouping, recipe.discovery.groups, recipe.seed
            self.groups, self.silhouettes = group_concepts(vectors, *settings)

    def require_gallery(self) -> Gallery:
        if self.gallery is None:
            raise NotFoundError("This bundle has no gallery of class images.")
        return self.gallery

    def get_concept_index(self, concept_id: str) -> int:
        if concept_id not in self.bundle.concept_indices:
            raise NotFoundError(f"The bundle has no concept {concept_id[:200]!r}.")
        return self.bundle.concept_indices[concept_id]

    def get_class_row(self, label: int) -> int:
        """Return the row of class `label` in the TCAV arrays, or raise NotFoundError."""
        if label not in self.class_rows:
            raise NotFoundError(f"The gallery has no images of class {label}.")
        return self.class_rows[label]

    def group_by_outcome(self, label: int) -> dict[Outcome | None, list[int]]:
        """Group the gallery indices of class `label`, with its false positives, by outcome."""
        entries = self.require_gallery().index.photos
        groups: dict[Outcome | None, list[int]] = defaultdict(list)
        for index in (*self.class_images[label], *self.false_positives[label]):
            groups[get_outcome(entries[index], self.task)].append(index)
        return groups

    def list_concept_filters(self, concept: int) -> list[tuple[int, float]]:
        """Return the filters of `concept` (CAF), each with its mean activation."""
        filters = self.bundle.arrays.filters
        caf = filters.caf[concept]
        return list(zip(caf.tolist(), round_values(filters.mean[concept, caf]), strict=True))

    def describe_filter(self, filter_index: int) -> Json:
        """Return the concepts (FAC) of the filter `filter_index`, and its top-activating images."""
        filters = self.bundle.arrays.filters
        if filter_index >= len(filters.fac):
            raise NotFoundError(f"The layer has {len(filters.fac)} filters.")
        examples = []
        if self.gallery:
            indices = self.gallery.read_array("filter_photos", filter_index)
            peaks = self.gallery.read_array("filter_peaks", filter_index)
            examples = list(zip(indices.tolist(), round_values(peaks), strict=True))
        fac = filters.fac[filter_index].tolist()
        concepts = [(self.concept_ids[i], round_values(filters.mean[i, filter_index])) for i in fac]
        return {"concepts": concepts, "examples": examples}
