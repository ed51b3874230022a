"""Text rendering, with font fallback and line wrapping."""

import logging
import os
import re
import unicodedata
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, lru_cache
from importlib.util import find_spec
from itertools import accumulate
from pathlib import Path
from typing import Self

from PIL import Image, ImageDraw, ImageFont

from conceptserve.core.errors import ConceptServeError

log = logging.getLogger(__name__)

FONT_VARIABLE = "CONCEPTSERVE_FONT"
# Tried for the scripts that DejaVu lacks. Pillow looks for them in the system's font paths.
_SYSTEM_FONTS = (
    "NotoSansCJK-Regular.ttc",
    "wqy-microhei.ttc",
    "FreeSerif.ttf",
    "Arial Unicode.ttf",
    "msyh.ttc",
    "malgun.ttf",
    "Nirmala.ttf",
)
_NONCHARACTER = "\U0010ffff"
# Control characters other than white space, surrogates, and the modifiers of emoji.
_UNPRINTABLE = re.compile(
    r"[\x00-\x08\x0e-\x1b\x7f-\x84\x86-\x9f\ud800-\udfff\ufe0e\ufe0f\u20e3"
    r"\U0001f3fb-\U0001f3ff\U000e0020-\U000e007f]"
)
_LINE_SPACING = 1.25
_load_font = lru_cache(maxsize=128)(ImageFont.truetype)


@dataclass(frozen=True)
class TextBlock:
    lines: tuple[str, ...]
    font: ImageFont.FreeTypeFont

    @classmethod
    def fit(
        cls,
        text: str,
        width: float,
        height: float,
        size: float,
        min_size: float = 1,
        bold: bool = False,
    ) -> Self:
        """Wrap `text` into `width` × `height`, at the largest font size up to `size` that fits.

        Text that is still too long at the size `min_size` ends in an ellipsis.
        """
        text = _replace_missing_symbols(_UNPRINTABLE.sub("", text))
        file, font_size = _select_font_file(text, bold), max(round(size), 1)
        while True:
            font = _load_font(file, font_size)
            lines = _wrap_text(text, font, width)
            max_lines = max(int(height / _get_line_height(font)), 1)
            if len(lines) <= max_lines:
                return cls(tuple(lines), font)
            if font_size <= max(min_size, 1):
                *lines, last = lines[:max_lines]
                last = _truncate_to_width(last, font, width - _measure_width("…", font))
                return cls((*lines, f"{last}…"), font)
            font_size = int(font_size * 0.92)

    @property
    def width(self) -> int:
        return round(max((_measure_width(line, self.font) for line in self.lines), default=0))

    @property
    def height(self) -> int:
        return len(self.lines) * _get_line_height(self.font)

    def draw(self, image: Image.Image, left: float, top: float, color: str) -> None:
        line_height = _get_line_height(self.font)
        margin = line_height // 2  # The mask has a margin for accents and overhanging glyphs.
        for index, line in enumerate(self.lines):
            origin = round(left) - margin, round(top) + index * line_height - margin
            image.paste(color, origin, _render_line_mask(line, self.font))


def _wrap_text(text: str, font: ImageFont.FreeTypeFont, width: float) -> list[str]:
    """Break at spaces, and within a word only if it is longer than a line."""
    lines: list[str] = []
    line_width = 0.0
    for word in text.split():
        extended_width = line_width + _measure_width(" ", font) + _measure_width(word, font)
        if lines and extended_width <= width:
            lines[-1], line_width = f"{lines[-1]} {word}", extended_width
            continue
        while len(word) > 1 and _measure_width(word, font) > width:
            lines.append(_truncate_to_width(word, font, width))
            word = word[len(lines[-1]) :]
        if word:
            lines.append(word)
        line_width = _measure_width(lines[-1], font)
    return lines


def _truncate_to_width(text: str, font: ImageFont.FreeTypeFont, width: float) -> str:
    """Return the longest prefix of `text` that fits in `width`, or else its first character."""
    for count, total_width in enumerate(accumulate(_measure_width(c, font) for c in text)):
        if total_width > width:
            return text[: max(count, 1)]
    return text


