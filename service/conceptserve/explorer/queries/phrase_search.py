"""Text search in a gallery's images, with the labeller.

The labeller embeds only a few images per second, so the page requests the search in chunks.
"""

import time
from functools import cache, lru_cache, partial
from itertools import chain, zip_longest

import numpy as np
from scipy import ndimage

from conceptserve.bundle.gallery import Box, Gallery
from conceptserve.core.arrays import Array
from conceptserve.core.errors import OptionError
from conceptserve.core.options import Runtime
from conceptserve.core.progress import QuietProgress
from conceptserve.core.text import normalize_name
from conceptserve.explorer.queries import Json, round_values
from conceptserve.explorer.queries.concepts import ConceptQueries
from conceptserve.methods.annotation.words import LABELLER_GRID, PRESENCE_THRESHOLD, WordScorer
from conceptserve.methods.concept import MAX_NAME_LENGTH
from conceptserve.methods.grids import normalize_rows
from conceptserve.sources.labeller.model import Labeller, LabellerInput
from conceptserve.sources.labeller.vocabulary import create_custom_word
from conceptserve.sources.labeller.word_finder import WordFinder

_SECONDS_PER_REQUEST = 1
_CENTERING_IMAGE_COUNT = 32
# A general word such as "text" splits its probability with many specific ones, so it seldom reaches
# PRESENCE_THRESHOLD. Its ranking stays useful down to a few times the chance level.
_MIN_MATCH_PRESENCE, _MAX_ABSENT_PRESENCE = 0.003, 0.001
_BOX_THRESHOLD = 0.5


def search_phrase(queries: ConceptQueries, runtime: Runtime, phrase: str, start: int) -> Json:
    """Search the gallery for `phrase` for about a second, skipping the first `start` images.

    The classes are visited round-robin. In the result, `patches` are the matches, `without` the
    confident negatives, and `searched` the next `start`.
    """
    gallery = queries.require_gallery()
    if not (0 < len(phrase := normalize_name(phrase)) <= MAX_NAME_LENGTH and phrase.isprintable()):
        raise OptionError(f"A phrase needs 1 to {MAX_NAME_LENGTH} printable characters.")
    distinct_images = set(gallery.distinct_images)
    groups = *queries.class_images.values(), *queries.false_positives.values()
    class_images = [[index for index in group if index in distinct_images] for group in groups]
    order = [i for i in chain.from_iterable(zip_longest(*class_images)) if i is not None]
    labeller = _load_labeller(gallery.bundle.recipe.labeller.model, runtime)
    embed = partial(_get_embeddings, labeller, gallery)
    if labeller.center is None:
        sample = [embed(index) for index in order[:_CENTERING_IMAGE_COUNT]]
        words = [create_custom_word(phrase)]
        scorer = WordFinder.from_words(labeller, words, sample, QuietProgress()).scorer
    else:
        scorer = _create_word_finder(labeller, phrase).scorer

    patches, negatives, deadline = [], [], time.monotonic() + _SECONDS_PER_REQUEST
    for index in order[start:]:
        embeddings, start = embed(index), start + 1
        if (presence := float(scorer(embeddings).presence[0])) >= _MIN_MATCH_PRESENCE:
            match = {"presence": presence, "sure": presence >= PRESENCE_THRESHOLD}
            patches.append({"photo": index, "box": _locate_phrase(scorer, embeddings), **match})
        elif presence < _MAX_ABSENT_PRESENCE:
            negatives.append(index)
        if time.monotonic() > deadline:
            break
    return {"patches": patches, "without": negatives, "searched": start, "photos": len(order)}


@cache
def _load_labeller(name: str, runtime: Runtime) -> Labeller:
    return Labeller.open(name, runtime, QuietProgress())


@lru_cache(maxsize=4)
def _create_word_finder(labeller: Labeller, phrase: str) -> WordFinder:
    return WordFinder.from_words(labeller, [create_custom_word(phrase)], [], QuietProgress())


def _get_embeddings(labeller: Labeller, gallery: Gallery, image_index: int) -> Array:
    """Return the embeddings that the bake cached for the original image, or embed the thumbnail."""
    if gallery.has_array("labeller_keys"):
        key = gallery.read_array("labeller_keys", image_index).tobytes().hex()
        if entry := labeller.store.read(key, ["regions"]):
            return entry["regions"].astype(np.float32)
    pixels = gallery.preprocess_thumbnail(image_index)[0]
    return labeller.embed_regions([LabellerInput.from_window(pixels)])[0]


def _locate_phrase(scorer: WordScorer, embeddings: Array) -> Box:
    """Return the bounding box of the connected cells that are most similar to the first word.

    It uses cosines: on the object itself, more specific words take the phrase's probability.
    """
    cosines = normalize_rows(embeddings[1:] - scorer.center[1]) @ scorer.texts[0]
    heatmap = (cosines - np.median(cosines)).reshape(LABELLER_GRID)
    components, _ = ndimage.label(heatmap >= _BOX_THRESHOLD * heatmap.max())
    rows, columns = ndimage.find_objects(components)[components.flat[heatmap.argmax()] - 1]
    edges = [columns.start, rows.start, columns.stop, rows.stop]
    left, top, right, bottom = round_values(np.divide(edges, LABELLER_GRID[::-1] * 2))
    return left, top, right, bottom
