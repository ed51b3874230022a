"""The explorer's HTTP API. It is private to the page, and may change with any release."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from starlette.responses import Response

from conceptserve.bundle.gallery import Patch
from conceptserve.bundle.notes_file import NoteKind
from conceptserve.core.errors import NotFoundError, RequestError
from conceptserve.core.options import Options, OverlayOptions, Runtime
from conceptserve.core.records import Record
from conceptserve.core.result import Result
from conceptserve.explain.overlay.render import render_overlay
from conceptserve.explorer.forms import parse_form
from conceptserve.explorer.jobs import ExplorerJob
from conceptserve.explorer.notes import NoteEdit
from conceptserve.explorer.queries import Json, phrase_search
from conceptserve.explorer.queries.classes import ClassQueries
from conceptserve.explorer.queries.concepts import ConceptQueries
from conceptserve.explorer.queries.contrast import measure_contrast, read_contrast
from conceptserve.explorer.queries.export import ImageSelection, export_csv
from conceptserve.explorer.queries.images import ImageQueries
from conceptserve.explorer.queries.overview import list_findings
from conceptserve.explorer.sessions import BundleSession, HeldOutSession, SessionRegistry
from conceptserve.explorer.tasks.bake import BakeTask
from conceptserve.explorer.tasks.base import ExplorerTask
from conceptserve.explorer.tasks.held_out import AuditTask, HeldOutTask, LabelCheckTask
from conceptserve.explorer.tasks.repair import RepairTask
from conceptserve.explorer.tasks.revisions import PublishTask, TeachTask

_TASKS: dict[str, type[ExplorerTask]] = {
    "test": HeldOutTask,
    "audit": AuditTask,
    "labels": LabelCheckTask,
    "repair": RepairTask,
    "publish": PublishTask,
    "teach": TeachTask,
    "bake": BakeTask,
}

RouteHandler = Callable[..., Any]
"""Takes a `BundleSession`, the path's parameters in order and, for POST, the request's body.

It returns a response, a JPEG's bytes, or a value to serialize as JSON.
"""


def build_routes(sessions: SessionRegistry) -> dict[str, RouteHandler]:
    """Return the handlers by HTTP method and path."""
    jobs = sessions.jobs
    compare_frequencies = _bind("images", ImageQueries.find_distinguishing_concepts)
    return {
        "GET model": lambda session: session.overview | _describe_image_sets(sessions, session),
        "GET answers": lambda session: list_findings(session.classes),
        "GET cards/{labels}": _list_cards,
        "GET concept/{concept_id}": _get_concept,
        "GET cluster/{group:int}": _bind("classes", ClassQueries.list_cluster_entries),
        "GET filter/{index:int}": _bind("concept_queries", ConceptQueries.describe_filter),
        "GET matrix/{label:int}": _bind("images", ImageQueries.get_contribution_matrix),
        "GET apart/{first:int}/{second:int}": compare_frequencies,
        "GET photo/{index:int}": _bind("images", ImageQueries.describe_image),
        "GET photos/{label:int}": _bind("unedited_images", ImageQueries.list_class_images),
        "GET thumbnail/{index:int}": _bind("unedited_images", ImageQueries.read_thumbnail),
        "GET patch/{concept_id}/{index:int}": _bind("unedited_images", ImageQueries.render_patch),
        "GET box/{index:int}/{left:float}/{top:float}/{right:float}/{bottom:float}": _render_box,
        "GET why/photo/{index:int}/{target:int}/{versus:int}": _compare_on_image,
        "GET why/class/{label:int}/{target:int}/{versus:int}": _compare_on_class,
        "GET phrase/{start:int}/{phrase:path}": _search_phrase,
        "POST explain": explain_upload,
        "POST preview": _render_preview,
        "GET notes": lambda session: session.notes.read(),
        "POST notes/concepts/{key}": partial(_update_note, "concepts"),
        "POST notes/groups/{key}": partial(_update_note, "groups"),
        "GET edits": partial(_get_edits, sessions),
        "GET settings": lambda session: BakeTask.from_bundle(session.bundle),
        "GET audit": _get_audit,
        "GET comparison": lambda session: getattr(session, "comparison", None),
        "POST entries": _list_entries,
        "POST csv": _export_images,
        "POST open": partial(_open_related_bundle, sessions),
        "GET job": lambda session: jobs.get_status(),
        "POST job/{kind}": partial(_start_job, sessions),
        "DELETE job": lambda session: jobs.cancel(),
        "DELETE job/report": lambda session: jobs.dismiss(),
    }


def _bind(attribute: str, method: RouteHandler) -> RouteHandler:
    """Return a handler that calls `method` on the session's query object `attribute`."""
    return lambda session, *args: method(getattr(session, attribute), *args)


def _describe_image_sets(sessions: SessionRegistry, session: BundleSession) -> Json:
    """Return the URL paths of the bundle's sets of images, and which of them `session` has."""
    training, latest = session.training, sessions.find_latest_held_out(session)
    held_out = training.held_out
    return {
        "is_held_out": session is not training,
        "has_comparison": isinstance(session, HeldOutSession) and session.comparison is not None,
        "training": {"url": training.url_path, "images": training.overview["images"]},
        "held_out": held_out
        and {
            "url": held_out.url_path,
            "images": held_out.overview["images"],
            "path": held_out.path,
            "shared": held_out.shared_count,
            "skipped": held_out.gallery.skipped,
        },
        "held_out_form": latest and {"path": latest.path, "images": latest.image_directory},
    }


def _get_audit(session: BundleSession) -> Json | None:
    audit = session.audit if isinstance(session, HeldOutSession) else None
    return audit.to_json(session.model.edited_bundle) if audit else None


