"""The dry run: estimating the concepts, duration and disk usage of a bake, and plotting masks."""

import math
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.colors import to_rgba
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from conceptserve.analysis.document import Document, Table
from conceptserve.baking.planning import BakePlan
from conceptserve.baking.validation.input_checks import check_sample_accuracy
from conceptserve.core.arrays import Array, Pixels
from conceptserve.core.errors import ImageError
from conceptserve.core.threads import map_ordered
from conceptserve.explain.overlay.regions import PALETTE
from conceptserve.images.preprocessing.preprocessor import preprocess_exact
from conceptserve.methods.concept import ConceptKey
from conceptserve.methods.tasks import NO_LABEL, get_class_name
from conceptserve.models.spec import create_probe_pixels
from conceptserve.sources.dataset import Example

_DATASET_SAMPLE_SIZE = 2000
_CLASS_SAMPLE_SIZE = 200
_PLOTS_PER_DATASET = 4
_COLOR_STATUS = "counted in the bake"
# Total duration divided by that of the forward pass, measured on ResNet18.
_DURATION_FACTOR = 1.4

type _MaskedImage = tuple[Pixels, dict[ConceptKey, Array]]


@dataclass
class _DatasetSummary:
    """Estimates from a random sample of each dataset."""

    counts: Counter[ConceptKey]
    """The estimated number of examples of each concept, under its final name."""
    plot_samples: list[_MaskedImage]
    skipped: list[tuple[str, str]]
    seconds_per_image: float


def build_preview(plan: BakePlan, plot_path: Path) -> Document:
    """Report what `plan` would do, and plot sample images with their masks to `plot_path`.

    Like the bake, it raises ModelError if the accuracy on the class images is at chance level.
    """
    inputs, spec = plan.inputs, plan.spec
    inference, allow_low = plan.runner.context.inference, plan.request.config.allow_low_accuracy
    accuracy = check_sample_accuracy(inputs, spec, inference, _CLASS_SAMPLE_SIZE, allow_low)
    summary = _sample_datasets(plan)
    seconds = _estimate_duration(plan, summary.seconds_per_image)
    counts = summary.counts
    statuses = {key: _get_concept_status(plan, key, count) for key, count in counts.most_common()}
    if summary.plot_samples:
        _plot_masks(summary.plot_samples, plot_path)
    sources = [
        (name, dataset.format, len(dataset.examples), len(dataset.concepts))
        for name, dataset in inputs.datasets.items()
    ]
    source_fields = "path", "format", "photos", "concepts"
    classes = [(get_class_name(spec, k), n) for k, n in plan.class_summary.image_counts.items()]
    data: dict[str, Any] = {
        "sources": [dict(zip(source_fields, row, strict=True)) for row in sources],
        "concepts": [{**k._asdict(), "examples": counts[k], "fate": statuses[k]} for k in statuses],
        "classes": dict(classes),
        "accuracy": accuracy and accuracy.model_dump(),
        "skipped": dict(summary.skipped),
        "images": inputs.image_count,
        "seconds": round(seconds),
        "bytes": plan.required_bytes,
        "words": len(inputs.words),
        "images_to_label": plan.labeller_image_count,
        "not_carried_over": plan.carry_over.not_carried_over,
        "picture": str(plot_path) if summary.plot_samples else None,
    }
    facts = [
        ("Model", f"{spec.name}, at {spec.split.layer.name}"),
        ("Preprocessing", spec.preprocessing.describe()),
        ("Accuracy on the class photos", accuracy and accuracy.format_summary()),
        ("Images", inputs.image_count),
        ("Classes", len(inputs.classes.keys() - {NO_LABEL})),
        ("Concepts kept from data sets", sum(status == "kept" for status in statuses.values())),
        ("Words to look for", len(inputs.words)),
        ("Images for the labeller", plan.labeller_image_count),
        ("Expected time", f"{seconds / 60:.1f} min, less what is already stored"),
        ("Disk for activations", f"{data['bytes'] / 1e9:.2f} GB"),
        ("Masks drawn in", data["picture"]),
    ]
    concepts = [(k.name, k.category, counts[k], statuses[k]) for k in statuses if counts[k]]
    caption = f"Estimated from {_DATASET_SAMPLE_SIZE} photos where a data set has more."
    if absent_count := sum(not counts[k] and statuses[k] != _COLOR_STATUS for k in statuses):
        caption += f" {absent_count} more are named but never seen."
    tables = [
        Table("Data sets", ("Path", "Format", "Photos", "Concepts"), sources),
        Table("Concepts", ("Name", "Category", "Examples", "Fate"), concepts, caption),
        Table("Classes", ("Class", "Photos"), classes),
        Table("Files that will be skipped", ("File", "Cause"), summary.skipped[:50]),
        Table("The bake", ("", ""), facts),
    ]
    return Document("Dry run", data, tables)


