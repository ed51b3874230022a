"""The loader interface, its result type, and the context in which models are built."""

import re
import sys
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from typing import Protocol, Self

import torch
from huggingface_hub import constants as hub_constants
from torch import nn

from conceptserve.core.threads import SharedSetting
from conceptserve.models.loaders.weights import Checkpoint, StateDict
from conceptserve.models.spec import Architecture, OutputType
from conceptserve.models.transforms import Transform

# poll() takes at most 2**31 milliseconds, and the hub's client passes its timeouts straight to it.
_MAX_HUB_TIMEOUT_SECONDS = 24 * 60 * 60


class ModelLoader(Protocol):
    """Builds one library's classifiers from their names.

    To add a library, subclass this in a new file and list an instance in `loading.LOADERS`.
    A subclass sets `library` and implements `names`, `find` and `build`. The other methods suit a
    library that has no pretrained weights.

    Every loader keeps these rules:

    - Its modules take normalized (batch, channels, height, width) images, and return class scores.
    - A bundle stores only the `Architecture` and the weights. So the result of `build`, given the
      state dict of the result of `download`, must compute the same logits.
    - An `Architecture` may come from an untrusted bundle. It must never choose a file to read
      or code to import.
    - It may raise any exception. The caller turns it into a ModelError, and also freezes the
      module, puts it in evaluation mode and keeps anything that is printed off standard output.
    """

    library: str
    """The name that bundles store, and the prefix in `--model LIBRARY/NAME`."""

    @abstractmethod
    def names(self) -> Sequence[str]:
        """Return the known model names, for suggestions after a typo."""

    @abstractmethod
    def find(self, name: str) -> Architecture | None:
        """Return the architecture `name`, or None. Defaults that may change are made explicit."""

    @abstractmethod
    def build(self, architecture: Architecture, state: StateDict) -> nn.Module:
        """Return an untrained module that matches `state`. The caller loads `state` into it.

        `state` is passed for what only its shapes determine. It is empty if there are no weights.
        """

    def download(self, architecture: Architecture) -> tuple[nn.Module, Architecture]:
        """Return the pretrained module, and `architecture` with the revision of its weights."""
        raise NotImplementedError(f"{self.library} has no published weights, so give --weights")

    def get_pretrained_transform(
        self, architecture: Architecture, module: nn.Module
    ) -> Transform | None:
        """Return the evaluation transform of the published weights, if there is one."""
        return None

    def detect_architecture(self, module: nn.Module) -> Architecture | None:
        """Return the architecture that `module` appears to have. The caller verifies it."""
        return None


@dataclass(frozen=True)
class LoadedClassifier:
    """A private copy of a model: frozen, in float32, on the CPU and in evaluation mode."""

    module: nn.Module
    architecture: Architecture
    name: str
    is_pretrained: bool = False
    """Its weights are the published ones, so a bundle need not hold them."""
    checkpoint: Checkpoint | None = None
    labels: tuple[str, ...] | None = None
    """The class names that were saved with it."""
    transform: Transform | None = None
    """The evaluation transform that was saved with it."""
    needs_graph: bool = False
    """No later command could build it, so its bundle must hold it as a graph."""
    convert: Callable[[tuple[int, int, int]], nn.Module] | None = None
    """If `module` only wraps a file: converts it to PyTorch for one (height, width, channels)."""
    original: nn.Module | None = None
    """The module that `module` was converted from."""
    output: OutputType | None = None
    """The output type that its config declares."""

    @classmethod
    def from_custom_module(cls, module: nn.Module, name: str) -> Self:
        """Freeze and wrap a module whose architecture no library can build."""
        name = re.sub(r"[^\w.\-]|^\W", "_", name)
        return cls(freeze_module(module), Architecture(library="custom", name=name), name)


def freeze_module(module: nn.Module) -> nn.Module:
    return module.cpu().float().eval().requires_grad_(False)


@contextmanager
def _isolate_global_state() -> Iterator[None]:
    overrides = {"HF_HUB_DISABLE_TELEMETRY": True} | {
        name: min(getattr(hub_constants, name), _MAX_HUB_TIMEOUT_SECONDS)
        for name in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT")
    }
    previous = {name: getattr(hub_constants, name) for name in overrides}
    vars(hub_constants).update(overrides)
    try:
        # torch.hub announces a download on standard output, where `--json` is written.
        with torch.random.fork_rng(devices=[]), redirect_stdout(sys.stderr):
            yield
    finally:
        vars(hub_constants).update(previous)


model_build_context = SharedSetting(_isolate_global_state)
"""Keeps the caller's random state and stdout, disables hub telemetry and caps hub timeouts."""
