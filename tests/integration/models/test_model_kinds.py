"""Supported model, checkpoint and dataset formats, compared with the source model's logits."""

import dataclasses
import re
import shutil
import zipfile
from pathlib import Path

import httpx
import numpy as np
import onnx
import pytest
import timm
import torch
from huggingface_hub import constants as hub
from PIL import Image
from torch import nn
from torch.utils.data import Subset
from torchvision.datasets import ImageFolder
from typer.testing import CliRunner

import project
import synthetic
import toy
from conceptserve import Explainer
from conceptserve.baking import planning
from conceptserve.baking.validation.model_checks import check_engine
from conceptserve.cli import app
from conceptserve.core.errors import DataError, ModelError
from conceptserve.models import loading
from conceptserve.models.graphs.graph_model import Graph, GraphNode
from conceptserve.models.graphs.onnx_converter import OnnxFile
from conceptserve.models.graphs.onnx_fusion import fuse_layer_norms
from conceptserve.models.loaders import weights
from conceptserve.models.spec import create_probe_pixels
from helpers import REPOSITORY, RecordingProgress, assert_same
from processes import Gateway, start_stock_torchserve
from specs import open_cpu_engine

IMAGES = [Image.open(file).convert("RGB") for file in synthetic.IMAGE_PATHS[:2]]
DOCUMENTED_FLAGS = dict(
    re.findall(r"^\| (.+) \| `(--model .+)` \|$", (REPOSITORY / "docs/models.md").read_text(), re.M)
)
TINY_SUBSTITUTES = {"resnet18": "test_resnet", "vit_small_patch16_224.dino": "tiny_backbone.dino"}
SLOW_ROW_PATTERN = re.compile("Face ResNet|An ONNX file|A state dict|by dropout")
PRETRAINED_ROWS = [
    row for row, flags in DOCUMENTED_FLAGS.items() if re.search("in1k|microsoft|google|dino", flags)
]


