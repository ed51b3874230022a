"""The overlay job, in its own module so that a child process need not import the server."""

from conceptserve.core.options import OverlayOptions
from conceptserve.core.result import Result
from conceptserve.images.decoding.pixel_rules import PixelRules


def render_overlay_from_json(
    image: bytes, result: bytes, options: OverlayOptions, rules: PixelRules
) -> bytes:
    """Return the encoded overlay of `image` for `result`, which is JSON."""
    # Imported here, so that a server that never draws does not load the fonts and libraries.
    from conceptserve.explain.overlay.render import render_overlay

    return render_overlay(image, Result.model_validate_json(result), options, rules)
