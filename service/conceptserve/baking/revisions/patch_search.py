"""Finding the regions of a gallery that resemble small example patches.

A detector that is trained on enlarged patches learns their blur and scale, and then finds nothing
in ordinary images. So each patch is pasted into a class image at its own size, and contrasted with
random patches on the same background, which cancels the seam. That contrast ranks the regions.
"""

from functools import partial

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image, ImageFilter

from conceptserve.baking.runner import ShardRunner, WorkerContext
from conceptserve.baking.stages.images import BakeImage, run_model
from conceptserve.bundle.gallery import Box
from conceptserve.bundle.taught_examples import MIN_EXAMPLES, TaughtExample
from conceptserve.core.arrays import Array
from conceptserve.core.errors import DataError
from conceptserve.images.decoding.decoder import decode_image
from conceptserve.images.geometry import Size
from conceptserve.methods.detection import maps
from conceptserve.methods.detection.maps import CellCovariance, MapReadout
from conceptserve.methods.grids import compute_cell_coverage, make_box_mask
from conceptserve.sources.dataset import MASK_SHAPE, Example, WindowImage

MAX_PATCH_FRACTION = 0.8
"""Examples below this fraction of the model's input size are patches."""
_PASTED_FRACTION_RANGE = 0.15, 0.7
_MAX_PATCHES, _CONTROLS_PER_PATCH = 40, 3
_MAP_PENALTY = 0.2
_MIN_Z = 3
_MIN_SCORE_FRACTION = 0.5
"""A matching region scores at least this fraction of the median held-out patch."""


def find_similar_regions(
    runner: ShardRunner,
    patches: list[BakeImage],
    fractions: Array,
    class_images: list[BakeImage],
    covariance: CellCovariance,
) -> list[TaughtExample]:
    """Return the best region of the `class_images` that match, or [] if too few do.

    Args:
        patches: The examples, enlarged to the model's input.
        fractions: Their original width and height, as fractions of the input's.

    Raises:
        DataError: The patches have no more in common than random ones.
    """
    patches, fractions = patches[:_MAX_PATCHES], fractions.clip(*_PASTED_FRACTION_RANGE)
    contrasts = _measure_contrasts(runner, patches, fractions, class_images)
    solved = maps.solve_ridge(covariance.within, contrasts.T.astype(float), _MAP_PENALTY)
    products = contrasts @ solved
    np.fill_diagonal(products, 0)
    # The test of a zero mean in high dimensions, of Chen and Qin (2010).
    if products.sum() <= _MIN_Z * np.sqrt(2 * np.square(products).sum()):
        raise DataError(
            f"The layer cannot tell the {len(patches)} patches from random patches of the class "
            "images. Give more examples, or more similar ones."
        )
    min_score = _MIN_SCORE_FRACTION * np.median(products.sum(axis=1)) / (len(patches) - 1)
    weights = solved.mean(axis=1, keepdims=True).astype(np.float32)
    find_region = partial(
        _find_best_region, MapReadout(weights, -covariance.mean @ weights), fractions
    )
    regions = runner.map_items("Finding similar regions", find_region, class_images)
    ranking = sorted(zip(regions, class_images, strict=True), key=lambda item: -item[0][0])
    examples = [
        TaughtExample(WindowImage(image.source.read()), (box,))
        for (score, box), image in ranking[: len(patches)]
        if score >= min_score
    ]
    return examples if len(examples) >= MIN_EXAMPLES else []


def _measure_contrasts(
    runner: ShardRunner, patches: list[BakeImage], fractions: Array, class_images: list[BakeImage]
) -> Array:
    """Return (patches, channels): each patch's mean cell, minus that of its random controls."""
    context, jobs = runner.context, []

    def load_image(image: BakeImage) -> Image.Image:
        return decode_image(image.source.read()).image

    for patch in patches:
        rng = patch.create_rng()
        indices = rng.choice(len(class_images), 1 + _CONTROLS_PER_PATCH, replace=False)
        background, *others = (load_image(class_images[index]) for index in indices)
        width, height = (fractions * background.size).round().astype(int).tolist()
        crops = [load_image(patch).resize((width, height), Image.Resampling.LANCZOS)]
        for other in others:
            left, top = rng.integers(0, np.subtract(other.size, (width - 1, height - 1))).tolist()
            crops.append(other.crop((left, top, left + width, top + height)))
        for crop in crops:
            pixels = np.asarray(_paste_at_center(crop, background))
            jobs.append((Example(WindowImage.from_pixels(pixels)), None))

    left, top = ((1 - fractions) / 2).tolist()
    mask = make_box_mask((left, top, 1 - left, 1 - top), MASK_SHAPE).astype(np.float32)
    coverage, means = compute_cell_coverage(mask[None], context.spec.split.map_grid), []
    for image in run_model(runner, "Placing the patches", jobs, seed=0):
        assert not isinstance(image, str)  # It was encoded above.
        stored = image.read_activations(context, early_features=True)
        means.append(maps.compute_region_means(coverage, stored.features, stored.early_features))
    grouped = np.reshape(means, (len(patches), 1 + _CONTROLS_PER_PATCH, -1))
    return np.asarray(grouped[:, 0] - grouped[:, 1:].mean(axis=1))


def _paste_at_center(patch: Image.Image, background: Image.Image) -> Image.Image:
    """Return a copy of `background` with `patch`, whose edge fades out."""
    border = max(min(patch.size) // 20, 1)
    mask = Image.new("L", patch.size)
    mask.paste(255, (border, border, patch.width - border, patch.height - border))
    corner: Size = (background.width - patch.width) // 2, (background.height - patch.height) // 2
    pasted = background.copy()
    pasted.paste(patch, corner, mask.filter(ImageFilter.GaussianBlur(0.6 * border)))
    return pasted


def _find_best_region(
    readout: MapReadout, fractions: Array, context: WorkerContext, image: BakeImage
) -> tuple[float, Box]:
    """Return the highest mean of the map in a box of size `fractions`, and that box."""
    stored = image.read_activations(context, early_features=True)
    scores = readout(stored.features, stored.early_features)[..., 0]
    rows, columns = scores.shape
    width, height = (fractions * (columns, rows)).round().clip(min=1).astype(int).tolist()
    means = sliding_window_view(scores, (height, width)).mean(axis=(2, 3))
    top, left = map(int, np.unravel_index(means.argmax(), means.shape))
    box = left / columns, top / rows, (left + width) / columns, (top + height) / rows
    return float(means.max()), box
