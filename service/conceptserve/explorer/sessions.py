"""The open bundles, each with its notes, its lazily loaded model and its sets of images."""

import hashlib
import os
import threading
import weakref
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from conceptserve.baking.revisions.publish import build_edited_table, publish_bundle
from conceptserve.bundle.edits import ConceptEdit
from conceptserve.bundle.notes_file import find_parent_directory, read_digest
from conceptserve.bundle.storage import Bundle, BundleLocation, open_bundle
from conceptserve.core.errors import NotFoundError
from conceptserve.core.options import LoadOptions
from conceptserve.explain.explainer import Explainer
from conceptserve.explorer.held_out import HeldOutGallery
from conceptserve.explorer.jobs import JobQueue
from conceptserve.explorer.notes import NoteStore
from conceptserve.explorer.queries import Json
from conceptserve.explorer.queries.classes import ClassQueries
from conceptserve.explorer.queries.concepts import ConceptQueries
from conceptserve.explorer.queries.images import ImageQueries
from conceptserve.explorer.queries.overview import build_overview
from conceptserve.explorer.reports import FinishedAudit

_KEY_LENGTH = 12


class SessionModel:
    """A bundle's model, with and without the pending edits in `notes`."""

    def __init__(self, bundle: Bundle, notes: NoteStore, load_options: LoadOptions) -> None:
        self._bundle, self._notes, self.load_options = bundle, notes, load_options
        self._edited: tuple[dict[str, ConceptEdit], Bundle] = {}, bundle
        self._edited_explainer: Explainer | None = None
        self._explainer: Explainer | None = None
        self._lock = threading.Lock()

    @property
    def explainer(self) -> Explainer:
        """The bundle's Explainer, which is loaded on first use."""
        with self._lock:
            if self._explainer is None:
                options = self.load_options
                self._explainer = Explainer.load(self._bundle, precision="float32", **options)
            return self._explainer

    @property
    def edited_bundle(self) -> Bundle:
        """The concepts and arrays that publishing would write now, under the original's digest."""
        edits, (applied, bundle) = self._notes.read_edits(), self._edited
        if edits != applied:
            bundle = self._bundle
            if edits:
                table, _ = build_edited_table(bundle, edits)
                bundle = replace(bundle, manifest=bundle.manifest.with_table(table), table=table)
            self._edited = edits, bundle
        return bundle

    @property
    def edited_explainer(self) -> Explainer:
        """An Explainer for `edited_bundle`, which shares the loaded model."""
        edited, explainer = self.edited_bundle, self._edited_explainer
        if edited is self._bundle:
            return self.explainer
        if explainer is None or explainer.bundle is not edited:
            explainer = self._edited_explainer = Explainer(edited, self.explainer.inference)
        return explainer

    def create_audit_explainer(self) -> Explainer:
        """Return `edited_explainer`, or one for a temporary publication of the edits.

        An audit reads the gallery, whose columns are those of the bundle before merges and hides.
        """
        explainer = self.edited_explainer
        if explainer.bundle.table.member_ids == self._bundle.table.member_ids:
            return explainer
        directory = TemporaryDirectory(prefix="conceptserve-audit-")
        out = Path(directory.name, "bundle")
        bundle = publish_bundle(self._bundle, self._notes.read_edits(), out)
        explainer = Explainer(bundle, explainer.inference)
        weakref.finalize(explainer, directory.cleanup)
        return explainer


class BundleSession:
    """A bundle with one set of images, which the explorer serves at `url_path`."""

    def __init__(
        self, queries: ConceptQueries, notes: NoteStore, model: SessionModel, url_path: str
    ) -> None:
        self.bundle, self.concept_queries = queries.bundle, queries
        self.notes, self.model, self.url_path = notes, model, url_path
        self._classes = self._unedited_classes = ClassQueries(queries, {})
        self.overview = build_overview(self._unedited_classes)
        self.training = self
        """The session of the bundle's own gallery."""
        self.held_out: HeldOutSession | None = None
        """For a `training` session, the latest held-out images."""

    @property
    def classes(self) -> ClassQueries:
        """The class queries, with the current edits applied."""
        edits, classes = self.notes.read_edits(), self._classes
        if edits != classes.edits:
            classes = self._classes = ClassQueries(self.concept_queries, edits)
        return classes

    @property
    def images(self) -> ImageQueries:
        """The image queries, with the current edits applied."""
        return ImageQueries(self.classes)

    @property
    def unedited_images(self) -> ImageQueries:
        """Like `images`, without reading the notes, since a view requests dozens of JPEGs."""
        return ImageQueries(self._unedited_classes)


