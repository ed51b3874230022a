"""Concept names and notes in the explorer, and publishing them."""

import json
import os
import shutil
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import conceptserve
import synthetic
import toy
from conceptserve import Explainer
from conceptserve.baking.revisions.publish import publish_bundle
from conceptserve.bundle.edits import ConceptEdit
from conceptserve.bundle.gallery import Gallery
from conceptserve.bundle.notes_file import get_notes_path, open_notes_transaction
from conceptserve.bundle.storage import open_bundle, rewrite_bundle
from conceptserve.core.errors import BundleError, ConflictError, OptionError
from conceptserve.explorer.jobs import ExplorerJob
from conceptserve.explorer.notes import NoteEdit, NoteStore
from conceptserve.explorer.queries.classes import ClassQueries
from conceptserve.explorer.queries.concepts import ConceptQueries
from conceptserve.explorer.queries.images import ImageQueries
from conceptserve.explorer.queries.overview import compute_hexagon_layout
from conceptserve.explorer.routes import build_routes
from conceptserve.explorer.sessions import SessionRegistry
from conceptserve.explorer.tasks.bake import BakeTask
from conceptserve.models.loaders.weights import serialize_weights
from helpers import FIXTURES, assert_same


@pytest.fixture
def bundle(discovered_bundle, tmp_path):
    return open_bundle(shutil.copytree(discovered_bundle.path, tmp_path / "toy"))


def open_notes(bundle):
    return NoteStore(bundle, ConceptQueries(bundle).groups)


def write_note(store, key, field, value, kind="concepts"):
    store.apply_edit(kind, key, NoteEdit(field=field, value=value, was=type(value)()))


def get_concept_ids(bundle):
    return {concept.name: concept.id for concept in bundle.manifest.concepts}


def test_note_store_keeps_concurrent_writes(bundle):
    stores, keys = [open_notes(bundle), open_notes(bundle)], list(get_concept_ids(bundle).values())
    with ThreadPoolExecutor(4) as pool:
        list(
            pool.map(lambda n: write_note(stores[n % 2], keys[n], "text", str(n)), range(len(keys)))
        )
    assert len(open_notes(bundle).read()["concepts"]) == len(keys)
    write_note(stores[1], keys[0], "name", "another field")
    with pytest.raises(ConflictError):
        write_note(stores[1], keys[0], "text", "written without seeing the first")


def test_note_store_keeps_previous_file_when_save_fails(bundle, monkeypatch):
    store, key = open_notes(bundle), get_concept_ids(bundle)["red"]
    write_note(store, key, "name", "kept")
    monkeypatch.setattr(os, "fsync", lambda _: os.close(-1))
    with pytest.raises(BundleError, match="Cannot save"):
        write_note(store, key, "text", "lost")
    note = open_notes(bundle).read()["concepts"][key]
    assert (note["name"], note["text"]) == ("kept", "")


def test_note_store_reports_corrupt_file_without_overwriting(bundle):
    store = open_notes(bundle)
    write_note(store, get_concept_ids(bundle)["red"], "name", "é")
    store.path.write_bytes(b"\xef\xbb\xbf" + store.path.read_bytes() + b"\r\n")
    assert store.read()["concepts"][get_concept_ids(bundle)["red"]]["name"] == "é"
    store.path.write_text("{")
    with pytest.raises(BundleError, match=r"toy\.notes\.json"):
        write_note(store, get_concept_ids(bundle)["red"], "text", "x")
    assert store.path.read_text() == "{"


def test_default_bundle_notes_path_is_outside_package():
    assert "artifacts" not in str(get_notes_path(open_bundle().path))


@pytest.mark.slow
def test_notes_carry_over_only_to_matching_concepts(bundle, bake_toy, tmp_path):
    store, concept_ids = open_notes(bundle), get_concept_ids(bundle)
    discovered_name = next(name for name in concept_ids if "#" in name)
    for name in ("red", discovered_name):
        write_note(store, concept_ids[name], "name", f"my {name}")
    write_note(store, "0", "name", "my cluster", kind="groups")

    def get_rebaked_names(model, out, **changes):
        new = conceptserve.bake(model, previous=bundle.path, engine="torch", out=out, **changes)
        notes = open_notes(new).read()
        assert out.name != "same" or notes["groups"]["0"]["name"] == "my cluster"
        return {note["name"] for note in notes["concepts"].values()}

    assert get_rebaked_names(toy.Planted(), tmp_path / "same") == {
        "my red",
        f"my {discovered_name}",
    }
    retrained = toy.Planted().requires_grad_(False)
    retrained.head.weight *= 2
    (weights := tmp_path / "new.safetensors").write_bytes(serialize_weights(retrained))
    assert get_rebaked_names(toy.Planted(), tmp_path / "other", weights=weights) == {
        "my red",
        f"my {discovered_name}",
    }

    # A new bundle at the same path reuses the names for different concepts.
    shutil.rmtree(bundle.path)
    bake_toy(retrained, discover=True, discovery={"names": False}, out=bundle.path)
    write_note(replaced := open_notes(open_bundle(bundle.path)), concept_ids["red"], "text", "new")
    assert list(replaced.read()["concepts"]) == [concept_ids["red"]]
    assert store.read()["concepts"][concept_ids[discovered_name]]["name"] == f"my {discovered_name}"


