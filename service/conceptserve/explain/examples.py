"""A result's examples: patches of its concepts, and similar training images, from the gallery.

They depend only on the result and the gallery. A server therefore adds them last, and its backends,
its cache and its result log never hold a training image.
"""

import base64
from collections.abc import Iterable
from functools import cached_property, lru_cache

import numpy as np
from msgspec.structs import replace
from PIL import Image

from conceptserve.bundle.gallery import Box, Gallery, GalleryImage
from conceptserve.bundle.storage import Bundle
from conceptserve.core.errors import BundleError, ImageError, OptionError
from conceptserve.core.result import JPEG_URI_PREFIX
from conceptserve.explain import result_structs as structs
from conceptserve.explain.result_structs import ResultStruct
from conceptserve.images.decoding.decoder import decode_image
from conceptserve.images.encoding import encode_image
from conceptserve.methods.contributions import MAX_BASIS
from conceptserve.methods.tasks import get_task

PATCH_SIZE, SIMILAR_IMAGE_SIZE = 96, 160
"""The longer side of a patch and of a similar image, in pixels."""
MAX_ILLUSTRATED_CONCEPTS = MAX_BASIS
"""Only this many listed concepts get patches. No more can contribute to one prediction."""
_MAX_COMPARED_CONCEPTS = 10
_MIN_PATCH_FRACTION = 0.25
_WHOLE_IMAGE: Box = (0, 0, 1, 1)
_CACHED_CROP_COUNT = 2048
_JPEG_QUALITY = 80


class ExampleFinder:
    """Finds examples in the gallery of `bundle`, which it opens on first use. It is thread-safe."""

    def __init__(self, bundle: Bundle, include_files: bool = True) -> None:
        """Without `include_files`, the examples have no file names."""
        self.bundle, self._include_files = bundle, include_files
        self._encode_crop = lru_cache(_CACHED_CROP_COUNT)(self._encode_crop_uncached)

    @cached_property
    def gallery(self) -> Gallery | None:
        return Gallery.from_bundle(self.bundle)

    def require_gallery(self) -> Gallery:
        """Return the gallery, or raise OptionError."""
        if self.gallery is None:
            raise OptionError(
                "`examples` needs a bundle with a gallery, and this one has none. "
                "A bake with --classes stores one."
            )
        return self.gallery

    def add_examples(self, result: ResultStruct, count: int) -> ResultStruct:
        """Return `result` with up to `count` patches per concept, and `count` similar images.

        A result without a concept report is returned unchanged.
        """
        if result.target is None or not count:
            return result
        concepts = [
            structs.ConceptExamplesStruct(
                c.id, c.name, self.find_patches(c.id, count, result.target.index)
            )
            for c in result.concepts[:MAX_ILLUSTRATED_CONCEPTS]
        ]
        similar = [
            self._create_example(index, _WHOLE_IMAGE, SIMILAR_IMAGE_SIZE, round(similarity, 4))
            for index, similarity in self._rank_similar_images(result.concepts, count)
        ]
        return replace(result, examples=structs.ExamplesStruct(concepts, similar))

    def find_patches(self, concept_id: str, count: int, target: int) -> list[structs.ExampleStruct]:
        """Return up to `count` typical patches of a concept, those of the class `target` first."""
        index = self.require_gallery().index
        patches = list(index.patches.get(concept_id, ()))
        patches.sort(key=lambda patch: index.photos[patch.photo].label != target)
        return [self._create_example(p.photo, p.box, PATCH_SIZE, None) for p in patches[:count]]

    def _rank_similar_images(
        self, concepts: list[structs.DetectionStruct], count: int
    ) -> Iterable[tuple[int, float]]:
        """Return the (entry index, similarity) of the `count` most similar gallery images.

        Each of the largest `concepts` scores the ratio of the lower to the higher of its two
        confidences. The similarity is their mean, weighted by the size of the contributions.
        Confidences are compared because the gallery's contributions are to other classes.
        """
        gallery = self.require_gallery()
        compared = [
            concept for concept in concepts[:_MAX_COMPARED_CONCEPTS] if concept.contribution
        ]
        if not compared:
            return []
        columns = (self.bundle.concept_indices[concept.id] for concept in compared)
        rows = np.array(gallery.distinct_images)
        stored = np.hstack([gallery.read_confidence(np.s_[:, i : i + 1]) for i in columns])[rows]
        # The gallery's confidences have steps of 1/255.
        actual = np.array([concept.confidence for concept in compared]).clip(min=1 / 255)
        ratios = np.minimum(stored, actual) / np.maximum(stored, actual)
        similarities = np.average(ratios, 1, [abs(concept.contribution) for concept in compared])
        order = np.argsort(-similarities, kind="stable")[:count]
        order = order[similarities[order] > 0]
        return zip(rows[order].tolist(), similarities[order].tolist(), strict=True)

    def _create_example(
        self, index: int, box: Box, size: int, similarity: float | None
    ) -> structs.ExampleStruct:
        entry = self.require_gallery().index.photos[index]
        image, file = (
            self._encode_crop(index, box, size),
            entry.file if self._include_files else None,
        )
        return structs.ExampleStruct(image, self._format_label(entry), file, similarity)

    def _format_label(self, entry: GalleryImage) -> str | None:
        spec = self.bundle.manifest.model
        if get_task(spec) == "regression":
            return None
        indices = (entry.label,) if entry.labels is None else entry.labels
        return ", ".join(spec.labels[index] for index in indices) or None

    def _encode_crop_uncached(self, index: int, box: Box, size: int) -> str:
        """Return the square around `box` in a gallery image as a data URI, at most `size` wide."""
        try:
            image = decode_image(self.require_gallery().get_thumbnail_path(index)).image
        except ImageError as error:
            raise BundleError(f"Gallery image {index} cannot be read: {error}") from error
        if box != _WHOLE_IMAGE:
            image = image.crop(_convert_to_square(box, image.size))
        image.thumbnail((size, size), Image.Resampling.BICUBIC)
        jpeg = encode_image(image, quality=_JPEG_QUALITY)
        return JPEG_URI_PREFIX + base64.b64encode(jpeg).decode()


def _convert_to_square(box: Box, image_size: tuple[int, int]) -> tuple[int, int, int, int]:
    """Return, in pixels, a square inside the image that has the area and the center of `box`."""
    start, end = np.reshape(box, (2, 2)) * image_size
    side = np.sqrt((end - start).clip(min=0).prod())
    side = round(np.clip(side, max(_MIN_PATCH_FRACTION * min(image_size), 1), min(image_size)))
    corner = ((start + end - side) / 2).clip(0, np.subtract(image_size, side))
    left, top = corner.round().astype(int).tolist()
    return left, top, left + side, top + side
