"""Limits on an image's size, which are checked before its pixels are allocated."""

from conceptserve.core.errors import TooLargeError

MAX_BYTES = 64 * 2**20
MAX_PIXELS = 120_000_000
MAX_ASPECT_RATIO = 100


def check_bytes(byte_count: int, limit: int = MAX_BYTES, subject: str = "image") -> None:
    """Raise TooLargeError if `byte_count` is over `limit`. `subject` is the noun in the message."""
    if byte_count > limit:
        raise TooLargeError(f"The {subject} is too large: the limit is {limit:,} bytes.")


def check_size(width: int, height: int) -> None:
    """Raise TooLargeError if `width` × `height` exceeds MAX_PIXELS or MAX_ASPECT_RATIO."""
    if width * height > MAX_PIXELS:
        raise TooLargeError(
            f"The image is too large: {width}×{height} is over the limit of {MAX_PIXELS:,} pixels."
        )
    if max(width, height) > MAX_ASPECT_RATIO * min(width, height):
        raise TooLargeError(
            f"The image is too narrow: {width}×{height} is over the limit of "
            f"{MAX_ASPECT_RATIO} on the aspect ratio."
        )
