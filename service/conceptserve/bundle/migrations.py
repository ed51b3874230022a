"""In-memory migrations of bundles from earlier formats to the current one."""

import re
from dataclasses import dataclass
from typing import Any

from conceptserve.bundle.manifest import FORMAT
from conceptserve.bundle.origin import UNKNOWN_PATH
from conceptserve.core.arrays import Array
from conceptserve.methods.concept import DISCOVERED_CATEGORY, ConceptKey


@dataclass
class StoredBundle:
    """A bundle's manifest and arrays, under their stored keys."""

    manifest: dict[str, Any]
    arrays: dict[str, Array]


def migrate_bundle(stored: StoredBundle) -> None:
    """Apply each step from the bundle's own format to FORMAT. Its files are never changed."""
    for version in range(stored.manifest["format"], FORMAT):
        _MIGRATIONS[version](stored)


def _migrate_format_1(stored: StoredBundle) -> None:
    manifest, recipe = stored.manifest, stored.manifest["recipe"]
    split = manifest["model"]["split"]
    split["early_layers"] = split.pop("details")
    arrays = {key.replace("directions.", "cavs."): value for key, value in stored.arrays.items()}
    # Unused, because `candidates` is absent: these bundles compute every map.
    arrays["detectors.screening"] = arrays["detectors.calibration"][:, ::2].copy()
    stored.arrays = arrays
    for concept in manifest["concepts"]:
        if concept["category"] == DISCOVERED_CATEGORY:
            concept["heat"] = "projection"
            concept["unnamed"] = bool(re.search(r" #\d+$", concept["name"]))
    if recipe["discovery"]["method"] == "one-pass":
        recipe["discovery"]["method"] = "dictionary"
    # True was only the default, which no longer uploads images to a URL.
    recipe["gallery"] = recipe["gallery"] and None
    recipe["edits"] = {"concepts": _infer_format_1_edits(manifest)}


def _infer_format_1_edits(manifest: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Infer the published edits, which format 1 did not record, from the stored concepts."""
    rules, edits = manifest["recipe"]["names"], {}
    recipe_names = {*rules["rename"].values(), *rules["merge"]}
    for concept in manifest["concepts"]:
        is_renamed = concept["id"] != ConceptKey(concept["category"], concept["name"]).id
        if is_renamed and concept["name"] not in recipe_names:
            edits[concept["id"]] = {"was": concept["name"], "name": concept["name"]}
    # The merge target was not stored, so a later bake lists the merge as not carried over.
    reasons: dict[str, dict[str, Any]]
    reasons = {"it was hidden": {"hidden": True}, "it was merged": {"merged_into": "unknown"}}
    for concept in manifest["dropped"]:
        if change := reasons.get(concept["reason"]):
            key = ConceptKey(concept["category"], concept["name"])
            edits[key.id] = {"was": concept["name"], **change}
    return edits


def _migrate_format_2(stored: StoredBundle) -> None:
    # Only a measurement on real hardware allows a faster mode.
    records = stored.manifest.get("agreements", [])
    stored.manifest["agreements"] = [row for row in records if not row.pop("simulated", False)]
    if _has_replaced_drift_reference(stored.manifest):
        # Its images were not recorded, so `bake --from` must ask for them.
        reference = {"traffic": None, "familiar": [], "drift_reference": [UNKNOWN_PATH]}
        stored.manifest["recipe"] |= reference


def _has_replaced_drift_reference(manifest: dict[str, Any]) -> bool:
    """Return whether the image counts show that `drift --out` wrote a bundle of format 2.

    The numbers are the limits of that release.
    """
    counts, traffic_count = manifest["photos"], manifest["traffic"]["photos"]
    if not counts.get("familiar") or traffic_count < 100:
        return False
    recipe = manifest["recipe"]
    if recipe["traffic"] is None:
        # A bake took up to 500 reference images. `counts` has them after a cap of the recipe's.
        is_capped = counts["reference"] == recipe["tcav"]["max_reference_photos"] < 500
        return not is_capped and traffic_count != min(counts["reference"], 500)
    # A bake counted the class images as familiar too, and up to 2,000 of the traffic.
    has_other_class_images = counts["classes"] not in (0, traffic_count)
    return has_other_class_images and counts["familiar"] <= min(traffic_count, 2000)


_MIGRATIONS = {1: _migrate_format_1, 2: _migrate_format_2}