def _get_line_height(font: ImageFont.FreeTypeFont) -> int:
    return max(round(font.size * _LINE_SPACING), 1)


# Measuring and rendering take longer than all other drawing, and a bundle's names recur.
@lru_cache(maxsize=8192)
def _measure_width(text: str, font: ImageFont.FreeTypeFont) -> float:
    return font.getlength(text)


@lru_cache(maxsize=512)
def _render_line_mask(line: str, font: ImageFont.FreeTypeFont) -> Image.Image:
    line_height = _get_line_height(font)
    mask = Image.new("L", (round(_measure_width(line, font)) + line_height, 2 * line_height))
    baseline = line_height // 2 + round(0.98 * font.size)
    ImageDraw.Draw(mask).text((line_height // 2, baseline), line, 255, font, "ls")
    return mask


def _replace_missing_symbols(text: str) -> str:
    """Replace each symbol that the font lacks, such as an emoji, by its name: `[zebra face]`.

    Emoji fonts are bitmaps of one size, which cannot be drawn within a line of text.
    """

    def replace_symbol(character: str) -> str:
        if unicodedata.category(character) != "So" or _has_glyph(font_file, character):
            return character
        name = unicodedata.name(character, "symbol")
        # A flag is two regional indicators, which spell its country's code.
        return name[-1] if name.startswith("REGIONAL INDICATOR") else f"[{name.lower()}]"

    if text.isascii():
        return text
    letters = "".join(c for c in text if unicodedata.category(c) != "So")
    font_file = _select_font_file(letters, bold=False)
    return "".join(map(replace_symbol, text))


def _select_font_file(text: str, bold: bool) -> str:
    """Return the first font with every glyph of `text`, or else the one that lacks the fewest."""
    characters = {c for c in text if not c.isspace()}

    def count_missing(file: str) -> int:
        return sum(not _has_glyph(file, character) for character in characters)

    custom = os.environ.get(FONT_VARIABLE)
    preferred = [_resolve_custom_font(custom)] if custom else []
    preferred += [_find_dejavu_font(bold), _find_dejavu_font(False)]
    for file in preferred:
        if not count_missing(file):
            return file
    fallback = min([*preferred, *_find_system_fonts()], key=count_missing)
    if count_missing(fallback):
        _warn_missing_glyphs()
    return fallback


@lru_cache(maxsize=65536)
def _has_glyph(file: str, character: str) -> bool:
    """Compare the glyph of `character` with the font's placeholder for missing characters."""
    font = _load_font(file, 16)
    return bytes(font.getmask(character)) != bytes(font.getmask(_NONCHARACTER))


@cache
def _find_dejavu_font(bold: bool) -> str:
    """Find Matplotlib's font. Pillow's default has no accents, Greek, Cyrillic or Arabic."""
    package = find_spec("matplotlib")
    if package is None or package.origin is None:
        raise ConceptServeError("Drawing needs the font that comes with matplotlib: install it.")
    name = "DejaVuSans-Bold.ttf" if bold else "DejaVuSans.ttf"
    return str(Path(package.origin).parent / "mpl-data/fonts/ttf" / name)


@cache
def _resolve_custom_font(file: str) -> str:
    try:
        return str(ImageFont.truetype(file).path)
    except OSError as error:
        raise ConceptServeError(f"{FONT_VARIABLE} does not name a font file: {error}.") from error


@cache
def _find_system_fonts() -> list[str]:
    files = []
    for name in _SYSTEM_FONTS:
        with suppress(OSError):
            files.append(str(ImageFont.truetype(name).path))
    return files


@cache
def _warn_missing_glyphs() -> None:
    log.warning(
        "No installed font has all the letters of a name, so the overlay shows boxes for them. "
        f"Install Noto Sans CJK, or set {FONT_VARIABLE} to a font file."
    )
