"""The task that bakes the open bundle's recipe again."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from conceptserve.baking.config.settings import RESET
from conceptserve.baking.inputs import is_built_in
from conceptserve.bundle import storage
from conceptserve.bundle.origin import is_placeholder
from conceptserve.bundle.recipe import DiscoverySettings, TcavSettings
from conceptserve.bundle.storage import Bundle
from conceptserve.core.errors import OptionError
from conceptserve.core.progress import Progress
from conceptserve.core.storage.remote import join_location
from conceptserve.explorer.jobs import ExplorerJob
from conceptserve.explorer.sessions import BundleSession, SessionRegistry
from conceptserve.explorer.tasks.base import BundleTask, PathInput, find_unused_path
from conceptserve.explorer.tasks.held_out import compare_on_held_out
from conceptserve.sources.config import NameRules

_INHERITED_FIELDS = ("layer", "classes", "images", "concepts", "reference", "drift_reference")


def _is_derived_from_default(bundle: Bundle) -> bool:
    """Return whether `bundle` came from the default one, whose settings the user did not choose."""
    return bundle.origin.data is None and (
        bundle.manifest.files.get(storage.REFERENCE_STATS_FILENAME)
        == storage.open_bundle().manifest.files[storage.REFERENCE_STATS_FILENAME]
    )


class BakeTask(BundleTask):
    """The recipe settings that the page exposes. All others are inherited."""

    model: PathInput
    weights: PathInput
    layer: str
    classes: list[PathInput]
    images: PathInput = ""
    concepts: list[PathInput]
    words: list[PathInput]
    reference: PathInput
    drift_reference: list[PathInput]
    gallery: bool
    discover: bool
    discovery: DiscoverySettings
    tcav: TcavSettings

    @classmethod
    def from_bundle(cls, bundle: Bundle) -> "BakeTask":
        recipe, data = bundle.recipe, bundle.origin.data or ""
        if not data:  # It was baked on another machine, like the default bundle.
            lists = dict.fromkeys(("concepts", "classes", "words", "drift_reference"), ())
            scalars = dict.fromkeys(("images", "reference", "discover"))
            recipe = recipe.model_copy(update=lists | scalars)

        def resolve_path(path: str) -> str:
            is_path = path and not is_built_in(path, data) and not is_placeholder(path)
            return join_location(data, path) if is_path else path

        return cls(
            model=recipe.model.architecture,
            weights="",
            layer=recipe.model.layer or "",
            classes=[resolve_path(entry) for entry in recipe.classes],
            images=resolve_path(recipe.images or ""),
            concepts=[resolve_path(entry.path) for entry in recipe.concepts],
            reference=resolve_path(recipe.reference or ""),
            words=[resolve_path(entry) for entry in recipe.word_lists],
            drift_reference=[resolve_path(path) for path in recipe.drift_reference],
            gallery=recipe.gallery is not False or _is_derived_from_default(bundle),
            discover=recipe.is_discovery_enabled,
            discovery=recipe.discovery,
            tcav=recipe.tcav,
            out=find_unused_path(bundle),
        )

    def run(self, sessions: SessionRegistry, session: BundleSession, job: ExplorerJob) -> None:
        edits = session.notes.read_edits()
        progress = _RenamingProgress(job, {e.was: e.name for e in edits.values() if e.name})
        bundle = self.write_bundle(session, progress)
        job.not_carried_over += map(progress.rename_concepts, bundle.origin.not_carried_over)
        compare_on_held_out(session, self.open_output(sessions, session, job, bundle), job)

    def write_bundle(self, session: BundleSession, progress: Progress) -> Bundle:
        from conceptserve.baking.api import bake
        from conceptserve.models.loading import is_factory, is_model_path

        previous, recipe = self.from_bundle(session.bundle), session.bundle.recipe
        if self.model != previous.model and is_factory(self.model):
            raise OptionError("The page never runs code: give MODULE:FACTORY to `explore --model`.")
        # A dataset that is still listed keeps its settings, such as its category.
        sources = dict(zip(previous.concepts, recipe.concepts, strict=False))
        settings = {path: source.model_dump() for path, source in sources.items()}
        changes: dict[str, Any] = {
            "concepts": [settings.get(path, {}) | {"path": path} for path in self.concepts],
            "weights": self.weights or None,
            "layer": self.layer.strip(),
            **self.model_dump(exclude={"model", "weights", "layer", "concepts", "gallery", "out"}),
        }
        changes["gallery"] = RESET if self.gallery else False  # True would allow an upload.
        if recipe.concepts and sources.keys().isdisjoint(self.concepts):
            changes["names"] = NameRules().model_dump()
        if session.bundle.origin.data is None:
            changes |= {"traffic": RESET, "photos": [], "familiar": []}
        else:
            # An unchanged field is inherited: its path stays relative, and its scope applies.
            for name in _INHERITED_FIELDS:
                if getattr(self, name) == getattr(previous, name):
                    del changes[name]
        options = session.model.load_options
        model = options["model"] if self.model == previous.model else self.model
        if model == options["model"] and is_factory(model):
            changes["architecture"], model = model, None
        elif model == options["model"] and self.weights and is_model_path(model):
            model = None  # The form's weights replace those that `explore --model` named.
        changes |= {"device": options["device"], "engine": options["engine"]}
        progress.stage("Loading the model, and finding the data", 0)
        return bake(model, previous=session.bundle.path, out=self.out, progress=progress, **changes)


@dataclass(frozen=True)
class _RenamingProgress:
    """Passes a bake's messages to `job` with the unpublished `names`, which the bake lacks."""

    job: ExplorerJob
    names: dict[str, str]
    """The user's name for each name in the bundle."""

    def stage(self, title: str, total: int) -> Callable[[int], None]:
        return self.job.stage(title, total)

    def note(self, message: str) -> None:
        # These are listed in `ExplorerJob.not_carried_over`.
        if not message.startswith("Not carried over"):
            self.job.note(message)

    def rename_concepts(self, message: str) -> str:
        """Replace the quoted concept names in `message`."""
        quoted = {repr(old): repr(new) for old, new in self.names.items()}
        pattern = "|".join(map(re.escape, quoted))
        return re.sub(pattern, lambda match: quoted[match[0]], message) if quoted else message
