"""Tensor inputs, result plots, flat tables, and the snippets in docs/explaining.md."""

import ast
import gc
import json
import pickle
import re
import shlex
import shutil
import sys
import weakref
from pathlib import Path
from types import ModuleType

import nbformat
import numpy as np
import pandas as pd
import pytest
import torch
from IPython.core.formatters import DisplayFormatter
from PIL import Image
from torchvision import transforms
from typer.testing import CliRunner

import synthetic
import toy
from conceptserve import ConceptServeError, Explainer, ImageError, Result
from conceptserve.analysis.flat_tables import write_results
from conceptserve.cli import app
from conceptserve.core.errors import OptionError
from conceptserve.explain.overlay import plotter
from conceptserve.images.decoding.decoder import decode_image
from helpers import REPOSITORY, assert_same

CAT_PATH = synthetic.IMAGE_PATHS[0]
IMAGE, MASK = synthetic.make_patched_image(7, ["red"], (160, 96))


@pytest.fixture(scope="module")
def toy_explainer(toy_bundle):
    return Explainer.load(toy_bundle, model=toy.Planted(), engine="torch")


@pytest.fixture
def shared_explainer(explainer, monkeypatch):
    """Make `Explainer.load` return the session's explainer, to avoid another conversion."""
    monkeypatch.setattr(Explainer, "load", lambda *_, **__: explainer)


def test_explain_tensor_matches_array(toy_explainer):
    expected, tensor = toy_explainer.explain(IMAGE), torch.tensor(IMAGE).permute(2, 0, 1)
    for image in tensor, tensor / 255, (tensor / 255).requires_grad_(), torch.tensor(IMAGE):
        assert toy_explainer.explain(image) == expected
    assert toy_explainer.explain((tensor / 255).bfloat16()).predictions[0].label == "warm"
    first, flipped = toy_explainer.explain(torch.stack([tensor, tensor.flip(2)]))
    assert_same(first.model_dump(), expected.model_dump())
    assert flipped.concepts[0].peak[0] == pytest.approx(160 - first.concepts[0].peak[0], abs=15)


def test_explain_does_not_crop_normalized_tensor(explainer):
    preprocessing = explainer.spec.preprocessing
    window, _ = preprocessing.apply(Image.open(CAT_PATH).convert("RGB"))
    tensor = transforms.Normalize(preprocessing.mean, preprocessing.std)(
        transforms.ToTensor()(window.copy())
    )
    result, error = explainer.explain(torch.stack([tensor, tensor * 255]), normalised=True)
    assert_same(*(r.model_dump()["predictions"] for r in (result, explainer.explain(CAT_PATH))))
    assert result.image.view == [0, 0, 224, 224]
    assert result.plot(chart=False, size=256).size == (256, 256)
    assert "not normalised with the bundle's mean" in str(error)
    with pytest.raises(ImageError, match="pass normalised=True"):
        explainer.explain(tensor)


@pytest.mark.parametrize(
    ("image", "normalised", "cause"),
    [
        (torch.zeros(8, 32, 32), False, r"channels × height × width.*\(8, 32, 32\)"),
        (torch.zeros(3, 0, 32), False, "channels × height × width"),
        (torch.full((3, 32, 32), torch.nan), False, "from nan"),
        (torch.zeros(3, 32, 32), True, r"model's input, \(3, 64, 64\)"),
        (CAT_PATH, True, "must be a torch tensor"),
    ],
)
def test_explain_rejects_invalid_tensor(toy_explainer, image, normalised, cause):
    with pytest.raises(ImageError, match=cause):
        toy_explainer.explain(image, normalised=normalised)


def test_heatmap_has_image_size_and_covers_concept(toy_explainer, explainer):
    heatmap = toy_explainer.explain(IMAGE).heatmap("red")
    assert heatmap.shape == MASK.shape
    assert heatmap[MASK > 0].mean() > 0.6 > 0.1 > heatmap[MASK == 0].mean()
    deserialized = Result.model_validate_json(
        toy_explainer.explain(IMAGE, heatmaps=True).model_dump_json()
    )
    np.testing.assert_allclose(deserialized.heatmap(deserialized.concepts[0]), heatmap, atol=1e-3)
    with pytest.raises(OptionError, match="Did you mean 'red'"):
        deserialized.heatmap("redd")
    with pytest.raises(OptionError, match="heatmaps=True"):
        next(toy_explainer.stream([IMAGE])).heatmap()
    cat = explainer.explain(CAT_PATH)
    rows, columns = np.nonzero(cat.heatmap())
    left, top, right, bottom = cat.image.view
    assert (left <= columns).all() & (columns < right).all() & (top <= rows).all()
    assert cat.heatmap()[cat.concepts[0].peak[1], cat.concepts[0].peak[0]] > 0.8
    assert rows.max() < bottom


def test_plot_uses_matching_image_for_each_batch_result(toy_explainer):
    other = synthetic.make_patched_image(8, ["blue"], (160, 96))[0]
    error, *results = toy_explainer.explain([b"broken", IMAGE, other])
    assert isinstance(error, ImageError)
    for result, image in zip(results, (IMAGE, other), strict=True):
        expected = toy_explainer.explain(image, heatmaps=True).plot(chart=False)
        assert np.abs(np.asarray(result.plot(chart=False), float) - expected).mean() < 0.05


def test_plot_never_draws_modified_image(toy_explainer, tmp_path):
    frame, file = IMAGE.copy(), tmp_path / "frame.png"
    file.write_bytes(synthetic.encode_image(frame))
    from_frame, from_file = toy_explainer.explain(frame), toy_explainer.explain(file)
    before = from_file.plot()
    frame[:] = 0
    file.write_bytes(synthetic.encode_image(frame))
    assert from_frame.plot() == before == from_file.plot(IMAGE)
    with pytest.raises(ImageError, match="has changed"):
        from_file.plot()


