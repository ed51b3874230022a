"""timm's models, with their weights from the Hugging Face hub."""

import math
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import timm
from huggingface_hub import try_to_load_from_cache
from torch import nn

from conceptserve.models.loaders.base import ModelLoader
from conceptserve.models.loaders.saved_config import create_timm_transform
from conceptserve.models.loaders.weights import StateDict
from conceptserve.models.spec import Architecture
from conceptserve.models.transforms import Transform


class TimmLoader(ModelLoader):
    """Accepts NAME, NAME.TAG and NAME.TAG@REVISION."""

    library = "timm"

    def names(self) -> Sequence[str]:
        return [*timm.list_models(), *timm.list_pretrained()]

    def find(self, name: str) -> Architecture | None:
        name, _, revision = name.partition("@")
        if name not in self.names():
            return None
        # timm changes its default tags from one release to the next.
        config = timm.models.get_pretrained_cfg(name)
        if "." not in name and config and config.tag:
            name = f"{name}.{config.tag}"
        return Architecture(library=self.library, name=name, revision=revision or None)

    def build(self, architecture: Architecture, state: StateDict) -> nn.Module:
        create = partial(
            timm.create_model,
            architecture.name,
            in_chans=architecture.channels,
            num_classes=architecture.outputs,
            **architecture.arguments,
        )
        module: nn.Module = create()
        default, tuned = (weights.get("pos_embed") for weights in (module.state_dict(), state))
        if default is not None and tuned is not None and default.shape != tuned.shape:
            # A ViT that was fine-tuned at another size has another number of positions.
            patch_embed = vars(module.get_submodule("patch_embed"))
            side = math.isqrt(patch_embed["num_patches"] + tuned.shape[1] - default.shape[1])
            module = create(img_size=side * patch_embed["patch_size"][0])
        return module

    def download(self, architecture: Architecture) -> tuple[nn.Module, Architecture]:
        config = timm.models.get_pretrained_cfg(architecture.name)
        repository, revision = config and config.hf_hub_id, architecture.revision
        pinned = {"hf_hub_id": f"{repository}@{revision}"} if repository and revision else None
        module = timm.create_model(architecture.name, True, pretrained_cfg_overlay=pinned)
        for filename in ("model.safetensors", config.hf_hub_filename or "pytorch_model.bin"):
            path = repository and try_to_load_from_cache(repository, filename, revision=revision)
            if isinstance(path, str):  # The cache keeps it as snapshots/COMMIT/FILE.
                commit = Path(path).parents[filename.count("/")].name
                return module, architecture.model_copy(update={"revision": commit})
        return module, architecture

    def get_pretrained_transform(self, architecture: Architecture, module: nn.Module) -> Transform:
        return create_timm_transform(module)

    def detect_architecture(self, module: nn.Module) -> Architecture | None:
        with suppress(AttributeError, KeyError):
            config = vars(module)["pretrained_cfg"]
            name = config["architecture"]
            return self.find(f"{name}.{config.get('tag')}") or self.find(name)
        return None
