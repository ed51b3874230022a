"""The settings of a model's preprocessing, and their application to a decoded image."""

from functools import lru_cache
from typing import Annotated, Any, Literal, Self

import numpy as np
from PIL import Image
from pydantic import Field, field_validator, model_validator

from conceptserve.core.arrays import Array, Pixels
from conceptserve.images.decoding.pixel_rules import PixelRules
from conceptserve.images.geometry import Box, Size, ViewGeometry
from conceptserve.images.preprocessing import resize as resizing
from conceptserve.images.preprocessing.resize import CroppableImage, Interpolation, Resizer

SideLength = Annotated[int, Field(ge=8, le=4096)]
Rounding = Literal["torchvision", "transformers", "albumentations"]


class Preprocessing(PixelRules):
    """A model's evaluation transform: decoding, resizing, cropping and normalization."""

    size: tuple[SideLength, SideLength] = (224, 224)
    """The model's input: height and width."""
    resize: tuple[SideLength, SideLength] | None = None
    """The size that the image is scaled to before the center crop. Default: `size`."""
    mode: Literal["crop", "squash", "letterbox", "unscaled"] = "crop"
    """Scale the image to cover `resize`, to equal it, to fit within it, or not at all."""
    interpolation: Interpolation = "bilinear"
    resizer: Resizer = "pillow"
    """The library whose resized pixels are reproduced."""
    antialias: bool = True
    """PyTorch's option of that name."""
    rounding: Rounding = "torchvision"
    """The library whose rounding of the scaled size and of the crop's offset is followed."""
    greyscale: Literal["before", "after"] | None = None
    """Convert to grayscale before or after resizing. Default: before, if there is one channel."""
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    """One value a channel, on a scale of 0 to 1. A single value makes the input greyscale."""
    std: tuple[Annotated[float, Field(gt=0)], ...] = (0.229, 0.224, 0.225)
    fill: tuple[Annotated[int, Field(ge=0, le=255)], ...] | None = None
    """The color of letterbox padding. Default: the mean."""
    channel_order: Literal["rgb", "bgr"] = "rgb"
    """The order of the model's input. Pixels, `mean`, `std` and `fill` are always in RGB order."""

    @field_validator("size", "resize", mode="before")
    @classmethod
    def _expand_square_size(cls, value: Any) -> Any:
        return (value, value) if isinstance(value, int) else value

    @model_validator(mode="after")
    def _validate_consistency(self) -> Self:
        counts = {len(self.mean), len(self.std), len(self.fill or self.mean)}
        if counts not in ({1}, {3}):
            raise ValueError("mean, std and fill need three values each, or one each for greyscale")
        if self.interpolation not in (supported := resizing.INTERPOLATIONS[self.resizer]):
            raise ValueError(f"the {self.resizer} resizer has only {', '.join(supported)}")
        is_polynomial = self.interpolation in ("bilinear", "bicubic")
        if not self.antialias and not (self.resizer.startswith("torch") and is_polynomial):
            raise ValueError("antialias is an option of PyTorch's bilinear and bicubic resizing")
        return self

    @property
    def supports_fast_decoding(self) -> bool:
        """Whether fast JPEG decoding, on a CPU or a GPU, implements this preprocessing."""
        return self.resizer == "pillow" and self.greyscale is None

    def describe(self) -> str:
        """Return a one-line description of every step."""
        (height, width), (rows, columns) = self.size, self.resize or self.size
        cover = f"the short side to {rows}" if rows == columns else f"to cover {rows}×{columns}"
        scaling = {
            "crop": f"resize {cover}",
            "squash": f"squash to {rows}×{columns}",
            "letterbox": f"resize to fit in {rows}×{columns}",
        }
        method = f"{self.interpolation}, {self.resizer}"
        if not self.antialias:
            method += ", no antialiasing"
        steps = [f"{scaling[self.mode]} ({method})" if self.mode in scaling else "no resizing"]
        if self.mode == "letterbox":
            steps.append(f"pad to {height}×{width} with {list(self.padding_color)}")
        elif self.mode != "squash" or (rows, columns) != self.size:
            steps.append(f"crop the centre {height}×{width}")
        if self.greyscale or len(self.mean) == 1:
            steps.insert(len(steps) if self.greyscale == "after" else 0, "greyscale")
        rules = [
            f"ICC profiles {'applied' if self.colour_profiles else 'ignored'}",
            f"EXIF rotation {'applied' if self.exif == 'apply' else 'ignored'}",
            f"transparency {'on white' if self.transparency == 'white' else 'ignored'}",
        ]
        if self.value_range:
            rules.append("values from {:g} to {:g}".format(*self.value_range))
        normalization = f"mean {list(self.mean)}, std {list(self.std)}"
        if self.channel_order == "bgr":
            normalization += ", then RGB to BGR"
        return "; ".join([", ".join(steps), normalization, ", ".join(rules)])

    @property
    def shape(self) -> tuple[int, int, int]:
        """The model's input: height, width and channels."""
        return (*self.size, len(self.mean))

    @property
    def resample(self) -> Image.Resampling:
        """The interpolation as Pillow names it."""
        return Image.Resampling[self.interpolation.upper()]

    @property
    def padding_color(self) -> tuple[int, ...]:
        """The color of the input outside the image."""
        return self.fill or tuple(round(255 * value) for value in self.mean)

    def to_unit_rgb(self, inputs: Array) -> Array:
        """Return RGB values from 0 to 1 for a model input of shape (height, width, channels)."""
        rgb = inputs[..., ::-1] if self.channel_order == "bgr" else inputs
        return np.asarray(rgb * self.std + self.mean)

    @lru_cache(maxsize=4096)  # noqa: B019  The geometry is computed once for each size.
    def compute_view(self, image_size: Size) -> ViewGeometry:
        """Return the geometry of the model's input in an image of `image_size` (width, height)."""
        width, height = image_size
        target_height, target_width = self.resize or self.size
        if self.mode == "unscaled":
            scaled = image_size
        elif self.mode == "squash":
            scaled = target_width, target_height
        elif self.rounding == "albumentations":
            fit = min if self.mode == "letterbox" else max
            scale = fit(target_width / width, target_height / height)
            scaled = max(1, round(width * scale)), max(1, round(height * scale))
        elif self.mode == "crop" and target_width == target_height:
            shorter = min(image_size)
            scaled = int(target_width * width / shorter), int(target_height * height / shorter)
        else:
            fit = max if self.mode == "letterbox" else min
            ratio = fit(width / target_width, height / target_height)
            scaled = max(1, round(width / ratio)), max(1, round(height / ratio))
        return ViewGeometry(image_size, scaled, self.size[::-1], self.rounding != "torchvision")

    def apply(self, image: Image.Image) -> tuple[Pixels, ViewGeometry]:
        """Return the unnormalized `(height, width, channels)` input for `image`, and its view."""
        view = self.compute_view(image.size)
        return self.extract_window(image, view), view

    def extract_window(self, image: CroppableImage, view: ViewGeometry) -> Pixels:
        """Return the model's input for a `view` of `image`, which may be at any scale."""
        gray_stage = self.greyscale or ("before" if len(self.mean) == 1 else None)
        if gray_stage == "before":
            image = _GrayscaleImage(image)
        method = self.resizer, self.interpolation, self.antialias
        resized = resizing.resize_image(image, view.scaled_size, *method, view.scaled_box)
        if gray_stage:
            resized = resized.convert("L").convert("L" if len(self.mean) == 1 else "RGB")
        return np.asarray(view.pad_to_window(resized, self.padding_color)).reshape(self.shape)


class _GrayscaleImage:
    """A `CroppableImage` that converts each crop to grayscale."""

    def __init__(self, image: CroppableImage) -> None:
        self._image, self.size = image, image.size

    def crop(self, box: Box) -> Image.Image:
        return self._image.crop(box).convert("L")
