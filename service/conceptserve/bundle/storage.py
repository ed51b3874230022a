"""Reading and writing a bundle: an immutable directory that is validated on loading."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from importlib import resources
from pathlib import Path
from typing import Any, Final, get_args

import numpy as np
import safetensors.numpy
from pydantic import ValidationError
from safetensors import SafetensorError

from conceptserve.bundle.arrays import BundleArrays, flatten_arrays, unflatten_arrays
from conceptserve.bundle.manifest import FORMAT, FileName, Manifest, compute_manifest_digest
from conceptserve.bundle.migrations import StoredBundle, migrate_bundle
from conceptserve.bundle.notes_file import copy_notes
from conceptserve.bundle.origin import ORIGIN_FILENAME, Origin
from conceptserve.bundle.recipe import Recipe
from conceptserve.bundle.table import ConceptTable
from conceptserve.core.errors import BundleError
from conceptserve.core.records import describe_validation_error
from conceptserve.core.storage import remote
from conceptserve.core.storage.staging import create_staging_directory, stage_output, write_durably
from conceptserve.methods.detection.maps import ReferenceStats
from conceptserve.methods.novelty import MIN_FAMILIAR_IMAGES, NoveltyDetector
from conceptserve.models.spec import ModelSpec

MANIFEST_FILENAME = "manifest.json"
ARRAYS_FILENAME = "arrays.safetensors"
REFERENCE_STATS_FILENAME: Final = "ordinary.safetensors"
NOVELTY_FILENAME = "familiar.safetensors"
WEIGHTS_FILENAME: Final = "weights.safetensors"
GALLERY_DIRECTORY = "gallery"
TAUGHT_DIRECTORY = "taught"

# A bundle with many concepts stores these, its largest arrays, in float16.
_FLOAT16_ARRAYS = ("detectors.presence", "detectors.maps.weights")

# The errors that malformed JSON can raise, including during a migration.
_PARSE_ERRORS = (ValueError, TypeError, LookupError, AttributeError, RecursionError)
_READ_ERRORS = (BundleError, OSError, SafetensorError, *_PARSE_ERRORS)

BundleLocation = str | os.PathLike[str] | None


@dataclass(frozen=True)
class Bundle:
    """A loaded and validated bundle."""

    path: Path
    digest: str
    manifest: Manifest
    table: ConceptTable
    novelty_reference: NoveltyDetector | None = None
    """Without it, results have no novelty score."""

    @cached_property
    def arrays(self) -> BundleArrays:
        """The merged arrays, with one column for each of `manifest.concepts`."""
        return self.table.merge_arrays()

    @property
    def weights(self) -> Path | None:
        return self.path / WEIGHTS_FILENAME if WEIGHTS_FILENAME in self.manifest.files else None

    @cached_property
    def origin(self) -> Origin:
        return read_origin(self.path)

    @property
    def recipe(self) -> Recipe:
        """The recipe, with the paths that it had on the machine that baked it, if that is known."""
        return self.origin.restore_paths(self.manifest.recipe)

    @cached_property
    def reference_stats(self) -> ReferenceStats:
        """The reference statistics that `teach` needs. Serving never reads them."""
        stored = safetensors.numpy.load(read_bundle_file(self.path, REFERENCE_STATS_FILENAME))
        channels = self.manifest.model.split.channels
        sizes = {"channels": channels, "pairs": channels * (channels + 1) // 2}
        arrays = {name: array.astype(np.float32) for name, array in stored.items()}
        return unflatten_arrays(ReferenceStats, arrays, sizes)

    @cached_property
    def concept_indices(self) -> dict[str, int]:
        """Each concept's column in `arrays`, by id."""
        return {concept.id: index for index, concept in enumerate(self.manifest.concepts)}

    @property
    def served_files(self) -> list[Path]:
        return [self.path / name for name in (MANIFEST_FILENAME, *self.manifest.files)]


