"""Writing the bundle of a repaired model.

A repair leaves the activations unchanged, and with them the CAVs, detectors, filter lists and
concept counts. Everything that depends on the logits is computed again.
"""

import shutil
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from torch import nn

from conceptserve.analysis.audit.sample import sample_indices
from conceptserve.baking.inputs import SkippedFiles
from conceptserve.baking.repair import bake_images
from conceptserve.baking.repair.bake_images import ClassImages
from conceptserve.baking.repair.last_layer import LastLayer
from conceptserve.baking.runner import ShardRunner, WorkerContext
from conceptserve.baking.stages.background import Background, sample_random_pools
from conceptserve.baking.stages.finalization import finalize_table
from conceptserve.baking.stages.gallery import SegmentCrops, write_gallery
from conceptserve.baking.stages.images import BakeImage, deduplicate_images
from conceptserve.baking.stages.learner import ConceptLearner
from conceptserve.baking.stages.monitoring import measure_traffic
from conceptserve.baking.stages.tcav import FittedCavs, run_tcav
from conceptserve.baking.store import ActivationStore
from conceptserve.bundle import storage
from conceptserve.bundle.gallery import Gallery
from conceptserve.bundle.repairs import RepairRecord
from conceptserve.bundle.storage import Bundle
from conceptserve.bundle.table import ConceptTable
from conceptserve.core.arrays import Array
from conceptserve.core.options import Runtime
from conceptserve.core.progress import Progress
from conceptserve.core.version import VERSION
from conceptserve.engines.agreement import Agreement
from conceptserve.engines.selection import open_engine
from conceptserve.explain.scorer import ConceptScorer
from conceptserve.methods import tcav
from conceptserve.methods.grids import compute_pooling_weights
from conceptserve.methods.novelty import NoveltyFeatures
from conceptserve.methods.repair import LayerUpdate
from conceptserve.methods.tasks import NO_LABEL, compute_probabilities
from conceptserve.models.execution.features import FeatureExtractor
from conceptserve.models.loaders import weights
from conceptserve.models.loaders.weights import StateDict
from conceptserve.models.spec import ModelSpec, create_probe_pixels

_MAX_SAMPLE_SIZE = 200
_MAX_REGIONS = 200
_REGION_MASK_SIZE = 28
_BASELINE_PENALTIES = (1e-3, 1e-2, 1e-1, 1)


@dataclass(frozen=True)
class RepairedModel:
    """A model before its repair, the change, and its effect on the images that it was fitted on."""

    module: nn.Module
    layer: LastLayer
    update: LayerUpdate
    """With one row for each label."""
    tensors: StateDict
    """The new values of `layer.keys`."""
    record: RepairRecord
    classes: Mapping[int, Sequence[Path]]
    pooled_features: Array
    """(images, filters): the mean of the explained layer."""
    logits: tuple[Array, Array]
    """(images, labels), before and after."""