def test_stale_notes_do_not_override_newer_names(bundle, tmp_path):
    store, red, out = open_notes(bundle), get_concept_ids(bundle)["red"], tmp_path / "new"

    def publish_name(name):
        previous_name = store.read()["concepts"].get(red, {}).get("name", "")
        store.apply_edit("concepts", red, NoteEdit(field="name", value=name, was=previous_name))
        shutil.rmtree(out, ignore_errors=True)
        return publish_bundle(bundle, store.read_edits(), out)

    write_note(open_notes(publish_name("older")), red, "text", "left behind")
    new = publish_name("newer")
    assert open_notes(new).read()["concepts"][red]["name"] == "newer"
    child = rewrite_bundle(new, tmp_path / "child", new.manifest)
    assert open_notes(child).read()["concepts"][red]["name"] == "newer"

    # After a download, a stale note supplies its text but not its name.
    (out / "origin.json").unlink()
    with open_notes_transaction(get_notes_path(out)) as notes_file:
        del notes_file.pages[new.digest]
    note = open_notes(new).read()["concepts"][red]
    assert (note["name"], note["text"]) == ("", "left behind")

    # An identical bundle is rewritten after the previous copy's note was edited and the copy
    # deleted.
    duplicate_store = open_notes(publish_name("newer"))
    duplicate_store.apply_edit(
        "concepts", red, NoteEdit(field="name", value="abandoned", was="newer")
    )
    rewritten_store = open_notes(publish_name("newer"))
    assert rewritten_store.read()["concepts"][red]["name"] == "newer"
    assert "abandoned" in rewritten_store.path.read_text()


def test_notes_persist_when_bundle_replaces_parent(bundle, tmp_path):
    write_note(
        store := open_notes(bundle), red := get_concept_ids(bundle)["red"], "name", "crimson"
    )
    publish_bundle(bundle, store.read_edits(), tmp_path / "new")
    store.apply_edit("concepts", red, NoteEdit(field="name", value="scarlet", was="crimson"))
    shutil.rmtree(bundle.path)
    moved = open_bundle((tmp_path / "new").rename(bundle.path))
    assert open_notes(moved).read()["concepts"][red]["name"] == "scarlet"


def test_publish_renames_hides_and_merges_concepts(bundle, tmp_path):
    store, concept_ids = open_notes(bundle), get_concept_ids(bundle)
    cold_ids = [key for name, key in concept_ids.items() if name.startswith("cold #")]
    write_note(store, concept_ids["blue"], "name", "  Himmel <b> ")
    write_note(store, concept_ids["green"], "hidden", True)
    for key in cold_ids:
        write_note(store, key, "merged_into", concept_ids["blue"])
    with pytest.raises(OptionError, match="itself been merged"):
        write_note(store, concept_ids["blue"], "merged_into", cold_ids[0])
    new = publish_bundle(bundle, store.read_edits(), str(tmp_path / "new"))
    result = Explainer.load(new, model=toy.Planted(), engine="torch").explain(
        synthetic.make_patched_image(500, ["blue"])[0], concepts="all"
    )
    assert (result.concepts[0].id, result.concepts[0].name) == (concept_ids["blue"], "Himmel <b>")
    assert not {concept_ids["green"], *cold_ids} & {entry.id for entry in result.tcav}
    before, after = Gallery.from_bundle(bundle), Gallery.from_bundle(new)
    patch_count = sum(
        len(before.index.patches.get(key, ())) for key in (concept_ids["blue"], *cold_ids)
    )
    assert len(after.index.patches[concept_ids["blue"]]) == patch_count
    members = before.read_array("confidence")[
        :, [bundle.concept_indices[key] for key in (concept_ids["blue"], *cold_ids)]
    ]
    merged = after.read_array("confidence")[:, new.concept_indices[concept_ids["blue"]]]
    np.testing.assert_array_equal(merged, members.max(axis=1))
    for name in ("contribution", "class_contribution"):
        members = before.read_array(name)[
            :, [bundle.concept_indices[key] for key in (concept_ids["blue"], *cold_ids)]
        ]
        merged = after.read_array(name)[:, new.concept_indices[concept_ids["blue"]]]
        np.testing.assert_allclose(merged, members.sum(axis=1), atol=0.01)
    assert open_notes(new).read()["concepts"][concept_ids["blue"]]["name"] == "Himmel <b>"

    with pytest.raises(OptionError, match="Another concept is named 'Himmel <b>'"):
        write_note(store, concept_ids["red"], "name", "Himmel <b>")
    duplicate = {concept_ids["red"]: ConceptEdit(was="red", name="Himmel <b>")}
    with pytest.raises(OptionError, match="2 concepts are named"):
        publish_bundle(bundle, store.read_edits() | duplicate, str(tmp_path / "twins"))


