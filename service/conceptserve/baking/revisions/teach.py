"""Teaching: adding one concept to a bundle, without the data that it was baked from."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from conceptserve.baking.concept_sources.examples import ExampleSource
from conceptserve.baking.inputs import SkippedFiles
from conceptserve.baking.revisions.patch_search import MAX_PATCH_FRACTION, find_similar_regions
from conceptserve.baking.revisions.teach_result import (
    TeachResult,
    check_detector,
    count_class_images,
)
from conceptserve.baking.runner import ShardRunner
from conceptserve.baking.stages.background import Background, measure_covariance
from conceptserve.baking.stages.finalization import finalize_table, write_revision
from conceptserve.baking.stages.gallery import ClassImage, extend_gallery
from conceptserve.baking.stages.images import (
    BakeImage,
    ImageRegistry,
    deduplicate_images,
    run_model,
)
from conceptserve.baking.stages.learner import ConceptLearner
from conceptserve.baking.stages.taught_detectors import MIN_CLASS_IMAGES
from conceptserve.bundle import storage
from conceptserve.bundle.edits import TaughtConcept
from conceptserve.bundle.gallery import Gallery
from conceptserve.bundle.storage import Bundle, BundleLocation
from conceptserve.bundle.table import ConceptTable
from conceptserve.bundle.taught_examples import MIN_EXAMPLES, TaughtExample, write_examples
from conceptserve.core.arrays import Array
from conceptserve.core.errors import BundleError, DataError, ImageError, OptionError
from conceptserve.core.progress import Progress, QuietProgress
from conceptserve.core.text import normalize_name
from conceptserve.explain.explainer import Explainer
from conceptserve.images.decoding.decoder import ImageSource
from conceptserve.images.files import find_files
from conceptserve.images.preprocessing.preprocessor import preprocess_exact, preprocess_window
from conceptserve.methods.annotation.words import LABELLER_GRID, PRESENCE_THRESHOLD, WordScores
from conceptserve.methods.concept import DISCOVERED_CATEGORY, MAX_NAME_LENGTH, ConceptKey
from conceptserve.methods.tcav import ClassResults
from conceptserve.models.loading import ModelSource
from conceptserve.sources.dataset import Example, WindowImage
from conceptserve.sources.labeller.model import Labeller, LabellerInput
from conceptserve.sources.labeller.vocabulary import create_custom_word
from conceptserve.sources.labeller.word_finder import WordFinder

MAX_EXAMPLES = 1000
MAX_SEARCH_IMAGES = 20_000
_MAX_SEARCH_RESULTS = 300
"""The limit on positives, and separately on negatives."""
_ABSENCE_THRESHOLD = PRESENCE_THRESHOLD / 5
_MASK_THRESHOLD = 0.25
_MAX_COVARIANCE_IMAGES = 256


def teach(
    bundle: BundleLocation,
    name: str,
    images: str | PathLike[str] | Sequence[ImageSource],
    *,
    out: str | PathLike[str],
    category: str = "concept",
    find: bool = False,
    labeller: str | None = None,
    gallery: bool | None = None,
    model: ModelSource | None = None,
    device: str = "auto",
    engine: str = "auto",
    threads: int | None = None,
    progress: Progress | None = None,
) -> TeachResult:
    """Write a copy of a bundle with one more concept.

    Args:
        bundle: The bundle's directory or URL. None is the default bundle.
        name: The concept's name. With `find`, also the phrase to search for.
        images: A directory, or a list as for `Explainer.explain`. The concept fills each image.
            Images smaller than the model's input are searched for in the bundle's gallery.
        out: The new bundle's directory or URL.
        category: Such as "texture" or "object".
        find: Treat `images` as unlabeled, and let the labeller find the regions of `name`.
        labeller: Its name or directory. Default: that of the bundle's recipe.
        gallery: True uploads the gallery too if `out` is a URL. False stores no images in the new
            bundle: neither the gallery nor the examples of any taught concept.
        model: A custom architecture or a weights file, as for `Explainer.load`.
        device: "auto", "cpu" or a CUDA device.
        engine: "auto", "torch" or "openvino".
        threads: The number of threads. Default: one for each core.
        progress: Receives each stage and note.

    Raises:
        DataError: There are too few examples, or too few held-out ones would be reported.
    """
    storage.ensure_output_is_empty(out)
    progress = progress or QuietProgress()
    sources = find_files(Path(images)) if isinstance(images, str | PathLike) else images
    if len(sources) > (max_images := MAX_SEARCH_IMAGES if find else MAX_EXAMPLES):
        raise DataError(f"There are {len(sources)} images; give at most {max_images}.")
    runtime: dict[str, Any] = {"device": device, "engine": engine, "threads": threads}
    explainer = Explainer.load(bundle, model=model, precision="float32", many=True, **runtime)
    taught = create_taught_concept(explainer.bundle, name, category, find)
    skipped, window_sizes = [], []

    def read_example(index: int) -> TaughtExample | None:
        source = sources[index]
        original = Path(source).resolve() if isinstance(source, str | PathLike) else None
        try:
            pixels, meta = preprocess_exact(source, explainer.spec.preprocessing)
        except ImageError as error:
            skipped.append((str(original or f"image {index}"), str(error)))
            return None
        left, top, right, bottom = meta.view.window_box
        window_sizes.append(np.divide((right - left, bottom - top), pixels.shape[1::-1]))
        return TaughtExample(WindowImage.from_pixels(pixels), original=original)

    examples = (example for example in map(read_example, range(len(sources))) if example)
    if find:
        selected = find_examples(explainer, taught.name, examples, len(sources), labeller, progress)
    else:
        selected = list(examples)
    SkippedFiles(progress).add("the examples", len(sources), skipped)
    fractions = np.median(window_sizes, axis=0) if window_sizes and not find else None
    return teach_examples(explainer, taught, selected, out, progress, gallery, fractions)


def create_taught_concept(
    bundle: Bundle, name: str, category: str, model_labelled: bool
) -> TaughtConcept:
    """Normalize `name` and `category`. Raise OptionError if they are invalid or in use."""
    key = ConceptKey(normalize_name(category), normalize_name(name))
    if not all(0 < len(part) <= MAX_NAME_LENGTH and part.isprintable() for part in key):
        raise OptionError(
            f"A name and a category need 1 to {MAX_NAME_LENGTH} printable characters each."
        )
    if key.category == DISCOVERED_CATEGORY:
        raise OptionError(f"The category {DISCOVERED_CATEGORY!r} is reserved for discovery.")
    if any(key == concept.key or key.id == concept.id for concept in bundle.table.concepts):
        raise OptionError(f"The bundle already has, or had, {key}: give another name or category.")
    return TaughtConcept(**key._asdict(), model_labelled=model_labelled)


def teach_examples(
    explainer: Explainer,
    taught: TaughtConcept,
    examples: Sequence[TaughtExample],
    out: str | PathLike[str],
    progress: Progress,
    include_gallery: bool | None = None,
    size_fractions: Array | None = None,
) -> TeachResult:
    """Run `teach` on `examples` that are already cropped to the model's input.

    `size_fractions` is their original width and height, as fractions of the input's.
    """
    previous, recipe = explainer.bundle, explainer.bundle.manifest.recipe
    runner, skips = ShardRunner.from_explainer(explainer, progress), SkippedFiles(progress)
    images, positives = _register_examples(runner, taught, examples, recipe.seed, skips)
    gallery, background = Gallery.from_bundle(previous), Background.from_bundle(previous)
    class_images = _load_class_images(runner, gallery, recipe.seed) if gallery else []
    classes: dict[int, list[BakeImage]] = {}
    for item in class_images:
        classes.setdefault(item.label, []).append(item.image)
    if len(distinct := deduplicate_images(*classes.values())) >= MIN_CLASS_IMAGES:
        # A bundle stores no within-image covariance.
        covariance = measure_covariance(runner, distinct[:_MAX_COVARIANCE_IMAGES])
        background = replace(background, covariance=covariance)
        if size_fractions is not None and size_fractions.min() < MAX_PATCH_FRACTION:
            regions = find_similar_regions(runner, positives, size_fractions, distinct, covariance)
            if regions:
                progress.note(
                    f"The examples are small patches, so the concept is learned from the "
                    f"{len(regions)} regions of the class images that are most like them."
                )
                examples = regions
                images, _ = _register_examples(runner, taught, regions, recipe.seed, skips)

    learner = ConceptLearner(runner, background, classes, recipe, skips)
    source, other_count = ExampleSource.from_taught([taught]), len(previous.table.concepts)
    fit = learner.fit(source, images + background.reference_images, other_count)
    assert fit.table is not None
    learned, concept = fit.table, fit.table.concepts[0]
    reported_count = round((fit.recalls[concept.id] or 0) * concept.samples)
    check_detector(concept, reported_count, has_gallery=gallery is not None)
    if gallery is None:
        learned = _mark_untested(learned, previous.arrays.tcav)
    table = finalize_table(previous.table.join(learned), recipe)
    similarities = previous.arrays.cavs.vectors @ learned.arrays.cavs.vectors[0]
    nearest = previous.manifest.concepts[int(similarities.argmax())]

    def update_files(staging: Path) -> None:
        stores_images = False not in (include_gallery, recipe.gallery)
        write_examples(staging, taught.key, examples, store_images=stores_images)
        if gallery and storage.should_store_images(out, include_gallery):
            extend_gallery(staging, runner, gallery, class_images, table, nearest.id)

    edits = recipe.edits.model_copy(update={"taught": (*recipe.edits.taught, taught)})
    bundle = write_revision(previous, out, table, edits, update_files, include_gallery)
    concept, likeness = table.visible_concepts[-1], float(similarities.max())
    return TeachResult(
        bundle, concept, nearest, likeness, reported_count, count_class_images(bundle)
    )


def _register_examples(
    runner: ShardRunner,
    taught: TaughtConcept,
    examples: Sequence[TaughtExample],
    seed: int,
    skips: SkippedFiles,
) -> tuple[list[BakeImage], list[BakeImage]]:
    """Return the distinct images of `examples`, and the positive ones, or raise DataError."""
    group = "the examples", [example.to_example(taught.key) for example in examples], None
    (images,) = ImageRegistry(runner, seed, skips).register("Reading the examples", [group])
    positives = [i for i in images if any(e.image_concepts or e.annotations for e in i.examples)]
    if (count := len(positives)) < MIN_EXAMPLES:
        raise DataError(f"A concept needs {MIN_EXAMPLES} distinct images; there are {count}.")
    return images, positives


def _load_class_images(runner: ShardRunner, gallery: Gallery, seed: int) -> list[ClassImage]:
    """Run the model on the thumbnails of `gallery`, which replace the original class images."""
    entries = gallery.index.photos
    thumbnails = [WindowImage(gallery.get_thumbnail_path(i)) for i in range(len(entries))]
    jobs = [(Example(thumbnails[i]), entry.label) for i, entry in enumerate(entries)]
    results, class_images = run_model(runner, "Reading the gallery", jobs, seed), []
    for entry, image in zip(entries, results, strict=True):
        if isinstance(image, str):
            raise BundleError(f"The gallery's copy of {entry.file} cannot be read: {image}")
        class_images.append(ClassImage(image, entry.label, entry.predicted))
    return class_images


def _mark_untested(table: ConceptTable, template: ClassResults) -> ConceptTable:
    """Return `table` with zero TCAV results for the classes of `template`, which lack images."""
    zeros = np.zeros((4, len(template.classes), 1))
    results = ClassResults(template.classes, template.photos, *zeros)
    concept = table.concepts[0].replace(tested=False)
    return ConceptTable((concept,), replace(table.arrays, tcav=results))


def find_examples(
    explainer: Explainer,
    phrase: str,
    candidates: Iterable[TaughtExample],
    candidate_count: int,
    labeller_name: str | None,
    progress: Progress,
) -> list[TaughtExample]:
    """Return the `candidates` that contain `phrase`, with regions, and confident negatives.

    Without the negatives, a detector would learn what all the candidates have in common.
    """
    runtime = explainer.inference.to_runtime(explainer.batcher.concurrency)
    name = labeller_name or explainer.bundle.recipe.labeller.model
    labeller = Labeller.open(name, runtime, progress)
    advance = progress.stage("Looking for it", candidate_count)
    preprocessing = explainer.spec.preprocessing

    def embed_batch(batch: list[TaughtExample]) -> list[tuple[TaughtExample, Array]]:
        windows = (preprocess_window(example.read_bytes(), preprocessing)[0] for example in batch)
        embeddings = labeller.embed_regions(list(map(LabellerInput.from_window, windows)))
        return list(zip(batch, embeddings, strict=True))

    finder, positives, negatives = None, [], []
    for batch in explainer.batcher.map(embed_batch, candidates):
        if finder is None:
            sample = [embeddings for _, embeddings in batch]
            finder = WordFinder.from_words(labeller, [create_custom_word(phrase)], sample, progress)
        for example, embeddings in batch:
            scores = finder.scorer(embeddings)
            digest = hashlib.sha256(example.read_bytes()).digest()
            if (presence := float(scores.presence[0])) >= PRESENCE_THRESHOLD:
                positives.append((-presence, digest, _attach_region(example, scores)))
            elif presence < _ABSENCE_THRESHOLD:
                negatives.append((0.0, digest, replace(example, boxes=None)))
        for ranking in (positives, negatives):
            ranking[:] = sorted(ranking, key=lambda item: item[:2])[:_MAX_SEARCH_RESULTS]
        advance(len(batch))
    if len(positives) < MIN_EXAMPLES:
        raise DataError(
            f"The labeller finds {phrase!r} in {len(positives)} of the {candidate_count} images, "
            f"and a concept needs {MIN_EXAMPLES}. Try another phrase, or more images."
        )
    return [example for *_, example in positives + negatives]


def _attach_region(example: TaughtExample, scores: WordScores) -> TaughtExample:
    cells = np.argwhere(scores.compute_heatmaps(np.array([0]))[0] >= _MASK_THRESHOLD)[:, ::-1]
    boxes = np.hstack([cells, cells + 1]) / (LABELLER_GRID[::-1] * 2)
    return replace(example, boxes=tuple(map(tuple, boxes.round(4).tolist())))
