"""The task and the constructor arguments that are saved with a model's weights."""

import json
from argparse import Namespace
from pathlib import Path

import pytest
import timm
import torch
import transformers
from pydantic import ValidationError
from torch import nn

import project
import toy
from conceptserve.core.errors import ModelError
from conceptserve.images.preprocessing.config import Preprocessing
from conceptserve.models import loading
from conceptserve.models.auto_loader import CUSTOM_ARCHITECTURE, open_model
from conceptserve.models.introspection import infer_model_spec
from conceptserve.models.loaders import weights
from conceptserve.models.loaders.saved_config import create_stored_config
from conceptserve.models.settings import ModelSettings
from conceptserve.models.spec import Architecture

IMAGES = torch.randn(2, 3, 64, 64, generator=torch.Generator().manual_seed(0))


def describe_model(source, path=None, **settings):
    settings = ModelSettings(**settings)
    return infer_model_spec(
        open_model(source, path, settings), settings, None, Preprocessing(size=64)
    )


def save_timm_checkpoint(path, name, model_args=None, **flags):
    """Write what timm's train.py writes, and return the model."""
    model = project.perturb_weights(
        timm.create_model(name, num_classes=3, **model_args or {})
    ).eval()
    args = Namespace(**{"model": name, "gp": None, "bn_eps": None, "model_kwargs": {}} | flags)
    torch.save({"state_dict": model.state_dict(), "args": args}, path)
    return model


def create_hf_model(labels, problem_type):
    config = transformers.ResNetConfig(
        embedding_size=4,
        hidden_sizes=[8],
        depths=[1],
        id2label=dict(enumerate(labels)),
        problem_type=problem_type,
    )
    return transformers.ResNetForImageClassification(config)


@pytest.mark.parametrize(
    ("problem_type", "labels", "expected_output", "expected_labels"),
    [
        ("regression", ["age"], "regression", ("age",)),
        ("regression", ["LABEL_0"], "regression", ("value",)),
        ("regression", ["x", "y"], "regression", ("x", "y")),
        ("multi_label_classification", ["a", "b"], "sigmoid", ("a", "b")),
        ("single_label_classification", ["a", "b"], "softmax", ("a", "b")),
        (None, ["LABEL_0"], "sigmoid", ("negative", "positive")),
    ],
)
def test_infer_model_spec_reads_problem_type(
    tmp_path, problem_type, labels, expected_output, expected_labels
):
    model = create_hf_model(labels, problem_type)
    model.save_pretrained(tmp_path)
    spec = describe_model(CUSTOM_ARCHITECTURE, tmp_path)
    assert (spec.output, spec.labels) == (expected_output, expected_labels)
    assert spec.split.mirrored == (problem_type is None)
    assert describe_model(model).output == expected_output


def test_infer_model_spec_prefers_output_setting_to_problem_type():
    model = create_hf_model(["a", "b"], "multi_label_classification")
    assert describe_model(model, output="softmax").output == "softmax"


def test_infer_model_spec_reads_timm_task(tmp_path):
    save_timm_checkpoint(tmp_path / "last.pth.tar", "test_resnet", task="multilabel")
    assert describe_model("test_resnet", tmp_path / "last.pth.tar").output == "sigmoid"


@pytest.mark.parametrize(
    ("name", "model_args", "flags"),
    [
        ("test_resnet", {"global_pool": "max"}, {"gp": "max"}),
        ("test_efficientnet", {"bn_eps": 0.1}, {"bn_eps": 0.1}),
        ("test_resnet", {"act_layer": "silu"}, {"model_kwargs": {"act_layer": "silu"}}),
        ("test_vit", {"img_size": [32, 64]}, {"input_size": [3, 32, 64]}),
    ],
)
def test_load_applies_timm_training_arguments(tmp_path, name, model_args, flags):
    model = save_timm_checkpoint(tmp_path / "last.pth.tar", name, model_args, **flags)
    loaded = loading.load_model(name, tmp_path / "last.pth.tar")
    assert loaded.architecture.arguments == model_args
    stored = Architecture.model_validate_json(loaded.architecture.model_dump_json())
    images = IMAGES[:, :, :32]
    torch.testing.assert_close(
        loading.rebuild_model(stored, model.state_dict())(images), model(images)
    )


