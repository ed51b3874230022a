"""Converting a user's evaluation transform to a `Preprocessing`.

A bundle holds no code, so the transform's parameters are measured by running it on test images,
which works for every library and for plain functions. A candidate is accepted only if it
reproduces the transform's output.
"""

import importlib
import inspect
import itertools
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from operator import attrgetter
from pathlib import Path
from typing import Any, Literal, cast, get_args

import numpy as np
import torch
from PIL import Image

from conceptserve.core.arrays import Array
from conceptserve.core.errors import ModelError
from conceptserve.core.records import validate
from conceptserve.images.geometry import Size
from conceptserve.images.preprocessing.config import Preprocessing, Rounding
from conceptserve.images.preprocessing.resize import INTERPOLATIONS

Transform = Callable[..., Any]
"""Maps an image to the model's input: a torchvision, timm or albumentations pipeline, a Hugging
Face processor, or a function of a PIL image."""

PRETRAINED = "pretrained"
"""In place of MODULE:NAME, the transform of the architecture's published weights."""

_WIDE_SIZE, _TALL_SIZE = (1500, 500), (500, 1500)
_AUGMENTATION_PATTERN = re.compile(r"Rand|Jitter|Augment|AugMix|Noise|Elastic")
# Errors are in levels of 255. A transform that resizes floats is matched to within rounding.
_EXACT_MEAN_ERROR, _MAX_MEAN_ERROR, _MAX_PIXEL_ERROR = 0.001, 0.35, 2.01
_SUPPORTED_STEPS_HINT = (
    "A bundle can resize once, crop or pad the centre, convert to greyscale and normalise. "
    "Move any other step into the model."
)


def import_object(reference: str) -> Any:
    """Import the object that `reference` names as "module:attribute"."""
    module_name, _, attributes = reference.partition(":")
    # As in uvicorn and gunicorn: a console script does not put the working directory on sys.path.
    if (working_directory := str(Path.cwd())) not in sys.path:
        sys.path.append(working_directory)
    try:
        return attrgetter(attributes)(importlib.import_module(module_name))
    except Exception as error:
        raise ModelError(f"Cannot import {reference}: {error!r}") from error


def import_transform(reference: str) -> Transform:
    """Import the transform that `reference` names as MODULE:NAME. NAME may also be a factory."""
    if ":" not in reference:
        raise ModelError(f"A transform is MODULE:NAME or `{PRETRAINED}`, not {reference!r}.")
    target = import_object(reference)
    if inspect.isfunction(target) or inspect.isclass(target):
        parameters = inspect.signature(target).parameters.values()
        if all(parameter.default is not parameter.empty for parameter in parameters):
            try:
                target = target()
            except Exception as error:  # The user's code.
                raise ModelError(f"Calling {reference} failed: {error!r}") from error
    if not callable(target):
        raise ModelError(f"{reference} is a {type(target).__name__}, not a transform.")
    return cast(Transform, target)


def run_transform(transform: Transform, image: Image.Image) -> Array:
    """Call `transform` on `image` as its library expects, and return (channels, height, width)."""
    libraries = {cls.__module__.partition(".")[0] for cls in type(transform).__mro__}
    try:
        if "albumentations" in libraries:
            output = transform(image=np.array(image))
        elif "transformers" in libraries:
            output = transform(images=image, return_tensors="pt")
        else:
            try:
                output = transform(image)
            except TypeError as type_error:  # It may be written for torchvision's `decode_image`.
                try:
                    output = transform(torch.from_numpy(np.array(image)).permute(2, 0, 1))
                except Exception:
                    raise type_error from None
    except Exception as error:  # The user's code.
        raise ModelError(f"Your transform failed: {error!r}") from error
    if isinstance(output, Mapping):
        output = output.get("pixel_values", output.get("image"))
    if isinstance(output, torch.Tensor):
        output = output.detach().cpu().float().numpy()
    if not isinstance(output, np.ndarray):
        raise ModelError(f"Your transform returns a {type(output).__name__}, not a tensor.")
    planes = output[0] if output.ndim == 4 and len(output) == 1 else output
    planes = planes[None] if planes.ndim == 2 else planes
    if planes.ndim == 3 and len(planes) not in (1, 3):
        planes = planes.transpose(2, 0, 1)
    if planes.ndim != 3 or len(planes) not in (1, 3):
        raise ModelError(f"Your transform gives {output.shape}, not one image of 1 or 3 channels.")
    return np.ascontiguousarray(planes, np.float32)


def infer_preprocessing(transform: Transform, size: Size | None = None) -> Preprocessing:
    """Return the preprocessing that reproduces the evaluation transform `transform`.

    `size` is the model's input as (height, width), for a transform that does not resize.

    Raises:
        ModelError: The transform is random, or has a step that a bundle cannot store.
    """
    reject_augmentation(transform)
    channel_order = _detect_channel_order(transform)

    def transform_to_rgb(image: Image.Image) -> Array:
        return run_transform(transform, image)[::-1]

    rgb_transform = transform_to_rgb if channel_order == "bgr" else transform
    if (preprocessing := _measure_transform(rgb_transform, size)) is None:
        raise _create_unsupported_error(transform)
    return preprocessing.model_copy(update={"channel_order": channel_order})


