"""A logit, or a margin between two logits, as a sum of concept contributions."""

from conceptserve.bundle.storage import Bundle
from conceptserve.core.arrays import Array
from conceptserve.explain.summary import select_reasons
from conceptserve.explorer.queries import Json, find_top_indices, round_values


def build_breakdown(bundle: Bundle, contributions: Array, total: float, baseline: float) -> Json:
    """Split `total` into `baseline`, `contributions` `(concepts,)` and an unexplained residual.

    `reason` is the id of the concept that explains most, or None if the concepts do not explain it.
    """
    if bundle.manifest.model.output == "regression":
        # A regression value has no decision threshold at zero, and no fixed scale.
        reasons = select_reasons(contributions.tolist(), total - baseline, min_contribution=0)
    else:
        reasons = select_reasons(contributions.tolist(), total)
    return {
        "total": total,
        "baseline": baseline,
        "unexplained": total - baseline - float(contributions.sum()),
        "reason": bundle.manifest.concepts[reasons[0]].id if reasons else None,
        "concepts": rank_concepts(bundle, contributions),
    }


def rank_concepts(bundle: Bundle, values: Array) -> list[tuple[str, float]]:
    """Return (concept id, value) for the non-zero `values`, by descending magnitude."""
    concepts, order = bundle.manifest.concepts, find_top_indices(abs(values), len(values))
    return [(concepts[index].id, round_values(values[index])) for index in order]
