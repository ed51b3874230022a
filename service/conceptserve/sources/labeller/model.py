"""The labeller: an image-text model that embeds phrases and the regions of an image.

Only bakes and analyses use it. Embeddings are cached on disk, so an image is encoded once,
regardless of the vocabulary and the classifier.
"""

import hashlib
import json
import re
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from itertools import batched
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from PIL import Image
from safetensors import safe_open

from conceptserve import models
from conceptserve.core.arrays import Array, Pixels
from conceptserve.core.errors import ModelError
from conceptserve.core.options import Runtime
from conceptserve.core.progress import Progress
from conceptserve.core.storage.array_store import ArrayStore
from conceptserve.core.text import read_json
from conceptserve.core.version import compute_code_digest, get_library_versions
from conceptserve.engines.selection import Encoder, open_encoder
from conceptserve.methods.annotation.words import LABELLER_GRID
from conceptserve.sources.dataset import create_thumbnail
from conceptserve.sources.labeller import vocabulary

if TYPE_CHECKING:
    from conceptserve.models.siglip import RegionEncoder

BUILTIN_EMBEDDINGS_FILENAME = f"{vocabulary.BUILTIN_VOCABULARY}.safetensors"
"""The default labeller's embeddings of the built-in vocabulary."""

BYTES_PER_IMAGE = 80_000

_MODEL_FILE_PATTERNS = ["*.json", "*.model", "*.safetensors"]
_TEXT_BATCH_SIZE = 32
_ENCODER_LOCK = threading.Lock()


def compute_store_key(thumbnail: Pixels) -> str:
    """Return the store key for the embeddings of the image with this `thumbnail`."""
    return hashlib.sha256(thumbnail.tobytes()).hexdigest()


class LabellerInput(NamedTuple):
    thumbnail: Pixels
    """Identifies the image in the store."""
    load_window: Callable[[], Pixels]
    """Returns the classifier's input window. It is called only on a cache miss."""

    @classmethod
    def from_window(cls, window: Pixels) -> "LabellerInput":
        return cls(create_thumbnail(window), lambda: window)


@dataclass(frozen=True)
class Labeller:
    """A handle to a SigLIP model. It contains no weights, so it is cheap to pickle."""

    name: str
    """A repository on the Hugging Face hub, or a local directory."""
    digest: str
    """The digest of the weights and the preprocessor configuration."""
    input_size: int
    runtime: Runtime
    store: ArrayStore

    @classmethod
    def open(cls, name: str, runtime: Runtime, progress: Progress) -> "Labeller":
        """Locate the model `name`, and download it on first use. The weights are loaded lazily."""
        directory = _resolve_model_directory(name, progress.note)
        config = read_json(directory / "config.json")
        if not isinstance(config, dict) or config.get("model_type") != "siglip":
            raise ModelError(
                f"{name} cannot be the labeller: that needs a SigLIP or SigLIP 2 model with a "
                f"fixed input size, saved by transformers, such as {vocabulary.DEFAULT_LABELLER}."
            )
        digest = _hash_model_files(directory)
        input_size = read_json(directory / "preprocessor_config.json")["size"]["height"]
        # Embeddings also depend on `_resize_input`, in this module, and on Pillow's resampling.
        code = compute_code_digest(models, sys.modules[__name__]), get_library_versions("pillow")
        store = ArrayStore.from_identity(f"{digest} {LABELLER_GRID} {code}")
        return cls(name, digest, input_size, runtime, store)

    def embed_regions(self, images: Sequence[LabellerInput]) -> list[Array]:
        """Return unit embeddings for each of `images`, shape (1 + cells, features).

        Row 0 embeds the entire image, and the other rows the cells of LABELLER_GRID.
        """
        keys = [compute_store_key(image.thumbnail) for image in images]
        entries = {key: entry for key in keys if (entry := self.store.read(key, ["regions"]))}
        if missing := {k: image for k, image in zip(keys, images, strict=True) if k not in entries}:
            pixels = np.stack([self._resize_input(image) for image in missing.values()])
            for key, regions in zip(missing, self.encode(pixels).astype(np.float16), strict=True):
                entries[key] = {"regions": regions}
                self.store.write(key, entries[key])
        return [entries[key]["regions"].astype(np.float32) for key in keys]

    def encode(self, pixels: Pixels) -> Array:
        """Encode `pixels`, shape (batch, input_size, input_size, 3), bypassing the store."""
        with _ENCODER_LOCK:
            encoder = _get_encoder(self)
        return encoder(pixels)

    def embed_texts(self, phrases: Sequence[str], progress: Progress) -> Array:
        """Return the unit embeddings of `phrases`, shape (phrases, features)."""
        embeddings = dict(_load_builtin_embeddings(self.digest).texts)
        keys = {text: hashlib.sha256(f"text {text}".encode()).hexdigest() for text in phrases}
        for phrase in keys.keys() - embeddings.keys():
            if entry := self.store.read(keys[phrase], ["text"]):
                embeddings[phrase] = entry["text"]
        if missing := [phrase for phrase in keys if phrase not in embeddings]:
            from conceptserve.models.siglip import TextEncoder

            advance = progress.stage("Reading the words", len(missing))
            encoder = TextEncoder(_resolve_model_directory(self.name, progress.note))
            for batch in batched(missing, _TEXT_BATCH_SIZE):
                for phrase, embedding in zip(batch, encoder(batch).astype(np.float16), strict=True):
                    self.store.write(keys[phrase], {"text": embedding})
                    embeddings[phrase] = embedding
                advance(len(batch))
        return np.array([embeddings[phrase] for phrase in phrases], np.float32)

    @property
    def center(self) -> Array | None:
        """The mean embedding of generic images, if the package ships one for this model."""
        return _load_builtin_embeddings(self.digest).center

    def _resize_input(self, image: LabellerInput) -> Pixels:
        window = Image.fromarray(image.load_window().squeeze()).convert("RGB")
        size = self.input_size, self.input_size
        return np.asarray(window.resize(size, Image.Resampling.BICUBIC))