def write_repaired_bundle(
    previous: Bundle,
    repaired: RepairedModel,
    out: str | PathLike[str],
    runtime: Runtime,
    progress: Progress,
) -> Bundle:
    """Load the new tensors into `repaired.module`, and write its bundle to `out`."""
    module, manifest = repaired.module, previous.manifest
    module.load_state_dict(repaired.tensors, strict=False)
    spec = _update_spec(manifest.model, module)
    stored_weights = _serialize_weights(previous, module)  # Before an engine moves it to a GPU.
    inference = open_engine(spec, lambda: module, runtime, is_bulk=True)
    context = WorkerContext(spec, inference, ActivationStore.from_spec(spec, inference.name))
    runner = ShardRunner(context, inference.batcher.concurrency, progress)

    gallery, crops = Gallery.from_bundle(previous), {}
    if gallery:
        files = [file for files in repaired.classes.values() for file in files]
        entry_images, classes = bake_images.load_gallery_images(runner, gallery, files)
        crops = _get_crops(gallery, entry_images)
    else:
        classes = _load_class_sample(runner, previous, repaired.classes)
    # The bundle stores only each reference image's mean, from which no region can be drawn.
    background = Background.from_bundle(previous)
    if reference := _load_reference(runner, previous, classes):
        background = replace(background, reference_images=reference)
    learner = ConceptLearner(runner, background, classes, manifest.recipe, SkippedFiles(progress))
    table = _update_table(previous, learner, gallery, _compute_baseline(previous, repaired))
    scorer = ConceptScorer(spec, table, manifest.candidates, like=np.zeros(0))

    recipe, traffic_images, unexplained = previous.recipe, reference[:_MAX_SAMPLE_SIZE], None
    if locations := [recipe.traffic] if recipe.traffic else recipe.drift_reference:
        traffic_images = _load_sample(runner, "Reading the traffic", previous, locations)
    if traffic_images:
        unexplained = measure_traffic(runner, traffic_images, table, scorer).unexplained
    if novelty := previous.novelty_reference:
        probabilities = (compute_probabilities(spec, logits) for logits in repaired.logits)
        old, new = (NoveltyFeatures(repaired.pooled_features, p) for p in probabilities)
        novelty = novelty.recalibrate(old, new)
    changes = {
        "made_by": f"conceptserve {VERSION}",
        "model": spec,
        "accuracy": None,
        "agreements": tuple(_scale_errors(record, repaired) for record in manifest.agreements),
        "traffic": manifest.traffic.model_copy(update={"unexplained": unexplained}),
        "repairs": (*manifest.repairs, repaired.record),
    }

    def update_gallery(staging: Path) -> None:
        if gallery and (staging / storage.GALLERY_DIRECTORY).exists():
            shutil.rmtree(staging / storage.GALLERY_DIRECTORY)
            write_gallery(staging, learner, table, scorer, crops, gallery.index)

    return storage.rewrite_bundle(
        previous,
        out,
        manifest.model_copy(update=changes),
        table.arrays,
        update_gallery,
        novelty_reference=novelty,
        weights=stored_weights,
    )


def _update_spec(spec: ModelSpec, module: nn.Module) -> ModelSpec:
    pixels = torch.from_numpy(create_probe_pixels(spec.preprocessing, 1))
    with torch.no_grad():
        extractor = FeatureExtractor(module, spec.preprocessing, spec.split)
        logits = extractor.run(pixels, differentiable=False)[0][0, : len(spec.probe_logits)]
    changes = {
        "weights_digest": weights.compute_weights_digest(module),
        "probe_logits": tuple(round(value, 4) for value in logits.tolist()),
    }
    return spec.model_copy(update=changes)


def _serialize_weights(previous: Bundle, module: nn.Module) -> bytes:
    """Return the weights file of `previous`, with its graph and config, for `module`."""
    if previous.weights is None:
        return weights.serialize_weights(module)
    state = {key: tensor.contiguous().clone() for key, tensor in module.state_dict().items()}
    stored = safetensors.torch.load_file(previous.weights)
    with safetensors.safe_open(previous.weights, "pt") as file:
        return safetensors.torch.save(stored | state, file.metadata())


def _get_crops(gallery: Gallery, entry_images: Sequence[BakeImage]) -> SegmentCrops:
    """Return the patches of the discovered concepts, which do not depend on the last layer."""
    entries, patches = gallery.index.photos, gallery.index.patches
    return {
        concept.id: [
            (entry_images[patch.photo].sample_hash, patch.box)
            for patch in patches[concept.id]
            if entries[patch.photo].label != NO_LABEL  # The repair may correct a false positive.
        ]
        for concept in gallery.bundle.manifest.concepts
        if concept.is_discovered and concept.id in patches
    }


def _load_class_sample(
    runner: ShardRunner, previous: Bundle, classes: Mapping[int, Sequence[Path]]
) -> ClassImages:
    """Sample `classes` for the classes with TCAV results. The others' weights are unchanged."""
    max_count = previous.manifest.recipe.tcav.max_class_photos
    jobs = [
        (classes[label][index], label)
        for label in previous.arrays.tcav.classes.tolist()
        for index in sample_indices(range(len(classes.get(label, ()))), max_count)
    ]
    images: ClassImages = {}
    for image, label in bake_images.load_files(runner, "Explaining the classes again", jobs):
        assert label is not None
        images.setdefault(label, []).append(image)
    return images


def _load_reference(runner: ShardRunner, previous: Bundle, classes: ClassImages) -> list[BakeImage]:
    """Return a sample of the bake's reference images, or none if they are unavailable."""
    if bake_images.has_class_reference(previous):
        groups = ([replace(i, reference_class=k) for i in group] for k, group in classes.items())
        return deduplicate_images(*groups)
    locations = filter(None, [previous.recipe.reference])
    return _load_sample(runner, "Reading the reference", previous, locations)


