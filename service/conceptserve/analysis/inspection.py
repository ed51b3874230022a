"""Reporting a bundle's contents, with the analyses of the paper that `methods.filters` cites."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from conceptserve.analysis.class_concepts import rank_class_concepts
from conceptserve.analysis.document import (
    BarChart,
    Document,
    DocumentPart,
    MatrixChart,
    Table,
    format_names,
)
from conceptserve.bundle.gallery import Gallery
from conceptserve.bundle.storage import Bundle
from conceptserve.core.text import format_value
from conceptserve.explain.reporter import Reporter
from conceptserve.methods.tasks import get_output_noun, get_task
from conceptserve.models.spec import ModelSpec

SYNONYM_SIMILARITY = 0.7
_TOP_COUNT = 10
_TOP_CLASS_CONCEPT_COUNT = 4
_MAX_LISTED_NAMES = 15
_MAX_MATRIX_CONCEPTS = 40
_MEASURE_NOTES = {
    "contribution": "Each number is what the concept adds to the output, on average.",
    "influence": "Without stored contributions, each number is a significant TCAV influence.",
}
_SIMILARITY_COLUMNS = "Concept", "Concept", "Shared CAF filters", "Consider merging"
_DROPPED_HEADINGS = {"name": "Name", "category": "Category", "reason": "Reason"}
_CONCEPT_HEADINGS = {
    "name": "Name",
    "category": "Category",
    "model_labelled": "Model-labelled",
    "samples": "Examples",
    "auc": "AUC",
    "average_precision": "Average precision",
    "detectable": "Reported",
}
_TCAV_HEADINGS = {
    "name": "Concept",
    "category": "Category",
    "influence": "Influence",
    "score": "Score",
    "p_value": "p",
    "q_value": "q",
}

TcavEntries = dict[str, list[dict[str, Any]]]
"""Each class's TCAV results as JSON, by descending influence."""
TopConcepts = dict[str, list[dict[str, Any]]]
"""The result of `rank_class_concepts` for each class, as JSON."""


def get_display_names(bundle: Bundle) -> list[str]:
    """Return each concept's name, with its category if another concept has the same name."""
    concepts = bundle.manifest.concepts
    name_counts = Counter(concept.name for concept in concepts)
    return [c.name if name_counts[c.name] == 1 else f"{c.name} ({c.category})" for c in concepts]


def inspect_bundle(bundle: Bundle) -> Document:
    manifest, lists = bundle.manifest, bundle.arrays.filters
    spec, names = manifest.model, get_display_names(bundle)

    def get_moments(concept: int, filter_: int) -> dict[str, float]:
        mean, variance = lists.mean[concept, filter_], lists.variance[concept, filter_]
        return {"mean": round(float(mean), 5), "variance": round(float(variance), 5)}

    fields = {"format", "photos", "accuracy", "dropped", "agreements", "labeller", "repairs"}
    data: dict[str, Any] = {
        "digest": bundle.digest,
        **manifest.model_dump(mode="json", include=fields),
        "model": {
            **spec.model_dump(mode="json", include={"name", "weights_digest", "preprocessing"}),
            "layer": spec.split.layer.name,
            "task": get_task(spec),
            "classes": 0 if spec.output == "regression" else len(spec.labels),
            "outputs": len(spec.labels),
            "embedded_weights": bundle.weights is not None,
        },
        "concepts": [
            concept.model_dump()
            | {"filters": [{"filter": f, **get_moments(c, f)} for f in lists.caf[c].tolist()]}
            for c, concept in enumerate(manifest.concepts)
        ],
        "set_aside": [concept.model_dump() for concept in manifest.set_aside],
        "filters": [
            {"filter": f, "concepts": [{"name": names[c], **get_moments(c, f)} for c in concepts]}
            for f, concepts in enumerate(lists.fac.tolist())
        ],
        "dissection": summarize_dissection(bundle),
        "similar": _find_similar_pairs(bundle, names),
        "tcav": _build_tcav_entries(bundle),
        "top_concepts": _list_top_concepts(bundle, names),
    }
    parts, appendix = _build_parts(bundle, data), _build_appendix(bundle, names, data)
    return Document(f"The bundle of {spec.name}", data, parts, appendix)


