"""Queries about a gallery's images."""

from collections.abc import Sequence
from operator import itemgetter

import numpy as np
from PIL import Image
from skimage.measure import approximate_polygon, find_contours

from conceptserve.bundle.gallery import Patch
from conceptserve.core.arrays import Array
from conceptserve.core.errors import NotFoundError
from conceptserve.explain.summary import SEEN_THRESHOLD, is_seen
from conceptserve.explorer.queries import Json, find_top_indices, round_values
from conceptserve.explorer.queries.breakdown import build_breakdown, rank_concepts
from conceptserve.explorer.queries.classes import ClassQueries
from conceptserve.explorer.queries.concepts import get_label, get_outcome, get_probability
from conceptserve.images.decoding.decoder import decode_image
from conceptserve.images.encoding import encode_image
from conceptserve.methods.grids import make_box_mask

_MAX_LISTED = 8
_MAX_COMPARED = 400
_MIN_COOCCURRENCES = 3
_MIN_COMPARED_IMAGES = 5
_PATCH_SIZE = (112, 112)
_BACKGROUND_BRIGHTNESS = 0.65


class ImageQueries:
    """Queries about class images. The constructor raises NotFoundError if there is no gallery."""

    def __init__(self, classes: ClassQueries) -> None:
        self._classes, self._concepts = classes, classes.concepts
        self.gallery = classes.concepts.require_gallery()
        self._images = self.gallery.index.photos

    def check_exists(self, image_index: int) -> None:
        if not 0 <= image_index < len(self._images):
            raise NotFoundError(f"The gallery has no image {image_index}.")

    def get_entry(self, image_index: int) -> Json:
        """Return the file name, class and prediction of the image at `image_index`."""
        self.check_exists(image_index)
        image, task = self._images[image_index], self._concepts.task
        fields = image.model_dump(exclude={"logits", "segments", "places"})
        if task == "multi_label":
            # The entry is about one label, whichever label has the largest logit.
            fields["label"] = fields["predicted"] = get_label(image)
            fields["probability"] = fields["predicted_probability"] = get_probability(image)
        return {"number": image_index, "outcome": get_outcome(image, task), **fields}

    def list_class_images(self, label: int) -> list[Json]:
        """Return the entries of class `label`, from confidently correct to confidently wrong.

        A label's false positives are included. A regression output's values are in ascending order.
        """
        queries = self._concepts
        queries.get_class_row(label)
        indices = *queries.class_images[label], *queries.false_positives[label]
        return sorted(map(self.get_entry, indices), key=_get_sort_key)

    def get_contribution_matrix(self, label: int) -> Json:
        """Return the entries of class `label`, and each relevant concept's contribution to each."""
        entries = self.list_class_images(label)
        rows = np.array([self.gallery.read_contributions(entry["number"]) for entry in entries])
        values, ids = self._classes.merge_gallery_rows(rows), self._concepts.concept_ids
        concepts = self._classes.list_relevant_concepts(label)
        return {"photos": entries, "values": {ids[c]: round_values(values[:, c]) for c in concepts}}

    def describe_image(self, image_index: int) -> Json:
        """Return the entry at `image_index`, with its concepts' outlines and contributions.

        `sides` has the contributions to the predicted class, then to the true one if it differs.
        Only seen concepts are outlined. `unseen` has the confidence of the others that contribute.
        """
        entry, bundle = self.get_entry(image_index), self.gallery.bundle
        logits = self._images[image_index].logits
        stored = self.gallery.read_contribution_pair(image_index)
        contributions = self._classes.merge_gallery_rows(stored)
        sides = []
        for label in dict.fromkeys([entry["predicted"], entry["label"]]):
            row = int(label != entry["label"])
            if logits:
                baseline = float(bundle.arrays.cavs.baseline[label])
                side = build_breakdown(bundle, contributions[row], logits[row], baseline)
            else:
                side = {"concepts": rank_concepts(bundle, contributions[row])[:_MAX_LISTED]}
            sides.append(side | {"label": label})
        masks, ids = self._read_concept_masks(image_index), self._concepts.concept_ids
        (seen,), outlines = self._find_seen([image_index]), {}
        for concept in np.flatnonzero(seen):
            members = (ids[column] for column in self._classes.member_columns[concept])
            if regions := [masks[key] for key in members if key in masks]:
                outlines[ids[concept]] = _trace_outline(np.any(regions, axis=0))
        (confidence,) = self._classes.merger.take_max(
            self.gallery.read_confidence(image_index)[None]
        )
        unseen = np.flatnonzero(contributions.any(axis=0) & ~seen)
        confidences = {ids[concept]: round_values(confidence[concept]) for concept in unseen}
        return entry | {"sides": sides, "outlines": outlines, "unseen": confidences}

    def list_patches(self, concept: int) -> list[Json]:
        """Return the patches of `concept`, followed by those of its merged members."""
        concept_ids = (self._concepts.concept_ids[c] for c in self._classes.member_columns[concept])
        return [
            {"id": concept_id, "place": index, **patch.model_dump()}
            for concept_id in concept_ids
            for index, patch in enumerate(self.gallery.index.patches.get(concept_id, ()))
        ]

    def find_cooccurring_concepts(self, concept: int) -> list[Json]:
        """Return the concepts that are most often seen in the same images as `concept`."""
        candidates = np.intersect1d(self._find_confident(concept), self.gallery.distinct_images)
        if not (sample := candidates[:: max(1, len(candidates) // _MAX_COMPARED)].tolist()):
            return []
        seen = self._find_seen(sample)
        counts = seen[seen[:, concept]].sum(axis=0)
        image_count, counts[concept] = int(counts[concept]), 0
        return [
            {"id": self._concepts.concept_ids[i], "photos": int(counts[i]), "of": image_count}
            for i in find_top_indices(counts, _MAX_LISTED)
            if counts[i] >= _MIN_COOCCURRENCES
        ]

    def compare_accuracy_by_concept(self, concept: int) -> list[Json]:
        """Return the classes whose accuracy differs most between images with and without it."""
        confident = self._find_confident(concept).tolist()
        is_seen_in = np.zeros(len(self._images), bool)
        if confident:
            is_seen_in[confident] = self._find_seen(confident)[:, concept]
        is_correct = np.array(
            [get_outcome(e, self._concepts.task) == "correct" for e in self._images]
        )
        rows = []
        for label, indices in self._concepts.class_images.items():
            mask = is_seen_in[indices]
            groups = is_correct[indices][mask], is_correct[indices][~mask]
            if min(map(len, groups)) >= _MIN_COMPARED_IMAGES:
                accuracies = round_values([group.mean() for group in groups])
                row = {"label": label, "images": list(map(len, groups)), "accuracy": accuracies}
                rows.append((-np.ptp(accuracies), row))
        return [row for _, row in sorted(rows, key=itemgetter(0))[: _MAX_LISTED // 2]]

    def find_distinguishing_concepts(self, first_label: int, second_label: int) -> list[Json]:
        """Return the concepts whose frequencies differ most between two classes' images."""
        labels = first_label, second_label
        for label in labels:
            self._concepts.get_class_row(label)
        seen = (self._find_seen(self._concepts.class_images[label]) for label in labels)
        frequencies = np.array([rows.mean(axis=0) for rows in seen])
        indices = np.argsort(frequencies[1] - frequencies[0], kind="stable")
        order = indices[self._classes.is_visible[indices]].tolist()
        return [
            {"id": self._concepts.concept_ids[i], "seen": round_values(frequencies[:, i])}
            for i in dict.fromkeys(order[: _MAX_LISTED // 2 + 1] + order[-_MAX_LISTED // 2 - 1 :])
            if abs(frequencies[0, i] - frequencies[1, i]) >= 0.1
        ]

    def read_thumbnail(self, index: int) -> bytes:
        self.check_exists(index)
        return self.gallery.get_thumbnail_path(index).read_bytes()

    def render_patch(self, concept_id: str, patch_index: int) -> bytes:
        """Return a JPEG of a concept's patch, with the background dimmed."""
        patches = self.gallery.index.patches.get(concept_id, ())
        if patch_index >= len(patches):
            raise NotFoundError(f"The concept has no patch {patch_index}.")
        patch = patches[patch_index]
        mask = make_box_mask(patch.box, _PATCH_SIZE)
        region = self._read_concept_masks(patch.photo).get(concept_id)
        if region is not None and (mask & region).sum() >= mask.sum() / 4:
            mask &= region
        return self._render_highlight(patch, mask)

    def render_box(self, patch: Patch) -> bytes:
        """Return a JPEG of an arbitrary `patch`, with the background dimmed."""
        self.check_exists(patch.photo)
        return self._render_highlight(patch, make_box_mask(patch.box, _PATCH_SIZE))

    def _render_highlight(self, patch: Patch, mask: Array) -> bytes:
        image = decode_image(self.gallery.get_thumbnail_path(patch.photo)).image
        alpha = Image.fromarray(mask).convert("L").resize(image.size, Image.Resampling.BILINEAR)
        background = image.point(lambda value: value * _BACKGROUND_BRIGHTNESS)
        highlighted = Image.composite(image, background, alpha)
        start, end = np.reshape(patch.box, (2, 2))
        radius = np.clip(0.7 * max(end - start), 0.2, 0.5)
        center = ((start + end) / 2).clip(radius, 1 - radius)
        square = np.concatenate([center - radius, center + radius]).clip(0, 1) * (image.size * 2)
        crop = highlighted.resize(_PATCH_SIZE, box=tuple(square))
        return encode_image(crop, quality=88)

    def _find_confident(self, concept: int) -> Array:
        """Return the indices of the images that are confident enough for `concept` to be seen."""
        members = self._classes.member_columns[concept]
        confidence = np.max([self.gallery.read_confidence(np.s_[:, c]) for c in members], axis=0)
        return np.flatnonzero(confidence >= SEEN_THRESHOLD)

    def _find_seen(self, indices: Sequence[int]) -> Array:
        """Return a mask `(images, concepts)` of the visible concepts seen in images `indices`."""
        confidence = np.array([self.gallery.read_confidence(index) for index in indices])
        # A gallery locates every seen concept, and every discovered one that is detected.
        is_detected = np.zeros(confidence.shape, bool)
        columns, merger = self.gallery.bundle.concept_indices, self._classes.merger
        for row, index in enumerate(indices):
            located = *self._images[index].segments.values(), *self._images[index].places
            is_detected[row, [columns[key] for key in located if key in columns]] = True
        is_detected = merger.take_max(is_detected) & self._classes.is_visible
        return is_seen(is_detected, merger.take_max(confidence))

    def _read_concept_masks(self, image_index: int) -> dict[str, Array]:
        """Return a mask for each concept that was located in the image, by concept id."""
        image, segments = self._images[image_index], self.gallery.read_segment_map(image_index)
        masks = {key: make_box_mask(box, _PATCH_SIZE) for key, box in image.places.items()}
        for value, concept_id in image.segments.items():
            masks[concept_id] = np.logical_or(segments == value, masks.get(concept_id, False))
        return masks


def _get_sort_key(entry: Json) -> tuple[int, float]:
    outcome, probability = entry["outcome"], entry["predicted_probability"]
    if outcome is None:
        return 0, entry["value"]
    if outcome in ("correct", "false_negative"):
        return 0, -probability
    return 1, probability


def _trace_outline(mask: Array) -> str:
    """Return the outline of `mask` `(height, width)` as an SVG path, in a square of side 100."""
    rings = (approximate_polygon(ring, 0.8) for ring in find_contours(np.pad(mask, 1), 0.5))
    scaled = ((ring - 0.5) / mask.shape * 100 for ring in rings if len(ring) > 3)
    return "".join("M" + " ".join(f"{x:.1f},{y:.1f}" for y, x in ring) + "Z" for ring in scaled)