class HeldOutSession(BundleSession):
    """The bundle of `training` with `gallery`, which was read from `path` and `image_directory`."""

    def __init__(
        self, training: BundleSession, gallery: HeldOutGallery, path: str, image_directory: str
    ) -> None:
        keys = gallery.read_array("labeller_keys")
        # Image indices are valid only for one set, so another set must have another URL path.
        digest = hashlib.sha256(os.fsencode(path) + keys.tobytes()).hexdigest()[:6]
        url_path = f"{training.url_path.removesuffix('/')}-{digest}/"
        queries = ConceptQueries(training.bundle, gallery)
        super().__init__(queries, training.notes, training.model, url_path)
        self.training, self.gallery = training, gallery
        self.path, self.image_directory = path, image_directory
        self.audit: FinishedAudit | None = None
        self.comparison: Json | None = None
        """The change from the parent bundle on the same images."""
        self.shared_count = 0
        """The number of these images that are in the bundle's own gallery too."""
        if (stored := training.concept_queries.gallery) and stored.has_array("labeller_keys"):
            stored_keys = set(map(bytes, stored.read_array("labeller_keys")))
            self.shared_count = sum(bytes(keys[i]) in stored_keys for i in gallery.distinct_images)


class SessionRegistry:
    """The open bundles by key, and their shared job queue.

    Each has its own URL path, so a browser tab writes notes only on the bundle that it shows.
    """

    def __init__(self, load_options: LoadOptions) -> None:
        self.jobs = JobQueue()
        self._load_options = load_options
        self._sessions: dict[str, BundleSession] = {}
        self._lock = threading.RLock()

    def open(self, location: BundleLocation, reopen: bool = False) -> BundleSession:
        """Return the session of the bundle at `location`. `reopen` replaces an existing one."""
        bundle = open_bundle(location)
        with self._lock:
            key = bundle.digest[:_KEY_LENGTH]
            while key in self._sessions and self._sessions[key].bundle.path != bundle.path:
                key += "+"  # The same bundle, in another directory.
            if reopen or key not in self._sessions:
                queries = ConceptQueries(bundle)
                notes = NoteStore(bundle, queries.groups)
                model = SessionModel(bundle, notes, self._load_options)
                self._sessions[key] = BundleSession(queries, notes, model, f"/{key}/")
            return self._sessions[key]

    def list_related_directories(self, session: BundleSession) -> list[Path]:
        """Return the other open bundles, and the parent and the children of that of `session`."""
        with self._lock:
            directories = [other.bundle.path for other in self._sessions.values()]
        if parent := find_parent_directory(session.bundle.path):
            directories.append(parent)
        directories += session.notes.list_derived_directories()
        others = (path for path in dict.fromkeys(directories) if path != session.bundle.path)
        return [path for path in others if read_digest(path)]

    def find_latest_held_out(self, session: BundleSession) -> HeldOutSession | None:
        """Return the held-out images of the bundle of `session`, or else those of another."""
        candidates = session.training, *reversed(list(self._sessions.values()))
        return next((other.held_out for other in candidates if other.held_out), None)

    def find_training_session(self, key: str) -> BundleSession:
        """Return the bundle that the URL path `key` names, opening a related one if necessary."""
        bundle_key = key.partition("-")[0]
        with self._lock:
            if bundle_key in self._sessions:
                return self._sessions[bundle_key]
            for session in list(self._sessions.values()):
                for directory in self.list_related_directories(session):
                    if (read_digest(directory) or "")[:_KEY_LENGTH] == bundle_key.rstrip("+"):
                        self.open(directory)
                    if bundle_key in self._sessions:
                        return self._sessions[bundle_key]
        raise NotFoundError("That bundle is not open in this explorer.")

    def __getitem__(self, key: str) -> BundleSession:
        # The lock is not taken for an open bundle, so that opening another blocks no request.
        session = self._sessions.get(key.partition("-")[0]) or self.find_training_session(key)
        if "-" not in key:
            return session
        if session.held_out is None or session.held_out.url_path != f"/{key}/":
            raise NotFoundError("These held-out photos are no longer loaded. Reload the page.")
        return session.held_out