class _BuiltinEmbeddings(NamedTuple):
    texts: dict[str, Array]
    center: Array | None


@cache
def _load_builtin_embeddings(digest: str) -> _BuiltinEmbeddings:
    with safe_open(vocabulary.get_artifact_path(BUILTIN_EMBEDDINGS_FILENAME), "numpy") as file:
        if (metadata := file.metadata())["labeller"] != digest:
            return _BuiltinEmbeddings({}, None)
        texts = zip(json.loads(metadata["phrases"]), file.get_tensor("texts"), strict=True)
        return _BuiltinEmbeddings(dict(texts), file.get_tensor("centre"))


@cache
def _get_encoder(labeller: Labeller) -> Encoder:
    def build_module() -> "RegionEncoder":
        from conceptserve.models.siglip import RegionEncoder

        directory = _resolve_model_directory(labeller.name, lambda note: None)
        config = read_json(directory / "preprocessor_config.json")
        return RegionEncoder(directory, LABELLER_GRID[0], config["image_mean"], config["image_std"])

    shape = labeller.input_size, labeller.input_size, 3
    return open_encoder(build_module, labeller.store.directory.name, shape, labeller.runtime)


def _resolve_model_directory(name: str, notify: Callable[[str], None]) -> Path:
    """Return the local directory of the model `name`. The hub is contacted only on a cache miss."""
    if Path(name).is_dir():
        return Path(name)
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    class Silent(tqdm):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs | {"disable": True})  # type: ignore[no-untyped-call]

    options = {"allow_patterns": _MODEL_FILE_PATTERNS, "tqdm_class": Silent}
    download: Callable[..., Any] = partial(snapshot_download, name, **options)
    try:
        with suppress(FileNotFoundError):
            if any((directory := Path(download(local_files_only=True))).glob("*.safetensors")):
                return directory
        from conceptserve.models.loaders.base import model_build_context

        with model_build_context:
            size = sum(file.file_size or 0 for file in download(dry_run=True) if file.will_download)
            notify(f"Downloading the labeller {name} ({size / 1e6:.0f} MB). This happens once.")
            return Path(download())
    except Exception as error:  # huggingface_hub and its HTTP client share no base exception.
        cause = (str(error) or repr(error)).splitlines()[0]
        raise ModelError(
            f"Cannot get the labeller {name}: {cause}\nWith no network, run "
            f"`hf download {name} --local-dir FOLDER` on another machine, and give the copy as "
            "--labeller FOLDER. Without it, use `bake --no-names` and no words, "
            "and `audit --no-marks`."
        ) from error


def _hash_model_files(directory: Path) -> str:
    if not (weights := sorted(directory.glob("*.safetensors"))):
        raise ModelError(f"The labeller in {directory} has no .safetensors weights.")
    digest = hashlib.sha256(json.dumps(read_json(directory / "preprocessor_config.json")).encode())
    for path in weights:
        digest.update(_hash_file(path))
    return digest.hexdigest()


def _hash_file(path: Path) -> bytes:
    """Return a file's SHA-256. The hub's cache names each large file by it, which saves seconds."""
    blob = path.resolve()
    if blob.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", blob.name):
        return bytes.fromhex(blob.name)
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
