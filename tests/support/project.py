"""A sample user project: the code and files that the table in docs/models.md refers to."""

import warnings
from argparse import Namespace
from pathlib import Path

import numpy as np
import timm
import torch
import torchvision
from timm.models import generate_default_cfgs, register_model
from timm.models.vision_transformer import _create_vision_transformer
from torch import nn
from torchvision import transforms

import toy

LABELS = ["cold", "warm"]
transform = transforms.Compose(
    [
        transforms.Resize(72),
        transforms.CenterCrop(64),
        transforms.ToTensor(),
        transforms.Normalize(0.4, 0.3),
    ]
)
default_cfgs = generate_default_cfgs(
    {
        "tiny_backbone.dino": {
            "url": "unused",
            "num_classes": 0,
            "input_size": (3, 96, 96),
            "fixed_input_size": True,
        }
    }
)


@register_model
def tiny_backbone(pretrained=False, **settings):
    sizes = {"patch_size": 16, "embed_dim": 16, "depth": 2, "num_heads": 2}
    return _create_vision_transformer("tiny_backbone", pretrained, **sizes | settings)


class Net(toy.Planted):
    """Classifies blue images as "cold", and red or green images as "warm"."""

    def __init__(self):
        super().__init__(2)
        self.head.weight.data = self.head.weight.data.flip(0)
        self.register_buffer("scale", torch.tensor(0.5), persistent=False)

    def forward(self, images):
        return super().forward(images * self.scale)


class TwoHeads(Net):
    def forward(self, images):
        scores = super().forward(images)
        return {"sex": scores * -3, "species": scores}


def perturb_weights(model):
    """Add noise to all parameters, because zero-initialized ones would mask loading errors."""
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.05 * torch.randn_like(weight)
    return model.eval()


def export_onnx(model, path, batch=None, channels_last=False, side=64):
    class ChannelsLast(nn.Sequential):
        def forward(self, images):
            return super().forward(images.permute(0, 3, 1, 2))

    example = torch.zeros(batch or 2, *((side, side, 3) if channels_last else (3, side, side)))
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            (ChannelsLast(model) if channels_last else model).eval(),
            (example,),
            path,
            input_names=["images"],
            dynamic_shapes=None if batch else ({0: "batch"},),
            external_data=False,
            verbose=False,
        )
    return path


def save_transformers(architecture, directory):
    """Save a tiny model of `architecture`, and return a function from an image to its logits."""
    import transformers as hf

    label_config = {"id2label": dict(enumerate(LABELS))}
    if architecture == "resnet":
        config = hf.ResNetConfig(
            embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], **label_config
        )
        processor = hf.ConvNextImageProcessor(size={"shortest_edge": 64})
    else:
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
        config = hf.ViTConfig(image_size=64, num_hidden_layers=2, **sizes, **label_config)
        processor = hf.ViTImageProcessor(size={"height": 64, "width": 64})
    perturb_weights(hf.AutoModelForImageClassification.from_config(config)).save_pretrained(
        directory
    )
    processor.save_pretrained(directory)
    return load_transformers_predictor(directory)


def load_transformers_predictor(location):
    import transformers as hf

    model = hf.AutoModelForImageClassification.from_pretrained(location)
    processor = hf.AutoImageProcessor.from_pretrained(location)
    return lambda image: model(**processor(image, return_tensors="pt")).logits


def create_timm_predictor(model, **config):
    timm_transform = timm.data.create_transform(
        **timm.data.resolve_data_config(config, model=model)
    )
    return lambda image: model.eval()(timm_transform(image)[None])


def create_hub_snapshot(cache, repository):
    directory = cache / f"models--{repository.replace('/', '--')}"
    (directory / "refs").mkdir(parents=True)
    (directory / "refs/main").write_text("0" * 40)
    (snapshot := directory / "snapshots" / ("0" * 40)).mkdir(parents=True)
    return snapshot


def prefix_state_dict(prefix, model):
    return {f"{prefix}{name}": value for name, value in model.state_dict().items()}


def prepare(flags, cache):
    """Write a table row's files to the working directory, and return the reference predictor.

    Args:
        flags: The row's flags, by name.
        cache: The hub cache directory to fill with tiny models, or None to use the real models.
    """
    torch.manual_seed(0)
    name, weights_file = flags["--model"], flags.get("--weights")
    if name == "saved_model":
        return save_transformers("vit", Path(name))
    if name.startswith(("microsoft/", "google/")):
        architecture = "vit" if "vit" in name else "resnet"
        return (
            save_transformers(architecture, create_hub_snapshot(cache, name))
            if cache
            else load_transformers_predictor(name)
        )
    if name.startswith("hf-hub:") and cache:
        model = perturb_weights(timm.create_model("test_resnet", num_classes=2))
        directory = create_hub_snapshot(cache, name.removeprefix("hf-hub:"))
        timm.models._hub.save_for_hf(
            model, directory, {"label_names": LABELS}, safe_serialization=True
        )
        return create_timm_predictor(model)
    if name.startswith("hf-hub:") or name.endswith("in1k"):
        return create_timm_predictor(timm.create_model(name, pretrained=True))
    if name.startswith("project:"):
        model = Net()
    elif name.startswith("torchvision/"):
        model = torchvision.models.resnet18()
        model.fc = nn.Sequential(nn.Dropout(), nn.Linear(512, 2))
    elif name.endswith(".dino"):
        model = perturb_weights(timm.create_model(name, num_classes=2, img_size=64))
    else:
        model = perturb_weights(
            timm.create_model("test_resnet" if name.endswith(".onnx") else name, num_classes=2)
        )
    if name.endswith(".onnx"):
        is_keras = name == "keras.onnx"
        output_layers = [nn.Softmax(1)] if is_keras else []
        export_onnx(nn.Sequential(model, *output_layers), name, 1 if is_keras else None, is_keras)
    checkpoint = {"model": model.state_dict(), "classes": LABELS, "best": np.float64(0.9)}
    if weights_file == "net.pt":
        model.head.bias.data += 1
    if weights_file == "mlp.pt":
        model.fc = nn.Sequential(nn.Linear(model.fc.in_features, 8), nn.ReLU(), nn.Linear(8, 2))
        checkpoint["model"] = model.state_dict()
    elif weights_file == "best.pt":
        checkpoint = model.state_dict()
        Path("labels.txt").write_text("\n".join(LABELS))
    elif weights_file == "swa.pt":
        checkpoint["model"] = torch.optim.swa_utils.AveragedModel(model).state_dict()
    elif weights_file == "last.ckpt":
        state = prefix_state_dict("model.backbone._orig_mod.", model) | {
            "criterion.weight": torch.ones(2)
        }
        settings = {"class_names": LABELS, "root": Path("data")}
        checkpoint = {"state_dict": state, "hyper_parameters": settings, "epoch": 3}
    elif weights_file == "model_best.pth.tar":
        config = {"input_size": (3, 64, 64), "mean": (0.4,) * 3, "std": (0.3,) * 3}
        config |= {"interpolation": "bilinear", "crop_pct": 0.9}
        non_ema_state = timm.create_model(name, num_classes=2).state_dict()
        states = {
            "state_dict": non_ema_state,
            "state_dict_ema": prefix_state_dict("module.", model),
        }
        torch.save({**states, "args": Namespace(**config), "metric": np.float32(71)}, weights_file)
        return create_timm_predictor(model, **config)
    if weights_file:
        torch.save(checkpoint, weights_file)
    return lambda image: model.eval()(transform(image)[None])
