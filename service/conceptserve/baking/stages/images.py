"""The stage that runs the model over a bake's images, and groups them by purpose."""

import hashlib
import statistics
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import chain, starmap
from pathlib import Path

import numpy as np
from PIL import Image

from conceptserve.baking.inputs import BakeInputs, SkippedFiles
from conceptserve.baking.runner import ShardRunner, WorkerContext
from conceptserve.baking.stages.forward import store_activations
from conceptserve.baking.store import StoredActivations
from conceptserve.bundle.recipe import Recipe
from conceptserve.core.arrays import Array, Pixels
from conceptserve.core.errors import DataError
from conceptserve.core.progress import Progress
from conceptserve.images.decoding.decoder import decode_image
from conceptserve.images.encoding import encode_image
from conceptserve.images.geometry import Size
from conceptserve.images.preprocessing.config import Preprocessing
from conceptserve.methods.tasks import NO_LABEL, get_task, predict_labels
from conceptserve.models.spec import Split
from conceptserve.sources.dataset import Example

_FALLBACK_TRAFFIC_SIZE = 500
_MIN_PREDICTED_IMAGES = 5
"""A class that is predicted for fewer unlabeled images gets no discovered concepts."""
_MIN_REFERENCE_PER_CLASS = 20
_MAX_BLURRED_NEGATIVES = 200
_SIZE_SAMPLE_COUNT = 25
_SMALL_SIDE_RATIO = 0.8
REGRESSION_SAMPLE_FACTOR = 2
"""Discovery splits a regression output's images into a lower and an upper half."""

ExampleGroup = tuple[str, list[Example], int | None]
"""A name for messages, the examples, and their class."""


@dataclass(slots=True)
class BakeImage:
    """One distinct image. Files with identical bytes share an instance."""

    key: str
    """The key of its entry in the `ActivationStore`."""
    sample_hash: int
    """A hash of the bytes and the seed. It determines folds and samples, regardless of order."""
    source: Example
    size: Size
    examples: list[Example] = field(default_factory=list)
    """Its occurrences in concept datasets."""
    is_reference: bool = False
    reference_class: int = -1
    """Its class, if it is a class image that is used as a reference image."""

    def read_activations(
        self, context: WorkerContext, early_features: bool = False
    ) -> StoredActivations:
        return context.store.get(self.key, early_features)

    def create_rng(self) -> np.random.Generator:
        return np.random.default_rng(self.sample_hash)

    def get_fold(self, fold_count: int) -> int:
        return self.sample_hash % fold_count

    def load_pixels(self, context: WorkerContext) -> Pixels:
        """Decode the image again, and return the model's input: (height, width, channels)."""
        return self.source.preprocess(self.source.read(), context.spec.preprocessing)[0]


@dataclass(slots=True, kw_only=True)
class PooledImage(BakeImage):
    """A reference image from a bundle, whose mean activations are broadcast over the grids."""

    activations: StoredActivations

    @classmethod
    def from_row(cls, index: int, row: Array, split: Split) -> BakeImage:
        main, early = np.split(row, [split.layer.channels])
        features = np.broadcast_to(main, (*split.layer.grid, len(main)))
        early_features = np.broadcast_to(early, (*split.map_grid, len(early)))
        empty, geometry = np.zeros(0, np.uint8), np.array([1, 1, 1])
        stored = StoredActivations(empty, features, early_features, empty, empty, geometry)
        return cls("", index, Example(Path()), (1, 1), is_reference=True, activations=stored)

    def read_activations(
        self, context: WorkerContext, early_features: bool = False
    ) -> StoredActivations:
        return self.activations


@dataclass
class ImageSets:
    """A bake's images, grouped by purpose. Any prefix of a list is a random sample of it."""

    examples: list[BakeImage]
    """The training images of the datasets' concepts, including the reference images."""
    taught: list[BakeImage]
    """The same for taught concepts."""
    words: list[BakeImage]
    """The training images of words: all non-synthetic images, up to the recipe's limit."""
    reference: list[BakeImage]
    traffic: list[BakeImage]
    classes: dict[int, list[BakeImage]]
    """By class index or NO_LABEL; none is empty. Each regression output has all class images."""
    labeled_classes: dict[int, list[BakeImage]]
    """As `classes`, without the images that are assigned by prediction."""
    familiar: list[list[list[BakeImage]]]
    """Three groups of lists: one list per class, the --traffic images and the --familiar images."""
    blanks: list[BakeImage]
    training: list[BakeImage]
    """The training images of all concepts."""


