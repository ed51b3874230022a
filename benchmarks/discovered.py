"""How well discovered concepts explain unseen photos, by the dictionary and by the paper's crops.

.venv/bin/python benchmarks/discovered.py CLASS_FOLDERS UNSEEN_PHOTOS [--photos 50]
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
from scipy.stats import spearmanr

import conceptserve
from conceptserve.analysis.evaluate.evaluation import OCCLUSION_REGIONS, measure_logit_drops
from conceptserve.core.threads import map_ordered
from conceptserve.explain.overlay.regions import segment_concepts
from conceptserve.images.files import find_files


def measure(bundle, files):
    """Measure completeness and occlusion drops over the baked classes. Requires a linear head."""
    explainer = conceptserve.Explainer.load(bundle, precision="float32")
    classes, scorer = bundle.arrays.tcav.classes, explainer.scorer
    baselines = bundle.arrays.cavs.baseline[classes]
    gradients = explainer.inference.linear_head.compute_class_gradients(classes)

    def measure_image(index):
        (trace,) = explainer.trace_images([files[index]])
        grids = (
            np.stack([features] * len(classes))
            for features in (trace.features, trace.early_features)
        )
        _, contributions = scorer.attribute(scorer.detect(*grids), gradients)
        drops = np.full(len(OCCLUSION_REGIONS), np.nan)
        if top_concept := max(
            trace.result.concepts, key=lambda concept: concept.contribution, default=None
        ):
            rng = np.random.default_rng(index)
            drops = measure_logit_drops(
                explainer, trace, bundle.concept_indices[top_concept.id], top_concept.box, rng
            )
        return trace.logits[classes], contributions, drops

    rows = map_ordered(measure_image, range(len(files)), explainer.batcher.concurrency)
    logits, contributions, drops = map(np.array, zip(*rows, strict=True))
    predicted = logits.argmax(axis=1)
    class_contributions = np.array(
        [contributions[predicted == k, k].sum(axis=0) for k in range(len(classes))]
    )
    origins = [concept.found_in for concept in bundle.manifest.concepts]
    metrics = {
        "carried": class_contributions.sum() / (logits.max(axis=1) - baselines[predicted]).sum(),
        "agreement": ((contributions.sum(axis=2) + baselines).argmax(axis=1) == predicted).mean(),
        "largest_concept": (
            class_contributions.max(axis=1) / class_contributions.sum(axis=1)
        ).max(),
        "fewest_concepts": min(map(origins.count, classes)),
        **dict(zip(OCCLUSION_REGIONS, np.nanmean(drops, axis=0), strict=True)),
    }
    return {name: round(float(value), 3) for name, value in metrics.items()}


def measure_distinctness(bundle, files):
    """Measure the concepts' explained logit fraction, distinctness and outline accuracy."""
    explainer = conceptserve.Explainer.load(bundle, precision="float32")
    concepts, scorer = bundle.manifest.concepts, explainer.scorer
    is_discovered = np.array([concept.found_in is not None for concept in concepts])
    gray = np.rint(255 * np.array(explainer.spec.preprocessing.mean)).astype(np.uint8)

    def measure_image(index):
        (trace,) = explainer.trace_images([files[index]], heatmaps=True)
        target, ranked = (
            trace.result.target,
            sorted(trace.result.concepts, key=lambda c: -c.contribution),
        )
        heatmaps_match = np.nan
        if len(ranked) > 1 and ranked[1].contribution > 1:
            heatmaps_match = (
                np.corrcoef(ranked[0].heatmap.values, ranked[1].heatmap.values)[0, 1] > 0.7
            )
        detections = scorer.detect(trace.features[None], trace.early_features[None])
        detected = np.flatnonzero(scorer.merge_max(detections.is_detected)[0] & is_discovered)
        heatmaps, amounts = (
            scorer.compute_heatmaps(detections, detected[None])[0],
            scorer.merge_max(detections.coefficient_sums)[0],
        )
        segment_map = np.append(-1, detected)[
            segment_concepts(heatmaps, amounts[detected], trace.pixels.shape[:2])
        ]
        top_concepts = [
            concept for concept in ranked if is_discovered[bundle.concept_indices[concept.id]]
        ][:3]
        rank_correlation = top_drop = random_drop = np.nan
        if top_concepts:
            masks = [segment_map == bundle.concept_indices[concept.id] for concept in top_concepts]
            masks.append(
                np.roll(
                    masks[0], np.random.default_rng(index).integers(0, segment_map.shape), (0, 1)
                )
            )
            occluded = explainer.engine.run(
                np.where(np.array(masks)[..., None], gray, trace.pixels)
            )
            *drops, random_drop = trace.logits[trace.target] - occluded.logits[:, trace.target]
            top_drop = drops[0]
            if len(set(drops)) == 3:
                rank_correlation = spearmanr(
                    drops, [concept.contribution for concept in top_concepts]
                ).statistic
        return (
            abs(target.unexplained),
            abs(target.logit - target.baseline),
            heatmaps_match,
            rank_correlation,
            top_drop,
            random_drop,
        )

    rows = list(map_ordered(measure_image, range(len(files)), explainer.batcher.concurrency))
    error, logit_gain, heatmaps_match, rank_correlation, top_drop, random_drop = np.nanmean(
        np.array(rows, float), axis=0
    )
    vectors = bundle.arrays.cavs.vectors
    metrics = {
        "explained": 1 - error / logit_gain,
        "twins": ((vectors @ vectors.T - np.eye(len(vectors))).max(axis=1) > 0.8).mean(),
        "same_heat_maps": heatmaps_match,
        "rank_correlation": rank_correlation,
        "outline": top_drop,
        "random_outline": random_drop,
    }
    return {name: round(float(value), 3) for name, value in metrics.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("classes", type=Path)
    parser.add_argument("unseen", type=Path)
    parser.add_argument("--photos", type=int, default=50, help="For each class.")
    parser.add_argument("--methods", nargs="+", default=["dictionary", "crops"])
    args = parser.parse_args()
    for method in args.methods:
        with tempfile.TemporaryDirectory() as output_directory:
            settings = {"method": method, "photos": args.photos, "names": False}
            start_time = time.perf_counter()
            bundle = conceptserve.bake(
                classes=args.classes, discovery=settings, out=output_directory
            )
            seconds, files = time.perf_counter() - start_time, find_files(args.unseen)
            metrics = measure(bundle, files) | measure_distinctness(bundle, files)
            print(f"{method}, {seconds:.0f} s: {metrics}", flush=True)