def get_default_bundle_path() -> Path:
    return Path(str(resources.files("conceptserve.artifacts") / "default")).resolve()


def open_bundle(location: BundleLocation = None) -> Bundle:
    """Read and validate the bundle at `location`, or raise BundleError.

    None selects the default bundle, and so does "default" unless that path exists.
    """
    if location is None or (location == "default" and not Path(location).exists()):
        location = get_default_bundle_path()
    path = remote.resolve_local_path(location).resolve()
    if not (path / MANIFEST_FILENAME).exists():
        raise BundleError(f"{location} is not a bundle: it has no {MANIFEST_FILENAME}.")
    try:
        return _read_bundle(path)
    except _READ_ERRORS as error:
        raise BundleError(f"The bundle {location} cannot be used: {error}") from error


def ensure_output_is_empty(location: str | os.PathLike[str]) -> None:
    """Raise BundleError unless a bundle can be written to `location`, and overwrites nothing."""
    path = Path(location)
    is_occupied = path.exists() and (not path.is_dir() or any(path.iterdir()))
    if remote.has_files(str(location)) if remote.is_url(location) else is_occupied:
        raise BundleError(f"{location} already exists, and a bundle is never overwritten.")
    if remote.is_url(location):
        return
    parents = [parent for parent in path.resolve().parents if os.path.lexists(parent)]
    for parent in parents:
        if all(os.path.lexists(parent / name) for name in (MANIFEST_FILENAME, ARRAYS_FILENAME)):
            raise BundleError(f"{location} is inside the bundle {parent}, which is never changed.")
    if parents and not (parents[0].is_dir() and os.access(parents[0], os.W_OK | os.X_OK)):
        raise BundleError(f"Cannot write {location}: {parents[0]} is not a writable directory.")


def write_bundle(
    location: str | os.PathLike[str],
    manifest: Manifest,
    arrays: BundleArrays,
    files: dict[str, bytes],
    origin: Origin | None = None,
    write_extras: Callable[[Path], None] | None = None,
) -> Bundle:
    """Write a bundle atomically to `location`, a new directory or URL.

    Args:
        manifest: Its `format` and `files` are filled in, and its local paths move to `origin`.
        arrays: One column for each concept, including `manifest.set_aside`.
        files: The contents of the other served files, by name.
        origin: Local provenance. It is not written to a URL.
        write_extras: Adds unserved files, outside the digest, to the staging directory.
    """
    ensure_output_is_empty(location)
    manifest, origin = extract_local_paths(manifest, origin or Origin())
    flat = flatten_arrays(arrays)
    for key in _FLOAT16_ARRAYS if manifest.candidates else ():
        flat[key] = flat[key].astype(np.float16)
    contents = {ARRAYS_FILENAME: safetensors.numpy.save(flat), **files}
    digests = {name: hashlib.sha256(data).hexdigest() for name, data in contents.items()}
    current = manifest.model_copy(update={"format": FORMAT, "files": digests})
    stored = current.model_dump(mode="json", by_alias=True)
    stored = {"digest": compute_manifest_digest(stored), **stored}
    contents[MANIFEST_FILENAME] = json.dumps(stored, indent=1, ensure_ascii=False).encode() + b"\n"
    is_remote, path = remote.is_url(location), Path(location).absolute()
    if not is_remote:
        origin_fields = origin.model_dump(exclude_defaults=True)
        contents[ORIGIN_FILENAME] = json.dumps(origin_fields, indent=1).encode()
    try:
        if not is_remote:
            path.parent.mkdir(parents=True, exist_ok=True)
        with create_staging_directory(None) if is_remote else stage_output(path) as staging:
            staging.mkdir(exist_ok=True)
            if write_extras:
                write_extras(staging)
            for name, data in contents.items():
                write_durably(staging / name, data)
            _read_bundle(staging)
            if is_remote:
                shutil.rmtree(staging / TAUGHT_DIRECTORY, ignore_errors=True)
                remote.upload_directory(staging, str(location), marker_file=MANIFEST_FILENAME)
    except OSError as error:
        raise BundleError(f"Cannot write {location}: {error.strerror}.") from error
    bundle = open_bundle(location)
    if origin.previous and not is_remote:
        copy_notes(Path(origin.previous), bundle.path, bundle.digest)
    return bundle


