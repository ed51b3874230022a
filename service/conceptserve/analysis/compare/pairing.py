"""Pairing two models' classes, and their predictions for the same images."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from conceptserve.analysis.audit.sample import AuditSample
from conceptserve.core.arrays import Array
from conceptserve.core.errors import DataError, OptionError
from conceptserve.methods.tasks import NO_LABEL, get_task
from conceptserve.models.spec import ModelSpec
from conceptserve.sources.class_labels.reader import read_classes


def match_classes(
    old: ModelSpec, new: ModelSpec, labels_path: Path, image_directory: Path | None = None
) -> dict[int, int]:
    """Map the old index of each class in `labels_path` to the new one, without running a model.

    Raise an error if a class is missing from either model, or means something different in each.
    """
    tasks = [get_task(spec).replace("_", "-") for spec in (old, new)]
    if "regression" in tasks or tasks[0] != tasks[1]:
        raise OptionError(
            "--audit needs two single-label or two multi-label classifiers, but the old model's "
            f"task is {tasks[0]} and the new model's is {tasks[1]}."
        )
    old_classes = read_classes(labels_path, old, image_directory)
    try:
        new_classes = read_classes(labels_path, new, image_directory)
    except DataError as error:
        raise DataError(f"The images fit the old model, but not the new one. {error}") from error
    if list(old_classes.values()) != list(new_classes.values()):
        raise DataError(
            f"The two models group the images of {labels_path} into different classes. Use only "
            "labels that name exactly one class in each model."
        )
    indices = dict(zip(old_classes, new_classes, strict=True))
    indices.pop(NO_LABEL, None)
    for old_index, new_index in indices.items():
        by_name = find_class(old, old_index, new), find_class(new, new_index, old)
        if by_name[0] not in (None, new_index) or by_name[1] not in (None, old_index):
            raise DataError(
                f"In {labels_path}, the same images are {old.labels[old_index]!r} for the old "
                f"model and {new.labels[new_index]!r} for the new one, because the models order "
                "their classes differently. Label the images by name, not by index."
            )
    return indices


def find_class(source: ModelSpec, index: int, target: ModelSpec) -> int | None:
    """Return the index in `target` of the class that has the name of `source`'s class `index`."""
    if source.labels == target.labels:
        return index
    with suppress(OptionError):
        return target.classes.get_index(f"label:{source.labels[index]}")
    return None


@dataclass(frozen=True)
class PairedPredictions:
    """Both models' results, with one row for each image and `AuditSample`.

    A multi-label model has a further row for each image, which is correct if all its labels are.
    That row refers to the sample of a label whose result changed, if there is one.
    """

    old: Sequence[AuditSample]
    new: Sequence[AuditSample]
    """In the order of `old`."""
    images: Array
    """(images, 2): each image's index in the old and in the new samples."""
    sample_indices: Array
    before: Array
    after: Array
    """(rows,): whether the old and the new model are correct."""

    def get_sample_rows(self, sample: int) -> Array:
        """Return the row of each image for the sample with the index `sample`."""
        return np.arange(len(self.images)) + sample * len(self.images)

    def get_overall_rows(self) -> Array:
        """Return the row of each image that says whether its whole prediction is correct."""
        return np.arange(len(self.before) - len(self.images), len(self.before))

    def resolve_row(self, row: int) -> list[tuple[AuditSample, int]]:
        """Return the old and the new sample of `row`, each with the image's index in it."""
        sample, (old, new) = self.sample_indices[row], self.images[row % len(self.images)].tolist()
        return [(self.old[sample], old), (self.new[sample], new)]


def pair_predictions(
    old: Sequence[AuditSample], new: Sequence[AuditSample], class_indices: Mapping[int, int]
) -> PairedPredictions:
    """Pair the images that both models ran on. `class_indices` is from `match_classes`."""
    is_multi_label = old[0].binary_label is not None
    old_keys, new_keys = ([(file, NO_LABEL) for file in side[0].files] for side in (old, new))
    if is_multi_label:
        new_samples = {sample.binary_label: sample for sample in new}
        labels = (sample.binary_label for sample in old)
        new = [new_samples[class_indices[label]] for label in labels if label is not None]
    else:
        # A table can list one file under several classes.
        labels_in_new = map(class_indices.__getitem__, old[0].labels.tolist())
        old_keys = list(zip(old[0].files, labels_in_new, strict=True))
        new_keys = list(zip(new[0].files, new[0].labels.tolist(), strict=True))
    old_images, new_images = ({key: i for i, key in enumerate(k)} for k in (old_keys, new_keys))
    images = np.array([(i, new_images[key]) for key, i in old_images.items() if key in new_images])
    if not len(images):
        raise DataError("There is no image that both models can read.")
    before, after = (
        np.array([(sample.predicted == sample.labels)[indices] for sample in samples])
        for samples, indices in zip((old, new), images.T, strict=True)
    )
    sample_indices = np.repeat(np.arange(len(old)), len(images))
    if is_multi_label:
        sample_indices = np.r_[sample_indices, (before != after).argmax(axis=0)]
        before, after = (np.vstack([rows, rows.all(axis=0)]) for rows in (before, after))
    return PairedPredictions(old, new, images, sample_indices, before.ravel(), after.ravel())