def test_retained_results_release_explainer_and_bound_image_memory(toy_bundle, monkeypatch):
    monkeypatch.setattr(plotter, "MAX_RETAINED_BYTES", 2 * IMAGE.nbytes)
    explainer = Explainer.load(toy_bundle, model=toy.Planted(), engine="torch")
    oldest, _, newest = (explainer.explain(IMAGE) for _ in range(3))
    explainer_ref = weakref.ref(explainer)
    del explainer
    gc.collect()
    assert explainer_ref() is None
    assert newest.plot() == oldest.plot(IMAGE)
    with pytest.raises(ImageError, match="no longer holds"):
        oldest.plot()


def test_result_pickles_without_image(toy_explainer):
    result = toy_explainer.explain(IMAGE)
    assert result.concepts[0].heatmap is None
    assert repr(result) == f"<Result {result.summary!r}>"
    prediction_only, pickled = toy_explainer.explain(IMAGE, explain=False), pickle.dumps(result)
    copy = pickle.loads(pickled)
    assert "not explained" in repr(prediction_only)
    assert prediction_only.plot().size == (960, 540)
    assert len(pickled) < IMAGE.nbytes / 5
    assert copy == result
    assert DisplayFormatter().format(copy)[0].keys() == {"text/plain"}
    with pytest.raises(ConceptServeError, match=r"Client\.overlay"):
        copy.plot()


def test_write_results_escapes_formulas_and_preserves_text(toy_explainer, tmp_path):
    result = toy_explainer.explain(synthetic.make_patched_image(7, ["red", "green"])[0])
    names = ["=1+1", 'Größe, "縞"\nx']
    concepts = [
        c.model_copy(update={"name": n}) for c, n in zip(result.concepts, names, strict=False)
    ]
    outcomes = [
        (Path("@a.png"), result.model_copy(update={"concepts": concepts})),
        (Path("bad\udcff.png"), ImageError("It is broken.")),
    ]
    (directory := tmp_path / "it's [new]").mkdir()
    for name in "t.csv", "t.parquet":
        write_results(outcomes, directory / name)
    assert len(list(directory.iterdir())) == 2
    assert (directory / "t.csv").read_bytes().startswith(b"\xef\xbb\xbffile,")
    csv, parquet = pd.read_csv(directory / "t.csv"), pd.read_parquet(directory / "t.parquet")
    assert list(parquet.concept[:2]) == names
    assert (csv.file[0], *csv.concept[:2]) == ("'@a.png", "'=1+1", names[1])
    for table in csv, parquet:
        assert list(table.contribution[:2]) == [concept.contribution for concept in concepts]
        assert list(table.loc[0, "left":"bottom"]) == concepts[0].box
        assert (table.error[2], table.file[2]) == ("It is broken.", "bad?.png")


@pytest.mark.usefixtures("shared_explainer")
def test_example_notebook_runs_and_displays_images():
    notebook = nbformat.read(REPOSITORY / "docs/example.ipynb", 4)
    nbformat.validate(notebook)
    namespace, outputs = {}, []
    for cell in notebook.cells:
        if cell.cell_type == "code":
            *statements, last = ast.parse(cell.source).body
            exec(compile(ast.Module(statements, []), "cell", "exec"), namespace)
            outputs.append(DisplayFormatter().format(eval(ast.unparse(last), namespace))[0])
    assert ["image/png" in output for output in outputs] == [
        True,
        False,
        True,
        True,
        True,
        False,
        True,
    ]
    assert all(len(output["text/plain"]) < 1000 for output in outputs)


def test_documented_explain_snippets_run(explainer, toy_explainer, tmp_path, monkeypatch):
    def load_explainer(bundle=None, **_):
        # The default bundle has no gallery.
        return toy_explainer if "--examples" in line else explainer

    line = ""
    monkeypatch.setattr(Explainer, "load", load_explainer)
    monkeypatch.chdir(tmp_path)
    Path("folder").mkdir()
    Image.open(CAT_PATH).save("photo.jpg")
    for name in "folder/cat.jpg", "a.jpg":
        shutil.copy("photo.jpg", name)
    guide, namespace, outputs = (REPOSITORY / "docs/explaining.md").read_text(), {}, []
    for language, block in re.findall(r"```(\w+)\n(.*?)\n```", guide, re.S):
        if language == "python":
            exec(block, namespace)
            continue
        for line in block.splitlines():
            result = CliRunner().invoke(app, shlex.split(line)[1:], catch_exceptions=False)
            assert result.exit_code == 0
            outputs.append(result.stdout)
        line = ""
    full = CliRunner().invoke(app, ["explain", "photo.jpg", "--full"]).stdout
    assert namespace["result"].summary in outputs[0]
    for heading in "Filter report", "TCAV":
        assert heading in full
        assert heading not in outputs[0]
    assert json.loads(outputs[1])["target"]["versus"]["label"] == "beagle"
    sizes = [
        Image.open(name).size for name in ("pictures/cat.png", "marked/photo.webp", "marked.png")
    ]
    assert sizes == [(1600, 900), (800, 532), (600, 399)]
    assert list(namespace["photos"].concept) == [namespace["result"].concepts[0].name]
    assert {column for column in pd.read_csv("results.csv") if f"`{column}`" not in guide} == set()
    assert namespace["results"][0].predictions[0].index in range(281, 286)


def test_decode_image_tolerates_partially_imported_torch(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", ModuleType("torch"))
    assert decode_image(synthetic.encode_image(synthetic.make_gray_crop(0))).image.size == (96, 96)