def extract_local_paths(manifest: Manifest, origin: Origin) -> tuple[Manifest, Origin]:
    """Return `manifest` with placeholders for its local paths, and `origin` with those paths."""
    recipe, origin = origin.extract_paths(manifest.recipe)
    labeller = manifest.labeller
    labeller = labeller and labeller.model_copy(update={"name": recipe.labeller.model})
    changes = {"stored_recipe": recipe.to_dict(), "labeller": labeller}
    return manifest.model_copy(update=changes), origin


def should_store_images(location: str | os.PathLike[str], requested: bool | None) -> bool:
    """Return whether a bundle at `location` gets a gallery. A URL gets one only if `requested`."""
    return not remote.is_url(location) if requested is None else requested


def rewrite_bundle(
    bundle: Bundle,
    location: str | os.PathLike[str],
    manifest: Manifest,
    arrays: BundleArrays | None = None,
    update_extras: Callable[[Path], None] | None = None,
    gallery: bool | None = None,
    novelty_reference: NoveltyDetector | None = None,
    weights: bytes | None = None,
) -> Bundle:
    """Write a copy of `bundle` with `manifest` to `location`, a new directory or URL.

    Args:
        arrays: Replaces the arrays, as `novelty_reference` replaces the novelty reference.
        update_extras: Edits the gallery and the taught examples in the staging directory.
        gallery: Whether to copy the gallery. Default: unless `location` is a URL. False also
            omits the images of taught concepts, and is recorded for later commands.
        weights: The contents of a new weights file.
    """

    def copy_extras(staging: Path) -> None:
        has_gallery = should_store_images(location, gallery)
        directories = [TAUGHT_DIRECTORY, GALLERY_DIRECTORY] if has_gallery else [TAUGHT_DIRECTORY]
        for directory in directories:
            # Files are copied singly, to omit symbolic links and read-only permissions.
            for source in bundle.path.glob(f"{directory}/**/*"):
                is_omitted = gallery is False and source.suffix != ".json"
                if source.is_file() and source.resolve() == source and not is_omitted:
                    target = staging / source.relative_to(bundle.path)
                    target.parent.mkdir(parents=True, exist_ok=True)
                    shutil.copyfile(source, target)
        if update_extras:
            update_extras(staging)

    origin = bundle.origin.model_copy(update={"previous": str(bundle.path)})
    if gallery is False:
        stored_recipe = manifest.stored_recipe | {"gallery": False}
        manifest = manifest.model_copy(update={"stored_recipe": stored_recipe})
    names = [name for name in bundle.manifest.files if name != ARRAYS_FILENAME]
    files: dict[str, bytes] = {name: (bundle.path / name).read_bytes() for name in names}
    if novelty_reference:
        files[NOVELTY_FILENAME] = pack_novelty_reference(novelty_reference)
    if weights:
        files[WEIGHTS_FILENAME] = weights
    arrays = arrays or bundle.table.arrays
    return write_bundle(location, manifest, arrays, files, origin, copy_extras)


def read_origin(path: Path) -> Origin:
    """Return the origin of the bundle at `path`, which is empty if it was baked elsewhere."""
    try:
        return Origin.model_validate(json.loads(read_bundle_file(path, ORIGIN_FILENAME)))
    except (BundleError, OSError, ValueError):
        return Origin()


def pack_reference_stats(stats: ReferenceStats) -> bytes:
    arrays = {name: array.astype(np.float16) for name, array in flatten_arrays(stats).items()}
    return safetensors.numpy.save(arrays)


