"""Coverage and truth: the fraction of a logit that the listed concepts explain, and their accuracy.

They are reported together, since enough directions explain any logit even under wrong names.
"""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from conceptserve.analysis.document import Document, Table
from conceptserve.core.errors import DataError, ImageError
from conceptserve.core.options import Options
from conceptserve.core.progress import Progress
from conceptserve.core.result import Result
from conceptserve.core.threads import map_ordered
from conceptserve.explain.explainer import Explainer
from conceptserve.explain.summary import is_confident_detection
from conceptserve.images.decoding.decoder import ImageSource
from conceptserve.images.preprocessing.preprocessor import preprocess_exact
from conceptserve.methods.metrics import compute_mean
from conceptserve.methods.tasks import get_output_noun, get_task
from conceptserve.models.spec import ModelSpec
from conceptserve.sources.labeller.model import Labeller, LabellerInput
from conceptserve.sources.labeller.vocabulary import Word, deduplicate_words, normalize_phrase
from conceptserve.sources.labeller.word_finder import WordFinder

_DEFAULT_CONCEPT_COUNT = int(Options().concepts)
_LOW_COVERAGE = 0.2
_TOP_WORD_COUNT = 20
_CENTER_SAMPLE_SIZE = 64


class Coverage(NamedTuple):
    """The explained fraction of one output's distance from its baseline, in one image."""

    target: int
    listed: float
    """By the concepts that are listed by default, except those that restate the target."""
    explained: float
    """By all concepts."""


def measure_coverage(explainer: Explainer, image: ImageSource, result: Result) -> list[Coverage]:
    """Measure the top class, each predicted label, or each regression output.

    `result` is the default explanation of `image`. A logit below its baseline is left out, since
    it has no evidence to explain. A regression value counts on either side.
    """
    spec, bundle = explainer.spec, explainer.bundle

    def restates_class(concept_id: str, index: int) -> bool:
        concept = bundle.manifest.concepts[bundle.concept_indices[concept_id]]
        return concept.restates_class(index, spec.classes)

    assert result.target is not None
    targets = {
        "single_label": [result.target.index],
        "multi_label": [prediction.index for prediction in result.predicted_labels],
        "regression": list(range(len(spec.labels))),
    }[result.task]
    coverages = []
    for index in targets:
        explanation = result
        if index != result.target.index:
            explanation = explainer.trace_images([image], target=index)[0].result
        target = explanation.target
        assert target is not None
        lift = target.logit - target.baseline
        if lift > 0 or (lift < 0 and result.task == "regression"):
            top = explanation.concepts[:_DEFAULT_CONCEPT_COUNT]
            listed = sum(c.contribution for c in top if not restates_class(c.id, index))
            coverages.append(Coverage(index, listed / lift, 1 - target.unexplained / lift))
    return coverages


def summarize_targets(coverages: Sequence[Coverage], spec: ModelSpec) -> list[dict[str, Any]]:
    """Return the coverage of each label or regression output; nothing for a single-label model."""
    if get_task(spec) == "single_label":
        return []
    by_target: dict[int, list[Coverage]] = defaultdict(list)
    for coverage in coverages:
        by_target[coverage.target].append(coverage)
    return [
        {"label": spec.classes.get_unique_label(index), "images": len(group)}
        | summarize_coverage(group)
        for index, group in sorted(by_target.items())
    ]


def summarize_coverage(coverages: Sequence[Coverage]) -> dict[str, float | None]:
    listed = [coverage.listed for coverage in coverages]
    return {
        "median": float(np.median(listed)) if listed else None,
        "under_a_fifth": compute_mean(np.less(listed, _LOW_COVERAGE)),
    }