@pytest.mark.parametrize("notes_format", [1, 2])
def test_cluster_and_merged_notes_carry_over_by_membership(bundle, tmp_path, notes_format):
    store, ids, clusters = open_notes(bundle), get_concept_ids(bundle), defaultdict(list)
    for key, group in Gallery.from_bundle(bundle).index.groups.items():
        clusters[str(group)].append(key)
    for group in clusters:
        write_note(store, group, "name", f"cluster {group}", kind="groups")
    (kept, (target, member, *_)), (lost, hidden_ids), *_ = sorted(
        clusters.items(), key=lambda item: -len(item[1])
    )
    write_note(store, target, "text", "first")
    for field, value in (("name", "member"), ("text", "second"), ("merged_into", target)):
        write_note(store, member, field, value)
    for key in hidden_ids:
        write_note(store, key, "hidden", True)
    write_note(store, hidden_ids[0], "text", "an artefact")
    stored = json.loads(store.path.read_text())
    if notes_format == 1:
        (page,) = stored["pages"].values()
        for note in (*page["concepts"].values(), *page["groups"].values()):
            del note["members"], note["default_name"]
        store.path.write_text(json.dumps(stored | {"format": 1}))

    new_store = open_notes(publish_bundle(bundle, store.read_edits(), tmp_path / "new"))
    notes = new_store.read()
    assert notes["groups"][kept]["name"] == f"cluster {kept}"
    assert notes["concepts"][target]["text"] == "first\nmember: second"
    hidden_name = next(name for name, key in ids.items() if key == hidden_ids[0])
    assert [(note.name, note.text) for note in new_store.read_unmatched()] == [
        (hidden_name, "an artefact"),
        (f"cluster {lost}", ""),
    ]


def test_released_child_bundle_copies_borrowed_notes_when_opened(tmp_path):
    project = shutil.copytree(FIXTURES / "format-2", tmp_path / "project")
    origin = {"previous": str(tmp_path / "before-renaming/taught")}
    (project / "published/origin.json").write_text(json.dumps(origin))
    child = open_bundle(project / "published")
    notes = open_notes(child).read()
    assert "crimson" in [note["name"] for note in notes["concepts"].values()]
    (project / "taught.notes.json").unlink()
    assert open_notes(child).read() == notes


@pytest.mark.parametrize("release", ["format-1", "format-2"])
def test_pending_edits_match_published_bundle(release, tmp_path):
    original = open_bundle(FIXTURES / release / "taught")
    owner, hidden, *_, member = (c for c in original.manifest.concepts if c.is_discovered)
    edits = {
        member.id: ConceptEdit(was=member.name, merged_into=owner.id),
        hidden.id: ConceptEdit(was=hidden.name, hidden=True),
    }
    published = publish_bundle(original, edits, tmp_path / "published")

    def query_statistics(bundle, pending_edits):
        classes = ClassQueries(ConceptQueries(bundle), pending_edits)
        images, column = ImageQueries(classes), bundle.concept_indices[owner.id]
        values = images.get_contribution_matrix(owner.found_in)["values"][owner.id]
        entries = [classes.get_entry(row, column) for row in (0, 1)]
        contributions = [entry.pop("contribution") for entry in entries]
        return [
            entries,
            images.find_cooccurring_concepts(column),
            images.find_distinguishing_concepts(0, 1),
        ], values + contributions

    actual, actual_values = query_statistics(original, edits)
    expected, expected_values = query_statistics(published, {})
    assert_same(actual, expected)
    # The published gallery rounds each sum to float16.
    assert actual_values == pytest.approx(expected_values, rel=2e-3, abs=1e-3)


