"""Drift detection: the novelty and the concept frequencies of traffic, against a reference."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from conceptserve.analysis.document import BarChart, Document, Table
from conceptserve.analysis.intervals import estimate_difference, estimate_proportion
from conceptserve.bundle.manifest import Traffic
from conceptserve.bundle.storage import Bundle
from conceptserve.core.errors import ConceptServeError, DataError
from conceptserve.explain.explainer import Explainer
from conceptserve.explain.summary import compute_unexplained_fraction
from conceptserve.methods.concept import Concept
from conceptserve.methods.novelty import FALSE_POSITIVE_RATE, is_unfamiliar

# deploy/prometheus/rules.yaml uses the same four thresholds.
MIN_UNFAMILIAR = 0.12
MIN_RATIO = 3
MIN_CHANGE = 0.1
MIN_UNEXPLAINED_RISE = 0.15
_MIN_CHART_BARS = 15
_MAX_LISTED_IMAGES = 10


@dataclass(frozen=True)
class TrafficSample:
    traffic: Traffic
    novelty_scores: dict[Path, float]
    """Empty if the bundle has no novelty reference."""
    errors: dict[Path, ConceptServeError]


def measure_traffic(
    explainer: Explainer, files: Sequence[Path], advance: Callable[[int], None]
) -> TrafficSample:
    """Explain `files`, and collect their seen concepts, novelty and unexplained fraction."""
    seen_counts = Counter({c.id: 0 for c in explainer.bundle.manifest.concepts if c.detectable})
    fractions, novelty, errors = [], {}, {}
    for file, result in zip(files, explainer.stream(files, concepts=0, top_k=1), strict=True):
        advance(1)
        if isinstance(result, ConceptServeError):
            errors[file] = result
        elif target := result.target:
            if result.novelty:
                novelty[file] = result.novelty.score
            seen_counts.update(result.seen)
            lift = target.logit - target.baseline
            fractions.append(compute_unexplained_fraction(lift, target.unexplained))
    if not fractions:
        raise DataError(f"No image can be used. {next(iter(errors.values()), '')}")
    unexplained = round(sum(fractions) / len(fractions), 4)
    traffic = Traffic(photos=len(fractions), seen=seen_counts, unexplained=unexplained)
    return TrafficSample(traffic, novelty, errors)


def record_drift_reference(bundle: Bundle, paths: Sequence[Path]) -> Bundle:
    """Return `bundle` with the images or directories `paths` as its recipe's drift reference.

    `bake --from` then measures the reference on them again. Nothing is written.
    """
    sources = tuple(str(path.resolve()) for path in paths)
    changes = {"drift_reference": sources, "traffic": None, "familiar": ()}
    stored_recipe = bundle.manifest.recipe.model_copy(update=changes).to_dict()
    manifest = bundle.manifest.model_copy(update={"stored_recipe": stored_recipe})
    return replace(bundle, manifest=manifest)


def compare_traffic(bundle: Bundle, observed: TrafficSample) -> Document:
    """Report the unfamiliar fraction of `observed`, and its concept changes since the reference."""
    sample, (novelty, novelty_parts) = observed.traffic, _summarize_novelty(observed.novelty_scores)
    reference, concepts = bundle.manifest.traffic, bundle.manifest.monitored_concepts
    entries = [_compute_concept_change(c, reference, sample, len(concepts)) for c in concepts]
    entries.sort(key=lambda entry: (not entry["moved"], -abs(entry["change"])))
    summaries = [entry["summary"] for entry in entries if entry["moved"]]
    before, after = reference.unexplained, sample.unexplained or 0
    if before is not None and after - before >= MIN_UNEXPLAINED_RISE:
        summaries.append("more of the output is unexplained")
    concept_summary = "; ".join(summaries) or "no concept has moved"
    novelty_summary = [novelty["summary"]] if novelty and novelty["moved"] else []
    data = {
        "drifted": bool(novelty_summary or summaries),
        "summary": "; ".join([*novelty_summary, concept_summary]),
        "novelty": novelty,
        "photos": {"reference": reference.photos, "sample": sample.photos},
        "unexplained": {"reference": reference.unexplained, "sample": sample.unexplained},
        "concepts": entries,
    }
    charted = entries[: max(_MIN_CHART_BARS, len(summaries))]
    format_interval = "{:+.2f} to {:+.2f}".format
    rows = [
        (e["name"], e["reference"], e["sample"], format_interval(*e["interval"]), e["moved"])
        for e in charted
    ]
    note = (
        f"The share of photos that show each concept: {reference.photos} in the reference, and "
        f"{sample.photos} in the sample. Of the output, {after:.0%} is unexplained"
    )
    if before is None:
        note += "; `drift --out` sets a new reference for that."
    else:
        note += f", and {before:.0%} was."
    columns = "Concept", "Reference", "Sample", "Change", "Moved"
    series = {name.title(): [entry[name] for entry in charted] for name in ("reference", "sample")}
    table = Table(f"Drift: {concept_summary}", columns, rows, note)
    chart = BarChart("The largest changes", [entry["name"] for entry in charted], series)
    return Document("Drift", data, [*novelty_parts, table, chart])


def _summarize_novelty(scores: dict[Path, float]) -> tuple[dict[str, Any] | None, list[Table]]:
    """Return the JSON and the tables for the unfamiliar images among `scores`."""
    columns = "Photos", "Unfamiliar", "Share", "95% interval", "Moved"
    if not scores:
        note = "This bundle has no familiar photos to compare with. `drift --out` adds them."
        return None, [Table("Novelty: not checked", columns, [[None] * len(columns)], note)]
    flagged = [(str(file), score) for file, score in scores.items() if is_unfamiliar(score)]
    flagged.sort(key=lambda pair: -pair[1])
    fraction, low, high = estimate_proportion(len(flagged), len(scores), 1).round_values()
    has_drifted = fraction >= MIN_UNFAMILIAR and low > FALSE_POSITIVE_RATE
    summary = f"{fraction:.0%} of the photos are unfamiliar"
    data = {
        "reference": FALSE_POSITIVE_RATE,
        "sample": fraction,
        "interval": [low, high],
        "moved": has_drifted,
        "summary": summary,
        "unfamiliar": [{"file": file, "score": score} for file, score in flagged],
    }
    row = len(scores), len(flagged), fraction, f"{low:.2f} to {high:.2f}", has_drifted
    note = f"The bundle flags {FALSE_POSITIVE_RATE:.0%} of photos that are like its familiar ones."
    tables = [Table(f"Novelty: {summary}", columns, [row], note)]
    if flagged:
        tables.append(Table("The least familiar", ("File", "Score"), flagged[:_MAX_LISTED_IMAGES]))
    return data, tables


def _compute_concept_change(
    concept: Concept, reference: Traffic, sample: Traffic, test_count: int
) -> dict[str, Any]:
    before = estimate_proportion(reference.seen.get(concept.id, 0), reference.photos, test_count)
    after = estimate_proportion(sample.seen.get(concept.id, 0), sample.photos, test_count)
    change, *interval = estimate_difference(after, before).round_values()
    ratio = sample.get_seen_fraction(concept.id) / reference.get_seen_fraction(concept.id)
    factor = max(ratio, 1 / ratio)
    is_significant = interval[0] * interval[1] > 0
    return {
        **concept.model_dump(include={"id", "name", "category"}),
        "reference": round(before.value, 4),
        "sample": round(after.value, 4),
        "change": change,
        "interval": interval,
        "moved": factor >= MIN_RATIO and abs(change) >= MIN_CHANGE and is_significant,
        "summary": f"{concept.name} is {'up' if change > 0 else 'down'} {factor:.0f}-fold",
    }
