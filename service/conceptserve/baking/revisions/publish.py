"""Publishing: writing a new bundle with the user's renames, merges and hidden concepts."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from os import PathLike
from pathlib import Path

from conceptserve.baking.stages.finalization import finalize_table, write_revision
from conceptserve.bundle.edits import ConceptEdit, Edits, apply_edits
from conceptserve.bundle.gallery import Gallery, GalleryIndex, Patch
from conceptserve.bundle.merging import ConceptMerger
from conceptserve.bundle.storage import Bundle
from conceptserve.bundle.table import ConceptTable
from conceptserve.core.errors import OptionError


def build_edited_table(
    bundle: Bundle, changes: Mapping[str, ConceptEdit]
) -> tuple[ConceptTable, Edits]:
    """Return the table of `bundle` with `changes`, by concept id, and the cumulative edits."""
    recipe = bundle.manifest.recipe
    edits = dict(recipe.edits.concepts)
    for key, change in changes.items():
        previous = edits.get(key, change)
        name = change.name or previous.name
        edits[key] = change.model_copy(update={"was": previous.was, "name": name})
    all_edits = recipe.edits.model_copy(update={"concepts": edits})
    # The table has the earlier edits already. Repeating them would undo the bake's own merges.
    table = bundle.table.with_concepts(apply_edits(bundle.table.concepts, changes))
    return finalize_table(table, recipe), all_edits


def publish_bundle(
    bundle: Bundle, changes: Mapping[str, ConceptEdit], out: str | PathLike[str]
) -> Bundle:
    """Write `bundle` with `changes`, by concept id, to `out`. No model is needed."""
    table, edits = build_edited_table(bundle, changes)
    key, count = Counter(concept.key for concept in table.visible_concepts).most_common(1)[0]
    if count > 1:
        raise OptionError(f"{count} concepts are named {key.name!r}: merge them, or rename them.")

    def update_gallery(root: Path) -> None:
        if gallery := Gallery.from_bundle(bundle):
            _merge_gallery(gallery, table, root)

    return write_revision(bundle, out, table, edits, update_gallery)


def _merge_gallery(gallery: Gallery, table: ConceptTable, staging: Path) -> None:
    """Give each merged concept the patches and the summed contributions of its members."""
    index, columns = gallery.index, gallery.bundle.concept_indices
    # The gallery has no columns for the members that an earlier bundle merged.
    members = {key: [i for i in ids if i in columns] for key, ids in table.member_ids.items()}
    targets = {member: target for target in members for member in members[target]}
    patches: dict[str, tuple[Patch, ...]] = defaultdict(tuple)
    for member, target in targets.items():
        patches[target] += index.patches.get(member, ())
    entries = []
    for entry in index.photos:
        segments = {value: targets[key] for value, key in entry.segments.items() if key in targets}
        boxes = {targets[key]: box for key, box in entry.places.items() if key in targets}
        entries.append(entry.model_copy(update={"segments": segments, "places": boxes}))
    groups = {target: index.groups[target] for target in members}
    scores = index.silhouettes
    index = GalleryIndex(photos=tuple(entries), patches=patches, groups=groups, silhouettes=scores)
    merger = ConceptMerger([[columns[member] for member in ids] for ids in members.values()])
    gallery.save_merged(staging, index, merger)
