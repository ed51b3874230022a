"""A labeller for the toy models, which embeds an image as the areas of its patch colors."""

from dataclasses import replace

import numpy as np

from conceptserve.bundle.manifest import LabellerInfo
from conceptserve.core.storage.array_store import ArrayStore
from conceptserve.sources.labeller.model import Labeller


class ColorLabeller(Labeller):
    def encode(self, pixels):
        is_pure = (np.abs(pixels[..., None, :] - 255.0 * np.eye(3)) < 40).all(axis=-1)
        return np.sqrt(is_pure.mean(axis=(1, 2)))[:, None].repeat(50, axis=1)

    def embed_texts(self, phrases, progress):
        return np.zeros((len(phrases), 3))


def add_color_labeller(bundle, store_directory, monkeypatch):
    """Return `bundle` as if it was baked with the labeller, which becomes a `ColorLabeller`."""

    def open_labeller(name, runtime, progress):
        return ColorLabeller(name, "0" * 64, 64, runtime, ArrayStore(store_directory))

    monkeypatch.setattr(Labeller, "open", open_labeller)
    info = LabellerInfo(name="colors", digest="0" * 64)
    return replace(bundle, manifest=bundle.manifest.model_copy(update={"labeller": info}))
