"""The task that repairs a shortcut, and compares the repaired model with the original."""

from pathlib import Path

from pydantic import Field

from conceptserve.analysis.document import Verdict
from conceptserve.core.errors import RequestError
from conceptserve.explorer.jobs import ExplorerJob
from conceptserve.explorer.sessions import BundleSession, SessionRegistry
from conceptserve.explorer.tasks.base import (
    BundleTask,
    PathInput,
    RequiredPathInput,
    attribute_errors,
)
from conceptserve.explorer.tasks.held_out import HeldOutTask, compare_on_held_out


class RepairTask(BundleTask):
    ignore: list[str] = Field([], max_length=100)
    """Concept ids. If there are none, an audit of `path` chooses the shortcuts."""
    path: RequiredPathInput
    """The labelled images to fit on."""
    images: PathInput = ""
    """The directory of a table's images."""

    def check(self, session: BundleSession) -> None:
        super().check(session)
        if session.concept_queries.task == "regression":
            raise RequestError("A repair needs classes, but this is a regression model.")
        for concept_id in self.ignore:
            session.concept_queries.get_concept_index(concept_id)
        with attribute_errors("path"):
            HeldOutTask(path=self.path, images=self.images).list_images(session)

    def run(self, sessions: SessionRegistry, session: BundleSession, job: ExplorerJob) -> None:
        from conceptserve.baking.repair.api import repair

        job.stage("Loading the model", 0)
        held_out, queries = session.training.held_out, session.concept_queries
        fitted = HeldOutTask(path=self.path, images=self.images).list_images(session)
        # Images that the fit has seen are no longer held out, so its own folds score the repair.
        if held_out and _has_common_file([image.path for image in fitted], held_out.gallery.paths):
            held_out = None
        # A pending merge stands for all of its members.
        members = (
            session.classes.member_columns[queries.get_concept_index(i)] for i in self.ignore
        )
        # `repair` has one image directory for both tables. The comparison does not need it.
        test = held_out.path if held_out else None
        if held_out and Path(held_out.path).is_file() and held_out.image_directory != self.images:
            test = None
        result = repair(
            session.bundle,
            self.path,
            out=self.out,
            ignore=[queries.concept_ids[column] for columns in members for column in columns],
            test=test,
            image_directory=self.images or None,
            progress=job,
            **session.model.load_options,
        )
        document = result.to_document()
        verdict = next(part for part in document.parts if isinstance(part, Verdict))
        job.report = document.data | {"reasons": verdict.reasons}
        if result.bundle is not None:
            new_session = self.open_output(sessions, session, job, result.bundle)
            if held_out:
                compare_on_held_out(session, new_session, job)


def _has_common_file(first: list[Path], second: list[Path]) -> bool:
    return not set(map(Path.resolve, first)).isdisjoint(map(Path.resolve, second))
