"""The choices in turning a file into 8-bit pixels, on which pipelines disagree."""

from typing import Literal

from pydantic import field_validator

from conceptserve.core.records import Record


class PixelRules(Record):
    """The rules for decoding an image, before it is resized."""

    colour_profiles: bool = False
    """Convert from an embedded ICC profile to sRGB. Training pipelines seldom do."""
    exif: Literal["apply", "ignore"] = "apply"
    """Whether the EXIF orientation is applied."""
    transparency: Literal["white", "ignore"] = "white"
    """Show white behind transparent pixels, or drop the alpha channel."""
    value_range: tuple[float, float] | None = None
    """The values of black and white in images of more than 8 bits.

    Default: 0 to 65535 for integers, and 0 to 1 for floats.
    """

    @field_validator("value_range")
    @classmethod
    def _validate_value_range(cls, value: tuple[float, float] | None) -> tuple[float, float] | None:
        if value and value[0] >= value[1]:
            raise ValueError("black must be less than white")
        return value


DEFAULT_PIXEL_RULES = PixelRules()
