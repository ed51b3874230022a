"""Checks that stop a bake whose preprocessing or label order is wrong."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import batched, chain
from pathlib import Path

import numpy as np
from scipy.optimize import linear_sum_assignment

from conceptserve.baking.inputs import BakeInputs
from conceptserve.baking.validation import accuracy
from conceptserve.baking.validation.accuracy import MAX_RANDOM_AUC, RANDOM_AUC, format_list
from conceptserve.bundle.manifest import Accuracy
from conceptserve.core.arrays import Array, Pixels
from conceptserve.core.errors import DataError, ImageError, ModelError
from conceptserve.core.progress import Progress
from conceptserve.engines.base import Inference
from conceptserve.images.decoding.decoder import decode_image, read_high_depth_values
from conceptserve.images.preprocessing.preprocessor import preprocess_exact
from conceptserve.methods.metrics import LabelMatrix
from conceptserve.methods.tasks import get_class_name, get_task
from conceptserve.models.spec import ModelSpec
from conceptserve.models.transforms import Transform, check_transform
from conceptserve.sources.class_labels import reader
from conceptserve.sources.class_labels.reader import MIN_CLASS_IMAGES, ClassImageSummary
from conceptserve.sources.dataset import Example

_RANGE_SAMPLE_SIZE, _TRANSFORM_SAMPLE_SIZE = 48, 4
"""The number of images that are checked per source."""
_ORDER_SAMPLE_SIZE = 24
"""The number of images per class that confirm the label order."""


def check_inputs(
    inputs: BakeInputs, spec: ModelSpec, transform: Transform | None, progress: Progress
) -> ClassImageSummary:
    """Check the preprocessing on a sample of each source, and report the class sizes.

    Raises:
        DataError: Images of more than 8 bits do not match the default range, and none is set.
        ModelError: `transform` gives other pixels than the bundle's preprocessing.
    """
    preprocessing = spec.preprocessing
    for examples in inputs.real_sources:
        if preprocessing.value_range is None:
            _check_value_range(sample_evenly(examples, _RANGE_SAMPLE_SIZE))
        if transform is not None:
            for example in sample_evenly(examples, _TRANSFORM_SAMPLE_SIZE):
                with suppress(ImageError):  # The bake skips and reports the file.
                    image = decode_image(example.read(), preprocessing).image
                    check_transform(transform, preprocessing, image, str(example.image))
    summary = _inspect_classes(inputs)
    if spec.output == "regression" and inputs.unsorted:
        progress.note(
            f"{spec.name} is a regression model: the {len(inputs.unsorted)} images of --classes "
            "are used without labels, and no accuracy is measured."
        )
    for sentence in _describe_classes(summary, spec):
        progress.note(sentence)
    return summary


def sample_evenly[T](items: Sequence[T], max_count: int) -> list[T]:
    """Return up to `max_count` evenly spaced elements of `items`."""
    return list(items[:: max(1, math.ceil(len(items) / max_count))])


def preprocess_readable(
    examples: Iterable[Example], spec: ModelSpec
) -> Iterator[tuple[Example, Pixels]]:
    """Yield each example with the model's input for it, omitting unreadable images."""
    for example in examples:
        with suppress(ImageError):  # The bake skips and reports the file.
            yield example, preprocess_exact(example.read(), spec.preprocessing)[0]


def confirm_label_order(
    inputs: BakeInputs, spec: ModelSpec, inference: Inference, progress: Progress
) -> None:
    """Raise ModelError unless the guessed label order fits the predictions strictly best."""
    count, names = len(spec.labels), format_list(spec.labels)
    if spec.output == "regression":
        raise ModelError(
            f"{spec.name} is a regression model, so no class images can confirm the names of its "
            f"outputs ({names}). Name the outputs in --labels."
        )
    samples = {k: sample_evenly(group, _ORDER_SAMPLE_SIZE) for k, group in inputs.classes.items()}
    logits = compute_logits(inference, spec, chain(*samples.values()))
    # scores[label, output] measures how well that output matches the images of that label.
    if get_task(spec) == "multi_label":
        scores = np.full((count, count), RANDOM_AUC)
        if logits:
            matrix = _build_label_matrix(inputs, logits)
            scores[matrix.labels] = np.nan_to_num(matrix.compute_auc(), nan=RANDOM_AUC)
        min_score, template = MAX_RANDOM_AUC, "{!r} as output {} (AUC {:.2f})"
    else:
        scores = np.zeros((count, count))
        for label, examples in samples.items():
            if predictions := [logits[e.image].argmax() for e in examples if e.image in logits]:
                scores[label] = np.bincount(predictions, minlength=count) / len(predictions)
        min_score = accuracy.get_random_guess_threshold(count)
        template = "{!r} as class {} ({:.0%})"

    # The penalty on the diagonal makes any order that ties with the guess win.
    _, assignment = linear_sum_assignment(scores - 1e-6 * np.eye(count), maximize=True)
    if (assignment != np.arange(count)).any() or scores.trace() / count <= min_score:
        matches = list(map(template.format, spec.labels, scores.argmax(axis=1), scores.max(axis=1)))
        raise ModelError(
            "The model has no labels, and its predictions do not confirm the order of the classes' "
            f"names ({names}). It predicts {format_list(matches)}. Check the preprocessing, and "
            "list the names in the order of the model's outputs in --labels."
        )
    progress.note(
        f"Labels: the classes' own names, which the model's predictions confirm: {names}."
    )


