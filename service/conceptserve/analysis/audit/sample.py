"""One forward pass over the audited images, which retains a few statistics for each."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from conceptserve.analysis.audit.findings import LabelError
from conceptserve.analysis.audit.map_statistics import MapStatistics, compute_concept_maps
from conceptserve.core.arrays import Array, Pixels
from conceptserve.core.errors import DataError, ImageError
from conceptserve.core.progress import StageCallback
from conceptserve.core.threads import map_ordered
from conceptserve.engines.base import ModelOutputs
from conceptserve.explain.explainer import Explainer, ExplanationTrace
from conceptserve.images.preprocessing.preprocessor import preprocess_exact
from conceptserve.methods.metrics import LabelCounts, LabelMatrix
from conceptserve.methods.tasks import NO_LABEL, get_task
from conceptserve.models.spec import ModelSpec
from conceptserve.sources.class_labels.reader import summarize_classes


@dataclass(frozen=True, eq=False)
class AuditSample:
    """The audited images as a single-label problem.

    A multi-label model has one sample for each label, with two classes: `binary_label`, and its
    absence, whose index follows the model's outputs and whose logit is zero.
    """

    explainer: Explainer
    files: list[Path]
    confidence: Array
    """(images, concepts)."""
    maps: MapStatistics
    is_seen: Array
    """(images, concepts): whether a result lists the concept under `seen`."""
    labels: Array
    predicted: Array
    probabilities: Array
    """(images,): the probability of `predicted`, or of `binary_label` if there is one."""
    contrast_classes: Array
    """(images,): the top class other than the label, among all of the model's classes."""
    margins: Array
    """(images,): the logit of the contrast class minus that of the label."""
    binary_label: int | None = None

    def get_class_name(self, label: int) -> str:
        if self.binary_label is not None and label != self.binary_label:
            return f"no {self.get_class_name(self.binary_label)}"
        return self.explainer.spec.classes.get_unique_label(label)

    def get_error_type(self, predicted: int) -> LabelError | None:
        """Return the type of multi-label error in which the class `predicted` is wrongly output."""
        if self.binary_label is None:
            return None
        return "false_positive" if predicted == self.binary_label else "false_negative"

    def get_finding_label(self, label: int) -> str:
        """Return the name under which a finding about this class is reported."""
        return self.get_class_name(label if self.binary_label is None else self.binary_label)

    def to_class_logits(self, logits: Array) -> Array:
        """Map the model's logits, (batch, outputs), to the logits of this sample's classes."""
        if self.binary_label is None:
            return logits
        class_logits = np.full((len(logits), logits.shape[1] + 1), -np.inf)
        class_logits[:, self.binary_label] = logits[:, self.binary_label]
        # The smallest positive logit wins and zero does not, as in `predict_labels`.
        class_logits[:, -1] = np.finfo(float).tiny
        return class_logits

    def run_model(self, pixels: Pixels) -> Array:
        """Return the logits of this sample's classes for a batch of preprocessed images."""
        return self.to_class_logits(self.explainer.engine.run(pixels).logits)

    def load_window(self, image: int) -> Pixels:
        """Read and preprocess the image with the index `image`."""
        return preprocess_exact(self.files[image], self.explainer.spec.preprocessing)[0]

    def compute_maps(self, window: Pixels) -> Array:
        """Return the (rows, columns, concepts) detector maps of one preprocessed image."""
        outputs = self.explainer.engine.run(window[None])
        return np.asarray(compute_concept_maps(self.explainer, outputs)[0])

    def map_traces[T](
        self, images: Array, function: Callable[[int, ExplanationTrace], T], **options: Any
    ) -> Iterator[T]:
        """Trace the images with the indices `images`, and yield `function(index, trace)`."""

        def trace_image(image: int) -> T:
            (trace,) = self.explainer.trace_images([self.files[image]], **options)
            return function(image, trace)

        return map_ordered(trace_image, images.tolist(), self.explainer.batcher.concurrency)


