"""The local paths and provenance of a bundle, which stay on the machine that baked it."""

import re
from typing import Self
from urllib.parse import urlsplit

from pydantic import BaseModel, ConfigDict

from conceptserve.bundle.recipe import BUILT_IN_CONCEPTS, Recipe
from conceptserve.core.storage.remote import is_url
from conceptserve.sources.labeller.vocabulary import BUILTIN_VOCABULARY

ORIGIN_FILENAME = "origin.json"

UNKNOWN_PATH = "(path 0)"
"""A placeholder that no origin.json resolves."""
_PLACEHOLDER = re.compile(r"\(path \d+\)")


class Origin(BaseModel):
    """The contents of origin.json, which is outside the digest and is never served or exported."""

    model_config = ConfigDict(frozen=True)

    data: str | None = None
    """The base directory of the recipe's relative paths."""
    previous: str | None = None
    """The directory of the bundle that it was derived from."""
    paths: dict[str, str] = {}
    """The local path or private URL that each placeholder in the stored recipe stands for."""
    skipped: dict[str, str] = {}
    """The files that could not be used, each with the cause."""
    not_carried_over: tuple[str, ...] = ()

    def restore_paths(self, recipe: Recipe) -> Recipe:
        """Return `recipe` with each placeholder in `paths` replaced by its path."""
        return recipe.with_paths(lambda path: self.paths.get(path, path))

    def extract_paths(self, recipe: Recipe) -> tuple[Recipe, Self]:
        """Replace local paths and private URLs by numbered placeholders.

        Returns the recipe to store, and a copy of this origin that resolves its placeholders.
        """
        placeholders: dict[str, str] = {}

        def replace_path(path: str) -> str:
            if is_placeholder(path):
                return UNKNOWN_PATH
            if _is_private(path) and path not in placeholders:
                placeholders[path] = f"(path {len(placeholders) + 1})"
            return placeholders.get(path, path)

        public_recipe = self.restore_paths(recipe).with_paths(replace_path)
        paths = {placeholder: path for path, placeholder in placeholders.items()}
        return public_recipe, self.model_copy(update={"paths": paths})


def is_placeholder(path: str) -> bool:
    """Return whether `path` is what a manifest holds in place of a private path."""
    return bool(_PLACEHOLDER.fullmatch(path))


def _is_private(path: str) -> bool:
    if not is_url(path):
        return path not in (*BUILT_IN_CONCEPTS, BUILTIN_VOCABULARY)
    parts = urlsplit(path)
    # fsspec chains protocols with `::`, as in zip://images::/data/images.zip.
    is_local = parts.scheme in ("file", "local") or "::" in path
    return is_local or "@" in parts.netloc or bool(parts.query)
