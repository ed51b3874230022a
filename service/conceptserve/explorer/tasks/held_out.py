"""The tasks that load held-out images and audit the model on them."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from conceptserve.analysis.audit import report
from conceptserve.analysis.audit.verdict import KINDS
from conceptserve.core.errors import ConceptServeError, RequestError
from conceptserve.explorer.held_out import (
    LabelledImage,
    list_labelled_images,
    load_held_out_gallery,
)
from conceptserve.explorer.jobs import ExplorerJob
from conceptserve.explorer.reports import FinishedAudit, compare_galleries
from conceptserve.explorer.sessions import BundleSession, HeldOutSession, SessionRegistry
from conceptserve.explorer.tasks.base import (
    ExplorerTask,
    PathInput,
    RequiredPathInput,
    attribute_errors,
)

_QUICK_KINDS = [kind for kind in KINDS if kind != "label"]


class HeldOutTask(ExplorerTask):
    """Loads labelled images into the views, and then audits them."""

    path: RequiredPathInput
    """A directory with one subdirectory per class, or a table of files and labels."""
    images: PathInput = ""
    """The directory of a table's images."""

    def check(self, session: BundleSession) -> None:
        with attribute_errors("path"):
            self.list_images(session)

    def run(self, sessions: SessionRegistry, session: BundleSession, job: ExplorerJob) -> None:
        held_out = self.load_images(session, job)
        job.address = held_out.url_path
        _audit_images(held_out, job)

    def list_images(self, session: BundleSession) -> list[LabelledImage]:
        queries = session.training.concept_queries
        return list_labelled_images(queries, *_resolve_paths(self.path, self.images))

    def load_images(self, session: BundleSession, job: ExplorerJob) -> HeldOutSession:
        """Replace the held-out images of the bundle of `session`."""
        job.stage("Loading the model", 0)
        training, images = session.training, self.list_images(session)
        explainer, queries = training.model.explainer, training.concept_queries
        gallery = load_held_out_gallery(explainer, queries, images, job.stage)
        training.held_out = HeldOutSession(training, gallery, self.path, self.images)
        return training.held_out


class AuditTask(ExplorerTask):
    """Audits the held-out images again, with the current edits."""

    def check(self, session: BundleSession) -> None:
        _require_held_out(session)

    def run(self, sessions: SessionRegistry, session: BundleSession, job: ExplorerJob) -> None:
        _audit_images(_require_held_out(session), job)


class LabelCheckTask(AuditTask):
    """Adds the likely wrong labels to the audit. It is separate, because the labeller is slow."""

    def run(self, sessions: SessionRegistry, session: BundleSession, job: ExplorerJob) -> None:
        held_out = _require_held_out(session)
        if held_out.audit is None:
            _audit_images(held_out, job)
        if (audit := held_out.audit) and not audit.has_label_check:
            result = report.add_label_findings(audit.result, job.stage)
            held_out.audit = replace(audit, result=result, has_label_check=True)


def compare_on_held_out(old: BundleSession, new: BundleSession, job: ExplorerJob) -> None:
    """Load the held-out images of `old`, if it has any, into `new`, and compare the two models."""
    if (previous := old.training.held_out) is None:
        return
    job.address = None  # The page must not link to the new bundle before its comparison exists.
    try:
        task = HeldOutTask(path=previous.path, images=previous.image_directory)
        held_out = task.load_images(new, job)
        if "regression" not in (previous.concept_queries.task, held_out.concept_queries.task):
            galleries = previous.gallery, held_out.gallery
            held_out.comparison = compare_galleries(*galleries, previous.audit)
        job.address = held_out.url_path
        _audit_images(held_out, job)
    except ConceptServeError as error:  # The new bundle is usable without them.
        job.note(f"The new bundle could not be tested on the held-out photos. {error}")
    finally:
        job.address = job.address or new.url_path


def _audit_images(session: HeldOutSession, job: ExplorerJob) -> None:
    if session.concept_queries.task == "regression":
        return
    explainer = session.model.create_audit_explainer()
    path, image_directory = _resolve_paths(session.path, session.image_directory)

    def start_stage(title: str, total: int) -> Callable[[int], None]:
        return job.stage(f"Auditing. {title}", total)

    result = report.run_audit(explainer, path, start_stage, image_directory, kinds=_QUICK_KINDS)
    session.audit = FinishedAudit(result, session.gallery, explainer.bundle)


def _require_held_out(session: BundleSession) -> HeldOutSession:
    if not isinstance(session, HeldOutSession):
        raise RequestError("An audit needs held-out photos: load some first.")
    return session


def _resolve_paths(path: str, image_directory: str) -> tuple[Path, Path | None]:
    return Path(path).absolute(), Path(image_directory).absolute() if image_directory else None
