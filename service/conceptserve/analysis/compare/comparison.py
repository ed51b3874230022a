"""Comparing bundles: their metrics, their concepts, and each class's reliance on them."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from conceptserve.analysis import inspection
from conceptserve.analysis.audit.document import build_audit_document
from conceptserve.analysis.audit.report import AuditReport
from conceptserve.analysis.compare import document
from conceptserve.analysis.compare.matching import ConceptMatches, ExplainerLoader, match_concepts
from conceptserve.analysis.compare.regressions import RegressionReport
from conceptserve.analysis.compare.verdict import NO_IMAGES_VERDICT, build_verdict
from conceptserve.analysis.document import BarChart, Document, DocumentPart, Section, Table
from conceptserve.analysis.evaluate.evaluation import METHOD_TITLES, METRIC_TITLES
from conceptserve.bundle.storage import Bundle
from conceptserve.methods.concept import Concept, ConceptKey
from conceptserve.methods.tasks import get_output_noun
from conceptserve.methods.tcav import MAX_Q_VALUE

_MAX_CHART_BARS = 20
_MIN_RELIANCE_CHANGE = 0.05


def compare_bundles(
    bundles: Mapping[str, Bundle],
    evaluations: Mapping[str, Document],
    audits: Mapping[str, AuditReport],
    load_explainer: ExplainerLoader | None = None,
    regressions: RegressionReport | None = None,
) -> Document:
    """Compare two or more `bundles`, reporting changes from the first to the last.

    The mappings are keyed by display name; `evaluations` and `audits` may be empty.
    `load_explainer` loads a bundle's model if discovered concepts have to be matched.
    `regressions` compares the first and the last of `audits`.
    """
    names = list(bundles)
    inspected = {name: inspection.inspect_bundle(bundle).data for name, bundle in bundles.items()}
    # Two bakes give the same number, as in "zebra #2", to unrelated concepts.
    precisions = [
        {str(c.key): c.average_precision or 0.0 for c in bundle.manifest.concepts if not c.unnamed}
        for bundle in bundles.values()
    ]
    keys = [key for key in precisions[0] if all(key in entry for entry in precisions)]
    shared = {key: [entry[key] for entry in precisions] for key in keys}
    ranked = sorted(shared, key=lambda key: min(shared[key]) - max(shared[key]))
    fields = ("digest", "model", "dissection", "similar", "tcav")
    data: dict[str, Any] = {
        "bundles": [
            {"name": name, **{key: inspected[name][key] for key in fields}}
            | {"evaluation": evaluations[name].data if evaluations else None}
            | {"audit": build_audit_document(audits[name]).data if audits else None}
            for name in names
        ],
        "average_precision": shared,
    }
    first, *_, last = bundles.values()
    parts: list[DocumentPart] = []
    appendix: list[DocumentPart] = []
    verdict, data["regression"] = NO_IMAGES_VERDICT, None
    if regressions:
        verdict = build_verdict(regressions, audits[names[0]], audits[names[-1]])
        data["regression"] = document.to_json(regressions)
        parts += [*document.build_regression_parts(regressions), _build_shortcut_table(audits)]
        appendix.append(document.build_statistics_table(regressions))
    elif last.manifest.model.output == "regression":
        verdict = replace(verdict, next_steps=["Compare their errors on held-out photos yourself."])
    data["verdict"] = asdict(verdict)
    if evaluations:
        results = [evaluation.data for evaluation in evaluations.values()]
        rows = [
            (title, METRIC_TITLES[metric], *(result[method][metric] for result in results))
            for method, title in METHOD_TITLES.items()
            for metric in results[0][method]
        ]
        parts.append(Table("Against the labels", ("Method", "Measure", *names), rows))
    data["reliances"], reliances = _find_reliance_changes(bundles)
    matches = regressions.matches if regressions else match_concepts(first, last, load_explainer)
    data["concepts"], changes = _find_concept_changes(matches)
    top_concepts = {name: entry["top_concepts"] for name, entry in inspected.items()}
    bundle_parts = [
        _join_rows("Overview", bundles, inspection.build_overview_rows),
        changes,
        reliances,
        inspection.build_reliance_table(top_concepts, last.manifest.model),
    ]
    parts += [Section("The bundles", bundle_parts, collapsed=True)] if regressions else bundle_parts

    appendix.append(_join_rows("Statistics", bundles, inspection.build_statistics_rows))
    top = ranked[:_MAX_CHART_BARS]
    series = {name: [shared[key][i] for key in top] for i, name in enumerate(names)}
    title = "Held-out average precision, where the models differ most"
    appendix.append(BarChart(title, top, series))
    rows = [(key, *shared[key]) for key in ranked]
    note = "Average precision on photos that the detector was not fitted to; largest gaps first."
    title = "How well each model tells each concept"
    appendix.append(Table(title, ("Concept", *names), rows, note))
    title = f"{names[-1]} (new) against {names[0]} (old)"
    return Document(title, data, [verdict, *parts], appendix)


def _join_rows(
    title: str,
    bundles: Mapping[str, Bundle],
    build_rows: Callable[[Bundle], list[tuple[str, Any]]],
) -> Table:
    """Tabulate the (key, value) rows of each bundle side by side."""
    columns = [dict(build_rows(bundle)) for bundle in bundles.values()]
    keys = dict.fromkeys(key for column in columns for key in column)
    rows = [(key, *(column.get(key) for column in columns)) for key in keys]
    return Table(title, ("", *bundles), rows)


def _build_shortcut_table(audits: Mapping[str, AuditReport]) -> Table:
    rows = [
        (name, finding.summary)
        for name, audit in audits.items()
        for finding in audit.get_findings("shortcut")
    ]
    return Table("Confirmed shortcuts", ("Model", "Finding"), rows)


def _find_concept_changes(matches: ConceptMatches) -> tuple[dict[str, list[str]], Table]:
    """Return the detectable concepts that only one of the two bundles has."""
    first, last = matches.old, matches.new
    shared_ids = {*matches.old_ids, *matches.old_ids.values()}
    note = "Discovered concepts are matched by where they fire on the same photos."
    if matches.error:
        shared_ids |= {c.id for b in (first, last) for c in b.table.concepts if c.is_discovered}
        note = f"Discovered concepts are not compared: {matches.error}."

    def find_exclusive(bundle: Bundle, other: Bundle) -> list[str]:
        undetectable = {c.id for c in other.table.concepts if not c.detectable}

        def is_shared(c: Concept) -> bool:
            return c.id in shared_ids and (c.is_discovered or c.id not in undetectable)

        groups = ([bundle.table.concepts[i] for i in row] for row in bundle.table.member_columns)
        return [g[0].name for g in groups if g[0].detectable and not any(map(is_shared, g))]

    changes = {"gained": find_exclusive(last, first), "lost": find_exclusive(first, last)}
    rows = [(kind.title(), ", ".join(names) or "none") for kind, names in changes.items()]
    return changes, Table("Concepts gained and lost", ("", ""), rows, note)


def _find_reliance_changes(bundles: Mapping[str, Bundle]) -> tuple[list[dict[str, Any]], Table]:
    """Return the named concepts whose fraction of a class's influence changed across `bundles`.

    Discovered concepts are left to `_find_concept_changes`.
    """
    first, *_, last = bundles
    concepts = [bundles[name].manifest.concepts for name in (first, last)]
    named = [{c.key for c in group if c.tested and not c.is_discovered} for group in concepts]
    keys = sorted(named[0] & named[1])
    before, after = (_compute_reliances(bundles[name], keys) for name in (first, last))
    changes: list[dict[str, Any]] = [
        {"class": label, "concept": str(key), "before": round(old, 4), "after": round(new, 4)}
        for (label, key), (old, was_significant) in before.items()
        if (label, key) in after
        for new, is_significant in [after[label, key]]
        if abs(new - old) >= _MIN_RELIANCE_CHANGE and (was_significant or is_significant)
    ]
    changes.sort(key=lambda change: -abs(change["after"] - change["before"]))
    noun = get_output_noun(bundles[last].manifest.model)
    note = f"A concept's share of all the influence on the {noun}; significant in one at least."
    headings = {"class": noun.title(), "concept": "Concept", "before": first, "after": last}
    return changes, Table.from_records("Reliances that changed", headings, changes, note)


def _compute_reliances(
    bundle: Bundle, keys: list[ConceptKey]
) -> dict[tuple[str, ConceptKey], tuple[float, bool]]:
    """Return each concept's fraction of a class's influence, and whether it is significant.

    Fractions are compared, since two models' logits have different scales.
    """
    results, classes = bundle.arrays.tcav, bundle.manifest.model.classes
    indices = {concept.key: index for index, concept in enumerate(bundle.manifest.concepts)}
    columns = [indices[key] for key in keys]
    influence, q_values = results.influence[:, columns], results.q_value[:, columns]
    fractions = influence / (np.abs(influence).sum(axis=1, keepdims=True) + 1e-9)
    return {
        (classes.get_unique_label(label), key): (float(fraction), bool(q_value <= MAX_Q_VALUE))
        for row, label in enumerate(results.classes.tolist())
        for key, fraction, q_value in zip(keys, fractions[row], q_values[row], strict=True)
    }
