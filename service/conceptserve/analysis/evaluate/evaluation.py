"""The detection accuracy, localization and faithfulness of a bundle on labelled images."""

import zlib
from collections import Counter
from collections.abc import Callable, Iterable
from operator import itemgetter
from typing import Any, NamedTuple, Self

import numpy as np
from PIL import Image

from conceptserve.analysis.document import BarChart, Document, DocumentPart, LineChart, Table
from conceptserve.analysis.evaluate import coverage
from conceptserve.analysis.inspection import get_display_names
from conceptserve.bundle.manifest import Manifest
from conceptserve.core.arrays import Array
from conceptserve.core.errors import DataError, ImageError
from conceptserve.explain.explainer import Explainer, ExplanationTrace
from conceptserve.methods import metrics
from conceptserve.methods.annotation.colors import COLORS
from conceptserve.methods.concept import ConceptKey
from conceptserve.methods.grids import resize_planes
from conceptserve.methods.locations import REGION_THRESHOLD
from conceptserve.models.spec import ModelSpec
from conceptserve.sources.dataset import MASK_SHAPE, Dataset, Example

CURVE_LENGTH = 60
OCCLUSION_REGIONS = ("top_contributor", "random", "filter_report", "grad_cam", "box", "random_box")
METHOD_TITLES = {
    "concepts": "Detected concepts",
    "filter_report": "Filter report",
    "frequency_baseline": "Always the commonest",
}
METRIC_TITLES = {
    "report_recall": "Report Recall",
    "report_recall_without_commonest": "Without the commonest",
    "map": "mAP",
    "pointing": "Pointing",
    "calibration_error": "Calibration error",
}
_CONCEPT_COLUMNS = "Concept", "Photos", "AP", "Pointing", "F1", "F1, filters", "F1, commonest"


class ConceptOutcomes(NamedTuple):
    """Labels and detections. Each array is (labelled concepts,) or (images, labelled concepts)."""

    present: Array
    confidence: Array
    votes: Array
    vote_order: Array
    """Scores that order the concepts as the filter report does, including its tie-breaking."""
    pointed: Array
    """True where the concept's peak lies in its mask."""
    claimed: Array
    """True where the result lists the concept in `seen`."""

    @classmethod
    def stack(cls, rows: Iterable[tuple[Any, ...]]) -> Self:
        """Stack each field of `rows` along a new first axis."""
        return cls(*map(np.array, zip(*rows, strict=True)))


class Observation(NamedTuple):
    concepts: ConceptOutcomes
    curves: Array
    """(present concepts, 2, filters): cumulative activation of the top filters, and of the CAF."""
    coverages: list[coverage.Coverage]
    logit_drops: Array | None
    """The result of `measure_logit_drops`, if it was requested and a concept contributes."""


