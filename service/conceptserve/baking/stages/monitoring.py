"""The stages that fit the references for monitoring: the novelty detector and the drift counts."""

import hashlib
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import chain, zip_longest
from pathlib import Path

import numpy as np

from conceptserve.baking.inputs import BlankImage
from conceptserve.baking.runner import ShardRunner, WorkerContext
from conceptserve.baking.stages.images import BakeImage, ImageSets, run_model
from conceptserve.baking.stages.tcav import compute_gradients
from conceptserve.bundle.manifest import Traffic
from conceptserve.bundle.storage import Bundle, rewrite_bundle
from conceptserve.bundle.table import ConceptTable
from conceptserve.core.arrays import Array
from conceptserve.core.errors import DataError
from conceptserve.core.progress import Progress
from conceptserve.explain.explainer import Explainer
from conceptserve.explain.scorer import ConceptScorer
from conceptserve.explain.summary import compute_unexplained_fraction
from conceptserve.images.decoding.decoder import ImageSource
from conceptserve.methods.detection.detectors import BLANK_COUNT, COARSE_BLANK_COUNT, draw_blank
from conceptserve.methods.novelty import MIN_FAMILIAR_IMAGES, NoveltyDetector, NoveltyFeatures
from conceptserve.methods.tasks import compute_probabilities
from conceptserve.models.spec import ModelSpec
from conceptserve.sources.dataset import Example

_MAX_GROUP_SIZE = 2000
_MIN_REFERENCE_IMAGES = 100
_BLANK_INDICES = range(BLANK_COUNT + COARSE_BLANK_COUNT)
_STAGE_TITLE = "Reading the familiar photos"
# With a nonlinear head, each image's gradient needs another pass through the model.
_MAX_RERUN_IMAGES = 32

type _TrafficJob = tuple[BakeImage, bool]


def fit_novelty_reference(
    runner: ShardRunner, images: ImageSets
) -> tuple[NoveltyDetector | None, int]:
    """Return the detector and its image count, or (None, 0) if there are too few images."""
    hashes: set[int] = set()
    groups = []
    for classes in images.familiar:
        # Interleave the classes, so that truncation keeps small ones. A duplicate would be its own
        # nearest neighbor, and lower the threshold.
        interleaved = filter(None, chain.from_iterable(zip_longest(*classes)))
        by_hash = {image.sample_hash: image for image in interleaved}
        if group := [by_hash[key] for key in by_hash if key not in hashes][:_MAX_GROUP_SIZE]:
            hashes.update(image.sample_hash for image in group)
            groups.append(group)
    if len(hashes) < MIN_FAMILIAR_IMAGES:
        runner.progress.note(
            f"Results will not flag unfamiliar photos: that needs {MIN_FAMILIAR_IMAGES} photos as "
            f"--classes, --traffic or --familiar, and there are {len(hashes)}."
        )
        return None, 0
    jobs = [(Example(BlankImage(i)), None) for i in _BLANK_INDICES]
    results = run_model(runner, "Drawing noise", jobs, seed=0)
    groups.append([result for result in results if isinstance(result, BakeImage)])
    shards = (runner.map(_STAGE_TITLE, _pool_stored, group) for group in groups)
    *familiar, blanks = (NoveltyFeatures.concatenate(list(features)) for features in shards)
    return NoveltyDetector.fit(familiar, blanks), len(hashes)


