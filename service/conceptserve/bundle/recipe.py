"""The settings of a bake that a recipe file states and a bundle stores.

The command line imports this module, so it must not import NumPy.
"""

import re
import tomllib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from conceptserve.bundle.edits import Edits
from conceptserve.core.errors import RecipeError
from conceptserve.core.records import Record, Scope, Setting, SettingKind, map_paths, validate
from conceptserve.core.text import read_text
from conceptserve.models.settings import ModelSettings
from conceptserve.sources.config import NameRules, Source

BUILT_IN_CONCEPTS = ("colours", "colors", "patterns", "starter")
"""Entries of `concepts` that are not paths. The last is the colours and the patterns."""

_HUB_REPOSITORY = re.compile(r"\w[\w.\-]*/\w[\w.\-]*")


def _get_default_labeller() -> str:
    from conceptserve.sources.labeller.vocabulary import DEFAULT_LABELLER

    return DEFAULT_LABELLER


class FilterSettings(Record):
    """The [filters] table: the lengths of the filter report's lists."""

    per_concept: int = Field(30, ge=1)
    """Y, the length of a CAF list."""
    per_filter: int = Field(30, ge=1)
    """Z, the length of a FAC list."""
    voters: int = Field(20, ge=1)
    """N, the filters that vote on an image."""

    @property
    def lengths(self) -> tuple[int, int, int]:
        return self.per_concept, self.per_filter, self.voters


class TcavSettings(Record):
    """The [tcav] table: how CAVs are fitted and tested."""

    method: Literal["means", "classifiers"] = "means"
    draws: int | None = Field(None, ge=1000, le=1_000_000)
    """The maximum number of random concepts. Default: 80 per concept, and at least 2,000."""
    classifiers: int = Field(20, ge=2)
    max_class_photos: int = Field(100, ge=1)
    max_reference_photos: int = Field(2000, ge=2)


class DetectorSettings(Record):
    """The [detectors] table."""

    folds: int = Field(5, ge=2, le=20)
    landmarks: int = Field(2048, ge=2, le=8192)
    presence_penalty: float = Field(0.7, gt=0)
    map_penalty: float = Field(1.0, gt=0)
    min_auc: float = Field(0.7, ge=0, le=1)


class LabellerSettings(Record):
    """The [labeller] table: the image-text model behind words and names."""

    model: str = Field(default_factory=_get_default_labeller)
    """A repository on the Hugging Face hub, or a local directory."""
    max_photos: int = Field(10_000, ge=1)
    """The maximum number of images that words are learnt from."""
    min_samples: int | None = Field(None, ge=1)
    """The minimum number of images for a word. Default: the recipe's `min_samples`."""
    presence_penalty: float = Field(0.25, gt=0)
    """As in [detectors]. Graded labels are less noisy than binary ones, so it is lower."""
    max_overlap: float = Field(0.8, gt=0, le=1)
    """A built-in word is dropped if its CAV has a larger cosine with a concept that is kept."""


class DiscoverySettings(Record):
    """The [discovery] table."""

    method: Literal["dictionary", "crops"] = "dictionary"
    names: bool = True
    """Name the concepts with the labeller."""
    photos: int = Field(50, ge=1)
    """The number of images per class."""
    scales: tuple[Annotated[int, Field(ge=2, le=500)], ...] = Field((15, 50, 80), min_length=1)
    """The numbers of segments that `crops` splits each image into."""
    concepts: int = Field(16, ge=1, le=100)
    """The maximum number of concepts per class."""
    patches: int = Field(40, ge=1)
    min_photo_share: float = Field(0.2, gt=0, le=1)
    max_q_value: float = Field(0.05, gt=0, le=1)
    grouping: Literal["agglomerative", "kmeans"] = "agglomerative"
    groups: int | None = Field(None, ge=2)
    """Default: the number with the best silhouette."""

    @field_validator("method", mode="before")
    @classmethod
    def _reject_one_pass(cls, value: Any) -> Any:
        if value == "one-pass":
            raise ValueError('"one-pass" was replaced by "dictionary": delete this line')
        return value


_setting = partial(Setting, Scope.DATA)
_path_setting = partial(_setting, kind=SettingKind.PATH)
_paths_setting = partial(_setting, kind=SettingKind.PATHS)


def _describe_table(name: str, remark: str = "") -> Setting:
    description = f"The keys of a recipe's [{name}]. {remark}".strip()
    return _setting(description, SettingKind.TABLE, has_flag=False)