def collect_samples(
    explainer: Explainer,
    classes: dict[int, list[Path]],
    stage: StageCallback,
    observe: Callable[[list[Path], ModelOutputs], None] | None = None,
) -> tuple[list[AuditSample], dict[int, LabelCounts], list[dict[str, str]]]:
    """Run the model over `classes`, the image files of each class index.

    Return the samples, a multi-label model's counts for each label, and the skipped files.
    `observe` is called, on any thread, with each batch's readable files and the model's outputs.
    """
    spec = explainer.spec
    multi_label, skipped = get_task(spec) == "multi_label", []
    if multi_label:
        classes = _merge_identical_files(classes)
        jobs = list(dict.fromkeys((file, NO_LABEL) for files in classes.values() for file in files))
    else:
        jobs = [(file, label) for label, files in classes.items() for file in files]

    def run_batch(batch: list[tuple[Path, int]]) -> list[tuple[Any, ...]]:
        windows, readable = [], []
        for file, label in batch:
            try:
                windows.append(preprocess_exact(file, spec.preprocessing)[0])
                readable.append((file, label))
            except ImageError as error:
                skipped.append({"file": str(file), "error": str(error)})
        if not readable:
            return []
        outputs = explainer.engine.run(np.stack(windows))
        if observe:
            observe([file for file, _ in readable], outputs)
        scorer, rows = explainer.scorer, []
        detections = scorer.detect(outputs.features, outputs.early_features)
        confidence, seen = scorer.merge_max(detections.confidence), scorer.find_seen(detections)
        maps = np.stack(MapStatistics.from_maps(compute_concept_maps(explainer, outputs)), axis=1)
        for row, ((file, label), logits) in enumerate(zip(readable, outputs.logits, strict=True)):
            # A classifier may have too many classes to keep every logit of every image.
            scores = np.array(logits) if multi_label else _compare_classes(spec, logits, label)
            rows.append((file, label, scores, confidence[row], maps[row], seen[row]))
        return rows

    advance, image_rows = stage("Running the model", len(jobs)), []
    for rows in explainer.batcher.map(run_batch, jobs):
        image_rows += rows
        advance(explainer.batcher.size)
    if not image_rows:
        raise DataError(f"No image can be used: {skipped[0]['error']}")
    skipped.sort(key=lambda entry: entry["file"])
    files, labels, scores, *concept_columns = map(list, zip(*image_rows, strict=True))
    confidence, maps, seen = map(np.array, concept_columns)
    statistics = MapStatistics(*maps.swapaxes(0, 1))
    create_sample = partial(AuditSample, explainer, files, confidence, statistics, seen)
    if not multi_label:
        predicted, probabilities, contrasts, margins = map(np.array, zip(*scores, strict=True))
        sample = create_sample(np.array(labels), predicted, probabilities, contrasts, margins)
        return [sample], {}, skipped
    matrix = LabelMatrix.from_classes(classes, dict(zip(files, scores, strict=True)))
    absent = len(spec.labels)
    columns = zip(matrix.labels, matrix.truth.T, matrix.predicted.T, strict=True)
    probabilities = spec.compute_probabilities(matrix.logits)
    samples = [
        create_sample(
            labels=np.where(is_true, label, absent),
            predicted=np.where(is_predicted, label, absent),
            probabilities=probabilities[:, label],
            contrast_classes=np.where(is_true, absent, label),
            margins=np.where(is_true, -1, 1) * matrix.logits[:, label],
            binary_label=label,
        )
        for label, is_true, is_predicted in columns
    ]
    return samples, matrix.count_outcomes(), skipped


def _compare_classes(spec: ModelSpec, logits: Array, label: int) -> tuple[int, float, int, float]:
    """Return the top class, its probability, the top class other than `label`, and its margin."""
    contrast_class = int(np.where(np.arange(len(logits)) == label, -np.inf, logits).argmax())
    probability = float(spec.compute_probabilities(logits).max())
    return int(logits.argmax()), probability, contrast_class, logits[contrast_class] - logits[label]


def _merge_identical_files(classes: dict[int, list[Path]]) -> dict[int, list[Path]]:
    """Replace the copies of an image in several class directories by one of them."""
    shared_images = summarize_classes(classes).shared_images
    originals = {file: shared.files[0] for shared in shared_images for file in shared.files}
    return {label: [originals.get(f, f) for f in files] for label, files in classes.items()}


def sample_indices(indices: Sequence[int] | Array, count: int) -> Array:
    """Return a deterministic random sample of `indices`. A smaller `count` gives a prefix."""
    return np.random.default_rng(0).permutation(indices)[:count]