def test_explorer_seen_rates_match_explainer_results(discovered_bundle, toy_data):
    explainer = Explainer.load(discovered_bundle, model=toy.Planted(), engine="torch")
    images = ImageQueries(ClassQueries(ConceptQueries(discovered_bundle), {}))
    seen_by_class = [
        [
            explainer.explain(toy_data / "classes" / e["file"]).seen
            for e in images.list_class_images(label)
        ]
        for label in (0, 1)
    ]
    rows = images.find_distinguishing_concepts(0, 1)
    assert {row["id"] for row in rows} > {
        get_concept_ids(discovered_bundle)[name] for name in ("red", "blue")
    }
    for row in rows:
        expected = [np.mean([row["id"] in seen for seen in results]) for results in seen_by_class]
        assert row["seen"] == pytest.approx(expected, abs=1e-4)


def test_gallery_rejects_symlink_outside_bundle(bundle, tmp_path):
    (secret := tmp_path / "secret").write_text("private")
    (link := bundle.path / "gallery/photos/0.jpg").unlink()
    link.symlink_to(secret)
    with pytest.raises(BundleError, match="outside the bundle"):
        Gallery.from_bundle(bundle).get_thumbnail_path(0)
    assert not (
        rewrite_bundle(bundle, tmp_path / "new", bundle.manifest).path / "gallery/photos/0.jpg"
    ).exists()


@pytest.mark.parametrize("count", [1, 2, 7, 300])
def test_hexagon_layout_assigns_unique_cells_adjacent_within_cluster(count):
    rng = np.random.default_rng(count)
    groups = rng.integers(0, 8, count)
    cells = compute_hexagon_layout(
        rng.normal(size=(8, 9))[groups] + rng.normal(size=(count, 9)), groups
    )
    assert len(np.unique(cells, axis=0)) == count
    if count > 100:
        is_adjacent = np.abs(cells[:, None] - cells).sum(axis=2) == 1
        assert (groups[:, None] == groups)[is_adjacent].mean() > 0.75


def test_bake_task_weights_override_explorer_model(toy_bundle, tmp_path):
    (retrained := toy.Planted()).head.weight.data *= 2
    (weights := tmp_path / "new.safetensors").write_bytes(serialize_weights(retrained))
    load_options = {"model": str(toy_bundle.weights), "device": "auto", "engine": "torch"}
    session = SessionRegistry(load_options).open(toy_bundle.path)
    form = {"weights": str(weights), "out": str(tmp_path / "new")}
    rebaked = (
        BakeTask.from_bundle(session.bundle)
        .model_copy(update=form)
        .write_bundle(session, ExplorerJob("bake"))
    )
    assert rebaked.manifest.model.weights_digest != toy_bundle.manifest.model.weights_digest


def test_publish_job_reports_output_url(bundle):
    registry = SessionRegistry({"model": None, "device": "auto", "engine": "torch"})
    start_job = build_routes(registry)["POST job/{kind}"]
    start_job(registry.open(bundle.path), "publish", b'{"out": "memory://notes/published"}')
    registry.jobs.close()
    registry.jobs.run_until_closed()
    assert registry.jobs.get_status().out == "memory://notes/published"


@pytest.mark.slow
def test_bake_task_rebakes_bundle_without_origin_on_new_images(tmp_path):
    shutil.copytree(open_bundle().path, tmp_path / "b", ignore=lambda *_: ["origin.json"])
    session = SessionRegistry({"model": None, "device": "auto", "engine": "auto"}).open(
        tmp_path / "b"
    )
    assert "--from" not in session.overview["command"]
    synthetic.write_pattern_directories(tmp_path / "classes", 3, ["stripes", "checks"])
    for pattern, label in (("stripes", "zebra"), ("checks", "crossword")):
        (tmp_path / "classes" / pattern).rename(tmp_path / "classes" / label)
    form = BakeTask.from_bundle(session.bundle)
    assert (form.words, form.discover) == (["everyday"], True)
    overrides = {"classes": [str(tmp_path / "classes")], "out": str(tmp_path / "new"), "words": []}
    overrides["discovery"] = form.discovery.model_copy(update={"names": False})
    assert Gallery.from_bundle(
        form.model_copy(update=overrides).write_bundle(session, ExplorerJob("bake"))
    )
