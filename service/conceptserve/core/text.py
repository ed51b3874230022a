"""Reading text and JSON files, normalizing names, and formatting numbers."""

import json
import math
import unicodedata
from pathlib import Path
from typing import Any

from conceptserve.core.errors import DataError

_SIGNIFICANT_DIGITS = 3


def read_text(path: Path) -> str:
    """Return the text of the UTF-8 file `path`, with or without a BOM, or raise DataError."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        text = None
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}.") from error
    # UTF-16 without a BOM decodes as UTF-8, with a NUL beside every letter.
    if text is None or "\0" in text:
        raise DataError(f"{path} is not UTF-8 text: save it as UTF-8.")
    return text


def read_json(path: Path) -> Any:
    """Parse the JSON file `path`, or raise DataError."""
    try:
        return json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise DataError(f"{path} is not valid JSON: {error}.") from None


def normalize_name(name: str) -> str:
    """Collapse the whitespace in `name` and compose its accents (NFC).

    macOS stores the accents in file names decomposed.
    """
    name = name.encode(errors="backslashreplace").decode()
    return " ".join(unicodedata.normalize("NFC", name).split())


def format_percent(probability: float) -> str:
    """Format `probability` as an integer percentage, never as 0% or 100%."""
    if probability >= 0.995:
        return ">99%"
    return "<1%" if probability < 0.005 else f"{probability:.0%}"


def format_value(value: float) -> str:
    """Format `value` with at least three significant digits and no exponent: 0.0123, 42.4, 1250."""
    if not value:
        return "0"
    decimals = _SIGNIFICANT_DIGITS - 1 - math.floor(math.log10(abs(value)))
    return f"{value:.{max(decimals, 0)}f}"