def summarize_dissection(bundle: Bundle) -> dict[str, Any]:
    """Compute the paper's tables 2 to 4. Dis-CAE keeps only each filter's first concept."""
    lists, names = bundle.arrays.filters, get_display_names(bundle)
    is_active = np.abs(lists.mean).max(axis=0) > 0
    modes = {}
    for mode, assigned in (("cae", lists.fac[is_active]), ("dis_cae", lists.fac[is_active, :1])):
        counts = Counter(assigned.ravel().tolist())
        top = counts.most_common(_TOP_COUNT)
        modes[mode] = {
            "unique_detectors": len(counts),
            "detecting_filters": len(assigned),
            "most_detected": [{"name": names[c], "filters": count} for c, count in top],
        }
    return modes


def _build_tcav_entries(bundle: Bundle) -> TcavEntries:
    """Return each class's TCAV results, with the identity of each concept."""
    results, reporter = bundle.arrays.tcav, Reporter(bundle)
    fields = {"id", "name", "category", "suggested_name", "model_labelled"}
    identities = [concept.model_dump(include=fields) for concept in bundle.manifest.concepts]
    classes, entries = bundle.manifest.model.classes, {}
    for label, influence in zip(results.classes.tolist(), results.influence, strict=True):
        statistics = reporter.get_tcav_statistics(label)
        ranked = [i for i in np.argsort(-influence, kind="stable").tolist() if statistics[i]]
        entries[classes.get_unique_label(label)] = [identities[i] | statistics[i] for i in ranked]
    return entries


def _find_similar_pairs(bundle: Bundle, names: list[str]) -> list[dict[str, Any]]:
    """Return all pairs that are suggested as synonyms, and at least the _TOP_COUNT most similar."""
    similarity = bundle.arrays.filters.compute_similarity()
    first, second = np.triu_indices(len(names), 1)
    scores = similarity[first, second].astype(float).round(4)
    count = max(_TOP_COUNT, int((scores >= SYNONYM_SIMILARITY).sum()))
    return [
        {
            "concepts": [names[first[pair]], names[second[pair]]],
            "similarity": float(scores[pair]),
            "synonyms": bool(scores[pair] >= SYNONYM_SIMILARITY),
        }
        for pair in np.argsort(-scores, kind="stable")[:count]
    ]


def build_overview_rows(bundle: Bundle) -> list[tuple[str, Any]]:
    manifest, task = bundle.manifest, get_task(bundle.manifest.model)
    accuracy = manifest.accuracy and manifest.accuracy.format_summary()
    repairs = " ".join(record.format_summary() for record in manifest.repairs)
    return [
        ("Model", manifest.model.name),
        ("Task", task.replace("_", "-")),
        ("Bundle", bundle.digest[:12]),
        *([("Repaired", repairs)] if repairs else []),
        ("Preprocessing", manifest.model.preprocessing.describe()),
        *([] if task == "regression" else [("Accuracy on the bake's photos", accuracy)]),
        ("Concepts", len(manifest.concepts)),
        ("Model-labelled", sum(record.model_labelled for record in manifest.concepts)),
        ("With a usable detector", sum(record.detectable for record in manifest.concepts)),
    ]


def build_statistics_rows(bundle: Bundle) -> list[tuple[str, Any]]:
    manifest, modes = bundle.manifest, summarize_dissection(bundle)
    layer, task = manifest.model.split.layer, get_task(manifest.model)
    accepted = (record for record in manifest.agreements if record.is_acceptable)
    fast_modes = [f"{record.engine} {record.precision} {record.decoding}" for record in accepted]
    tested_title = {"multi_label": "Labels", "regression": "Outputs"}.get(task, "Classes")
    return [
        ("Layer", f"{layer.name}, {layer.grid[0]}×{layer.grid[1]}×{layer.channels}"),
        ("Faster modes that agree", ", ".join(fast_modes) or None),
        ("Merged or hidden concepts", len(manifest.set_aside)),
        (f"{tested_title} with TCAV results", len(bundle.arrays.tcav.classes)),
        ("Unique detectors, CAE", modes["cae"]["unique_detectors"]),
        ("Unique detectors, Dis-CAE", modes["dis_cae"]["unique_detectors"]),
        ("Detecting filters", modes["cae"]["detecting_filters"]),
        ("Most detected", ", ".join(e["name"] for e in modes["dis_cae"]["most_detected"][:5])),
    ]


def _list_top_concepts(bundle: Bundle, names: list[str]) -> TopConcepts:
    spec, tcav, gallery = bundle.manifest.model, bundle.arrays.tcav, Gallery.from_bundle(bundle)
    means = gallery.read_mean_contributions() if gallery else None
    measure, top_concepts = "influence" if means is None else "contribution", {}
    for row, label in enumerate(tcav.classes.tolist()):
        ranked = rank_class_concepts(tcav, means, row, signed=spec.output == "regression")
        top_concepts[spec.classes.get_unique_label(label)] = [
            {"id": bundle.manifest.concepts[index].id, "name": names[index]}
            | {"measure": measure, "value": round(value, 4)}
            for index, value in ranked[:_TOP_CLASS_CONCEPT_COUNT]
        ]
    return top_concepts


