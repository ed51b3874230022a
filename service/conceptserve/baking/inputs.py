"""Locating the data that a recipe names, and tracking the files that a bake skips."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from conceptserve.bundle.recipe import BUILT_IN_CONCEPTS, Recipe
from conceptserve.core.errors import DataError, RecipeError
from conceptserve.core.progress import Progress
from conceptserve.core.storage.remote import resolve_local_path
from conceptserve.images.encoding import encode_image
from conceptserve.images.files import find_files
from conceptserve.methods.annotation.colors import COLORS
from conceptserve.methods.concept import ConceptKey
from conceptserve.methods.detection.detectors import BLANK_COUNT, draw_blank
from conceptserve.models.spec import ModelSpec
from conceptserve.sources.class_labels.reader import read_classes, read_images
from conceptserve.sources.dataset import Dataset, Example
from conceptserve.sources.formats.registry import read_dataset
from conceptserve.sources.labeller import vocabulary
from conceptserve.sources.labeller.vocabulary import BUILTIN_VOCABULARY, Word
from conceptserve.sources.patterns import create_pattern_dataset
from conceptserve.sources.tables import TABLE_SUFFIXES

_MAX_SKIPPED_FRACTION = 0.2
_MAX_LISTED_FILES = 20


@dataclass(frozen=True)
class BlankImage:
    index: int

    def read(self) -> bytes:
        return _encode_blank(self.index)


@cache  # Each bake reads them twice, and drawing them is a third of the time of a small one.
def _encode_blank(index: int) -> bytes:
    return encode_image(draw_blank(index), "BMP")


@dataclass
class BakeInputs:
    """The examples and words of a bake, grouped by purpose. No image has been read yet."""

    datasets: dict[str, Dataset] = field(default_factory=dict)
    classes: dict[int, list[Example]] = field(default_factory=dict)
    """By class index, as `read_classes` returns them."""
    unsorted: list[Example] = field(default_factory=list)
    """Unlabeled class images, to be grouped by prediction. For regression, all class images."""
    extra_images: list[Example] = field(default_factory=list)
    taught: list[Example] = field(default_factory=list)
    words: list[Word] = field(default_factory=list)
    reference: list[Example] = field(default_factory=list)
    traffic: list[Example] = field(default_factory=list)
    familiar: list[Example] = field(default_factory=list)
    blanks: list[Example] = field(default_factory=list)
    has_colors: bool = False

    @property
    def image_count(self) -> int:
        synthetic = [dataset.examples for dataset in self.datasets.values() if dataset.is_synthetic]
        return sum(map(len, [*self.real_sources, *synthetic, self.taught, self.blanks]))

    @property
    def real_datasets(self) -> list[Sequence[Example]]:
        return [dataset.examples for dataset in self.datasets.values() if not dataset.is_synthetic]

    @property
    def real_sources(self) -> list[Sequence[Example]]:
        """The images of each non-synthetic source. All classes count as one source."""
        classes = [example for examples in self.classes.values() for example in examples]
        others = self.reference, self.traffic, self.unsorted, self.extra_images, self.familiar
        return [*self.real_datasets, classes, *others]

    @property
    def concept_keys(self) -> list[ConceptKey]:
        """The distinct concept keys, before the recipe's name rules are applied."""
        keys = [key for dataset in self.datasets.values() for key in dataset.concepts]
        return list(dict.fromkeys([*keys, *(COLORS if self.has_colors else ())]))


