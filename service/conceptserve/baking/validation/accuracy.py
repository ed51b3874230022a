"""Measuring accuracy on labeled images, and rejecting chance-level accuracy or swapped labels."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import chain

import numpy as np

from conceptserve.baking.runner import ShardRunner
from conceptserve.baking.stages.images import BakeImage, deduplicate_images
from conceptserve.bundle.manifest import Accuracy
from conceptserve.core.arrays import Array
from conceptserve.core.errors import ModelError
from conceptserve.methods.metrics import LabelMatrix
from conceptserve.methods.tasks import get_task
from conceptserve.models.spec import ModelSpec

_MIN_IMAGE_COUNT = 10
"""With fewer class images, a good model may score at chance level."""
_MIN_SWAP_FRACTION, _MIN_SWAP_COUNT = 0.8, 8
_MAX_LISTED_ITEMS = 12
RANDOM_AUC, MAX_RANDOM_AUC, _SWAPPED_AUC = 0.5, 0.6, 0.9
_MIN_SWAP_AUC_GAIN = 0.2


def check_class_accuracy(
    runner: ShardRunner, classes: Mapping[int, Sequence[BakeImage]], allow_low: bool
) -> Accuracy | None:
    """Report and check the accuracy on `classes`, whose images must be in the store."""
    if not any(classes.values()):
        return None
    spec = runner.context.spec

    def read_logits(image: BakeImage) -> Array:
        return image.read_activations(runner.context).logits

    if get_task(spec) == "multi_label":
        hashes = {k: [image.sample_hash for image in images] for k, images in classes.items()}
        distinct = deduplicate_images(*classes.values())
        logits = {image.sample_hash: read_logits(image) for image in distinct}
        matrix = LabelMatrix.from_classes(hashes, logits)
        accuracy = check_multi_label_accuracy(matrix, spec, allow_low)
        runner.progress.note(describe_multi_label_accuracy(matrix, accuracy, spec))
        return accuracy
    labels = [label for label, images in classes.items() for _ in images]
    predictions = [int(read_logits(image).argmax()) for image in chain(*classes.values())]
    accuracy = check_accuracy(predictions, labels, spec, allow_low)
    runner.progress.note(f"Accuracy on the class photos: {accuracy.format_summary()}.")
    return accuracy


def check_accuracy(
    predictions: Sequence[int], labels: Sequence[int], spec: ModelSpec, allow_low: bool
) -> Accuracy:
    """Measure a single-label model. Raise ModelError if it is at chance or has swapped labels.

    `predictions` and `labels` hold one class index for each of at least one image.
    """
    truth = np.asarray(labels)
    is_correct = np.asarray(predictions) == truth
    recalls = [is_correct[truth == label].mean() for label in np.unique(truth)]
    balanced = round(float(np.mean(recalls)), 4)
    accuracy = Accuracy(photos=len(truth), correct=int(is_correct.sum()), balanced=balanced)
    if allow_low or accuracy.photos < _MIN_IMAGE_COUNT:
        return accuracy
    is_near_random = accuracy.balanced <= get_random_guess_threshold(len(spec.labels))
    swaps = _find_swapped_classes(predictions, labels)
    if is_near_random or swaps:
        summary = f"The model's accuracy on the class images is {accuracy.format_summary()}."
        if is_near_random:
            summary += f" Chance is {1 / len(spec.labels):.1%}."
        raise _create_error([summary], swaps, spec)
    return accuracy


def check_multi_label_accuracy(matrix: LabelMatrix, spec: ModelSpec, allow_low: bool) -> Accuracy:
    """Measure a multi-label model. Raise ModelError if it is at chance or has swapped labels.

    The check uses ROC AUC, so neither rare labels nor another decision threshold can fail it.
    """
    per_label = [counts.balanced_accuracy for counts in matrix.count_outcomes().values()]
    correct, balanced = matrix.count_exact_matches(), round(float(np.mean(per_label)), 4)
    accuracy = Accuracy(photos=len(matrix.truth), correct=correct, balanced=balanced)
    if allow_low or accuracy.photos < _MIN_IMAGE_COUNT:
        return accuracy
    auc_by_label = zip(matrix.labels, matrix.compute_auc(), strict=True)
    auc = {label: row for label, row in auc_by_label if not np.isnan(row[label])}
    lines = []
    if auc and (mean_auc := np.mean([row[k] for k, row in auc.items()])) <= MAX_RANDOM_AUC:
        lines.append(f"The mean ROC AUC of the labels is {mean_auc:.2f}. Chance is {RANDOM_AUC}.")
    positives = dict(zip(matrix.labels, matrix.truth.sum(axis=0), strict=True))
    top_outputs = {
        label: int(row.argmax())
        for label, row in auc.items()
        if row.max() >= max(_SWAPPED_AUC, row[label] + _MIN_SWAP_AUC_GAIN)
        and positives[label] >= _MIN_SWAP_COUNT
    }
    swaps = _filter_cycles(top_outputs)
    if lines or swaps:
        summary = describe_multi_label_accuracy(matrix, accuracy, spec)
        raise _create_error([summary, *lines], swaps, spec)
    return accuracy


def describe_multi_label_accuracy(matrix: LabelMatrix, accuracy: Accuracy, spec: ModelSpec) -> str:
    outcomes = sorted(matrix.count_outcomes().items(), key=lambda item: item[1].balanced_accuracy)
    get_name = spec.classes.get_unique_label
    per_label = [f"{get_name(label)} {counts.balanced_accuracy:.1%}" for label, counts in outcomes]
    return (
        f"Every label is correct in {accuracy.correct} of {accuracy.photos} class images. "
        f"Balanced accuracy per label, lowest first: {format_list(per_label)}."
    )


def _create_error(findings: list[str], swaps: Mapping[int, int], spec: ModelSpec) -> ModelError:
    get_name = spec.classes.get_unique_label
    if pairs := [f"{get_name(label)!r} as {get_name(swaps[label])!r}" for label in swaps]:
        findings = [*findings, f"It nearly always predicts {format_list(pairs)}."]
    lines = [
        *findings,
        "The likely causes are:",
        "- The label order. --labels must follow the model's outputs. ImageFolder sorts directory "
        "names as text: capitals first, and 0, 1, 10, 2.",
        f"- The preprocessing, which is: {spec.preprocessing.describe()}.",
        "- The weights, if they are not the trained ones.",
        "To bake it as it is, add --allow-low-accuracy.",
    ]
    return ModelError("\n".join(lines))


def _find_swapped_classes(predictions: Sequence[int], labels: Sequence[int]) -> dict[int, int]:
    """Return the classes whose predictions form a cycle. A merely weak class is in no cycle."""
    totals, pairs = Counter(labels), Counter(zip(labels, predictions, strict=True))
    swaps = {
        label: predicted
        for (label, predicted), count in sorted(pairs.items())
        if label != predicted and count >= max(_MIN_SWAP_FRACTION * totals[label], _MIN_SWAP_COUNT)
    }
    return _filter_cycles(swaps)


def _filter_cycles(swaps: dict[int, int]) -> dict[int, int]:
    """Drop the entries of a mapping between classes that do not lead to a cycle."""
    while leaves := [label for label, predicted in swaps.items() if predicted not in swaps]:
        swaps = {label: predicted for label, predicted in swaps.items() if label not in leaves}
    return swaps


def get_random_guess_threshold(class_count: int) -> float:
    return 1 / class_count + min(0.1, 2 / class_count)


def format_list(items: Sequence[str], max_items: int = _MAX_LISTED_ITEMS) -> str:
    suffix = f" and {len(items) - max_items} more" if len(items) > max_items else ""
    return ", ".join(items[:max_items]) + suffix