def run_command(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


def bake_row(row, toy_data, cache):
    """Bake `row` of docs/models.md in the working directory; return its reference model."""
    arguments = [
        TINY_SUBSTITUTES.get(argument, argument) if cache else argument
        for argument in DOCUMENTED_FLAGS[row].split()
    ]
    flags = dict(zip(arguments[::2], arguments[1::2], strict=True))
    reference_model = project.prepare(flags, cache)
    if "--images" in flags:
        files = sorted((toy_data / "classes").glob("*/*"))
        Path("photos").mkdir()
        for index, file in enumerate(files):
            shutil.copy(file, f"photos/{index}{file.suffix}")
        lines = [f"{index},{file.parent.name}" for index, file in enumerate(files)]
        Path("labels.csv").write_text("\n".join(["id,label", *lines]))
    elif flags["--model"].startswith("project:"):
        arguments += ["--classes", toy_data / "classes"]
    synthetic.write_pattern_directories(Path("concepts"), 6, synthetic.PATTERNS[:2])
    data_flags = "--concepts", "concepts", "--min-samples", 3, "--no-gallery", "--engine", "torch"
    run_command("bake", *arguments, *data_flags, "--out", "bundle")
    return reference_model


def assert_same_logits(explainer, reference_model):
    results = explainer.explain(IMAGES, top_k=len(explainer.spec.labels))
    for image, result in zip(IMAGES, results, strict=True):
        served = [
            prediction.logit for prediction in sorted(result.predictions, key=lambda p: p.index)
        ]
        np.testing.assert_allclose(served, reference_model(image)[0].detach(), atol=0.001)


@pytest.mark.parametrize(
    ("row", "pretrained"),
    [
        *(
            pytest.param(
                row, False, marks=[pytest.mark.figures] if SLOW_ROW_PATTERN.search(row) else []
            )
            for row in DOCUMENTED_FLAGS
            if row != "A timm model"
        ),
        *(pytest.param(row, True, marks=pytest.mark.figures) for row in PRETRAINED_ROWS),
    ],
)
def test_documented_model_flags_reproduce_reference_logits(
    row, pretrained, toy_data, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    if cache := None if pretrained else tmp_path / "hub":
        monkeypatch.setattr(hub, "HF_HUB_CACHE", str(cache))
        monkeypatch.setattr(hub, "HF_HUB_OFFLINE", True)
    reference_model = bake_row(row, toy_data, cache)
    if re.search("onnx|saved_model|microsoft", DOCUMENTED_FLAGS[row]):
        flags = DOCUMENTED_FLAGS[row].split() if "onnx" in DOCUMENTED_FLAGS[row] else ()
        run_command("verify", "bundle", synthetic.IMAGE_PATHS[0], *flags)
    shutil.rmtree(tmp_path / "hub", ignore_errors=True)
    engine = "openvino" if pretrained or row == "A Hugging Face ViT" else "torch"
    explainer = Explainer.load("bundle", precision="float32", engine=engine)
    assert_same_logits(explainer, reference_model)
    if pretrained and "dino" not in DOCUMENTED_FLAGS[row]:
        assert explainer.spec.classes.get_index("n03888257") == 701
    elif not re.search("onnx|model_best", DOCUMENTED_FLAGS[row]):
        assert list(explainer.spec.labels) == project.LABELS


@pytest.mark.figures
@pytest.mark.parametrize("row", ["A Hugging Face ViT", "An ONNX file", "Your own architecture"])
def test_backends_and_archive_need_no_network_or_model_code(row, toy_data, tmp_path, monkeypatch):

    (source := tmp_path / "source").mkdir()
    monkeypatch.chdir(source)
    monkeypatch.setattr(hub, "HF_HUB_CACHE", str(source / "hub"))
    monkeypatch.setattr(hub, "HF_HUB_OFFLINE", True)
    reference_model = bake_row(row, toy_data, source / "hub")
    bundle = Path("bundle").rename(tmp_path / "bundle")
    monkeypatch.chdir(tmp_path)
    shutil.rmtree(source)
    explainer, image = (
        Explainer.load(bundle, precision="float32"),
        synthetic.IMAGE_PATHS[0].read_bytes(),
    )
    assert explainer.inference.name == "openvino-cpu"
    assert_same_logits(explainer, reference_model)
    expected = explainer.explain(image).model_dump()
    offline = {"HF_HUB_OFFLINE": 1, "HF_HUB_CACHE": tmp_path / "empty"}
    offline["CONCEPTSERVE_CACHE_DIR"] = tmp_path / "cache"
    for backend in ("embedded", "torchserve"):
        with Gateway(bundle, "--backend", backend, "--threads", 1, env=offline) as server:
            response = httpx.post(f"{server.url}/v1/explain", content=image, timeout=60)
            assert_same(response.json(), expected)
    run_command("export", bundle, "--out", archive := tmp_path / "store/own.mar")
    with start_stock_torchserve(archive, image, "default_workers_per_model=1", offline) as stock:
        assert_same(httpx.post(stock.url, content=image, timeout=60).json(), expected)


@pytest.fixture
def create_plan(toy_data):
    def create_toy_plan(model, **changes):
        settings = {"concepts": "colours", "classes": toy_data / "classes", "engine": "torch"}
        return planning.create_plan(
            model, **settings | {"preprocessing": toy.PREPROCESSING} | changes
        )

    return create_toy_plan


class CustomOutput(toy.Planted):
    def __init__(self, function, outputs=3):
        super().__init__(outputs)
        self.function = function

    def forward(self, images):
        features = self.features(images).mean((2, 3))
        return self.function(features, self.head(features))


@dataclasses.dataclass
class Output:
    embedding: torch.Tensor
    scores: torch.Tensor


OUTPUT_FORMATS = {
    "squeeze": (1, lambda features, logits: logits.squeeze()),
    "sigmoid and squeeze": (1, lambda features, logits: logits.sigmoid().squeeze()),
    "squeeze of several": (3, lambda features, logits: logits[..., None, None].squeeze()),
    "features first": (3, lambda features, logits: (features, logits)),
    "no loss": (3, lambda features, logits: (None, logits, logits.argmax(1))),
    "with probabilities": (3, lambda features, logits: (logits, logits.softmax(1))),
    "heads": (3, lambda features, logits: {"a": {"b": logits.softmax(1)}, "c": features.sigmoid()}),
    "dataclass": (3, Output),
}


@pytest.mark.parametrize("output_format", OUTPUT_FORMATS)
def test_plan_finds_scores_in_every_output_format(output_format, create_plan):
    outputs, function = OUTPUT_FORMATS[output_format]
    plan = create_plan(CustomOutput(function, outputs), labels=toy.LABELS[: max(outputs, 2)])
    assert b"conceptserve.graph" in weights.serialize_weights(plan.stored_module)
    pixels = create_probe_pixels(plan.spec.preprocessing, 2)
    expected = toy.Planted(outputs)(torch.tensor(pixels).permute(0, 3, 1, 2) / 255).detach()
    engine = open_cpu_engine(
        plan.stored_module, plan.spec, engine="openvino" if "squeeze" in output_format else "torch"
    ).engine
    for count in (1, 2):
        logits = engine.run(pixels[:count]).logits
        np.testing.assert_allclose(logits[:, -outputs:], expected[:count], atol=0.001)


def test_plan_stores_graph_with_no_grad_backbone_and_infinite_constant(create_plan):
    class Frozen(toy.Planted):
        def forward(self, images):
            with torch.no_grad():
                grid = self.features(images)
            return self.head(grid.mean((2, 3))).clamp(max=float("inf"))

    plan = create_plan(Frozen(), labels=toy.LABELS)
    assert plan.spec.split.linear_head == "head"
    assert b"conceptserve.graph" in weights.serialize_weights(plan.stored_module)


def test_plan_reports_model_that_fails_on_batch_of_one(create_plan):
    with pytest.raises(ModelError, match=r"fails on one(.|\n)*flatten"):
        create_plan(
            CustomOutput(lambda features, logits: logits.squeeze().softmax(1)), labels=toy.LABELS
        )


def test_plan_requires_scores_option_for_ambiguous_outputs(create_plan):
    with pytest.raises(ModelError, match=r"sex \(2,\), species \(2,\).*--scores"):
        create_plan(project.TwoHeads())


class Branching(toy.Planted):
    """Invert dark images. The probe and dataset images do not take that branch."""

    def forward(self, images):
        return super().forward(1 - images if images.mean() < 0.2 else images)


def test_data_dependent_branch_is_not_stored_as_graph(create_plan):
    plan = create_plan(
        Branching(), labels=toy.LABELS, engine="auto", progress=(progress := RecordingProgress())
    )
    assert "branches on the values of its input. Later commands will need" in "".join(progress.all)
    assert b"conceptserve.graph" not in weights.serialize_weights(plan.stored_module)
    dark = np.full((4, 64, 64, 3), (60, 0, 0), np.uint8)
    expected = Branching()(torch.tensor(dark).permute(0, 3, 1, 2) / 255).detach()
    logits = plan.runner.context.inference.engine.run(dark).logits
    np.testing.assert_allclose(logits, expected, atol=0.001)


def test_check_engine_rejects_engine_that_differs_only_on_real_images(create_plan):
    class Patched(toy.Planted):
        """Double the logits of images with a saturated pixel. The probe images have none."""

        def forward(self, images):
            return super().forward(images) * (1 + (images.amax((1, 2, 3)) > 0.98))[:, None]

    plan = create_plan(toy.Planted(), labels=toy.LABELS)
    inference = open_cpu_engine(Patched().eval(), plan.spec, engine="openvino")
    with pytest.raises(ModelError, match="openvino engine changes the logits"):
        check_engine(inference, plan.loaded_model.module, plan.spec, plan.inputs)


def test_bake_does_not_store_graph_that_differs_for_single_image(create_plan):
    class SingleImageGradient(toy.Planted):
        def forward(self, images):
            logits = super().forward(images)
            return 2 * logits - logits.detach() if logits.shape[0] == 1 else logits

    plan = create_plan(SingleImageGradient(), labels=toy.LABELS)
    assert b"conceptserve.graph" not in weights.serialize_weights(plan.stored_module)


@pytest.mark.parametrize("op", ["aten.from_file", "aten.relu.__call__", "method.numpy", "os.mkdir"])
def test_graph_model_rejects_non_arithmetic_operations(op):
    graph = Graph(nodes=[GraphNode(name="out", op=op, args=["file"])], outputs={"scores": "out"})
    with pytest.raises(ModelError, match="is not supported"):
        loading.build_graph_model(graph.model_dump_json(), {})


@pytest.mark.parametrize("name", ["test_vit", "test_convnext"])
@pytest.mark.slow
def test_onnx_converter_fuses_decomposed_layer_norms(name, tmp_path, monkeypatch):
    def compute_layer_norm(values, shape, weight, bias, eps):
        """Decompose LayerNorm into the operators that opsets below 17 use."""
        centered = values - values.mean(-1, keepdim=True)
        return centered / (centered.pow(2).mean(-1, keepdim=True) + eps).sqrt() * weight + bias

    torch.manual_seed(0)
    model = timm.create_model(name, **{"img_size": 64} if "vit" in name else {}).eval()
    with monkeypatch.context() as patch:
        patch.setattr(torch.nn.functional, "layer_norm", compute_layer_norm)
        file = project.export_onnx(model, tmp_path / "old.onnx")
    assert b"LayerNormalization" not in file.read_bytes()
    converted, images = OnnxFile(file).convert((64, 64, 3)), torch.randn(3, 3, 64, 64)
    torch.testing.assert_close(converted(images), model(images), atol=1e-4, rtol=0)
    norm_counts = [
        sum(isinstance(submodule, torch.nn.LayerNorm) for submodule in module.modules())
        for module in (converted, model)
    ]
    assert norm_counts[0] == norm_counts[1] > 0
    # Before opset 18, a reduction has its axes as an attribute.
    graph = onnx.load(file).graph
    constants = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type == "ReduceMean":
            node.attribute.append(onnx.helper.make_attribute("axes", constants[node.input.pop()]))
    assert [node.op_type for node in fuse_layer_norms(graph)].count(
        "LayerNormalization"
    ) == norm_counts[1]


def test_onnx_converter_names_unsupported_operator(tmp_path):
    model = CustomOutput(lambda features, logits: logits.cumsum(1))
    with pytest.raises(ModelError, match=r"operator CumSum .* pooling and dense layers"):
        OnnxFile(project.export_onnx(model, tmp_path / "odd.onnx")).convert((64, 64, 3))


@pytest.mark.figures
@pytest.mark.parametrize("batch", [None, 1])
@pytest.mark.parametrize(
    "name", ["resnet18", "tf_efficientnet_b0", "mobilenetv3_small_050", "test_convnext", "test_vit"]
)
def test_architectures_convert_from_onnx_and_from_module(name, batch, create_plan, tmp_path):
    size = {"img_size": 64} if "vit" in name else {}
    model = timm.create_model(name, num_classes=3, exportable=True, **size).eval()
    file = project.export_onnx(model, tmp_path / "model.onnx", batch)
    plan = create_plan(file if batch else nn.Sequential(model), labels=toy.LABELS, engine="auto")
    assert b"conceptserve.graph" in weights.serialize_weights(plan.stored_module)
    pixels = create_probe_pixels(plan.spec.preprocessing, 4)
    images = torch.tensor(pixels).permute(0, 3, 1, 2) / 255
    expected = model(images).detach()
    torch.testing.assert_close(
        OnnxFile(file).convert((64, 64, 3))(images), expected, atol=1e-3, rtol=0
    )
    logits = (
        open_cpu_engine(plan.stored_module, plan.spec, engine="openvino").engine.run(pixels).logits
    )
    np.testing.assert_allclose(logits, expected, atol=0.001)


def save_torchscript_archive(model, path):
    """Write the entries by which a TorchScript archive differs from a checkpoint."""
    with zipfile.ZipFile(path, "w") as archive:
        for name in ("data.pkl", "constants.pkl", "code/__torch__.py", "version"):
            archive.writestr(f"model/{name}", b"")


@pytest.mark.parametrize(
    ("save", "message"),
    [
        (save_torchscript_archive, r"TorchScript(.|\n)*model.state_dict"),
        (torch.save, r"whole pickled model(.|\n)*weights_only=False\)\n.*state_dict"),
        (lambda model, file: torch.save({"model": model}, file), "whole pickled model"),
        (project.export_onnx, "is an ONNX model"),
        (
            lambda model, file: torch.export.save(
                torch.export.export(model, (torch.ones(1, 3, 4, 4),)), file
            ),
            r"torch.export program(.|\n)*export.load",
        ),
    ],
    ids=["torchscript", "pickled", "nested", "onnx", "pt2"],
)
@pytest.mark.filterwarnings("ignore")
def test_read_checkpoint_identifies_non_checkpoint_formats(save, message, tmp_path):
    save(nn.Sequential(nn.Conv2d(3, 2, 1)), file := tmp_path / "model.pt2")
    with pytest.raises(ModelError, match=message):
        weights.read_checkpoint(file)


def test_read_checkpoint_skips_custom_objects_without_executing(tmp_path):
    class Payload:
        def __reduce__(self):
            return shutil.copy, (__file__, str(tmp_path / "sprung"))

    torch.save({"net": toy.Planted().state_dict(), "hook": Payload()}, tmp_path / "odd.pt")
    assert weights.read_checkpoint(tmp_path / "odd.pt").key == "net"
    assert not (tmp_path / "sprung").exists()


def test_load_model_rejects_ambiguous_weights(tmp_path):
    model, other = (timm.create_model("test_resnet", num_classes=2) for _ in range(2))
    state, file = project.prefix_state_dict("model.", model), tmp_path / "last.ckpt"
    for contents, message, key in [
        (
            {"state_dict": project.prefix_state_dict("ema.", other) | state},
            "more than once.*ema, model",
            "model",
        ),
        ({"state_dict": state | {"temperature": torch.ones(1)}}, "has temperature", "model"),
        ({"student": other.state_dict(), "teacher": state}, "student, teacher", "teacher"),
    ]:
        torch.save(contents, file)
        with pytest.raises(ModelError, match=message):
            loading.load_model("test_resnet", file)
        assert weights.compute_weights_digest(
            loading.load_model("test_resnet", file, weights_key=key).module
        ) == weights.compute_weights_digest(model)
    model.fc = nn.Sequential(nn.Linear(96, 8), nn.GELU(), nn.Dropout(), nn.Linear(8, 2))
    torch.save(model.state_dict(), file)
    with pytest.raises(ModelError, match=r"--head linear,\?,\?,linear"):
        loading.load_model("test_resnet", file)
    with pytest.raises(ModelError, match="linear at 0, linear at 3"):
        loading.load_model("test_resnet", file, head=["linear", "gelu", "linear"])


def test_plan_uses_directory_names_only_if_predictions_confirm_order(create_plan):
    assert list(create_plan(project.Net()).spec.labels) == project.LABELS
    with pytest.raises(ModelError, match=r"do not confirm.*'cold' as class 1.*--labels"):
        create_plan(toy.Planted(2), allow_low_accuracy=True)


def test_plan_reports_first_label_parsed_as_header(create_plan, tmp_path):
    (tmp_path / "labels.txt").write_text("label\nwarm\ncold")
    with pytest.raises(ModelError, match=r"3 outputs, but 2 labels.*'label', was read as a header"):
        create_plan(toy.Planted(), labels=tmp_path / "labels.txt")
    (tmp_path / "labels.txt").write_text("name\nlabel\nwarm\ncold")
    assert create_plan(toy.Planted(), labels=tmp_path / "labels.txt").spec.labels[0] == "label"


def test_plan_accepts_python_datasets(create_plan, toy_data):
    def get_pixel_sums(plan):
        classes = plan.inputs.classes.items()
        return {
            k: [np.array(Image.open(e.image)).sum() for e in examples] for k, examples in classes
        }

    dataset = ImageFolder(toy_data / "classes", project.transform)
    expected = get_pixel_sums(create_plan(toy.Planted(), labels=toy.LABELS))
    # `ImageFolder` assigns cold=0 and warm=1; the model's order is the reverse.
    assert (
        get_pixel_sums(create_plan(toy.Planted(), labels=toy.LABELS, classes=dataset)) == expected
    )
    assert dataset.transform is project.transform
    subset_plan = create_plan(toy.Planted(), labels=toy.LABELS, classes=Subset(dataset, [1, 9]))
    assert get_pixel_sums(subset_plan) == {1: expected[1][1:2], 0: expected[0][1:2]}
    pairs = [(Image.open(file), 1 - label) for file, label in dataset.samples]
    assert get_pixel_sums(create_plan(toy.Planted(), labels=toy.LABELS, classes=pairs)) == expected
    with pytest.raises(DataError, match="may be normalised"):
        create_plan(toy.Planted(), classes=[dataset[0]])
