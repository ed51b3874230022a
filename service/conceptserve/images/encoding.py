"""Image encoding."""

import io
from typing import Any

from PIL import Image


def encode_image(image: Image.Image, image_format: str = "JPEG", **save_options: Any) -> bytes:
    """Encode `image` as `image_format`, passing `save_options` to Pillow's writer."""
    image.save(file := io.BytesIO(), image_format, **save_options)
    return file.getvalue()