@dataclass(frozen=True)
class DownscaledImage:
    """A smaller copy of an image, made when it is read."""

    original: Example
    short_side: int
    preprocessing: Preprocessing

    def read(self) -> bytes:
        image = decode_image(self.original.read(), self.preprocessing).image
        scale = self.short_side / min(image.size)
        size = round(image.width * scale), round(image.height * scale)
        return encode_image(image.resize(size, Image.Resampling.BICUBIC))


def run_model(
    runner: ShardRunner, title: str, jobs: Sequence[tuple[Example, int | None]], seed: int
) -> list[BakeImage | str]:
    """Store the activations of each (example, class) in `jobs`. Return its image or its error."""
    shards = runner.map(title, store_activations, jobs, max(32, runner.context.batcher.size))
    images: list[BakeImage | str] = []
    for (example, _), entry in zip(jobs, chain.from_iterable(shards), strict=True):
        if isinstance(entry, str):
            images.append(entry)
        else:
            digest = hashlib.sha256(f"{seed} {entry.digest}".encode()).digest()
            images.append(BakeImage(entry.key, int.from_bytes(digest[:8]), example, entry.size))
    return images


class ImageRegistry:
    """Runs groups of examples through the model, and maps duplicates to one `BakeImage`."""

    def __init__(self, runner: ShardRunner, seed: int, skips: SkippedFiles) -> None:
        self._runner, self._seed, self._skips = runner, seed, skips
        self._images_by_key: dict[str, BakeImage] = {}

    def register(self, title: str, groups: list[ExampleGroup]) -> list[list[BakeImage]]:
        """Return the distinct images of each of `groups`, reporting progress as `title`."""
        jobs = [(example, label) for _, examples, label in groups for example in examples]
        results, image_groups = iter(run_model(self._runner, title, jobs, self._seed)), []
        for name, examples, _ in groups:
            images, skipped = [], []
            for example, result in zip(examples, results, strict=False):
                if isinstance(result, str):
                    skipped.append((str(example.image), result))
                    continue
                image = self._images_by_key.setdefault(result.key, result)
                if example.scope:
                    image.examples.append(example)
                images.append(image)
            self._skips.add(name, len(examples), skipped)
            image_groups.append(deduplicate_images(images))
        return image_groups


def collect_images(
    runner: ShardRunner, inputs: BakeInputs, recipe: Recipe, skips: SkippedFiles
) -> ImageSets:
    """Run the model on every image of `inputs` that is not in the store, and group the images."""
    spec, registry = runner.context.spec, ImageRegistry(runner, recipe.seed, skips)

    def create_class_group(label: int, examples: list[Example]) -> ExampleGroup:
        if label == NO_LABEL:
            return "the images with no label", examples, None
        return f"the class {spec.labels[label]!r}", examples, label

    groups: list[ExampleGroup] = [
        *((name, dataset.examples, None) for name, dataset in inputs.datasets.items()),
        ("the taught concepts", inputs.taught, None),
        ("the reference", inputs.reference, None),
        ("the traffic", inputs.traffic, None),
        ("--photos", inputs.extra_images, None),
        ("--classes", inputs.unsorted, None),
        ("--familiar", inputs.familiar, None),
        ("the blanks", inputs.blanks, None),
        *starmap(create_class_group, inputs.classes.items()),
    ]
    results = iter(registry.register("Running the model", groups))
    by_dataset = [(dataset, next(results)) for dataset in inputs.datasets.values()]
    taught, reference, traffic, extra, unsorted, familiar, blanks, *by_class = results
    labeled = dict(sorted(zip(inputs.classes, by_class, strict=True)))
    populated = {label: images for label, images in labeled.items() if images}
    classes = dict(populated)
    max_per_class = max(recipe.tcav.max_class_photos, recipe.discovery.photos)
    if spec.output == "regression":
        sample = [image.source for image in unsorted[: REGRESSION_SAMPLE_FACTOR * max_per_class]]
        predicted = dict.fromkeys(range(len(spec.labels)), sample) if sample else {}
    else:
        predicted = _group_by_prediction(runner.context, unsorted, classes.keys())
    groups = list(starmap(create_class_group, predicted.items()))
    by_prediction = registry.register("Sorting photos into classes", groups)
    for label, images in zip(predicted, by_prediction, strict=True):
        classes[label] = deduplicate_images(classes.get(label, ()), images)

    real = deduplicate_images(*(images for data, images in by_dataset if not data.is_synthetic))
    if not reference:
        reference = _select_fallback_reference(real, extra + unsorted, populated, runner.progress)
    for image in reference:
        image.is_reference = True

    groups = [
        ("the small copies", create_blurred_negatives(spec.preprocessing, images, reference), None)
        for dataset, images in by_dataset
        if dataset.open_world
    ]
    blurred = registry.register("Adding small copies", groups)
    examples = deduplicate_images(*(images for _, images in by_dataset), reference, *blurred)
    class_sample = [image for images in classes.values() for image in images[:max_per_class]]
    words = deduplicate_images(real, reference, extra, unsorted, class_sample)
    words = words[: recipe.labeller.max_photos] if inputs.words else []
    discovery_images = class_sample if recipe.is_discovery_enabled else []
    # A drift reference replaces the class images as the familiar ones.
    familiar_classes = [] if recipe.drift_reference else [*labeled.values(), unsorted]
    return ImageSets(
        examples=examples,
        taught=deduplicate_images(taught, reference),
        words=words,
        reference=reference[: recipe.tcav.max_reference_photos],
        traffic=traffic or reference[:_FALLBACK_TRAFFIC_SIZE],
        classes=dict(sorted(classes.items())),
        labeled_classes=labeled,
        familiar=[familiar_classes, [traffic], [familiar]],
        blanks=blanks,
        training=deduplicate_images(examples, taught, words, discovery_images),
    )