class DatasetObserver:
    """Compares a bundle's results with a data set's labels."""

    def __init__(self, explainer: Explainer, dataset: Dataset, covering: bool) -> None:
        self._explainer, self._dataset, self._covering = explainer, dataset, covering
        self._concept_indices = _match_concepts(explainer.bundle.manifest, dataset.concepts)
        self.labelled_concepts = np.array(sorted(set(self._concept_indices.values())), int)
        if not self.labelled_concepts.size:
            raise DataError(
                "The data set labels none of the bundle's concepts. To evaluate on images that "
                "have no labels, add --unlabelled."
            )
        mean = explainer.bundle.arrays.filters.mean[self.labelled_concepts]
        self._ranked_filters = np.argsort(-mean, axis=1, kind="stable")[:, :CURVE_LENGTH]
        self.skipped: list[dict[str, str]] = []

    def observe_dataset(self, advance: Callable[[int], None]) -> list[Observation]:
        batcher = self._explainer.batcher
        observations = []
        for batch in batcher.map(self._observe_batch, self._dataset.examples):
            observations += batch
            advance(batcher.size)
        if not observations:
            raise DataError(f"No image can be used: {self.skipped[0]['error']}")
        return observations

    def _observe_batch(self, examples: list[Example]) -> list[Observation]:
        try:
            images = [example.read() for example in examples]
            traces = self._explainer.trace_images(images, concepts="all")
            return list(map(self._observe, examples, images, traces))
        except ImageError as error:
            if len(examples) > 1:
                return [row for example in examples for row in self._observe_batch([example])]
            self.skipped.append({"file": str(examples[0].image), "error": str(error)})
            return []

    def _observe(self, example: Example, image: bytes, trace: ExplanationTrace) -> Observation:
        outcomes = self._compare_concepts(example, trace)
        totals = trace.features.mean(axis=(0, 1))
        largest = np.sort(totals)[::-1][:CURVE_LENGTH]
        pairs = [[largest, totals[caf]] for caf in self._ranked_filters[outcomes.present]]
        curves = np.reshape(pairs, (-1, 2, len(largest))).cumsum(axis=2)
        coverages = coverage.measure_coverage(self._explainer, image, trace.result)
        drops = self._occlude_top_contributor(trace) if self._covering else None
        return Observation(outcomes, curves, coverages, drops)

    def _compare_concepts(self, example: Example, trace: ExplanationTrace) -> ConceptOutcomes:
        masks = {index: np.zeros(MASK_SHAPE, bool) for index in self.labelled_concepts.tolist()}
        for key, mask in example.compute_masks(trace.view, trace.orientation).items():
            if key in self._concept_indices:
                masks[self._concept_indices[key]] |= mask
        manifest, result, rows = self._explainer.bundle.manifest, trace.result, []
        entries = {entry.id: entry for entry in result.concepts}
        ascending = enumerate(reversed(result.filter_report), 1)
        votes = {entry.id: (entry.confidence, rank) for rank, entry in ascending}
        for index, mask in masks.items():
            concept_id = manifest.concepts[index].id
            confidence, pointed = 0.0, False
            if entry := entries.get(concept_id):
                peak = trace.view.to_window_coordinates(np.add(entry.peak, 0.5)).clip(0, 0.999)
                column, row = (peak * MASK_SHAPE).astype(int)
                confidence, pointed = entry.confidence, mask[row, column]
            present, claimed = mask.sum() >= manifest.recipe.min_region, concept_id in result.seen
            rows.append((present, confidence, *votes.get(concept_id, (0.0, 0)), pointed, claimed))
        return ConceptOutcomes.stack(rows)

    def _occlude_top_contributor(self, trace: ExplanationTrace) -> Array | None:
        top = max(trace.result.concepts, key=lambda concept: concept.contribution, default=None)
        if not top or top.contribution <= 0:
            return None
        rng = np.random.default_rng(zlib.crc32(trace.pixels.tobytes()))
        index = self._explainer.bundle.concept_indices[top.id]
        return measure_logit_drops(self._explainer, trace, index, top.box, rng)


def measure_logit_drops(
    explainer: Explainer,
    trace: ExplanationTrace,
    concept_index: int,
    box: list[int],
    rng: np.random.Generator,
) -> Array:
    """Return the drop in the target's logit when each of OCCLUSION_REGIONS is occluded.

    The first four have the same area: that of the thresholded heat map of `concept_index`.
    """
    shape = height, width = trace.pixels.shape[:2]
    heatmap = resize_planes(trace.get_heatmap(concept_index), shape, Image.Resampling.BICUBIC)
    region = heatmap >= REGION_THRESHOLD
    # The control has the same shape, and so as many edges. It wraps around the image's borders.
    shifted = np.roll(region, rng.integers(0, shape), axis=(0, 1))

    def mask_top_pixels(grid: Array) -> Array:
        resized = resize_planes(grid, shape, Image.Resampling.BICUBIC).ravel()
        mask = np.zeros(resized.size, bool)
        mask[np.argsort(-resized, kind="stable")[: region.sum()]] = True
        return mask.reshape(shape)

    votes = [explainer.bundle.concept_indices[entry.id] for entry in trace.result.filter_report[:1]]
    vote_mask = mask_top_pixels(trace.get_heatmap(votes[0])) if votes else shifted
    # Selvaraju et al. 2017: the layer's maps, weighted by their mean gradients.
    cam_mask = mask_top_pixels(trace.features @ trace.gradients.mean(axis=(0, 1)))

    corners = trace.view.to_window_coordinates(np.reshape(box, (2, 2))).clip(0, 1) * (width, height)
    (left, top), (right, bottom) = corners.round().astype(int)
    box_mask = np.zeros(shape, bool)
    box_mask[top:bottom, left:right] = True
    position = rng.integers(0, [height - (bottom - top) + 1, width - (right - left) + 1])
    shifted_box = np.roll(box_mask, position - (top, left), axis=(0, 1))

    masks = np.array([region, shifted, vote_mask, cam_mask, box_mask, shifted_box])[..., None]
    mean_color = np.rint(255 * np.array(explainer.spec.preprocessing.mean)).astype(np.uint8)
    logits = explainer.engine.run(np.where(masks, mean_color, trace.pixels)).logits
    return np.asarray(trace.logits[trace.target] - logits[:, trace.target])


