"""Composing each discovered concept's name from its evidence, and validating it in each class."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from conceptserve.baking.concept_sources.name_details import Details, DetailSelector
from conceptserve.baking.concept_sources.name_evidence import ConceptRegion, NameEvidence
from conceptserve.core.arrays import Array
from conceptserve.methods.annotation import appearance, names
from conceptserve.sources.labeller import vocabulary
from conceptserve.sources.labeller.class_synonyms import RestatedClasses
from conceptserve.sources.labeller.vocabulary import (
    DETAIL_CATEGORIES,
    MARK_CATEGORY,
    SCENE_CATEGORY,
    SURFACE_CATEGORIES,
    normalize_phrase,
)
from conceptserve.sources.labeller.word_finder import WordFinder

# These name the surroundings, which are reported whole.
_BACKGROUND_CATEGORIES = (SCENE_CATEGORY, "plant")
_BORDER_NAMES = ("black border", "white border", "coloured frame", "dark corners")
_MIN_SCENE_PROBABILITY = 0.2
# In a close-up of a surface, these match any dark or even patch.
_SHADING_NAMES = ("shadow", "silhouette", "darkness", "plain grey background", "black background")


class ConceptName(NamedTuple):
    name: str
    phrase: str
    category: str | None
    """The category of the head word."""
    token_words: tuple[int, ...] = ()
    """The indices of its words that were selected over the whole vocabulary."""
    detail_words: tuple[int, ...] = ()
    """The indices of its words that `DetailSelector` selected."""


BACKDROP = ConceptName("empty backdrop", "the empty backdrop", SCENE_CATEGORY)
FRAME_EDGE = ConceptName("edge of the frame", "the edge of the frame", SCENE_CATEGORY)


class NameSelector:
    """Names the concepts of one bake."""

    def __init__(
        self,
        finder: WordFinder,
        evidence: Mapping[str, NameEvidence],
        base_rates: Array,
        restated: RestatedClasses,
    ) -> None:
        """`restated` has only the classes with images in the bake."""
        self._words, self._evidence, self._restated = finder.words, evidence, restated
        self._is_close_up = finder.close_ups is not None
        self._detail_selector = DetailSelector(finder, list(evidence.values()))
        # Multiples of the base rate that a word must exceed. Surface words match anything weakly,
        # and custom words have a higher prior.
        factors = np.array([8 if w.category in SURFACE_CATEGORIES else 3 for w in finder.words])
        factors[[word.is_custom for word in finder.words]] = 2
        self._word_thresholds = base_rates * factors

    def select_names(self, concept_ids: Sequence[str]) -> dict[str, ConceptName]:
        """Return the names of those of `concept_ids` that have one."""
        selected: dict[str, ConceptName] = {}
        details_by_noun: dict[int, dict[str, int | None]] = defaultdict(dict)
        marks: list[tuple[names.NameCandidate, str]] = []
        for concept_id in concept_ids:
            if not (evidence := self._evidence.get(concept_id)) or not evidence.can_validate:
                continue
            scores = [region.scores for region in evidence.regions]
            candidates = names.select_names(scores, self._word_thresholds)
            name, details = self._select_name(evidence, candidates)
            if name:
                selected[concept_id] = name
            if name and details:
                details_by_noun[name.token_words[0]][concept_id] = details.best
            is_custom = any(self._words[c.word_index].is_custom for c in candidates)
            if not is_custom and name != BACKDROP:
                marks += [(c, concept_id) for c in candidates if self._is_mark(c.word_index)]
        # Concepts that share a noun are told apart by their details. A mark is always stated.
        for noun, indices in details_by_noun.items():
            for concept_id, index in indices.items():
                if index is not None and (len({*indices.values()}) > 1 or self._is_mark(index)):
                    selected[concept_id] = self._join_detail(index, noun)
        # A small mark ranks below what it is on, so it goes to the one concept that it fits best.
        marked_ids = set()
        for candidate, concept_id in sorted(marks, key=lambda pair: -pair[0].probability):
            index = candidate.word_index
            if concept_id not in marked_ids:
                if not any(index in n.token_words + n.detail_words for n in selected.values()):
                    selected[concept_id] = self._create_name(index)
                marked_ids.add(concept_id)
        return selected

    def find_words(self, name: str, phrase: str, category: str | None) -> ConceptName:
        """Return a name from an earlier bake, with the indices of the words that it contains."""
        indices = {word.name: index for index, word in enumerate(self._words)}
        head = next((name[:i] for i in range(len(name), 0, -1) if name[:i] in indices), None)
        if head is None or name in (BACKDROP.name, FRAME_EDGE.name):
            return ConceptName(name, phrase, category)
        word = self._words[indices[head]]
        if word.category in DETAIL_CATEGORIES and not (word.is_custom or self._is_close_up):
            return ConceptName(name, phrase, word.category, detail_words=(indices[head],))
        return ConceptName(name, phrase, word.category, token_words=(indices[head],))

    def contradicts_class(self, name: ConceptName, label: int) -> bool:
        """Return whether `name` restates only classes other than `label`. Scenes can overlap."""
        words = [self._words[index] for index in name.token_words]
        return any(
            label not in self._restated.get(normalize_phrase(word.name), (label,))
            for word in words
            if word.category not in (*_BACKGROUND_CATEGORIES, *DETAIL_CATEGORIES)
        )

    def is_supported(self, name: ConceptName, regions: Sequence[ConceptRegion]) -> bool:
        """Return whether `name` fits `regions`, which are those of its concepts in one class."""
        if name.name == BACKDROP.name:
            return appearance.is_smooth([region.appearance for region in regions])
        scores, selector = [region.scores for region in regions], self._detail_selector
        return all(
            names.is_name_supported(scores, index, len(self._words)) for index in name.token_words
        ) and all(selector.is_detail_supported(regions, index) for index in name.detail_words)

    def _select_name(
        self, evidence: NameEvidence, candidates: list[names.NameCandidate]
    ) -> tuple[ConceptName | None, Details | None]:
        """Return the name, and the details if it is a noun that they may qualify."""
        words, regions = self._words, evidence.regions
        for candidate in sorted(candidates, key=lambda c: -c.probability):
            if words[candidate.word_index].is_custom:
                return self._create_name(candidate.word_index), None
        top = candidates[0] if candidates and candidates[0].is_top else None
        if self._is_close_up:
            if top and words[top.word_index].name not in _SHADING_NAMES:
                return self._create_name(top.word_index), None
            return None, None
        appearances = [region.appearance for region in regions]
        if appearance.is_backdrop(appearances) and not self._can_be_featureless(top, regions):
            return BACKDROP, None
        if top and self._is_mark(top.word_index):
            return self._create_name(top.word_index), None

        details = self._detail_selector.select_details(evidence)
        noun = self._select_noun(candidates, evidence) if top else None
        if noun is not None and words[noun].category != "part" and not self._restates_class(noun):
            is_qualifiable = words[noun].category not in (
                *_BACKGROUND_CATEGORIES,
                *DETAIL_CATEGORIES,
            )
            return self._create_name(noun), details if is_qualifiable else None
        if details.best is not None and not self._restates_class(details.best):
            return self._create_detail_name(details), None
        if noun is not None:
            return self._create_name(noun), None
        return FRAME_EDGE if appearance.is_frame_edge(appearances) else None, None

    def _select_noun(self, candidates: list[names.NameCandidate], evidence: NameEvidence) -> int:
        """Return the top word, or a wider one among `candidates` that holds in more classes."""
        top, *others = (candidate.word_index for candidate in candidates)
        hypernyms, name = vocabulary.load_hypernyms(), self._words[top].name
        wider = [index for index in others if name in hypernyms.get(self._words[index].name, ())]

        def count_supported(index: int) -> int:
            word = self._create_name(index)
            groups = evidence.class_regions.values()
            return sum(len(regions) for regions in groups if self.is_supported(word, regions))

        return max([top, *wider], key=count_supported)

    def _can_be_featureless(
        self, top: names.NameCandidate | None, regions: Sequence[ConceptRegion]
    ) -> bool:
        """Return whether featureless `regions` are a border, or a scene such as the sky."""
        scores = [region.scores for region in regions]
        probabilities = names.stack_probabilities(scores, len(self._words)).mean(axis=0)
        is_scene = [word.category == SCENE_CATEGORY for word in self._words]
        is_border = top is not None and self._words[top.word_index].name in _BORDER_NAMES
        return is_border or bool(probabilities[is_scene].sum() >= _MIN_SCENE_PROBABILITY)

    def _is_mark(self, index: int) -> bool:
        word = self._words[index]
        is_shading = self._is_close_up and word.name in _SHADING_NAMES
        return word.category == MARK_CATEGORY and not is_shading

    def _restates_class(self, index: int) -> bool:
        return normalize_phrase(self._words[index].name) in self._restated

    def _create_name(self, index: int) -> ConceptName:
        word = self._words[index]
        return ConceptName(word.name, word.phrase, word.category, token_words=(index,))

    def _create_detail_name(self, details: Details) -> ConceptName:
        """Name a detail alone. An animal's part gets its coat: "floppy ears with golden fur"."""
        assert details.best is not None
        word = self._words[details.best]
        if word.category == "part" and details.material is not None:
            coat = self._words[details.material].name
            if coat.endswith((" fur", " feathers")) and not word.name.endswith(" feathers"):
                indices = details.best, details.material
                name, phrase = f"{word.name} with {coat}", f"{word.phrase} with {coat}"
                return ConceptName(name, phrase, word.category, detail_words=indices)
        return ConceptName(word.name, word.phrase, word.category, detail_words=(details.best,))

    def _join_detail(self, index: int, noun_index: int) -> ConceptName:
        """Name a detail of a noun: "the label on a tin can", or "the wheel of a car"."""
        detail, noun = self._words[index], self._words[noun_index]
        if "'s " in detail.name or " of " in detail.name or noun.name in detail.name.split():
            return ConceptName(detail.name, detail.phrase, detail.category, detail_words=(index,))
        name = f"{detail.name} {'of' if detail.category == 'part' else 'on'} {noun.phrase}"
        return ConceptName(name, f"the {name}", detail.category, (noun_index,), (index,))
