"""The base classes of tasks, and their shared field types."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, Field

from conceptserve.bundle.edits import ConceptEdit
from conceptserve.bundle.notes_file import copy_notes
from conceptserve.bundle.storage import Bundle, ensure_output_is_empty
from conceptserve.core.errors import ConceptServeError, RequestError
from conceptserve.core.records import Record
from conceptserve.core.storage.remote import is_url
from conceptserve.explorer.jobs import ExplorerJob
from conceptserve.explorer.sessions import BundleSession, SessionRegistry


def _normalize_path_input(text: str) -> str:
    """Strip quotes from `text`, which file managers add on copying, and expand `~/`."""
    text = text.strip().strip("\"'")
    return text if is_url(text) or not text.startswith("~/") else str(Path.home() / text[2:])


PathInput = Annotated[str, AfterValidator(_normalize_path_input)]
RequiredPathInput = Annotated[PathInput, Field(min_length=1)]


class ExplorerTask(Record):
    """A form's values, and the job that they start."""

    def check(self, session: BundleSession) -> None:
        """Raise for values that are certain to fail, before the job is queued."""

    def run(self, sessions: SessionRegistry, session: BundleSession, job: ExplorerJob) -> None:
        raise NotImplementedError


class BundleTask(ExplorerTask):
    """A task that derives a new bundle from the open one."""

    out: RequiredPathInput

    def check(self, session: BundleSession) -> None:
        with attribute_errors("out"):
            ensure_output_is_empty(self.out)

    def open_output(
        self,
        sessions: SessionRegistry,
        session: BundleSession,
        job: ExplorerJob,
        bundle: Bundle,
        published_edits: dict[str, ConceptEdit] | None = None,
    ) -> BundleSession:
        """Open `bundle`, which was written to `out`, and report it in `job`."""
        # For a bundle written to a URL, `bundle.path` is only its copy in the cache.
        job.out = self.out if is_url(self.out) else str(bundle.path)
        job.title, job.total = "Opening the new bundle", 0
        if is_url(self.out):
            copy_notes(session.bundle.path, bundle.path, bundle.digest)
        session.notes.record_derived_bundle(bundle, published_edits)
        new_session = sessions.open(bundle.path, reopen=True)
        for note in new_session.notes.read_unmatched():
            job.not_carried_over.append(note.describe())
        job.address = new_session.url_path
        return new_session


@contextmanager
def attribute_errors(field: str) -> Iterator[None]:
    """Prefix an error's message with `field`, so that the page shows it beside that field."""
    try:
        yield
    except ConceptServeError as error:
        raise RequestError(f"{field}: {error}") from error


def find_unused_path(bundle: Bundle) -> str:
    """Return an unused output path in the working directory. `bundle` may be inside a package."""
    stem, _, suffix = bundle.path.name.rpartition("-")
    stem, counter = (stem, int(suffix)) if stem and suffix.isdecimal() else (bundle.path.name, 1)
    while (path := Path.cwd() / f"{stem}-{(counter := counter + 1)}").exists():
        pass
    return str(path)
