"""Bundles of any size for the default model, with realistically distributed synthetic values."""

import os
from dataclasses import replace

import numpy as np
from PIL import Image

from conceptserve.baking.stages.finalization import finalize_table
from conceptserve.bundle import gallery
from conceptserve.bundle.storage import GALLERY_DIRECTORY, open_bundle, rewrite_bundle
from conceptserve.bundle.table import ConceptTable
from conceptserve.explain.scorer import choose_candidate_count
from conceptserve.images.encoding import encode_image
from conceptserve.methods.concept import DISCOVERED_CATEGORY, ConceptKey
from conceptserve.methods.grids import normalize_rows
from conceptserve.methods.tcav import ClassResults

GROUP_COUNT = 30
REAL_CONCEPT_COUNT = 90


def write_generated_bundle(output_directory, concept_count, class_count=0, image_count=0):
    """Write a bundle of the default bundle's concepts, followed by rarely detected copies."""
    base, rng = open_bundle(), np.random.default_rng(0)
    real_count, manifest = REAL_CONCEPT_COUNT, base.manifest
    sources = np.arange(concept_count) % real_count
    arrays = base.table.take(sources).arrays
    arrays.detectors.calibration[real_count:, 2] -= 6
    arrays.detectors.screening[real_count:, 1] -= 6
    vectors = arrays.cavs.vectors
    vectors[real_count:] = normalize_rows(
        vectors[real_count:] + rng.normal(0, 0.04, vectors[real_count:].shape)
    )
    origins = np.arange(concept_count) % max(class_count, 1)
    concepts = list(manifest.concepts[: min(real_count, concept_count)])
    for index in range(real_count, concept_count):
        key = ConceptKey(DISCOVERED_CATEGORY if class_count else "object", f"concept #{index}")
        changes = {
            "id": key.id,
            **key._asdict(),
            "found_in": int(origins[index]) if class_count else None,
        }
        concepts.append(manifest.concepts[sources[index]].model_copy(update=changes))
    table = finalize_table(ConceptTable(tuple(concepts), arrays), manifest.recipe)
    manifest = manifest.with_table(table).model_copy(
        update={"candidates": choose_candidate_count(concept_count)}
    )
    arrays = table.arrays
    if not class_count:
        return rewrite_bundle(base, output_directory, manifest, arrays)

    influence = rng.normal(0, 0.4, (class_count, concept_count)).astype(np.float32)
    influence[origins, np.arange(concept_count)] = rng.normal(5, 4, concept_count)
    p_values = np.where(abs(influence) > 1, 0.01, 0.5)
    results = ClassResults(
        np.arange(class_count),
        np.full(class_count, image_count),
        1.0 * (influence > 0),
        influence,
        p_values,
        p_values,
    )

    def write_extras(staging_directory):
        (staging_directory / GALLERY_DIRECTORY).mkdir()
        _write_gallery(
            staging_directory / GALLERY_DIRECTORY, concepts, origins, influence, image_count, rng
        )

    return rewrite_bundle(
        base, output_directory, manifest, replace(arrays, tcav=results), write_extras
    )


def _write_gallery(directory, concepts, origins, influence, image_count, rng):
    class_count, ids = len(influence), [concept.id for concept in concepts]
    labels = np.repeat(np.arange(class_count), image_count)
    is_correct = rng.random(len(labels)) < np.repeat(rng.beta(6, 2, class_count), image_count)
    # As in a real subset of ImageNet, many errors predict a class that has no images.
    predicted = np.where(is_correct, labels, (labels + rng.geometric(0.2, len(labels))) % 1000)
    legends = [
        dict(enumerate((ids[n] for n in np.flatnonzero(origins == k)), 1))
        for k in range(class_count)
    ]
    noise = rng.integers(0, 255, (40, 40, 3), np.uint8)
    thumbnail = encode_image(Image.fromarray(noise).resize((224, 224)), quality=90)
    segments = np.kron(rng.integers(1, 9, (7, 7)), np.ones((16, 16), int))
    for i in range(len(labels)):
        if i % 1000 == 0:
            gallery.save_images(directory, source_index := i, thumbnail, segments)
            continue
        for name in ("photos/{}.jpg", "segments/{}.png"):
            os.link(directory / name.format(source_index), directory / name.format(i))
    images = [
        gallery.GalleryImage(
            file=f"{label}/{i}.jpg",
            label=label,
            predicted=prediction,
            probability=(probability := rng.random()),
            predicted_probability=probability,
            logits=(12, 12 + 2 * (prediction != label)),
            segments=legends[label],
        )
        for i, (label, prediction) in enumerate(
            zip(labels.tolist(), predicted.tolist(), strict=True)
        )
    ]
    patches = {
        concept_id: [
            gallery.Patch(photo=origin * image_count + n % image_count, box=(0.2, 0.2, 0.5, 0.6))
            for n in range(40)
        ]
        for concept_id, origin in zip(ids, origins.tolist(), strict=True)
    }
    groups = dict(zip(ids, rng.integers(0, GROUP_COUNT, len(ids)).tolist(), strict=True))
    gallery_index = gallery.GalleryIndex(
        photos=images, patches=patches, groups=groups, silhouettes={GROUP_COUNT: 0.2}
    )
    contributions = (influence * (abs(influence) > 1) / 5).astype(np.float16)
    arrays = {
        "contribution": contributions[labels],
        "rival_contribution": contributions[predicted[~is_correct] % class_count],
        "confidence": ((influence > 2) * np.uint8(200))[labels],
        "class_centres": rng.normal(size=(class_count, 512)).astype(np.float32),
        "filter_photos": rng.integers(0, len(labels), (512, 6), np.int32),
        "filter_peaks": rng.random((512, 6, 2), np.float32),
    }
    gallery.save_gallery(directory, gallery_index, arrays)