def _load_sample(
    runner: ShardRunner, title: str, previous: Bundle, locations: Iterable[str]
) -> list[BakeImage]:
    files = bake_images.find_local_images(previous, locations)
    jobs = [(files[i], None) for i in sample_indices(range(len(files)), _MAX_SAMPLE_SIZE)]
    return [image for image, _ in bake_images.load_files(runner, title, jobs)]


def _compute_baseline(previous: Bundle, repaired: RepairedModel) -> Array:
    """Return the reference images' new mean logits, from their mean activations."""
    cavs, (before, after) = previous.table.arrays.cavs, repaired.logits
    if repaired.layer.is_pooled:
        return np.asarray(cavs.baseline + repaired.update.compute_change(cavs.reference))
    from sklearn.linear_model import RidgeCV

    features = repaired.pooled_features
    penalties = np.multiply(_BASELINE_PENALTIES, features.var(axis=0).sum() + 1e-12)
    regression = RidgeCV(penalties).fit(features, after - before)
    return np.asarray(cavs.baseline + regression.predict(cavs.reference[None])[0])


def _update_table(
    previous: Bundle, learner: ConceptLearner, gallery: Gallery | None, baseline: Array
) -> ConceptTable:
    """Return the concepts of `previous` with `baseline` and new results for `learner.classes`."""
    table, runner, recipe = previous.table, learner.runner, learner.recipe
    arrays, concepts = table.arrays, table.concepts
    region_weights = _compute_region_weights(gallery, runner.context.spec)
    pools = sample_random_pools(runner, learner.background, region_weights)
    is_whole_image = np.array([concept.extent == "image" for concept in concepts])
    counts = np.array([max(concept.samples, 1) for concept in concepts])
    nulls = [
        null
        for mask, pool in zip((is_whole_image, ~is_whole_image), pools, strict=True)
        for null in tcav.group_nulls(np.flatnonzero(mask), counts, pool)
    ]
    cavs = FittedCavs(arrays.cavs.vectors, arrays.cavs.reference, nulls, None)
    draw_count = recipe.tcav.draws or tcav.get_default_draw_count(len(concepts))
    updated = run_tcav(runner, learner.classes, cavs, draw_count, recipe)
    row_by_class = {label: row for row, label in enumerate(arrays.tcav.classes.tolist())}
    rows = [row_by_class[label] for label in updated.classes.tolist()]
    is_tested = np.array([concept.tested for concept in concepts])
    columns = {name: array.copy() for name, array in vars(arrays.tcav).items()}
    for name, array in vars(updated).items():
        columns[name][rows] = array * is_tested if array.ndim == 2 else array
    vectors = replace(arrays.cavs, baseline=baseline.astype(np.float32))
    arrays = replace(arrays, cavs=vectors, tcav=tcav.ClassResults(**columns))
    return finalize_table(ConceptTable(concepts, arrays), recipe)


def _compute_region_weights(gallery: Gallery | None, spec: ModelSpec) -> Array:
    """Return (regions, cells) pooling weights for a sample of the gallery's patches."""
    patches = [p for group in gallery.index.patches.values() for p in group] if gallery else []
    indices = sample_indices(range(len(patches)), _MAX_REGIONS)
    masks = np.zeros((len(indices), _REGION_MASK_SIZE, _REGION_MASK_SIZE), np.float32)
    for mask, index in zip(masks, indices, strict=True):
        box = np.multiply(patches[index].box, _REGION_MASK_SIZE).clip(0, _REGION_MASK_SIZE - 1)
        left, top, right, bottom = box.astype(int)
        mask[top : bottom + 1, left : right + 1] = 1
    rows, columns = spec.split.layer.grid
    return compute_pooling_weights(masks, (rows, columns)).reshape(len(masks), rows * columns)


def _scale_errors(record: Agreement, repaired: RepairedModel) -> Agreement:
    """Return a faster mode's `record` with error limits for the new weights.

    The mode's error in the layer's input is unchanged. The update adds to the error in the logits
    in proportion to its norm.
    """
    old, change = (
        np.linalg.norm(matrix - (matrix.mean(axis=0) if len(matrix) > 1 else 0), axis=1).max()
        for matrix in (repaired.layer.matrix, repaired.update.weights)
    )
    errors = {"logit_error": record.logit_error, "margin_error": record.margin_error}
    factor = float(1 + change / old)
    return record.model_copy(update={k: v and v * factor for k, v in errors.items()})
