"""The settings that `bake --from` and the explorer's `BakeTask` inherit or discard."""

import shutil

import fsspec
import pytest
import torch
from typer.testing import CliRunner

import conceptserve
import project
import synthetic
import toy
from conceptserve.baking import planning
from conceptserve.baking.config import model_loading, request
from conceptserve.bundle.gallery import Gallery
from conceptserve.bundle.storage import open_bundle
from conceptserve.cli import app
from conceptserve.core.errors import DataError, ModelError, RecipeError
from conceptserve.core.storage.disk_cache import clear_cache
from conceptserve.explorer.jobs import ExplorerJob
from conceptserve.explorer.sessions import SessionRegistry
from conceptserve.explorer.tasks.bake import BakeTask
from conceptserve.images.files import find_files
from conceptserve.sources.class_labels.python_dataset import write_dataset

SWAPPED_LABELS = ("cold", "warm", "neither")
DATA_CONFIG = {
    "input_size": (3, 48, 48),
    "mean": (0.1, 0.1, 0.1),
    "std": (1.0, 1.0, 1.0),
    "interpolation": "bilinear",
    "crop_pct": 1.0,
}
FAST_SETTINGS = {"engine": "torch", "detectors": {"landmarks": 32}}


def save_checkpoint(file, order=(1, 0, 2), scale=1, **extras):
    """Save `toy.Planted` with its outputs in `order`."""
    state = toy.Planted().state_dict()
    for name in ("head.weight", "head.bias"):
        state[name] = scale * state[name][list(order)]
    torch.save({"state_dict": state, **extras}, file)
    return file


def plan_rebake(bundle, model=None, **settings):
    return planning.create_plan(model, previous=bundle.path, engine="torch", **settings)


def load_rebake_model(bundle, model, **settings):
    """Run only the first step of `plan_rebake`, which selects the labels and preprocessing."""
    return model_loading.load_model(
        request.resolve_request(model, previous=bundle.path, **settings)
    )


def submit_form(bundle, out, **changes):
    session = SessionRegistry({"model": None, "device": "auto", "engine": "torch"}).open(
        bundle.path
    )
    form = BakeTask.from_bundle(session.bundle).model_copy(update={"out": str(out), **changes})
    return form.write_bundle(session, ExplorerJob("bake"))


@pytest.fixture(scope="module")
def project_bundle(toy_data, tmp_path_factory):
    """Bake from a recipe whose data paths and labels file are relative to its directory."""
    root = tmp_path_factory.mktemp("project")
    shutil.copytree(toy_data / "classes", root / "private/classes")
    synthetic.write_mask_dataset(root / "private/patches", 16)
    synthetic.write_image_directory(root / "private/reference", 12, synthetic.make_gray_crop)
    save_checkpoint(root / "private/best.pt", order=(0, 1, 2))
    (root / "private/labels.txt").write_text("\n".join(toy.LABELS))
    (root / "recipe.toml").write_text("""
        concepts = [{ path = "private/patches", category = "paint" }]
        classes = "private/classes"
        reference = "private/reference"
        gallery = true
        min_samples = 4
        [model]
        architecture = "toy:Planted"
        weights = "private/best.pt"
        labels = "private/labels.txt"
        layer = "features"
        allow_low_accuracy = true
        [model.preprocessing]
        size = 64
        mode = "squash"
        mean = [0, 0, 0]
        std = [1, 1, 1]
        exif = "ignore"
    """)
    return conceptserve.bake(recipe=root / "recipe.toml", out=root / "bundle", **FAST_SETTINGS)


@pytest.fixture
def write_labels(project_bundle):
    file = project_bundle.path.parent / "private/labels.txt"
    yield lambda labels: file.write_text("\n".join(labels))
    file.write_text("\n".join(toy.LABELS))


def test_new_weights_use_checkpoint_labels(project_bundle, tmp_path):
    weights = save_checkpoint(tmp_path / "new.pt", classes=list(SWAPPED_LABELS))
    plan = load_rebake_model(project_bundle, weights)
    assert plan.spec.labels == SWAPPED_LABELS
    assert plan.spec.preprocessing == project_bundle.manifest.model.preprocessing
    settings = plan.request.recipe.model
    assert (settings.layer, settings.allow_low_accuracy) == ("features", False)


def test_only_new_weights_reread_labels_file(project_bundle, write_labels, tmp_path):
    write_labels(SWAPPED_LABELS)
    # A factory that was baked with a weights file keeps the bundle's weights.
    repeated = conceptserve.bake(
        "toy:Planted", previous=project_bundle.path, out=tmp_path / "repeated", **FAST_SETTINGS
    )
    assert repeated.manifest.model == project_bundle.manifest.model
    assert repeated.recipe.model.allow_low_accuracy
    plan = load_rebake_model(repeated, save_checkpoint(tmp_path / "new.pt"))
    assert plan.spec.labels == SWAPPED_LABELS


def test_edited_labels_file_must_agree_with_checkpoint(project_bundle, write_labels, tmp_path):
    write_labels(SWAPPED_LABELS)
    weights = save_checkpoint(tmp_path / "new.pt", classes=toy.LABELS)
    with pytest.raises(ModelError, match=r"labels\.txt changed since the earlier bake"):
        plan_rebake(project_bundle, weights)


def test_inherited_label_list_needs_confirmation(toy_bundle, tmp_path):
    swapped = save_checkpoint(tmp_path / "swapped.pt")
    with pytest.raises(ModelError, match="do not confirm the order"):
        plan_rebake(toy_bundle, swapped)
    with pytest.raises(ModelError, match="Give --labels or --classes"):
        plan_rebake(toy_bundle, swapped, classes=[])


