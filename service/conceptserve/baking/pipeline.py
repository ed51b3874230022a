"""The stages of a bake in order, from a `BakePlan` to a bundle.

The model and the labeller each run once per image, and write to a store on disk. The other stages
map over shards of that store, merge the results and solve. `teach` runs `ConceptLearner` and
`finalize_table` against a bundle's stored background, and `publish` runs only `finalize_table`.
"""

from dataclasses import replace
from os import PathLike
from pathlib import Path

import numpy as np

from conceptserve.baking.concept_sources import naming, words
from conceptserve.baking.concept_sources.discovery import discover_concepts, fit_discovered_concepts
from conceptserve.baking.concept_sources.examples import ExampleSource
from conceptserve.baking.inputs import BakeInputs
from conceptserve.baking.planning import BakePlan
from conceptserve.baking.runner import RayRunner
from conceptserve.baking.stages.agreements import measure_agreements
from conceptserve.baking.stages.background import fit_background
from conceptserve.baking.stages.finalization import finalize_table
from conceptserve.baking.stages.gallery import SegmentCrops, write_gallery
from conceptserve.baking.stages.images import ImageSets, collect_images, deduplicate_images
from conceptserve.baking.stages.learner import ConceptLearner, FitResult
from conceptserve.baking.stages.monitoring import fit_novelty_reference, measure_traffic
from conceptserve.baking.store import check_disk_space
from conceptserve.baking.validation.accuracy import check_class_accuracy
from conceptserve.baking.validation.marks import report_class_marks
from conceptserve.bundle import storage
from conceptserve.bundle.edits import apply_edits
from conceptserve.bundle.manifest import DroppedConcept, LabellerInfo, Manifest
from conceptserve.bundle.origin import Origin
from conceptserve.bundle.storage import Bundle
from conceptserve.bundle.table import ConceptTable
from conceptserve.bundle.taught_examples import write_examples
from conceptserve.core.errors import DataError
from conceptserve.core.storage.disk_cache import trim_cache
from conceptserve.core.version import VERSION
from conceptserve.explain.scorer import ConceptScorer, choose_candidate_count
from conceptserve.models.loaders import weights
from conceptserve.sources.labeller import class_synonyms

_MAX_LISTED_REASONS = 5


def run_pipeline(plan: BakePlan, out: str | PathLike[str]) -> Bundle:
    """Run every stage of `plan`, and write the bundle to the directory or URL `out`."""
    request, carry, labeller = plan.request, plan.carry_over, plan.labeller
    config, recipe = request.config, request.recipe
    check_disk_space(plan.required_bytes, config.store_gb)
    module = plan.loaded_model.module
    runner = RayRunner(plan.runner, module, config.ray) if config.ray else plan.runner
    try:
        # Run the model into the store.
        images = collect_images(runner, plan.inputs, recipe, plan.skips)
        accuracy = check_class_accuracy(runner, images.labeled_classes, config.allow_low_accuracy)

        # Learn the concepts of each source against one background.
        background = fit_background(runner, images, config.detectors.landmarks)
        learner = ConceptLearner(runner, background, images.classes, recipe, plan.skips)
        table, dropped, crops = _fit_concepts(plan, learner, images)

        # Apply the user's edits, and compute what depends on the whole set of concepts.
        edits = carry.select_applicable_edits(table.concepts)
        concepts = apply_edits(table.concepts, edits.concepts)
        if labeller:
            restated = class_synonyms.find_restated_classes(labeller, plan.spec, runner.progress)
            concepts = class_synonyms.mark_restated_classes(concepts, restated)
        concepts = naming.merge_duplicate_names(concepts, carry.previous_concepts)
        table = finalize_table(table.with_concepts(concepts), recipe)

        novelty_detector, familiar_count = fit_novelty_reference(runner, images)
    finally:
        trim_cache(config.store_gb, protect_since=plan.start_time)

    # Measure the references for serving, and write the bundle.
    candidate_count = choose_candidate_count(len(table.concepts))
    scorer = ConceptScorer(plan.spec, table, candidate_count, like=np.zeros(0))
    manifest = Manifest(
        made_by=f"conceptserve {VERSION}",
        model=plan.spec,
        concepts=table.visible_concepts,
        candidates=candidate_count,
        dropped=tuple(dropped),
        labeller=labeller and LabellerInfo(name=config.labeller.model, digest=labeller.digest),
        photos={
            "concepts": sum(len(dataset.examples) for dataset in plan.inputs.datasets.values()),
            "words": len(images.words),
            "reference": len(images.reference),
            "classes": sum(map(len, images.classes.values())),
            "familiar": familiar_count,
            "skipped": len(plan.skips.files),
        },
        accuracy=accuracy,
        repairs=carry.repairs,
        agreements=measure_agreements(runner, module, images),
        traffic=measure_traffic(runner, images.traffic, table, scorer),
        stored_recipe=recipe.model_copy(update={"edits": edits}).to_dict(),
    ).with_table(table)
    origin = Origin(
        data=request.root,
        previous=request.previous and str(request.previous.path),
        skipped=dict(plan.skips.files),
        not_carried_over=tuple(carry.not_carried_over),
    )
    reference_stats = storage.pack_reference_stats(background.reference_stats)
    files = {storage.REFERENCE_STATS_FILENAME: reference_stats}
    if novelty_detector:
        files[storage.NOVELTY_FILENAME] = storage.pack_novelty_reference(novelty_detector)
    if config.embed_weights or not plan.loaded_model.is_pretrained:
        files[storage.WEIGHTS_FILENAME] = weights.serialize_weights(plan.stored_module)

    def write_images(staging: Path) -> None:
        for concept, examples in carry.taught.items():
            write_examples(staging, concept.key, examples, store_images=config.gallery is not False)
        if images.classes and storage.should_store_images(out, config.gallery):
            write_gallery(staging, learner, table, scorer, crops)

    bundle = storage.write_bundle(out, manifest, table.arrays, files, origin, write_images)
    report_class_marks(runner, images.classes, bundle)
    return bundle