class DataSettings(Record):
    """The keys of a recipe file, apart from its [model] table."""

    concepts: Annotated[
        tuple[Source, ...],
        _paths_setting(
            "Data sets of named concepts, or `colours`, `patterns` or `starter`.",
            argument_type="str | PathLike | Sequence[str | PathLike | Mapping]",
        ),
    ] = ()
    words: Annotated[
        tuple[str, ...],
        _paths_setting(
            "Files with a phrase on each line, or `everyday` for the built-in vocabulary."
        ),
    ] = ()
    classes: Annotated[
        tuple[str, ...],
        _paths_setting(
            "Directories with one subdirectory per class, tables of files and labels, or "
            "directories of unsorted images, which the model's predictions then sort.",
            argument_type="str | PathLike | Sequence[str | PathLike] | Dataset",
        ),
    ] = ()
    images: Annotated[
        str | None, _path_setting("The directory of a class table's images. Default: beside it.")
    ] = None
    photos: Annotated[
        tuple[str, ...], _paths_setting("Directories of further images to learn words from.")
    ] = ()
    reference: Annotated[
        str | None,
        _path_setting("A directory of ordinary images. Default: the concept or class images."),
    ] = None
    traffic: Annotated[
        str | None,
        _path_setting(
            "Images like those in production, to judge drift by. Default: the reference."
        ),
    ] = None
    familiar: Annotated[
        tuple[str, ...],
        _paths_setting(
            "Directories of images that count as familiar, besides the classes and the traffic."
        ),
    ] = ()
    drift_reference: Annotated[
        tuple[str, ...],
        _paths_setting(
            "Images or directories that replace the traffic, and replace the class images as the "
            "familiar ones. `drift --out` sets this."
        ),
    ] = ()
    discover: Annotated[
        bool | None,
        _setting(
            "Find concepts in the class images. Default: only without concepts and words, and "
            "then the built-in words are added."
        ),
    ] = None
    gallery: Annotated[
        bool | None,
        _setting(
            "Store thumbnails of the class images for the explorer. Default: unless the bundle "
            "goes to a URL.",
            # True permits an upload. An opt-out is inherited, and a permission is not.
            run_values=(True,),
        ),
    ] = None
    seed: Annotated[int, _setting("Chooses the folds and the samples.")] = Field(0, ge=0)
    min_samples: Annotated[int, _setting("The number of images that a named concept needs.")] = (
        Field(20, ge=1)
    )
    min_region: Annotated[
        int, _setting("The pixels that a region needs, in the model's view at 112×112.")
    ] = Field(50, ge=1)
    names: Annotated[
        NameRules, _describe_table("names", "They `rename`, `merge` or `exclude` concepts.")
    ] = NameRules()
    filters: Annotated[FilterSettings, _describe_table("filters")] = FilterSettings()
    tcav: Annotated[TcavSettings, _describe_table("tcav")] = TcavSettings()
    detectors: Annotated[DetectorSettings, _describe_table("detectors")] = DetectorSettings()
    discovery: Annotated[
        DiscoverySettings, _describe_table("discovery", '{"names": False} needs no labeller.')
    ] = DiscoverySettings()
    labeller: Annotated[
        LabellerSettings,
        _setting(
            "The image-text model behind words: a hub name or a directory. Default: SigLIP.",
            SettingKind.TABLE,
            argument_type="str | PathLike | Mapping",
        ),
    ] = Field(default_factory=LabellerSettings)
    edits: Annotated[
        Edits, _describe_table("edits", '{"taught": [], "concepts": {}} omits those of `previous`.')
    ] = Edits()

    @property
    def is_discovery_enabled(self) -> bool:
        return not (self.concepts or self.words) if self.discover is None else self.discover

    @property
    def word_lists(self) -> tuple[str, ...]:
        """`words`, or the built-in vocabulary if discovery is on by default and names concepts."""
        from conceptserve.sources.labeller.vocabulary import BUILTIN_VOCABULARY

        use_builtin = self.discover is None and self.is_discovery_enabled and self.discovery.names
        return (BUILTIN_VOCABULARY,) if use_builtin else self.words

    @property
    def needs_labeller(self) -> bool:
        return bool(self.word_lists) or (self.is_discovery_enabled and self.discovery.names)

    @field_validator(
        "classes", "concepts", "words", "photos", "familiar", "drift_reference", mode="before"
    )
    @classmethod
    def _wrap_single_value(cls, value: Any) -> Any:
        return [value] if isinstance(value, str | dict) else value

    @model_validator(mode="after")
    def _validate_drift_source(self) -> Self:
        if self.traffic and self.drift_reference:
            raise ValueError("traffic and drift_reference both set the drift reference: give one")
        return self


class Recipe(DataSettings):
    """The keys of a recipe file. docs/baking.md describes each."""

    model: ModelSettings = ModelSettings()

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON form that a manifest stores."""
        return self.model_dump(mode="json")

    def with_paths(self, convert: Callable[[str], str]) -> "Recipe":
        """Return a copy with `convert` applied to everything that may be a path or a URL."""
        values = map_paths(Recipe, self.to_dict(), convert)
        values["model"] = map_paths(ModelSettings, values["model"], convert)
        if not _HUB_REPOSITORY.fullmatch(self.labeller.model):
            values["labeller"]["model"] = convert(self.labeller.model)
        return Recipe.model_validate(values)

    @field_validator("model", mode="before")
    @classmethod
    def _expand_model_name(cls, value: Any) -> Any:
        return {"architecture": value} if isinstance(value, str) else value


def read_recipe(path: Path) -> Recipe:
    try:
        return validate(Recipe, tomllib.loads(read_text(path)), RecipeError)
    except (tomllib.TOMLDecodeError, RecipeError) as error:
        raise RecipeError(f"The recipe {path} is not valid: {error}") from None