def _list_entries(session: BundleSession, body: bytes) -> list[Json]:
    return list(map(session.unedited_images.get_entry, parse_form(ImageSelection, body).images))


def _export_images(session: BundleSession, body: bytes) -> Response:
    indices = list(dict.fromkeys(parse_form(ImageSelection, body).images))
    session.unedited_images.check_exists(max(indices))
    images = [session.unedited_images.gallery.index.photos[index] for index in indices]
    files = [image.file for image in images]
    if isinstance(session, HeldOutSession):
        files = [str(session.gallery.paths[index]) for index in indices]
    return Response(export_csv(session.bundle.manifest.model, images, files), media_type="text/csv")


class _BundleChoice(Record):
    path: Path


def _open_related_bundle(sessions: SessionRegistry, session: BundleSession, body: bytes) -> str:
    """Open one of the bundles that `_get_edits` lists, and return its URL path."""
    if (path := parse_form(_BundleChoice, body).path) not in sessions.list_related_directories(
        session
    ):
        raise NotFoundError(f"{path} is no longer a bundle that is related to this one.")
    related = sessions.open(path)
    return (related.held_out or related).url_path


def _list_cards(session: BundleSession, labels: str) -> list[Json]:
    if not all(label.isdecimal() and len(label) < 9 for label in labels.split(",")):
        raise RequestError("Give the class indices as comma-separated integers.")
    return list(map(session.classes.get_card, map(int, labels.split(","))))


def _get_concept(session: BundleSession, concept_id: str) -> Json:
    queries = session.concept_queries
    index, classes = queries.get_concept_index(concept_id), session.classes
    images = ImageQueries(classes) if queries.gallery else None
    has_accuracy = queries.is_held_out and queries.task != "regression"
    return {
        "main_entry": classes.get_main_entry(index),
        "classes": classes.list_class_entries(index),
        "filters": queries.list_concept_filters(index),
        "patches": images.list_patches(index) if images else [],
        "together": images.find_cooccurring_concepts(index) if images else [],
        "accuracy": images.compare_accuracy_by_concept(index) if images and has_accuracy else [],
    }


def _render_box(
    session: BundleSession, index: int, left: float, top: float, right: float, bottom: float
) -> bytes:
    if not (left < right <= 1 and top < bottom <= 1):
        raise RequestError("A box needs 0 <= left < right <= 1 and 0 <= top < bottom <= 1.")
    return session.unedited_images.render_box(Patch(photo=index, box=(left, top, right, bottom)))


def _compare_on_image(session: BundleSession, index: int, target: int, versus: int) -> Json:
    return _compare_classes(session, [session.unedited_images.get_entry(index)], target, versus)


def _compare_on_class(session: BundleSession, label: int, target: int, versus: int) -> Json:
    """Contrast two classes on all the images of `label` that the model predicts as `target`."""
    images = session.unedited_images.list_class_images(label)
    entries = [entry for entry in images if entry["predicted"] == target]
    if not entries:
        raise NotFoundError(f"No image of class {label} is predicted as class {target}.")
    return _compare_classes(session, entries, target, versus)


def _compare_classes(session: BundleSession, entries: list[Json], target: int, versus: int) -> Json:
    """Contrast `target` with `versus` on gallery `entries` that share a label and a prediction."""
    indices = [entry["number"] for entry in entries]
    is_stored_pair = (entries[0]["predicted"], entries[0]["label"]) == (target, versus)
    if is_stored_pair and target != versus and (stored := read_contrast(session.classes, indices)):
        return stored
    explainer, queries = session.model.edited_explainer, session.concept_queries
    return measure_contrast(explainer, queries, indices, target, versus)


def _search_phrase(session: BundleSession, start: int, phrase: str) -> Json:
    options = session.model.load_options
    runtime = Runtime(device=options["device"], engine=options["engine"])
    return phrase_search.search_phrase(session.concept_queries, runtime, phrase, start)


def explain_upload(session: BundleSession, body: bytes, query: dict[str, str]) -> Result:
    """Explain the uploaded image `body` with the options in `query` and the edits applied."""
    options = Options.parse(query | {"heatmaps": True})
    options = session.bundle.manifest.model.classes.resolve_options(options, from_text=query)
    result: Result = session.model.edited_explainer.explain(body, **dict(options))
    return result


def _render_preview(session: BundleSession, body: bytes) -> bytes:
    """Render the image `body` as the model's input, as /v1/overlay does for a bare prediction."""
    result = session.model.explainer.explain(body, explain=False)
    preprocessing = session.model.explainer.spec.preprocessing
    return render_overlay(body, result, OverlayOptions(chart=False), preprocessing)


def _update_note(kind: NoteKind, session: BundleSession, key: str, body: bytes) -> Json:
    session.notes.apply_edit(kind, key, parse_form(NoteEdit, body))
    return session.notes.read()


def _get_edits(sessions: SessionRegistry, session: BundleSession) -> Json:
    """Return the bundle's path and related bundles, its edits, and their latest publication."""
    path, notes = session.bundle.path, session.notes
    return {
        "name": path.name,
        "path": path,
        "related": sessions.list_related_directories(session),
        "edits": notes.read_edits(),
        "published": notes.read_publication(),
        "unmatched": [note.describe() for note in notes.read_unmatched()],
    }


def _start_job(
    sessions: SessionRegistry, session: BundleSession, kind: str, body: bytes
) -> ExplorerJob | None:
    if kind not in _TASKS:
        raise NotFoundError(f"The job kind must be one of {', '.join(_TASKS)}.")
    task = parse_form(_TASKS[kind], body)
    task.check(session)
    sessions.jobs.start(ExplorerJob(kind, session.url_path), partial(task.run, sessions, session))
    return sessions.jobs.get_status()
