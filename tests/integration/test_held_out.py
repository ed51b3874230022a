"""The explorer's gallery of held-out images, compared with a baked gallery."""

import shutil
import time

import numpy as np
import pytest

import toy
from conceptserve import Explainer
from conceptserve.core.errors import DataError
from conceptserve.core.progress import QuietProgress
from conceptserve.explorer.held_out import list_labelled_images, load_held_out_gallery
from conceptserve.explorer.queries.classes import ClassQueries
from conceptserve.explorer.queries.concepts import ConceptQueries
from conceptserve.explorer.queries.overview import build_overview
from conceptserve.images.preprocessing.preprocessor import preprocess_exact


def load_gallery(explainer, directory):
    queries = ConceptQueries(explainer.bundle)
    images = list_labelled_images(queries, directory, None)
    return load_held_out_gallery(explainer, queries, images, QuietProgress().stage)


@pytest.mark.parametrize("create_model", [toy.Planted, toy.Deep])
def test_held_out_gallery_equals_baked_gallery(create_model, bake_toy, discovered_bundle, toy_data):
    bundle = discovered_bundle if create_model is toy.Planted else bake_toy(create_model())
    explainer = Explainer.load(bundle, model=create_model(), engine="torch")
    actual, expected = load_gallery(explainer, toy_data / "classes"), ConceptQueries(bundle).gallery
    indices = {entry.file: index for index, entry in enumerate(actual.index.photos)}
    assert len(indices) == len(expected.index.photos)
    for expected_index, entry in enumerate(expected.index.photos):
        actual_entry = actual.index.photos[index := indices[entry.file]]
        assert (actual_entry.predicted, actual_entry.segments) == (entry.predicted, entry.segments)
        assert actual_entry.places.keys() == entry.places.keys()
        assert actual.read_contribution_pair(index) == pytest.approx(
            expected.read_contribution_pair(expected_index), abs=0.01
        )
        thumbnail = actual.get_thumbnail_path(index).read_bytes()
        assert thumbnail == expected.get_thumbnail_path(expected_index).read_bytes()
    for name in ("class_contribution", "class_centres"):
        assert actual.read_array(name) == pytest.approx(expected.read_array(name), abs=0.01)
    top_files = [
        [gallery.index.photos[index].file for index in gallery.read_array("filter_photos", 0)]
        for gallery in (actual, expected)
    ]
    assert top_files[0] == top_files[1]


def test_held_out_gallery_skips_invalid_files_and_accepts_new_class(toy_bundle, toy_data, tmp_path):
    explainer = Explainer.load(toy_bundle, model=toy.Planted(), engine="torch")
    (tmp_path / "warm").mkdir()
    (tmp_path / "warm/junk.png").write_bytes(b"junk")
    with pytest.raises(DataError, match="No labelled image can be used"):
        load_gallery(explainer, tmp_path)
    shutil.copytree(toy_data / "classes/cold", tmp_path / "neither")
    gallery = load_gallery(explainer, tmp_path)
    assert [entry["file"] for entry in gallery.skipped] == [str(tmp_path / "warm/junk.png")]
    classes = ClassQueries(ConceptQueries(toy_bundle, gallery), {})
    (summary,) = build_overview(classes)["classes"]
    assert (summary["label"], summary["wrong"], classes.get_card(2)["predictions"]) == (
        2,
        8,
        {1: 8},
    )
    directory = gallery.thumbnail_directory
    del gallery, classes
    assert not directory.exists()


@pytest.mark.figures
def test_loading_takes_at_most_one_and_a_half_forward_passes(explainer, real_data):
    files = sorted((real_data / "imagewoof").glob("*/*"))
    assert len(files) == 500

    def run_model(batch):
        windows = [preprocess_exact(file, explainer.spec.preprocessing)[0] for file in batch]
        explainer.engine.run(np.stack(windows))

    start_time = time.process_time()
    list(explainer.batcher.map(run_model, files))
    forward_seconds, start_time = time.process_time() - start_time, time.process_time()
    load_gallery(explainer, real_data / "imagewoof")
    assert time.process_time() - start_time <= 1.5 * forward_seconds