def _check_value_range(examples: Sequence[Example]) -> None:
    ranges_by_type: dict[str, list[tuple[float, float, Example]]] = {"floats": [], "integers": []}
    for example in examples:
        # Decoders raise many types on damaged files, which the bake skips and lists.
        with suppress(Exception):
            if (values := read_high_depth_values(example.read())) is not None:
                kind = "floats" if values.dtype.kind == "f" else "integers"
                ranges_by_type[kind].append((float(values.min()), float(values.max()), example))
    for kind, ranges in ranges_by_type.items():
        if not ranges:
            continue
        low = min(minimum for minimum, _, _ in ranges)
        _, high, brightest = max(ranges, key=lambda item: item[1])
        # Integers that never use their top bit most likely come from a sensor with fewer bits.
        if not (low > -0.002 and (high < 1.002 if kind == "floats" else 2**15 <= high < 2**16)):
            white = max(2 ** int(np.nan_to_num(high, posinf=0)).bit_length() - 1, 255)
            raise DataError(
                f"Images such as {brightest.image} hold {kind} from {low:g} to {high:g}, and the "
                "files do not say which values are black and white. Add the range that your "
                f"training used, such as --value-range 0,{white} (in a recipe, value_range under "
                "[model.preprocessing])."
            )


def compute_logits(
    inference: Inference, spec: ModelSpec, examples: Iterable[Example]
) -> dict[object, Array]:
    """Return the logits of each distinct readable image, by `Example.image`."""
    logits: dict[object, Array] = {}
    readable = preprocess_readable({example.image: example for example in examples}.values(), spec)
    for batch in batched(readable, inference.batcher.size):
        outputs = inference.engine.run(np.stack([pixels for _, pixels in batch]))
        logits.update(zip((example.image for example, _ in batch), outputs.logits, strict=True))
    return logits


def check_sample_accuracy(
    inputs: BakeInputs, spec: ModelSpec, inference: Inference, sample_size: int, allow_low: bool
) -> Accuracy | None:
    """Check the accuracy as `check_class_accuracy` does, on up to `sample_size` class images."""
    pairs = [(e, label) for label, examples in inputs.classes.items() for e in examples]
    sample = sample_evenly(pairs, sample_size)
    logits = compute_logits(inference, spec, [example for example, _ in sample])
    if not logits:
        return None
    if get_task(spec) == "multi_label":
        matrix = _build_label_matrix(inputs, logits)
        return accuracy.check_multi_label_accuracy(matrix, spec, allow_low)
    sample = [(example, label) for example, label in sample if example.image in logits]
    predictions = [int(logits[example.image].argmax()) for example, _ in sample]
    return accuracy.check_accuracy(predictions, [label for _, label in sample], spec, allow_low)


def _build_label_matrix(inputs: BakeInputs, logits: dict[object, Array]) -> LabelMatrix:
    """Pair `logits` with the labels. Identical files in several classes get all their labels."""
    images = {label: [e.image for e in examples] for label, examples in inputs.classes.items()}
    for shared in _inspect_classes(inputs).shared_images:
        for label in shared.classes:
            images[label] += shared.files
    return LabelMatrix.from_classes(images, logits)


def _inspect_classes(inputs: BakeInputs) -> ClassImageSummary:
    files = {}
    for label, examples in inputs.classes.items():
        files[label] = [example.image for example in examples if isinstance(example.image, Path)]
    return reader.summarize_classes(files)


def _describe_classes(summary: ClassImageSummary, spec: ModelSpec) -> Iterator[str]:
    name = partial(get_class_name, spec)
    if counts := [f"{name(label)}: {count}" for label, count in summary.image_counts.items()]:
        yield f"Photos in each class: {format_list(counts, 50)}."
    shared = [" = ".join(map(str, image.files)) for image in summary.shared_images]
    if shared and get_task(spec) == "single_label":
        yield f"Photos in more than one class ({len(shared)}): {format_list(shared)}."
    if undersized := [name(label) for label in summary.undersized_classes]:
        yield (
            f"Classes too small to test, with fewer than {MIN_CLASS_IMAGES} photos "
            f"({len(undersized)}): {format_list(undersized)}."
        )