def build_coverage_tables(
    data: dict[str, Any], truth_rows: list[tuple[str, Any]], spec: ModelSpec
) -> list[Table]:
    """Tabulate the `coverage` and `per_label` entries of `data`, followed by `truth_rows`."""
    noun, coverage = get_output_noun(spec), data["coverage"]
    quantity = "value's distance from its baseline" if spec.output == "regression" else "logit"
    unit = "Photos" if get_task(spec) == "single_label" else "Predictions"
    rows = [
        (f"Median share of the {quantity} that the listed concepts explain", coverage["median"]),
        (f"{unit} where that is under a fifth", coverage["under_a_fifth"]),
        *truth_rows,
    ]
    note = (
        f"The name of the predicted {noun}, a synonym or a wider word does not count as coverage."
    )
    tables = [Table("Coverage and truth", ("", ""), rows, note)]
    if label_rows := [list(entry.values()) for entry in data["per_label"]]:
        columns = noun.title(), "Images", "Median share", "Under a fifth"
        tables.append(Table(f"Coverage of each {noun}", columns, label_rows))
    return tables


class _ImageEvaluation(NamedTuple):
    """One image's coverage, and whether the labeller's top words include its concepts."""

    coverages: list[Coverage]
    top_agrees: bool
    words_agree: list[bool]


def evaluate_unlabelled(
    explainer: Explainer, files: Sequence[Path], labeller_name: str | None, progress: Progress
) -> Document:
    """Measure coverage on `files`, with the labeller's top words as the ground truth."""
    bundle, batcher = explainer.bundle, explainer.batcher
    runtime = explainer.inference.to_runtime(batcher.concurrency)
    labeller = Labeller.open(labeller_name or bundle.recipe.labeller.model, runtime, progress)
    named = (c for c in bundle.manifest.concepts if not c.unnamed)
    words = deduplicate_words(Word(c.name, c.category, c.phrase or c.name) for c in named)
    sample = []
    for file in files[:_CENTER_SAMPLE_SIZE] if labeller.center is None else ():
        with suppress(ImageError):
            window, _ = preprocess_exact(file, explainer.spec.preprocessing)
            sample += labeller.embed_regions([LabellerInput.from_window(window)])
    finder = WordFinder.from_words(labeller, words, sample, progress)
    if any(concept.detail_of for concept in bundle.manifest.concepts):
        finder = finder.with_details()  # The bundle's concepts were labelled this way.

    def evaluate_image(file: Path) -> _ImageEvaluation | dict[str, str]:
        try:
            (trace,) = explainer.trace_images([file])
        except ImageError as error:
            return {"file": str(file), "error": str(error)}
        (scores,) = finder([LabellerInput.from_window(trace.pixels)])
        top_indices = np.argsort(-scores.presence)[:_TOP_WORD_COUNT]
        top_words = {normalize_phrase(finder.words[index].name) for index in top_indices}
        listed = trace.result.concepts
        confident = [c for c in listed if is_confident_detection(c.confidence, c.model_labelled)]
        return _ImageEvaluation(
            measure_coverage(explainer, file, trace.result),
            bool(listed) and normalize_phrase(listed[0].name) in top_words,
            [normalize_phrase(c.name) in top_words for c in confident if c.model_labelled],
        )

    advance, evaluations, skipped = progress.stage("Evaluating", len(files)), [], []
    for outcome in map_ordered(evaluate_image, files, batcher.concurrency):
        advance(1)
        if isinstance(outcome, _ImageEvaluation):
            evaluations.append(outcome)
        else:
            skipped.append(outcome)
    if not evaluations:
        raise DataError(f"No image can be used: {skipped[0]['error']}")

    coverages = [coverage for entry in evaluations for coverage in entry.coverages]
    words_agree = [agrees for entry in evaluations for agrees in entry.words_agree]
    top_rate = compute_mean([entry.top_agrees for entry in evaluations])
    word_rate = compute_mean(words_agree)
    word_count, spec = len(words_agree), explainer.spec
    data = {
        "bundle": bundle.digest,
        "photos": len(evaluations),
        "coverage": summarize_coverage(coverages),
        "truth": {"top_concept": top_rate, "sure_words": word_count, "sure_words_agree": word_rate},
        "skipped": skipped,
        "per_label": summarize_targets(coverages, spec),
    }
    rows = [
        (f"Photos whose top concept is among the labeller's top {_TOP_WORD_COUNT} words", top_rate),
        (f"The same for the {word_count} words that are listed as probably there", word_rate),
    ]
    title = f"{spec.name} on {len(evaluations)} photos"
    return Document(title, data, build_coverage_tables(data, rows, spec))
