"""Matching the concepts of two bundles."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from conceptserve.bundle.gallery import Gallery
from conceptserve.bundle.storage import Bundle
from conceptserve.core.errors import ModelError
from conceptserve.explain.explainer import Explainer
from conceptserve.explain.footprints import FootprintReader
from conceptserve.images.preprocessing.preprocessor import preprocess_window
from conceptserve.methods.discovery.matching import Footprint, FootprintMatcher

_MAX_MATCH_IMAGES = 300

ExplainerLoader = Callable[[Bundle], Explainer]


@dataclass(frozen=True)
class ConceptMatches:
    old: Bundle
    new: Bundle
    old_ids: dict[str, str]
    """For the id of each matched concept of `new`, the id of the same concept in `old`."""
    error: str | None = None
    """Why discovered concepts could not be matched, if so."""

    def list_index_pairs(self) -> list[tuple[int, int]]:
        """Return one-to-one pairs of indices into the old and the new `manifest.concepts`.

        Concepts without a match are paired by name, if it is unique in both bundles.
        """
        old_indices, new_indices = map(_index_members, (self.old, self.new))
        candidates = [
            (old_indices.get(old), new_indices.get(new)) for new, old in self.old_ids.items()
        ]
        old_names, new_names = map(_index_unique_names, (self.old, self.new))
        candidates += [(index, new_names.get(name)) for name, index in old_names.items()]
        pairs: dict[int, int] = {}
        for old, new in candidates:
            if old is not None and new is not None and new not in pairs.values():
                pairs.setdefault(old, new)
        return sorted(pairs.items())


def _index_members(bundle: Bundle) -> dict[str, int]:
    """Map the id of each visible or merged concept to the index that it is reported under."""
    members = bundle.table.member_ids.items()
    return {member: bundle.concept_indices[id_] for id_, ids in members for member in ids}


def _index_unique_names(bundle: Bundle) -> dict[str, int]:
    concepts = bundle.manifest.concepts
    counts = Counter(concept.name for concept in concepts)
    return {c.name: i for i, c in enumerate(concepts) if counts[c.name] == 1 and not c.unnamed}


def match_concepts(
    old: Bundle, new: Bundle, load_explainer: ExplainerLoader | None = None
) -> ConceptMatches:
    """Match concepts by id. `load_explainer` loads a bundle's model, if that is not enough.

    Discovered concepts are the same if `bake --from` matched them or, failing that, if their heat
    maps agree on a gallery's images.
    """
    numbered = {c.id for c in new.table.concepts if c.is_discovered and c.id == c.key.id}
    shared = {c.id for c in old.table.concepts} - numbered
    old_ids = {c.id: c.id for c in new.table.concepts if c.id in shared}
    discovered = [[c for c in bundle.table.concepts if c.is_discovered] for bundle in (old, new)]
    if all(discovered) and not any(c.id in old_ids for c in discovered[1]):
        gallery = Gallery.from_bundle(new) or Gallery.from_bundle(old)
        try:
            if gallery is None or load_explainer is None:
                raise ModelError("neither bundle has a gallery")
            old_ids |= _match_footprints(load_explainer(old), load_explainer(new), gallery)
        except ModelError as error:
            return ConceptMatches(old, new, old_ids, str(error).rstrip("."))
    return ConceptMatches(old, new, old_ids)


def _match_footprints(old: Explainer, new: Explainer, gallery: Gallery) -> dict[str, str]:
    """Map the ids of the discovered concepts of `new` to those of their matches in `old`."""
    readers = [FootprintReader(entry.spec, entry.bundle.table) for entry in (old, new)]

    def compute_footprints(images: list[int]) -> list[list[Footprint]]:
        paths, footprints = list(map(gallery.get_thumbnail_path, images)), []
        for explainer, reader in zip((old, new), readers, strict=True):
            windows = [preprocess_window(path, explainer.spec.preprocessing)[0] for path in paths]
            outputs = explainer.engine.run(np.stack(windows))
            footprints.append(list(map(reader, outputs.features, outputs.early_features)))
        return footprints

    count = len(gallery.index.photos)
    images = range(0, count, math.ceil(count / _MAX_MATCH_IMAGES))
    old_concepts, new_concepts = (reader.concepts for reader in readers)
    matcher = FootprintMatcher(len(old_concepts), len(new_concepts))
    for footprints in new.batcher.map(compute_footprints, images):
        for pair in zip(*footprints, strict=True):
            matcher.add(*pair)
    return {new_concepts[i].id: old_concepts[j].id for i, j in matcher.match_concepts().items()}