def build_reliance_table(columns: Mapping[str, TopConcepts], spec: ModelSpec) -> Table:
    """Tabulate each shared class's top concepts, with a column for each item of `columns`."""

    def format_entry(entry: dict[str, Any]) -> str:
        if spec.output == "regression":
            return f"{entry['name']} {'+' * (entry['value'] > 0)}{format_value(entry['value'])}"
        return f"{entry['name']} {entry['value']:+.1f}"

    noun, results = get_output_noun(spec), list(columns.values())
    rows = [
        (label, *(", ".join(map(format_entry, result[label])) or "none" for result in results))
        for label in results[0]
        if all(label in result for result in results)
    ]
    measures = {e["measure"] for result in results for entries in result.values() for e in entries}
    note = " ".join(_MEASURE_NOTES[measure] for measure in sorted(measures))
    return Table(f"What each {noun} leans on", (noun.title(), *columns), rows, note)


def _build_parts(bundle: Bundle, data: dict[str, Any]) -> list[DocumentPart]:
    names_by_category = defaultdict(list)
    for concept in bundle.manifest.concepts:
        if concept.detectable:
            names_by_category[concept.category].append(concept.name)
    category_rows = [
        (category, len(names), format_names(names, _MAX_LISTED_NAMES))
        for category, names in names_by_category.items()
    ]
    synonym_rows = [entry["concepts"] for entry in data["similar"] if entry["synonyms"]]
    synonym_note = "These pairs excite the same filters. `conceptserve explore` can merge them."
    return [
        Table("Overview", ("", ""), build_overview_rows(bundle)),
        build_reliance_table({"Concepts": data["top_concepts"]}, bundle.manifest.model),
        Table("Concepts that results can list", ("Category", "Count", "Names"), category_rows),
        Table("Possible duplicates", ("", ""), synonym_rows[:_TOP_COUNT], synonym_note),
    ]


def _build_appendix(bundle: Bundle, names: list[str], data: dict[str, Any]) -> list[DocumentPart]:
    def format_links(entries: list[dict[str, Any]], key: str) -> str:
        return ", ".join(f"{e[key]} ({e['mean']:.2f}, {e['variance']:.2f})" for e in entries)

    similarity = bundle.arrays.filters.compute_similarity()
    nearest_similarity = (similarity - np.eye(len(names))).max(axis=1)
    nearest = np.sort(np.argsort(-nearest_similarity)[:_MAX_MATRIX_CONCEPTS])
    detected = data["dissection"]["dis_cae"]["most_detected"]
    filter_counts = {"filters that rank it first": [entry["filters"] for entry in detected]}
    similar_rows = [(*e["concepts"], e["similarity"], e["synonyms"]) for e in data["similar"][:20]]
    caf_lists = [format_links(concept["filters"], "filter") for concept in data["concepts"]]
    caf_rows = list(zip(names, caf_lists, strict=True))
    fac_rows = [(e["filter"], format_links(e["concepts"], "name")) for e in data["filters"]]
    concept_note = "Each detector is measured on photos that it was not fitted to."
    link_note = "In brackets, the mean and the variance of the detection score."
    return [
        Table("Statistics", ("", ""), build_statistics_rows(bundle)),
        Table.from_records("Concepts", _CONCEPT_HEADINGS, data["concepts"], concept_note),
        BarChart("Most detected concepts", [entry["name"] for entry in detected], filter_counts),
        Table("Most similar concepts", _SIMILARITY_COLUMNS, similar_rows),
        MatrixChart(
            "Similarity of the concepts that have a near neighbour",
            [names[concept] for concept in nearest],
            similarity[np.ix_(nearest, nearest)].tolist(),
        ),
        Table.from_records("Left out", _DROPPED_HEADINGS, data["dropped"], collapsed=True),
        Table("Each concept's filters (CAF)", ("Concept", "Filters"), caf_rows, link_note, True),
        Table("Each filter's concepts (FAC)", ("Filter", "Concepts"), fac_rows, link_note, True),
        *(
            Table.from_records(f"TCAV for {label}", _TCAV_HEADINGS, entries, collapsed=True)
            for label, entries in data["tcav"].items()
        ),
    ]