def _fit_concepts(
    plan: BakePlan, learner: ConceptLearner, images: ImageSets
) -> tuple[ConceptTable, list[DroppedConcept], SegmentCrops]:
    """Return the concepts of all sources, the dropped ones, and the crops by final concept id."""
    runner, recipe, inputs, carry = learner.runner, learner.recipe, plan.inputs, plan.carry_over
    result = FitResult()
    for source, examples in (
        (ExampleSource.from_datasets(inputs, recipe), images.examples),
        (ExampleSource.from_taught(list(carry.taught)), images.taught),
    ):
        if source.concepts:
            result += learner.fit(source, examples, len(result.concepts))

    discovery = discover_concepts(learner) if recipe.is_discovery_enabled else None
    if discovery:
        result += fit_discovered_concepts(learner, discovery, len(result.concepts))

    finder = None
    if plan.labeller:
        naming_images = discovery.images if discovery and recipe.discovery.names else []
        labeller_images = deduplicate_images(images.words, naming_images)
        custom_words = [word for word in inputs.words if word.is_custom]
        finder = words.run_labeller(runner, plan.labeller, labeller_images, custom_words)
    if finder and inputs.words:
        # Discovered concepts are named after parts and surfaces, which words would only repeat.
        if discovery is None:
            finder = finder.with_details()
            result = replace(
                result, table=result.table and words.assign_detail_groups(result.table)
            )
        result += words.fit_word_concepts(learner, finder, inputs.words, images.words, result)

    if (table := result.table) is None:
        raise _create_no_concepts_error(result.dropped, inputs)
    if discovery is None:
        return table, result.dropped, {}

    # Name the discovered concepts, and give each the id of its match in the previous bundle.
    matches = carry.match_discovered_concepts(runner, table, images.classes)
    concepts = list(table.concepts)
    if finder and recipe.discovery.names:
        concepts = naming.restore_names(concepts, matches)
        concepts = naming.assign_concept_names(
            runner, finder, discovery, concepts, table.arrays.tcav
        )
    concepts = carry.restore_ids(concepts, matches)
    crops = {
        final.id: discovery.crops[original.id]
        for original, final in zip(table.concepts, concepts, strict=True)
        if original.id in discovery.crops
    }
    return table.with_concepts(concepts), result.dropped, crops


def _create_no_concepts_error(dropped: list[DroppedConcept], inputs: BakeInputs) -> DataError:
    built_in = {word.name for word in inputs.words if not word.is_custom}
    listed = [concept for concept in dropped if concept.name not in built_in][:_MAX_LISTED_REASONS]
    reasons = "".join(f" {concept.name}: {concept.reason}." for concept in listed)
    if any(concept.name in built_in for concept in dropped):
        reasons += " No built-in word occurs in enough images to be detected."
    return DataError(
        f"No concept could be learned.{reasons} Add images, lower --min-samples, or give generic "
        "images as --reference."
    )