def test_new_architecture_inherits_only_data(project_bundle):
    with pytest.raises(ModelError, match="do not say how images were preprocessed"):
        plan_rebake(project_bundle, toy.Deep())
    plan = load_rebake_model(project_bundle, "resnet18.tv_in1k")
    preprocessing, settings = plan.spec.preprocessing, plan.request.recipe.model
    assert (preprocessing.size, preprocessing.mean) == ((224, 224), (0.485, 0.456, 0.406))
    assert (preprocessing.exif, settings.layer, len(plan.spec.labels)) == ("ignore", None, 1000)


@pytest.mark.slow
def test_onnx_file_inherits_preprocessing_only_for_same_architecture(project_bundle, tmp_path):
    (retrained := toy.Planted()).head.weight.data *= 2
    same, other = (
        project.export_onnx(model.eval(), tmp_path / f"{name}.onnx")
        for name, model in (("same", retrained), ("other", toy.Deep()))
    )
    plan = load_rebake_model(project_bundle, same, layer="")
    assert plan.spec.preprocessing == project_bundle.manifest.model.preprocessing
    with pytest.raises(ModelError, match="do not say how images were preprocessed"):
        plan_rebake(project_bundle, other)


def test_preprocessing_in_new_checkpoint_is_not_ignored(project_bundle, tmp_path):
    weights = save_checkpoint(tmp_path / "new.pt", (0, 1, 2), 2, data_config=DATA_CONFIG)
    with pytest.raises(ModelError, match=r"(?s)disagree.*data_config.*48×48.*64×64"):
        load_rebake_model(project_bundle, weights)
    # The stored recipe of a transform object must show that the user chose the preprocessing.
    by_transform = load_rebake_model(project_bundle, weights, transform=toy.transform)
    assert by_transform.request.recipe.model.transform == "(custom)"
    declared = conceptserve.bake(
        weights,
        previous=project_bundle.path,
        transform="",
        out=tmp_path / "declared",
        **FAST_SETTINGS,
    )
    assert declared.manifest.model.preprocessing.size == (48, 48)
    data_config = DATA_CONFIG | {"input_size": (3, 32, 32)}
    weights = save_checkpoint(tmp_path / "newer.pt", (0, 1, 2), 3, data_config=data_config)
    assert load_rebake_model(declared, weights).spec.preprocessing.size == (32, 32)


def test_uploaded_bundle_omits_images_and_paths_and_rebakes_with_recipe(project_bundle):
    uploaded = conceptserve.bake(
        previous=project_bundle.path, out="memory://inherit/new", **FAST_SETTINGS
    )
    assert find_files(uploaded.path) == []
    for bundle in (project_bundle, uploaded):
        assert "private" not in (bundle.path / "manifest.json").read_text()
    with pytest.raises(RecipeError, match="paths for --concepts, --classes, --reference:"):
        plan_rebake(uploaded)
    plan = plan_rebake(uploaded, recipe=project_bundle.path.with_name("recipe.toml"))
    assert plan.request.recipe.detectors.landmarks == 32
    assert plan.spec == project_bundle.manifest.model


def test_drift_reference_is_inherited_until_replaced_by_traffic(project_bundle, tmp_path):
    images = synthetic.write_image_directory(
        tmp_path / "blue", 100, lambda s: synthetic.make_patched_image(s, ["blue"])[0]
    )
    arguments = ["drift", project_bundle.path, images, "--out", tmp_path / "watched"]
    result = CliRunner().invoke(app, [*map(str, arguments), "--engine", "torch"])
    assert result.exit_code == 0, result.output
    watched = open_bundle(tmp_path / "watched")
    assert str(tmp_path) not in (watched.path / "manifest.json").read_text()
    repeated = submit_form(watched, tmp_path / "repeated")
    assert repeated.manifest.traffic.photos == repeated.manifest.photos["familiar"] == 100
    assert repeated.manifest.traffic.seen == watched.manifest.traffic.seen

    shutil.rmtree(images)
    with pytest.raises(DataError, match="blue, which is part of the drift reference"):
        plan_rebake(repeated)
    plan = plan_rebake(repeated, traffic=project_bundle.path.parent / "private/reference")
    assert (len(plan.inputs.traffic), plan.request.recipe.drift_reference) == (12, ())


def test_bake_task_keeps_gallery_disabled_and_reads_remote_data(project_bundle, tmp_path):
    private = project_bundle.path.parent / "private"
    fsspec.filesystem("memory").put(str(private), "/inherit/data/private", recursive=True)
    settings = {"data": "memory://inherit/data", "gallery": False, **FAST_SETTINGS}
    bundle = conceptserve.bake(previous=project_bundle.path, out=tmp_path / "remote", **settings)
    assert BakeTask.from_bundle(bundle).classes == ["memory://inherit/data/private/classes"]
    repeated = submit_form(bundle, tmp_path / "repeated")
    assert repeated.manifest.files == bundle.manifest.files
    assert Gallery.from_bundle(repeated) is None


def test_resolve_request_reports_evicted_python_dataset(tmp_path, monkeypatch):
    monkeypatch.setenv("CONCEPTSERVE_CACHE_DIR", str(tmp_path))
    settings = {"classes": write_dataset([(synthetic.make_gray_crop(0), "warm")])}
    request.resolve_request(**settings)
    clear_cache()
    with pytest.raises(DataError, match="Pass the dataset again as classes="):
        request.resolve_request(**settings)
