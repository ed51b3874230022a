"""torchvision's classifiers.

torchvision builds some of them differently when their weights are named: Inception v3 and
GoogLeNet rescale their input and may have auxiliary heads, and a ViT takes its weights' image size.
"""

import math
from collections.abc import Sequence

import torchvision
from torch import nn

from conceptserve.models.loaders.base import ModelLoader
from conceptserve.models.loaders.weights import StateDict
from conceptserve.models.spec import Architecture
from conceptserve.models.transforms import Transform

_AUXILIARY_HEADS = {
    "inception_v3": {"AuxLogits": "fc"},
    "googlenet": {"aux1": "fc2", "aux2": "fc2"},
}
"""The heads that only training uses, each with the name of its last layer."""


class TorchvisionLoader(ModelLoader):
    """Accepts NAME and NAME.WEIGHTS, as in resnet50.IMAGENET1K_V1."""

    library = "torchvision"

    def names(self) -> Sequence[str]:
        return list(torchvision.models.list_models(torchvision.models))

    def find(self, name: str) -> Architecture | None:
        model, _, tag = name.partition(".")
        if model not in self.names():
            return None
        published = torchvision.models.get_model_weights(model).__members__
        if (weights := published.get(tag.upper() or "DEFAULT")) is None:
            return None
        return Architecture(
            library=self.library,
            name=f"{model}.{weights.name}",
            transform_input=model in _AUXILIARY_HEADS,
        )

    def build(self, architecture: Architecture, state: StateDict) -> nn.Module:
        model = architecture.name.partition(".")[0]
        arguments = {"num_classes": architecture.outputs} if architecture.outputs else {}
        if model in _AUXILIARY_HEADS:
            # Without `outputs` the weights are the published ones, which always rescale.
            rescale = architecture.transform_input or not architecture.outputs
            arguments |= {"transform_input": rescale, "init_weights": False}
        if "encoder.pos_embedding" in state:
            grid_size = math.isqrt(state["encoder.pos_embedding"].shape[1] - 1)
            arguments["image_size"] = grid_size * state["conv_proj.weight"].shape[-1]
        module: nn.Module = torchvision.models.get_model(model, **arguments)
        for head, layer in _AUXILIARY_HEADS.get(model, {}).items():
            # Fine-tuning may drop these heads, or leave them with ImageNet's classes.
            if (weight := state.get(f"{head}.{layer}.weight")) is None:
                setattr(module, head, None)
            else:
                module.set_submodule(f"{head}.{layer}", nn.Linear(weight.shape[1], len(weight)))
        return module

    def download(self, architecture: Architecture) -> tuple[nn.Module, Architecture]:
        # The name of each weights file holds its hash, so the tag alone pins it.
        model, _, tag = architecture.name.partition(".")
        return torchvision.models.get_model(model, weights=tag.upper() or "DEFAULT"), architecture

    def get_pretrained_transform(self, architecture: Architecture, module: nn.Module) -> Transform:
        model, _, tag = architecture.name.partition(".")
        weights = torchvision.models.get_model_weights(model)[tag.upper() or "DEFAULT"]
        transform: Transform = weights.transforms()
        return transform