def _sample_datasets(plan: BakePlan) -> _DatasetSummary:
    recipe, preprocessing = plan.request.recipe, plan.spec.preprocessing

    def read_example(example: Example) -> _MaskedImage | str:
        try:
            pixels, meta = preprocess_exact(example.read(), preprocessing)
            masks = example.compute_masks(meta.view, meta.orientation)
        except ImageError as error:
            return str(error)
        return pixels, {key: mask for key, mask in masks.items() if mask.sum() >= recipe.min_region}

    counts: dict[ConceptKey, float] = dict.fromkeys(plan.inputs.concept_keys, 0)
    plot_samples: list[_MaskedImage] = []
    skipped, start_time, image_count = list(plan.skips.files), time.perf_counter(), 0
    for dataset in plan.inputs.datasets.values():
        order = np.random.default_rng(recipe.seed).permutation(len(dataset.examples))
        examples = [dataset.examples[i] for i in order[:_DATASET_SAMPLE_SIZE]]
        max_plots = len(plot_samples) + _PLOTS_PER_DATASET
        samples = map_ordered(read_example, examples, plan.runner.thread_count)
        for example, sample in zip(examples, samples, strict=True):
            if isinstance(sample, str):
                skipped.append((str(example.image), sample))
                continue
            _, masks = sample
            for key in masks:
                counts[key] += len(dataset.examples) / len(examples)
            if masks and len(plot_samples) < max_plots:
                plot_samples.append(sample)
        image_count += len(examples)
    totals: Counter[ConceptKey] = Counter()
    for key, count in counts.items():
        totals[recipe.names.translate(key) or key] += round(count)
    seconds_per_image = (time.perf_counter() - start_time) / max(image_count, 1)
    return _DatasetSummary(totals, plot_samples, skipped, seconds_per_image)


def _estimate_duration(plan: BakePlan, decode_seconds: float) -> float:
    """Estimate the duration of `plan` in seconds. `decode_seconds` is per image."""
    engine, batcher = plan.runner.context.engine, plan.runner.context.batcher

    def measure_seconds(run: Callable[[Pixels], object], pixels: Pixels) -> float:
        run(pixels)  # Warm up.
        start_time = time.perf_counter()
        results = list(map_ordered(run, [pixels] * (2 * batcher.concurrency), batcher.concurrency))
        return (time.perf_counter() - start_time) / (len(pixels) * len(results))

    pixels = create_probe_pixels(plan.spec.preprocessing, batcher.size)
    seconds_per_image = decode_seconds + measure_seconds(engine.run, pixels)
    duration = plan.inputs.image_count * seconds_per_image * _DURATION_FACTOR
    if labeller := plan.labeller:
        shape = max(1, batcher.size // 4), labeller.input_size, labeller.input_size, 3
        pixels = np.zeros(shape, np.uint8)
        duration += plan.labeller_image_count * measure_seconds(labeller.encode, pixels)
    return duration


def _get_concept_status(plan: BakePlan, key: ConceptKey, count: int) -> str:
    """Describe how the bake will treat the concept `key`, which has `count` examples."""
    recipe = plan.request.recipe
    if recipe.names.translate(key) is None:
        return "excluded by the recipe"
    if plan.inputs.has_colors and key.category == "colour":
        return _COLOR_STATUS
    if count < recipe.min_samples:
        return f"dropped: under {recipe.min_samples} examples"
    return "kept"


@rc_context({"text.parse_math": False})
def _plot_masks(samples: list[_MaskedImage], path: Path) -> None:
    row_count = math.ceil(len(samples) / _PLOTS_PER_DATASET)
    figure = Figure(figsize=(3.2 * _PLOTS_PER_DATASET, 3.9 * row_count), layout="constrained")
    for index, (pixels, masks) in enumerate(samples, 1):
        axes = figure.add_subplot(row_count, _PLOTS_PER_DATASET, index)
        axes.imshow(pixels.squeeze(), cmap="gray", extent=(0, 1, 1, 0))
        keys, legend = sorted(masks, key=lambda key: -masks[key].sum()), []
        for key, color in zip(keys, PALETTE, strict=False):
            axes.imshow(masks[key][..., None] * np.array(to_rgba(color, 0.5)), extent=(0, 1, 1, 0))
            legend.append(Patch(color=color, label=key.name))
        axes.legend(handles=legend, loc="upper left", bbox_to_anchor=(0, 0), ncols=2, frameon=False)
        axes.set_axis_off()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)
