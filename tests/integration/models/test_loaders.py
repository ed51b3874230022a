"""Each loader builds the same model as its library, and the bundle pins the architecture."""

import ast
import inspect
import re
from pathlib import Path

import pytest
import torch
import torchvision

import toy
from conceptserve import Explainer
from conceptserve.models import loading
from conceptserve.models.loaders import weights
from conceptserve.models.loaders.base import ModelLoader
from conceptserve.models.spec import Architecture


def test_torchvision_weight_dependent_arguments_are_known():
    """If torchvision adds such an argument, the torchvision loader must handle it."""
    arguments = set()
    for file in Path(inspect.getfile(torchvision.models)).parent.glob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.If) and re.match(r"weights\b", ast.unparse(node.test)):
                names = re.findall(r"kwargs(?:, |\[)'(\w+)'", ast.unparse(node))
                arguments |= {(file.stem, name) for name in names}
    assert {
        argument for argument in arguments if argument[1] not in ("num_classes", "init_weights")
    } == {
        ("inception", "transform_input"),
        ("inception", "aux_logits"),
        ("googlenet", "transform_input"),
        ("googlenet", "aux_logits"),
        ("vision_transformer", "image_size"),
        ("maxvit", "input_size"),
    }
    # MaxViT's weights all have the constructor's default size.
    assert {variant.meta["min_size"] for variant in torchvision.models.MaxVit_T_Weights} == {
        (224, 224)
    }


@pytest.fixture
def mock_download(monkeypatch):
    """Mock torchvision's weight download, which needs a network. The constructors are real."""

    def register_weights(name, **arguments):
        state = torchvision.models.get_model(name, **arguments).state_dict()

        def download(self, **options):
            print("Downloading")
            return state

        monkeypatch.setattr(torchvision.models.WeightsEnum, "get_state_dict", download)

    return register_weights


def assert_same_logits(model, reference, size):
    images = torch.randn(1, 3, size, size, generator=torch.manual_seed(0))
    with torch.no_grad():
        torch.testing.assert_close(model(images), reference.eval()(images), atol=0, rtol=1e-5)


def restore_embedded_model(loaded, directory):
    """Serialize and restore `loaded` as a bundle or an exported archive does."""
    (file := directory / "weights.safetensors").write_bytes(
        weights.serialize_weights(loaded.module)
    )
    stored = Architecture.model_validate_json(loaded.architecture.model_dump_json())
    module = loading.rebuild_model(stored, weights.read_checkpoint(file).state)
    assert weights.compute_weights_digest(module) == weights.compute_weights_digest(loaded.module)
    return module


@pytest.mark.parametrize("name", ["inception_v3", "googlenet"])
@pytest.mark.slow
def test_load_model_preserves_transform_input(mock_download, tmp_path, capsys, name):
    mock_download(name, init_weights=False)
    pretrained = loading.load_model(f"torchvision/{name}")
    assert capsys.readouterr().out == ""
    reference = torchvision.models.get_model(name, weights="DEFAULT")
    assert (
        restore_embedded_model(pretrained, tmp_path).transform_input
        is reference.transform_input
        is True
    )

    reference.fc = torch.nn.Linear(reference.fc.in_features, 4)
    torch.save(reference.state_dict(), tmp_path / "tuned.pt")
    tuned = loading.load_model(f"torchvision/{name}", tmp_path / "tuned.pt")
    for restored in (tuned.module, restore_embedded_model(tuned, tmp_path)):
        assert restored.transform_input
        assert_same_logits(restored, reference, 80)


def test_load_model_keeps_auxiliary_heads_of_untrained_googlenet(tmp_path):
    reference = torchvision.models.googlenet(num_classes=4, init_weights=False)
    torch.save(reference.state_dict(), tmp_path / "own.pt")
    loaded = loading.load_model("torchvision/googlenet", tmp_path / "own.pt", transform_input=False)
    restored = restore_embedded_model(loaded, tmp_path)
    assert not restored.transform_input
    assert_same_logits(restored, reference, 64)


def test_load_model_uses_image_size_of_vit_weights(tmp_path, monkeypatch):
    vits = torchvision.models.vision_transformer
    build_vit = vits._vision_transformer
    small_config = {"num_layers": 1, "num_heads": 2, "hidden_dim": 16, "mlp_dim": 16}
    monkeypatch.setattr(
        vits, "_vision_transformer", lambda **kwargs: build_vit(**kwargs | small_config)
    )
    reference = torchvision.models.vit_b_16(image_size=384, num_classes=4)
    torch.nn.init.normal_(reference.heads.head.weight)
    torch.save({f"module.{k}": v for k, v in reference.state_dict().items()}, tmp_path / "swag.pt")
    loaded = loading.load_model("torchvision/vit_b_16.IMAGENET1K_SWAG_E2E_V1", tmp_path / "swag.pt")
    assert_same_logits(restore_embedded_model(loaded, tmp_path), reference, 384)


def test_load_model_pins_default_tag_and_hub_revision(monkeypatch):
    assert loading.find_architecture("resnet18").name == "resnet18.a1_in1k"
    assert loading.find_architecture("torchvision/resnet50").name == "resnet50.IMAGENET1K_V2"
    first = loading.load_model("resnet18.tv_in1k").architecture
    assert re.fullmatch("[0-9a-f]{40}", first.revision)

    from timm.models import _hub

    requested_revisions, download = [], _hub.hf_hub_download
    monkeypatch.setattr(
        _hub,
        "hf_hub_download",
        lambda **kwargs: requested_revisions.append(kwargs["revision"]) or download(**kwargs),
    )
    assert loading.load_model(first.reference).architecture == first
    assert requested_revisions == [first.revision]


class ToyLoader(ModelLoader):
    library = "toy"

    def names(self):
        return ["planted"]

    def find(self, name):
        return Architecture(library="toy", name=name) if name in self.names() else None

    def build(self, architecture, state):
        module = toy.Planted()
        module.head = torch.nn.Linear(8, architecture.outputs or 3)
        return module


def test_bake_uses_newly_registered_loader(bake_toy, tmp_path, monkeypatch):
    monkeypatch.setattr(loading, "LOADERS", [*loading.LOADERS, ToyLoader()])
    torch.save(toy.Planted().state_dict(), tmp_path / "toy.pt")
    bundle = bake_toy("toy/planted", weights=tmp_path / "toy.pt")
    assert Explainer.load(bundle.path, engine="torch").spec.architecture.library == "toy"