def _match_concepts(manifest: Manifest, keys: tuple[ConceptKey, ...]) -> dict[ConceptKey, int]:
    """Map a data set's concept `keys` to the bundle's indices, applying the recipe's renaming.

    A data set lacks the category that a recipe assigned, so a unique name also matches.
    """
    indices = {concept.key: index for index, concept in enumerate(manifest.concepts)}
    source_keys = [key for key in indices if key not in COLORS]
    # A model-labelled concept's category is semantic, and does not identify a source.
    categories = {c.category for c in manifest.concepts if not c.model_labelled}
    rules = manifest.recipe.names
    name_counts = Counter(key.name for key in source_keys)
    by_name = {key.name: indices[key] for key in source_keys if name_counts[key.name] == 1}
    matched = {}
    for key in keys:
        if (renamed := rules.translate(key)) in indices:
            matched[key] = indices[renamed]
        elif renamed and renamed.name in by_name:
            index = by_name[renamed.name]
            if renamed.category not in categories or manifest.concepts[index].model_labelled:
                matched[key] = index
    return matched


def evaluate_dataset(
    explainer: Explainer,
    dataset: Dataset,
    *,
    covering: bool = False,
    advance: Callable[[int], None] = lambda count: None,
) -> Document:
    """Evaluate a bundle against the labels of `dataset`. `covering` adds the occlusion test."""
    observer = DatasetObserver(explainer, dataset, covering)
    observations = observer.observe_dataset(advance)
    outcomes = ConceptOutcomes.stack(observation.concepts for observation in observations)
    bundle, spec, present = explainer.bundle, explainer.spec, outcomes.present
    names = np.take(get_display_names(bundle), observer.labelled_concepts).tolist()
    samples = np.take([c.samples for c in bundle.manifest.concepts], observer.labelled_concepts)
    frequencies = np.broadcast_to(samples, present.shape)
    is_other = np.arange(len(names)) != samples.argmax()

    data: dict[str, Any] = {"bundle": bundle.digest, "photos": len(observations)}
    precisions, f1 = {}, {}
    for method, scores, order in (
        ("concepts", outcomes.confidence, outcomes.confidence),
        ("filter_report", outcomes.votes, outcomes.vote_order),
        ("frequency_baseline", frequencies, frequencies),
    ):
        precisions[method] = list(map(metrics.compute_average_precision, scores.T, present.T))
        f1[method] = metrics.compute_report_f1(order, present)
        recall_of_others = metrics.compute_report_recall(order[:, is_other], present[:, is_other])
        data[method] = {
            "report_recall": metrics.compute_report_recall(order, present),
            "report_recall_without_commonest": recall_of_others,
            "map": metrics.compute_mean(precisions[method]),
        }

    counts = present.sum(axis=0)
    pointing = (outcomes.pointed & present).sum(axis=0) / np.where(counts, counts, np.nan)
    error, bins = metrics.compute_calibration_error(outcomes.confidence, present)
    data["concepts"] |= {"pointing": metrics.compute_mean(pointing), "calibration_error": error}
    curves = np.concatenate([observation.curves for observation in observations])
    image_curve, caf_curve = curves.mean(axis=0).tolist() if len(curves) else ([], [])
    coverages = [entry for observation in observations for entry in observation.coverages]
    drops = [o.logit_drops for o in observations if o.logit_drops is not None]
    claims = present[outcomes.claimed]
    data |= {
        "commonest": names[samples.argmax()],
        "explained_share": metrics.compute_mean([entry.explained for entry in coverages]),
        "coverage": coverage.summarize_coverage(coverages),
        "per_label": coverage.summarize_targets(coverages, spec),
        "truth": {"claims": len(claims), "true": metrics.compute_mean(claims)},
        "calibration": bins,
        "per_concept": [
            {
                "name": names[column],
                "photos": int(counts[column]),
                "average_precision": precisions["concepts"][column],
                "pointing": float(pointing[column]),
                "f1": {method: float(f1[method][column]) for method in METHOD_TITLES},
            }
            for column in np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
        ],
        "truncation": {"own_filters": image_curve, "caf_filters": caf_curve},
        "covering": _summarize_occlusion(drops) if drops else None,
        "skipped": observer.skipped,
    }
    return Document(f"{spec.name} on {len(observations)} photos", data, _build_parts(data, spec))