def replace_drift_reference(
    explainer: Explainer, files: Sequence[Path], traffic: Traffic, out: str, progress: Progress
) -> Bundle:
    """Copy the bundle of `explainer` to `out`, with `files` as drift and novelty reference.

    All `files` must be readable, and `traffic` holds the concept counts that were measured on them.
    """
    if (count := len(files)) < _MIN_REFERENCE_IMAGES:
        raise DataError(f"A reference needs {_MIN_REFERENCE_IMAGES} images; there are {count}.")
    by_digest = {hashlib.sha256(file.read_bytes()).digest(): file for file in files}
    if (count := len(by_digest)) < MIN_FAMILIAR_IMAGES:
        raise DataError(
            f"A reference needs {MIN_FAMILIAR_IMAGES} distinct images; there are {count}."
        )
    sample = [by_digest[digest] for digest in sorted(by_digest)[:_MAX_GROUP_SIZE]]
    advance = progress.stage(_STAGE_TITLE, len(sample) + len(_BLANK_INDICES))

    def pool_batch(batch: list[ImageSource]) -> NoveltyFeatures:
        traces = explainer.trace_images(batch, concepts=0)
        return _pool_outputs(explainer.spec, [(trace.features, trace.logits) for trace in traces])

    def pool_images(images: Iterable[ImageSource]) -> NoveltyFeatures:
        batches = []
        for features in explainer.batcher.map(pool_batch, images):
            batches.append(features)
            advance(len(features.probabilities))
        return NoveltyFeatures.concatenate(batches)

    familiar, blanks = pool_images(sample), pool_images(map(draw_blank, _BLANK_INDICES))
    detector, bundle = NoveltyDetector.fit([familiar], blanks), explainer.bundle
    counts = bundle.manifest.photos | {"familiar": len(sample)}
    manifest = bundle.manifest.model_copy(update={"traffic": traffic, "photos": counts})
    return rewrite_bundle(bundle, out, manifest, novelty_reference=detector)


def _pool_stored(context: WorkerContext, shard: list[BakeImage]) -> NoveltyFeatures:
    stored = (image.read_activations(context) for image in shard)
    return _pool_outputs(context.spec, [(entry.features, entry.logits) for entry in stored])


def _pool_outputs(spec: ModelSpec, outputs: list[tuple[Array, Array]]) -> NoveltyFeatures:
    features, logits = (np.array(column) for column in zip(*outputs, strict=True))
    return NoveltyFeatures.from_features(features, compute_probabilities(spec, logits))


def measure_traffic(
    runner: ShardRunner, images: list[BakeImage], table: ConceptTable, scorer: ConceptScorer
) -> Traffic:
    """Measure the drift reference: the frequency of each concept in `images`."""
    is_linear = runner.context.inference.linear_head is not None
    count = partial(_count_concepts, scorer, table.arrays.cavs.baseline)
    jobs = [(image, is_linear or i < _MAX_RERUN_IMAGES) for i, image in enumerate(images)]
    shards = runner.map("Counting the concepts", count, jobs, shard_size=8)
    counts, fractions = zip(*shards, strict=True)
    totals = zip(table.visible_concepts, np.sum(counts, axis=0).tolist(), strict=True)
    seen = {concept.id: total for concept, total in totals if concept.detectable}
    unexplained = round(float(np.concatenate(fractions).mean()), 4)
    return Traffic(photos=len(images), seen=seen, unexplained=unexplained)


def _count_concepts(
    scorer: ConceptScorer, baseline: Array, context: WorkerContext, shard: list[_TrafficJob]
) -> tuple[Array, list[float]]:
    stored = [image.read_activations(context, early_features=True) for image, _ in shard]
    features = np.array([entry.features for entry in stored])
    detections = scorer.detect(features, np.array([entry.early_features for entry in stored]))
    counts = scorer.find_seen(detections).sum(axis=0)
    if not all(is_attributed for _, is_attributed in shard):
        return counts, []
    logits = np.array([entry.logits for entry in stored])
    # The default target of an explanation.
    is_regression = context.spec.output == "regression"
    targets = np.zeros(len(logits), int) if is_regression else logits.argmax(axis=1)
    gradients = compute_gradients(context, [image for image, _ in shard], targets)
    _, contributions = scorer.attribute(detections, gradients)
    lifts = logits[np.arange(len(targets)), targets] - baseline[targets]
    residuals = lifts - contributions.sum(axis=1)
    return counts, list(map(compute_unexplained_fraction, lifts.tolist(), residuals.tolist()))
