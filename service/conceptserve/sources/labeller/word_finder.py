"""Scoring words in images: the labeller combined with a vocabulary."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from conceptserve.core.arrays import Array
from conceptserve.core.progress import Progress
from conceptserve.methods.annotation import words as scoring
from conceptserve.methods.annotation.details import DetailScorer
from conceptserve.methods.annotation.words import CloseUpScorer, WordScorer, WordScores
from conceptserve.sources.labeller import vocabulary
from conceptserve.sources.labeller.model import Labeller, LabellerInput
from conceptserve.sources.labeller.vocabulary import Word, normalize_phrase


def index_detail_groups(names: Sequence[str]) -> tuple[Array, Array]:
    """Return (groups, names) masks of each built-in group's wholes, and of its details."""
    groups = vocabulary.load_detail_groups()
    wholes = np.array([np.isin(names, group.wholes) for group in groups])
    return wholes, np.array([np.isin(names, group.details) for group in groups])


@dataclass(frozen=True)
class WordFinder:
    """Scores the custom words jointly with the built-in ones, which are always the alternatives."""

    labeller: Labeller
    words: Sequence[Word]
    """The custom words, then the built-in ones."""
    scorer: WordScorer
    close_ups: CloseUpScorer | None = None
    details: DetailScorer | None = None

    @classmethod
    def from_words(
        cls, labeller: Labeller, words: Sequence[Word], sample: Sequence[Array], progress: Progress
    ) -> Self:
        """Embed the custom `words` and the built-in ones with `labeller`.

        `sample` is `Labeller.embed_regions` of some images. Their mean is the center if
        `labeller.center` is None.
        """
        builtin_words = vocabulary.load_builtin_words()
        texts = labeller.embed_texts([word.phrase for word in (*words, *builtin_words)], progress)
        texts = scoring.normalize_text_embeddings(texts, texts[len(words) :])
        custom_texts, builtin_texts = texts[: len(words)], texts[len(words) :]
        names = {normalize_phrase(word.name) for word in words}
        distinct = scoring.find_distinct_words(builtin_texts, custom_texts)
        indices = [i for i in distinct if normalize_phrase(builtin_words[i].name) not in names]
        center = labeller.center
        if center is None:
            center = scoring.compute_embedding_center(sample)
        scorer = WordScorer(np.vstack([custom_texts, builtin_texts[indices]]), center)
        return cls(labeller, [*words, *(builtin_words[i] for i in indices)], scorer)

    def fit(self, sample: Sequence[Array], progress: Progress) -> Self:
        """Adapt to a data set, given `Labeller.embed_regions` of an unbiased `sample`."""
        surfaces, patterns = (
            np.array([not word.is_custom and word.category in categories for word in self.words])
            for categories in (vocabulary.SURFACE_CATEGORIES, vocabulary.PATTERN_CATEGORIES)
        )
        texts = self.labeller.embed_texts([word.phrase for word in self.words], progress)
        count = sum(word.is_custom for word in self.words)
        close_ups = CloseUpScorer.from_sample(self.scorer, texts, count, surfaces, patterns, sample)
        if close_ups:
            progress.note(
                "These photos are close-ups of one kind of surface, so everyday words are left "
                'out. In --words, say what things look like, as in "a long thin white line".'
            )
        return replace(self, close_ups=close_ups)

    def with_details(self) -> Self:
        """Return a finder that also finds the parts and surfaces of each whole object."""
        names = [word.name for word in self.words]
        categories = np.array([word.category for word in self.words])
        wholes, details = index_detail_groups(names)
        details &= np.isin(categories, vocabulary.DETAIL_CATEGORIES)
        scorer = DetailScorer(self.scorer, wholes, details, categories == "part")
        return replace(self, details=scorer)

    def score(self, embeddings: Array) -> WordScores:
        """Score one image's `Labeller.embed_regions`."""
        scores = (self.close_ups or self.scorer)(embeddings)
        return self.details(embeddings, scores) if self.details else scores

    def __call__(self, images: Sequence[LabellerInput]) -> list[WordScores]:
        return list(map(self.score, self.labeller.embed_regions(images)))