def test_load_applies_model_args_from_adjacent_config(tmp_path):
    model = project.perturb_weights(
        timm.create_model("test_resnet", num_classes=3, act_layer="silu")
    ).eval()
    timm.models._hub.save_for_hf(model, tmp_path, safe_serialization=True)
    loaded = loading.load_model("test_resnet", tmp_path / "model.safetensors")
    torch.testing.assert_close(loaded.module(IMAGES), model(IMAGES))
    (tmp_path / "config.json").write_text("{")
    with pytest.raises(ModelError, match=r"config\.json describes model\.safetensors, but is not"):
        loading.load_model("test_resnet", tmp_path / "model.safetensors")


def test_open_model_inherits_config_from_earlier_bundle(tmp_path):
    path, earlier = tmp_path / "last.pth.tar", tmp_path / "weights.safetensors"
    flags = {"model_kwargs": {"act_layer": "silu"}, "task": "multilabel"}
    model = save_timm_checkpoint(path, "test_resnet", {"act_layer": "silu"}, **flags)
    loaded = loading.load_model("test_resnet", path)
    weights.attach_config(loaded.module, create_stored_config(loaded.architecture, loaded.output))
    earlier.write_bytes(weights.serialize_weights(loaded.module))
    torch.save(model.state_dict(), tmp_path / "retrained.pt")
    for file in (earlier, tmp_path / "retrained.pt"):
        reopened = open_model("test_resnet", file, ModelSettings(), earlier)
        assert reopened.output == "sigmoid"
        torch.testing.assert_close(reopened.module(IMAGES), model(IMAGES))
    save_timm_checkpoint(path, "test_resnet")
    reopened = open_model("test_resnet", path, ModelSettings(), earlier)
    assert (reopened.architecture.arguments, reopened.output) == ({}, None)


def test_load_rejects_weights_of_another_architecture(tmp_path):
    save_timm_checkpoint(tmp_path / "last.pth.tar", "test_efficientnet", model="tf_efficientnet_b0")
    with pytest.raises(ModelError, match="saved from tf_efficientnet_b0, not efficientnet_b0"):
        loading.load_model("efficientnet_b0", tmp_path / "last.pth.tar")


@pytest.mark.parametrize("layer", [nn.SiLU, Path("weights"), "torch.nn.SiLU"])
def test_load_rejects_callable_argument(tmp_path, layer):
    path = tmp_path / "last.pth.tar"
    save_timm_checkpoint(path, "test_resnet", model_kwargs={"act_layer": layer})
    with pytest.raises(ModelError, match=r"argument act_layer is .*MODULE:FACTORY"):
        loading.load_model("test_resnet", path)


@pytest.mark.parametrize(
    "arguments",
    [
        {"checkpoint_path": "weights"},
        {"pretrained": True},
        {"pretrained_cfg_overlay": {"num_classes": 1}},
        {"block_args": {"file": "weights"}},
        {"act_layer": "package:function"},
        {"act_layer": ["../weights"]},
    ],
    ids=json.dumps,
)
def test_architecture_rejects_arguments_that_load_anything(arguments):
    assert Architecture(library="timm", name="resnet18", arguments={"drop_path_rate": 0.1})
    with pytest.raises(ValidationError, match="constructor argument"):
        Architecture(library="timm", name="resnet18", arguments=arguments)


@pytest.mark.parametrize(
    "source", ["toy:Planted", toy.Planted(), "owner/model", "resnet18", CUSTOM_ARCHITECTURE]
)
def test_open_model_rejects_head_that_cannot_apply(source, tmp_path):
    with pytest.raises(ModelError, match="--head linear,relu,linear applies only to"):
        open_model(
            source,
            tmp_path if source == CUSTOM_ARCHITECTURE else None,
            ModelSettings(head=["linear", "relu", "linear"]),
        )