def _detect_channel_order(transform: Transform) -> Literal["rgb", "bgr"]:
    """Return "bgr" if red raises the last channel of the transform's output, and not the first."""
    black, red = _run_on_colors(transform, (90, 60), "black", "red")
    is_changed = (red != black).any(axis=(1, 2))
    return "bgr" if is_changed[-1] and not is_changed[0] else "rgb"


def _measure_transform(transform: Transform, size: Size | None) -> Preprocessing | None:
    """Return the preprocessing that reproduces a transform with RGB output, if there is one."""
    run_on_noise = cache(partial(_run_on_noise, transform))
    shapes = [run_on_noise(test_size)[1].shape[1:] for test_size in ((90, 60), (50, 80))]
    if shapes == [(60, 90), (80, 50)] and size:
        mean, std = _TransformProbe(transform, size[::-1]).mean_std
        return Preprocessing(size=size, mode="squash", mean=mean, std=std)
    if shapes[0] != shapes[1]:
        raise ModelError(
            "Your transform gives inputs of different sizes for different images, and a bundle "
            "needs one size. End it with a crop, or add --size if it does not resize at all."
        )
    closest, min_error = None, _MAX_MEAN_ERROR
    for candidate, sizes in _iter_candidates(transform):
        mean_error = 0.0
        for test_size in sizes:
            errors = _compute_pixel_errors(candidate, *run_on_noise(test_size))
            mean_error = max(mean_error, float(errors.mean()))
            if mean_error >= min_error or errors.max() > _MAX_PIXEL_ERROR:
                break
        else:
            if mean_error < _EXACT_MEAN_ERROR:
                return candidate
            closest, min_error = candidate, mean_error
    return closest


def check_transform(
    transform: Transform, preprocessing: Preprocessing, image: Image.Image, image_name: str
) -> None:
    """Raise ModelError unless `transform` and `preprocessing` agree on `image`."""
    output = run_transform(transform, image)
    if output.shape != (shape := (len(preprocessing.mean), *preprocessing.size)):
        difference = f"it gives {output.shape}, not {shape}"
    elif (error := _compute_pixel_errors(preprocessing, image, output).max()) > _MAX_PIXEL_ERROR:
        difference = f"pixels differ by up to {error:.0f} of 255"
    else:
        return
    raise ModelError(
        f"On {image_name}, your transform differs from what the bundle would do: {difference}. "
        f"The bundle would do this: {preprocessing.describe()}. {_SUPPORTED_STEPS_HINT}"
    )


def reject_augmentation(transform: Transform) -> None:
    """Raise ModelError, naming the random steps, if `transform` is a training augmentation."""
    steps = [
        type(step).__name__
        for step in _iter_steps(transform)
        if 0 < (probability := getattr(step, "p", 1)) < 1
        or (probability and _AUGMENTATION_PATTERN.search(type(step).__name__))
    ]
    if not steps:
        image, first = _run_on_noise(transform, (90, 60))
        if all(np.array_equal(first, run_transform(transform, image)) for _ in range(12)):
            return
    cause = ", ".join(steps) or "it gives different results for the same image"
    raise ModelError(
        f"Your transform is a random training augmentation ({cause}). Give the transform that "
        "you evaluate with."
    )


def _iter_steps(transform: object) -> Iterator[object]:
    """Yield `transform` and, recursively, its nested steps."""
    yield transform
    nested = transform if isinstance(transform, torch.nn.Sequential) else ()
    for step in getattr(transform, "transforms", nested):
        yield from _iter_steps(step)


def _create_unsupported_error(transform: Transform) -> ModelError:
    names = [type(step).__name__ for step in _iter_steps(transform)][1:]
    steps = f" ({', '.join(names)})" if names else ""
    return ModelError(f"Your transform{steps} cannot be reproduced. {_SUPPORTED_STEPS_HINT}")


def _run_on_noise(transform: Transform, size: Size) -> tuple[Image.Image, Array]:
    """Return a noise image of `size`, on which any two resize methods differ, and its output."""
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (*size[::-1], 3), np.uint8))
    return image, run_transform(transform, image)


def _run_on_colors(transform: Transform, size: Size, *colors: str) -> list[Array]:
    return [run_transform(transform, Image.new("RGB", size, color)) for color in colors]


def _compute_pixel_levels(planes: Array, mean: tuple[float, ...], std: tuple[float, ...]) -> Array:
    """Undo the normalization of `planes`, and return (height, width, channels) from 0 to 255."""
    return np.asarray((planes.transpose(1, 2, 0) * std + mean) * 255).clip(0, 255)


def _compute_pixel_errors(preprocessing: Preprocessing, image: Image.Image, output: Array) -> Array:
    levels = (255 * preprocessing.to_unit_rgb(output.transpose(1, 2, 0))).clip(0, 255)
    return np.asarray(np.nan_to_num(np.abs(levels - preprocessing.apply(image)[0]), nan=255))