def pack_novelty_reference(novelty_reference: NoveltyDetector) -> bytes:
    return safetensors.numpy.save(flatten_arrays(novelty_reference))


def _read_novelty_reference(file: Path, model: ModelSpec) -> NoveltyDetector:
    filter_count = model.split.layer.channels
    sizes = {"labels": len(model.labels), "filters": filter_count, "channels": filter_count}
    reference = unflatten_arrays(NoveltyDetector, safetensors.numpy.load(file.read_bytes()), sizes)
    if sizes["kept"] < MIN_FAMILIAR_IMAGES or not sizes["levels"]:
        raise BundleError(f"{NOVELTY_FILENAME} has too few images (minimum {MIN_FAMILIAR_IMAGES})")
    return reference


def _parse_manifest(stored: dict[str, Any]) -> Manifest:
    try:
        return Manifest.model_validate(stored, by_name=False)
    except ValidationError as error:
        has_unknown_key = any(detail["type"] == "extra_forbidden" for detail in error.errors())
        advice = ": upgrade conceptserve" if has_unknown_key else ""
        raise BundleError(describe_validation_error(error) + advice) from None


def _read_bundle(path: Path) -> Bundle:
    stored: Any = json.loads(read_bundle_file(path, MANIFEST_FILENAME))
    if not isinstance(stored, dict) or not isinstance(stored.get("format"), int):
        raise BundleError(f"{MANIFEST_FILENAME} has no integer `format`")
    if stored["format"] > FORMAT:
        raise BundleError(
            f"it has format {stored['format']}, and this release reads up to {FORMAT}: "
            "upgrade conceptserve"
        )
    if (digest := compute_manifest_digest(stored)) != stored.pop("digest", None):
        raise BundleError(f"{MANIFEST_FILENAME} was changed or damaged")
    for name in get_args(FileName):
        if name == ARRAYS_FILENAME or name in stored["files"]:
            with resolve_bundle_file(path, name).open("rb") as file:
                if hashlib.file_digest(file, "sha256").hexdigest() != stored["files"].get(name):
                    raise BundleError(f"{name} was changed or damaged")
    migrated = StoredBundle(stored, safetensors.numpy.load((path / ARRAYS_FILENAME).read_bytes()))
    migrate_bundle(migrated)
    manifest = _parse_manifest(stored)
    concepts, split = (*manifest.concepts, *manifest.set_aside), manifest.model.split
    is_visible = [concept.is_visible for concept in concepts]
    if is_visible != [True] * len(manifest.concepts) + [False] * len(manifest.set_aside):
        raise BundleError("`concepts` must be visible, and `set_aside` merged or hidden")
    sizes = {"concepts": len(concepts), "labels": len(manifest.model.labels)}
    sizes |= {"filters": split.layer.channels, "channels": split.channels}
    migrated.arrays |= {key: migrated.arrays[key].astype(np.float32) for key in _FLOAT16_ARRAYS}
    arrays = unflatten_arrays(BundleArrays, migrated.arrays, sizes)
    novelty_reference = None
    if NOVELTY_FILENAME in manifest.files:
        novelty_reference = _read_novelty_reference(path / NOVELTY_FILENAME, manifest.model)
    return Bundle(path, digest, manifest, ConceptTable(concepts, arrays), novelty_reference)


def read_bundle_file(directory: Path, name: str) -> bytes:
    return resolve_bundle_file(directory, name).read_bytes()


def resolve_bundle_file(directory: Path, name: str) -> Path:
    """Return `directory / name`. Raise BundleError if it is missing or resolves outside."""
    file = directory / name
    if not file.resolve().is_relative_to(directory.resolve()):
        raise BundleError(f"{name} is a link to a file outside the bundle")
    if not file.is_file():
        raise BundleError(f"{name} is missing")
    return file