def _summarize_occlusion(drops: list[Array]) -> dict[str, float]:
    means = np.mean(drops, axis=0).tolist()
    return {"photos": len(drops), **dict(zip(OCCLUSION_REGIONS, means, strict=True))}


def _build_parts(data: dict[str, Any], spec: ModelSpec) -> list[DocumentPart]:
    concepts, truth = data["per_concept"], data["truth"]
    headings = {"method": "Method", **METRIC_TITLES}
    methods = [{"method": title, **data[method]} for method, title in METHOD_TITLES.items()]
    note = f"{len(concepts)} concepts, of which the commonest is {data['commonest']}."
    parts: list[DocumentPart] = [Table.from_records("Against the labels", headings, methods, note)]

    claims = f"Of the {truth['claims']} concepts that were seen, those that the labels have"
    parts += coverage.build_coverage_tables(data, [(claims, truth["true"])], spec)
    if occlusion := data["covering"]:
        quantity = "value" if spec.output == "regression" else "logit"
        drops = [(region.replace("_", " "), occlusion[region]) for region in OCCLUSION_REGIONS]
        note = f"On {occlusion['photos']} photos. The first four have one area; so do the boxes."
        columns = "Region", f"Mean fall of the {quantity}"
        parts.append(Table("Covering a region", columns, drops, note))

    bins = data["calibration"]
    reliability = [e["confidence"] for e in bins], [e["present"] for e in bins]
    curves = {"detections": reliability, "ideal": ((0.2, 1), (0.2, 1))}
    parts.append(LineChart("Calibration", ("confidence", "share present"), curves))
    truncation = data["truncation"]
    parts += _build_curve_parts(truncation["own_filters"], truncation["caf_filters"])

    top = concepts[:25]
    f1 = {title: [e["f1"][method] for e in top] for method, title in METHOD_TITLES.items()}
    parts.append(BarChart("F1 of the most frequent concepts", [e["name"] for e in top], f1))
    get_cells = itemgetter("name", "photos", "average_precision", "pointing")
    rows = [(*get_cells(concept), *concept["f1"].values()) for concept in concepts]
    return [*parts, Table("Each concept", _CONCEPT_COLUMNS, rows)]


def _build_curve_parts(image_curve: list[float], caf_curve: list[float]) -> list[DocumentPart]:
    lengths = range(1, len(image_curve) + 1)
    series = {
        "the photo's most active": (lengths, image_curve),
        "its concepts' CAF lists": (lengths, caf_curve),
    }
    chart = LineChart("Truncation curve", ("Y, the filters kept", "their total activation"), series)
    columns = "Y", "The photo's most active filters", "Its concepts' CAF lists"
    rows = list(zip(lengths, image_curve, caf_curve, strict=True))[9::10]
    note = "Total activation. Past the Y at which the last column levels off, filters add noise."
    return [chart, Table("Choosing Y", columns, rows, note)]