class _TransformProbe:
    """Measures a transform on a black, a white and a gradient image of one size."""

    def __init__(self, transform: Transform, size: Size) -> None:
        self._transform, self._size = transform, size
        black, white = _run_on_colors(transform, size, "black", "white")
        _, height, width = white.shape
        low, high = (output[:, height // 2, width // 2].astype(float) for output in (black, white))
        if not (high > low).all() or not np.isfinite([low, high]).all():
            raise _create_unsupported_error(transform)
        self.mean_std = (
            tuple(round(value, 6) + 0.0 for value in (-low / (high - low)).tolist()),
            tuple(float(f"{value:.6g}") for value in 1 / (high - low)),
        )
        self.input_size = height, width
        self._image_mask = np.asarray((white > black).all(axis=0))
        padding = _compute_pixel_levels(black, *self.mean_std)[~self._image_mask]
        self.fill = tuple(round(value) for value in padding[0].tolist()) if len(padding) else None
        """The padding color, or None if the transform does not pad."""

    def measure_scaled_size(self) -> Array:
        """Return the resized (width, height), estimated from the slopes of a linear gradient."""
        width, height = self._size
        rows, columns = np.ogrid[:height, :width]
        shading = (127 * columns / width).astype("f") + (127 * rows / height).astype("f")
        # Dithered, so that the steps between levels do not bias the slopes.
        shading += np.random.default_rng(0).random(shading.shape, np.float32)
        image = Image.fromarray(shading.astype(np.uint8)).convert("RGB")
        output = run_transform(self._transform, image)
        levels = _compute_pixel_levels(output, *self.mean_std)[..., 0]
        interior = levels[np.ix_(self._image_mask.any(axis=1), self._image_mask.any(axis=0))]
        # The resampling filter is truncated at the border.
        interior = interior[1:-1, 1:-1] if min(interior.shape) > 3 else interior
        profiles = interior.mean(axis=0), interior.mean(axis=1)
        slopes = [np.polyfit(np.arange(len(profile)), profile, 1)[0] for profile in profiles]
        return np.asarray(127 / np.maximum(slopes, 1e-6))


def _iter_candidates(transform: Transform) -> Iterator[tuple[Preprocessing, list[Size]]]:
    """Yield each preprocessing that matches the probes, with image sizes to test it on."""
    wide, tall = _TransformProbe(transform, _WIDE_SIZE), _TransformProbe(transform, _TALL_SIZE)
    scaled = np.array([wide.measure_scaled_size(), tall.measure_scaled_size()])
    (wide_width, wide_height), (tall_width, tall_height) = scaled.round().astype(int).tolist()
    targets = {
        "unscaled": None,
        "squash": (wide_height, tall_width),
        "crop": (wide_height, tall_width),
        "letterbox": (tall_height, wide_width),
    }
    mean, std = wide.mean_std
    levels = _compute_pixel_levels(_run_on_noise(transform, (90, 60))[1], mean, std)
    is_gray = np.ptp(levels, axis=2).max() < 0.5
    # None also means "before" where there is one channel.
    grayscales = [None if len(mean) == 1 else "before", "after"] if is_gray else [None]
    filters = [
        {"resizer": resizer, "interpolation": interpolation, "antialias": antialias}
        for resizer, interpolations in INTERPOLATIONS.items()
        for interpolation in interpolations
        for antialias in (True, False)
        if antialias or (resizer.startswith("torch") and interpolation in ("bilinear", "bicubic"))
    ]
    for mode, target in targets.items():
        if target and not 8 <= min(target) <= max(target) <= 4096:
            continue
        fill = wide.fill or tall.fill or ((0,) * len(mean) if target is None else None)
        values = {"size": wide.input_size, "resize": target, "mode": mode, "fill": fill}
        base = validate(Preprocessing, values | {"mean": mean, "std": std}, ModelError)
        expected = [base.compute_view(size).scaled_size for size in (_WIDE_SIZE, _TALL_SIZE)]
        if not np.allclose(expected, scaled, rtol=0.1):
            continue
        roundings = [base.model_copy(update={"rounding": rule}) for rule in get_args(Rounding)]
        sizes = _select_test_sizes(roundings)
        for settings, rounded, grayscale in itertools.product(filters, roundings, grayscales):
            yield rounded.model_copy(update={**settings, "greyscale": grayscale}), sizes


def _select_test_sizes(variants: list[Preprocessing]) -> list[Size]:
    """Return image sizes that shrink, that enlarge, and that distinguish each two `variants`."""
    height, width = variants[0].size
    sizes = [(width * 3 // 2 + 7, height * 4 // 3 + 2), (width // 2 + 1, height * 3 // 2)]
    candidates = [(width + 13 + extra, height + 13) for extra in range(64)]
    for first, second in itertools.combinations(variants, 2):
        for size in candidates:
            a, b = first.compute_view(size), second.compute_view(size)
            if (a.scaled_size, a.window_offset) != (b.scaled_size, b.window_offset):
                sizes.append(size)
                break
    return list(dict.fromkeys(sizes))
