"""The last stage of baking, teaching and publishing: what depends on the whole concept set."""

from collections.abc import Callable
from dataclasses import replace
from os import PathLike
from pathlib import Path

import numpy as np

from conceptserve.bundle.edits import Edits
from conceptserve.bundle.manifest import Traffic
from conceptserve.bundle.recipe import Recipe
from conceptserve.bundle.storage import Bundle, rewrite_bundle
from conceptserve.bundle.table import ConceptTable
from conceptserve.core.errors import OptionError
from conceptserve.methods.concept import ConceptKind
from conceptserve.methods.filters import FilterLists
from conceptserve.methods.tcav import compute_q_values


def finalize_table(table: ConceptTable, recipe: Recipe) -> ConceptTable:
    """Move visible concepts first, and recompute the filter lists and q-values of `table`."""
    if not any(concept.is_visible for concept in table.concepts):
        raise OptionError("Every concept is hidden, so the bundle would explain nothing.")
    target_ids = {c.merged_into for c in table.concepts if c.kind is ConceptKind.WORD}
    concepts = [c.replace(model_labelled=True) if c.id in target_ids else c for c in table.concepts]
    order = np.argsort([not concept.is_visible for concept in concepts], kind="stable")
    table = table.with_concepts(concepts).take(order)
    filters, results = table.arrays.filters, table.arrays.tcav
    is_tested = np.array([concept.tested for concept in table.concepts])
    q_values = np.zeros_like(results.q_value)
    q_values[:, is_tested] = compute_q_values(results.p_value[:, is_tested])
    filters = FilterLists.from_moments(filters.mean, filters.variance, *recipe.filters.lengths)
    arrays = replace(table.arrays, filters=filters, tcav=replace(results, q_value=q_values))
    return ConceptTable(table.concepts, arrays)


def write_revision(
    previous: Bundle,
    out: str | PathLike[str],
    table: ConceptTable,
    edits: Edits,
    update_files: Callable[[Path], None],
    gallery: bool | None = None,
) -> Bundle:
    """Write a copy of `previous` with a new `table`, from `finalize_table`, to `out`.

    `edits` is the cumulative record for the recipe. `update_files` receives the staging directory,
    to update the gallery and the taught examples. `gallery` is as for `rewrite_bundle`.
    """
    recipe = previous.manifest.recipe.model_copy(update={"edits": edits})
    traffic = _filter_drift_reference(previous, table)
    changes = {"traffic": traffic, "stored_recipe": recipe.to_dict()}
    manifest = previous.manifest.with_table(table).model_copy(update=changes)
    return rewrite_bundle(previous, out, manifest, table.arrays, update_files, gallery)


def _filter_drift_reference(previous: Bundle, table: ConceptTable) -> Traffic:
    """Return the drift reference of `previous` without the values that `table` invalidates."""
    old_ids, new_ids = previous.table.member_ids, table.member_ids
    traffic = previous.manifest.traffic
    counts = {key: count for key, count in traffic.seen.items() if old_ids[key] == new_ids.get(key)}
    # Merging preserves the unexplained fraction. Adding or hiding a concept changes it.
    has_same_members = set().union(*old_ids.values()) == set().union(*new_ids.values())
    unexplained = traffic.unexplained if has_same_members else None
    return Traffic(photos=traffic.photos, seen=counts, unexplained=unexplained)
