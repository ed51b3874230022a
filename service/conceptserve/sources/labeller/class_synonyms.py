"""Finding the built-in words that restate a class: its synonyms and its hypernyms."""

import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING

import numpy as np

from conceptserve.core.arrays import Array
from conceptserve.core.progress import Progress
from conceptserve.methods.annotation.colors import COLORS
from conceptserve.methods.annotation.words import normalize_text_embeddings
from conceptserve.methods.concept import Concept
from conceptserve.models.spec import ModelSpec
from conceptserve.sources.labeller import vocabulary
from conceptserve.sources.labeller.model import Labeller
from conceptserve.sources.labeller.vocabulary import Word, normalize_phrase

if TYPE_CHECKING:
    from timm.data import ImageNetInfo

type RestatedClasses = dict[str, tuple[int, ...]]
"""By a word's normalized name, the indices of the classes that it restates."""

# A label's synonyms have at least this cosine with it, and this fraction of its largest cosine.
_MIN_COSINE, _MIN_COSINE_RATIO = 0.35, 0.9
# A label is often close to one of its details, as "glacier" is to "ice", so those need more.
_MIN_DETAIL_COSINE = 0.6
_WORDNET_ID = re.compile(r"n\d{8}")
# Embedding a label takes about 0.2 CPU seconds, unless the package ships its embedding.
_MAX_CLASS_COUNT = 2000


def find_restated_classes(
    labeller: Labeller, spec: ModelSpec, progress: Progress
) -> RestatedClasses:
    """Compare the labels of `spec` with the built-in words, by their text embeddings."""
    if spec.output == "regression" or len(spec.labels) > _MAX_CLASS_COUNT:
        return {}
    phrases = {i: get_label_phrase(label) for i, label in enumerate(spec.labels)}
    phrases = {i: phrase for i, phrase in phrases.items() if any(map(str.isalpha, phrase))}
    words = vocabulary.load_builtin_words()
    texts = labeller.embed_texts([*(word.phrase for word in words), *phrases.values()], progress)
    texts = normalize_text_embeddings(texts, texts[: len(words)])
    cosines = texts[len(words) :] @ texts[: len(words)].T
    restated = defaultdict(list)
    for (index, phrase), row in zip(phrases.items(), cosines, strict=True):
        for name in sorted(select_synonyms(row, words) | select_head_nouns(phrase, words)):
            restated[normalize_phrase(name)].append(index)
    return {name: tuple(indices) for name, indices in restated.items()}


def get_label_phrase(label: str) -> str:
    """Return the text to embed for a class `label`. A WordNet id becomes its lemma."""
    if _WORDNET_ID.fullmatch(label):
        with suppress(KeyError):
            label = _load_imagenet_info().label_name_to_description(label)
    return label.split(",")[0].replace("_", " ")


def select_synonyms(cosines: Array, words: Sequence[Word]) -> set[str]:
    """Return the names of the `words` that restate a label, given their `cosines` with it."""
    nearest = words[int(cosines.argmax())]
    synonyms, animals = set(), set()
    for index in np.flatnonzero(cosines >= _MIN_COSINE).tolist():
        word, cosine = words[index], cosines[index]
        is_detail = word.category in vocabulary.DETAIL_CATEGORIES
        if cosine >= max(_MIN_COSINE_RATIO * cosines.max(), is_detail * _MIN_DETAIL_COSINE):
            synonyms.add(word.name)
        elif word.category == nearest.category == vocabulary.ANIMAL_CATEGORY:
            # Text embeddings confuse related species: an oystercatcher is nearer to "a gull" than
            # to "a wading bird". In its images, either word refers to the animal itself.
            animals.add(word.name)
    hypernyms = vocabulary.load_hypernyms().items()
    return synonyms | animals | {name for name, members in hypernyms if synonyms & {*members}}


def select_head_nouns(phrase: str, words: Sequence[Word]) -> set[str]:
    """Return the names of the `words` that end the label `phrase`, as "moth" ends "luna moth".

    Details are excluded, since a fire engine is not an engine.
    """
    wholes = (word for word in words if word.category not in vocabulary.DETAIL_CATEGORIES)
    return {word.name for word in wholes if phrase.casefold().endswith(f" {word.name.casefold()}")}


def mark_restated_classes(concepts: Sequence[Concept], restated: RestatedClasses) -> list[Concept]:
    """Set `restated_classes` on each of `concepts`. The color orange restates no fruit."""
    return [
        concept
        if concept.key in COLORS
        else concept.replace(restated_classes=restated.get(normalize_phrase(concept.name), ()))
        for concept in concepts
    ]


@cache
def _load_imagenet_info() -> "ImageNetInfo":
    from timm.data import ImageNetInfo

    return ImageNetInfo()