def deduplicate_images(*groups: Iterable[BakeImage]) -> list[BakeImage]:
    """Return the first occurrence of each image in `groups`, sorted by `sample_hash`."""
    by_hash: dict[int, BakeImage] = {}
    for image in chain(*groups):
        by_hash.setdefault(image.sample_hash, image)
    return [by_hash[sample_hash] for sample_hash in sorted(by_hash)]


def create_blurred_negatives(
    preprocessing: Preprocessing, examples: list[BakeImage], reference: list[BakeImage]
) -> list[Example]:
    """Return downscaled copies of `reference` if one dataset's `examples` are small.

    Small images are blurred when enlarged to the model's input, and a detector would learn the
    blur. The copies are added as negatives. Both lists must start with a random sample.
    """

    def get_median_side(images: list[BakeImage]) -> int:
        return statistics.median_low(min(image.size) for image in images[:_SIZE_SAMPLE_COUNT])

    if not (negatives := [image for image in reference if not image.source.image_concepts]):
        return []
    side = get_median_side(examples)
    if side >= _SMALL_SIDE_RATIO * min(*preprocessing.size, get_median_side(negatives)):
        return []
    return [
        Example(DownscaledImage(image.source, side, preprocessing), scope=examples[0].source.scope)
        for image in negatives[:_MAX_BLURRED_NEGATIVES]
    ]


def _group_by_prediction(
    context: WorkerContext, images: list[BakeImage], labeled_classes: Collection[int]
) -> dict[int, list[Example]]:
    is_multi_label = get_task(context.spec) == "multi_label"
    classes: dict[int, list[Example]] = {}
    for image in images:
        logits = image.read_activations(context).logits
        labels = np.flatnonzero(predict_labels(logits)) if is_multi_label else [logits.argmax()]
        for label in list(map(int, labels)) or [NO_LABEL]:
            classes.setdefault(label, []).append(image.source)
    # An image omitted from a label that the bundle keeps would count as its false positive.
    required = labeled_classes if is_multi_label else ()
    return {k: v for k, v in classes.items() if len(v) >= _MIN_PREDICTED_IMAGES or k in required}


def _select_fallback_reference(
    examples: list[BakeImage],
    unsorted: list[BakeImage],
    classes: dict[int, list[BakeImage]],
    progress: Progress,
) -> list[BakeImage]:
    """Return `examples` and `unsorted` as the reference images of a bake that has none.

    Images of `classes` are added if that pool is empty or one concept covers over a quarter of it.
    """
    pool = deduplicate_images(examples, unsorted)
    counts = Counter(key for image in examples for e in image.examples for key in e.image_concepts)
    max_count = max(counts.values(), default=0)
    if pool and max_count <= len(pool) / 4:
        return pool
    # Balance the classes, or the baseline would be the logits of the largest class.
    per_class = max(_MIN_REFERENCE_PER_CLASS, min(map(len, classes.values()), default=0))
    for label, images in classes.items():
        for image in images[:per_class]:
            image.reference_class = label
    pool = deduplicate_images(pool, *(images[:per_class] for images in classes.values()))
    if max_count >= len(pool) or len(pool) < 2 or (len(classes) == 1 and not examples):
        raise DataError(
            "There are no negative images for the concepts: give generic images as --reference."
        )
    if examples:
        progress.note(
            "The bake's own few kinds of photo serve as the random ones, which makes the tests "
            "weak. A folder of ordinary photos as --reference gives better results."
        )
    return pool
