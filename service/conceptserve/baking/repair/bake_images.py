"""Recovering the images of a bake, for the statistics that a repair recomputes.

Only local paths are read. The gallery's thumbnails replace originals that are gone or changed.
"""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from conceptserve.baking.runner import ShardRunner
from conceptserve.baking.stages.gallery import get_entry_name
from conceptserve.baking.stages.images import BakeImage, run_model
from conceptserve.bundle.gallery import Gallery
from conceptserve.bundle.recipe import BUILT_IN_CONCEPTS
from conceptserve.bundle.storage import Bundle
from conceptserve.core.errors import BundleError, ConceptServeError, ImageError
from conceptserve.core.storage.remote import is_url
from conceptserve.images.preprocessing.preprocessor import preprocess_exact
from conceptserve.methods.tasks import NO_LABEL
from conceptserve.sources.class_labels.reader import read_images
from conceptserve.sources.dataset import Example, WindowImage, create_thumbnail
from conceptserve.sources.labeller.model import compute_store_key

type ClassImages = dict[int, list[BakeImage]]


@dataclass(frozen=True)
class _GalleryThumbnail(WindowImage):
    """A thumbnail that keeps the name of its original in a new gallery."""

    name: str

    def __str__(self) -> str:
        return self.name


def has_class_reference(bundle: Bundle) -> bool:
    """Return whether the bake used its class images as the reference images."""
    recipe = bundle.manifest.recipe
    has_datasets = any(source.path not in BUILT_IN_CONCEPTS for source in recipe.concepts)
    return not (recipe.reference or recipe.photos or has_datasets)


def find_local_images(
    bundle: Bundle, locations: Iterable[str], image_directory: str | None = None
) -> list[Path]:
    """Return the images that still exist at `locations`, which are paths of the bundle's recipe."""
    root, files = bundle.origin.data, []
    if root is None or is_url(root):
        return []
    directory = Path(root, image_directory) if image_directory else None
    for location in locations:
        with suppress(ConceptServeError, OSError):
            files += [] if is_url(location) else read_images(Path(root, location), directory)
    return files


def load_gallery_images(
    runner: ShardRunner, gallery: Gallery, other_files: Sequence[Path]
) -> tuple[list[BakeImage], ClassImages]:
    """Run the model on the gallery. Return the image of each entry, and each class's images.

    An original is searched among the recipe's class images and `other_files`.
    """
    entries, recipe = gallery.index.photos, gallery.bundle.recipe
    files_by_name: dict[str, list[Path]] = {}
    for file in chain(
        find_local_images(gallery.bundle, recipe.classes, recipe.images), other_files
    ):
        files_by_name.setdefault(get_entry_name(file), []).append(file)
    keys = gallery.read_array("labeller_keys") if gallery.has_array("labeller_keys") else None

    def is_original(file: Path, index: int) -> bool:
        try:
            pixels, _ = preprocess_exact(file, runner.context.spec.preprocessing)
        except ImageError:
            return False
        key = compute_store_key(create_thumbnail(pixels))
        return keys is not None and key == keys[index].tobytes().hex()

    def create_job(index: int) -> tuple[Example, int | None]:
        entry = entries[index]
        originals = (f for f in files_by_name.get(entry.file, ()) if is_original(f, index))
        thumbnail = _GalleryThumbnail(gallery.get_thumbnail_path(index), entry.file)
        return Example(next(originals, thumbnail)), None if entry.label == NO_LABEL else entry.label

    jobs = list(map(create_job, range(len(entries))))
    images, classes = [], dict[int, list[BakeImage]]()
    results = run_model(runner, "Explaining the gallery again", jobs, recipe.seed)
    for entry, image in zip(entries, results, strict=True):
        if isinstance(image, str):
            raise BundleError(f"The gallery's copy of {entry.file} cannot be read: {image}")
        images.append(image)
        classes.setdefault(entry.label, []).append(image)
    # A multi-label image may have labels under which it has no entry, since a class is truncated.
    hashes = {label: {image.sample_hash for image in group} for label, group in classes.items()}
    for entry, image in zip(entries, images, strict=True):
        for label in entry.labels or ():
            if image.sample_hash not in hashes[label]:
                hashes[label].add(image.sample_hash)
                classes[label].append(image)
    return images, dict(sorted(classes.items()))


def load_files(
    runner: ShardRunner, title: str, jobs: Sequence[tuple[Path, int | None]]
) -> list[tuple[BakeImage, int | None]]:
    """Run the model on each readable (file, class) of `jobs`."""
    results = run_model(runner, title, [(Example(file), label) for file, label in jobs], seed=0)
    pairs = zip(results, jobs, strict=True)
    return [(image, label) for image, (_, label) in pairs if isinstance(image, BakeImage)]