class SkippedFiles:
    """Records skipped files, and raises DataError if a source loses enough to be biased."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self.files: list[tuple[str, str]] = []

    def add(self, source_name: str, file_count: int, skipped: Sequence[tuple[str, str]]) -> None:
        for file, cause in skipped:
            if len(self.files) < _MAX_LISTED_FILES:
                self._progress.note(f"Skipped {file}: {cause}")
            elif len(self.files) == _MAX_LISTED_FILES:
                self._progress.note("More files are skipped: the bundle's origin.json lists all.")
            self.files.append((file, cause))
        max_skipped = max(1, _MAX_SKIPPED_FRACTION * file_count)
        if len(skipped) > max_skipped or len(skipped) == file_count > 0:
            file, cause = skipped[0]
            raise DataError(
                f"{len(skipped)} of the {file_count} images of {source_name} cannot be used, "
                f"so the bundle could be biased. The first is {file}: {cause}"
            )


def find_inputs(recipe: Recipe, root: str, spec: ModelSpec) -> BakeInputs:
    """Locate the data that `recipe` names, resolving relative paths against `root`."""
    if not (recipe.concepts or recipe.words or (recipe.is_discovery_enabled and recipe.classes)):
        raise RecipeError("There is no source of concepts: give --classes, --words or --concepts.")
    if recipe.is_discovery_enabled and not recipe.classes:
        raise RecipeError("Discovery needs images of the model's classes: give --classes.")
    inputs = BakeInputs(blanks=[Example(BlankImage(i)) for i in range(BLANK_COUNT)])
    for source in recipe.concepts:
        if source.path == BUILTIN_VOCABULARY or not is_built_in(source.path, root):
            name = source.path if source.path not in inputs.datasets else repr(source)
            inputs.datasets[name] = read_dataset(resolve_local_path(source.path, root), source)
            continue
        inputs.has_colors |= source.path != "patterns"
        if source.path in ("patterns", "starter"):
            inputs.datasets["the drawn patterns"] = create_pattern_dataset()
    for location in recipe.classes:
        path = resolve_local_path(location, root)
        images = resolve_local_path(recipe.images, root) if recipe.images else None
        if spec.output == "regression" or _is_unsorted(path):
            inputs.unsorted += map(Example, read_images(path, images))
            continue
        for index, files in read_classes(path, spec, images).items():
            inputs.classes.setdefault(index, []).extend(map(Example, files))
    inputs.reference = _find_images([recipe.reference], root, "reference images")
    inputs.traffic = _find_images([recipe.traffic], root, "traffic images")
    inputs.traffic += _find_drift_reference(recipe.drift_reference, root)
    inputs.familiar = _find_images(recipe.familiar, root, "familiar images")
    inputs.extra_images = _find_images(recipe.photos, root, "images")
    words = _read_word_lists(recipe, root)
    unusable_count = len(inputs.blanks) + len(inputs.traffic) + len(inputs.familiar)
    if words and inputs.image_count == unusable_count:
        raise RecipeError("--words needs images: give --classes, --photos or --reference.")
    recipe.names.validate_names([*inputs.concept_keys, *(word.to_concept().key for word in words)])
    inputs.words = [word for word in words if recipe.names.translate(word.to_concept().key)]
    return inputs


def _is_unsorted(path: Path) -> bool:
    """Return whether `path` is a directory of images with no subdirectories or label table."""
    if not path.is_dir() or any(file.suffix.lower() in TABLE_SUFFIXES for file in path.iterdir()):
        return False
    return bool(files := find_files(path)) and all(file.parent == path for file in files)


def _find_images(directories: Sequence[str | None], root: str, description: str) -> list[Example]:
    examples: list[Example] = []
    for directory in filter(None, directories):
        if not (files := find_files(resolve_local_path(directory, root))):
            raise DataError(f"There are no {description} in {directory}.")
        examples += map(Example, files)
    return examples


def _find_drift_reference(locations: Sequence[str], root: str) -> list[Example]:
    """Return the images at `locations`, each of which is a file or a directory."""
    examples: list[Example] = []
    for location in locations:
        path = resolve_local_path(location, root)
        if not (files := [path] if path.is_file() else find_files(path)):
            raise DataError(
                f"There are no images at {location}, which is part of the drift reference. Give "
                'other images as --drift-reference or --traffic, or drop it: --drift-reference "".'
            )
        examples += map(Example, files)
    return examples


def _read_word_lists(recipe: Recipe, root: str) -> list[Word]:
    """Return the custom words, followed by the built-in ones if `recipe` lists them."""
    built_in = [name for name in recipe.word_lists if is_built_in(name, root)]
    if concept_sets := [name for name in built_in if name != BUILTIN_VOCABULARY]:
        raise RecipeError(
            f"{concept_sets[0]!r} is a set of concepts, so give it as --concepts. --words takes "
            f"a file of phrases, or {BUILTIN_VOCABULARY!r}."
        )
    files = [resolve_local_path(name, root) for name in recipe.word_lists if name not in built_in]
    custom_words = [word for file in files for word in vocabulary.read_words(file)]
    built_in_words = vocabulary.load_builtin_words() if built_in else ()
    return vocabulary.deduplicate_words([*custom_words, *built_in_words])


def is_built_in(name: str, root: str) -> bool:
    """Return whether `name` is a built-in source. A file of that name in `root` overrides it."""
    return name in (*BUILT_IN_CONCEPTS, BUILTIN_VOCABULARY) and not Path(root, name).exists()
