"""`--save-weights`: writing the repaired model in the form in which it was baked.

The output is a copy of the original file in which only the last layer's values differ. It is then
loaded as `bake` would load it, and compared with the repaired model.
"""

import re
import shutil
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import safetensors.torch
import torch
from huggingface_hub import hf_hub_download
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode

from conceptserve.bundle.origin import is_placeholder
from conceptserve.bundle.storage import Bundle
from conceptserve.core.errors import ModelError, OptionError
from conceptserve.core.progress import Progress
from conceptserve.core.storage.remote import resolve_local_path
from conceptserve.core.storage.staging import create_staging_directory
from conceptserve.models import auto_loader
from conceptserve.models.loaders import weights
from conceptserve.models.loaders.weights import StateDict
from conceptserve.models.settings import ModelSettings

_SAFETENSORS_SUFFIX = ".safetensors"
_WEIGHTS_SUFFIXES = (_SAFETENSORS_SUFFIX, ".pt", ".pth", ".ckpt", ".bin")
_MODEL_DIRECTORY_FILE = re.compile(r".*\.(json|safetensors|txt|md)|pytorch_model.*\.bin")
# The coarsest type that a checkpoint may store, bfloat16, has this relative precision.
_ROUNDING_TOLERANCE = 2**-8


@dataclass(frozen=True)
class WeightsExporter:
    """Writes `module` with other values of its last layer to `target`."""

    target: Path
    source: Path | None
    """The file or directory to copy. Without one, `target` is a plain state dict."""
    weights_key: str | None
    module: nn.Module
    input_shape: tuple[int, int, int]

    @classmethod
    def from_bundle(
        cls, bundle: Bundle, module: nn.Module, target: Path, progress: Progress
    ) -> Self:
        """Locate the original of `module`, or raise OptionError if `target` cannot hold it."""
        if target.exists():
            raise OptionError(f"--save-weights {target} exists, and is never overwritten.")
        source, suffix = _find_source(bundle), target.suffix.lower()
        if source and not source.exists():
            progress.note(f"{source} no longer exists, so --save-weights writes a state dict.")
            source = None
        is_onnx = source is not None and weights.is_onnx(source)
        if suffix in _WEIGHTS_SUFFIXES if is_onnx else suffix == ".onnx":
            origin = "the ONNX file" if is_onnx else "no available ONNX file"
            expected = ".onnx" if is_onnx else ".safetensors or .pt"
            raise OptionError(
                f"--save-weights is {target.name}, but the bundle was baked from {origin}"
                f"{f' {source}' if is_onnx else ''}. Give a name that ends in {expected}."
            )
        if source and not is_onnx and not _can_copy(source, suffix):
            progress.note(f"{target} will be a plain state dict, and not a copy of {source}.")
            source = None
        weights_key = bundle.manifest.recipe.model.weights_key if source else None
        return cls(target, source, weights_key, module, bundle.manifest.model.preprocessing.shape)

    def check_round_trip(self, keys: tuple[str, ...]) -> None:
        """Raise ModelError unless new values for the tensors `keys` can be written."""
        state = self.module.state_dict()
        with self._stage_file({key: state[key] + 1 for key in keys}):
            pass

    @contextmanager
    def stage_export(self, tensors: StateDict) -> Iterator[StateDict]:
        """Yield `tensors` as the file's types round them, and create `target` on success."""
        with self._stage_file(tensors) as (path, stored):
            yield stored
            path.replace(self.target)

    @contextmanager
    def _stage_file(self, tensors: StateDict) -> Iterator[tuple[Path, StateDict]]:
        try:
            self.target.parent.mkdir(parents=True, exist_ok=True)
            with create_staging_directory(self.target.parent) as directory:
                self._write_file(path := directory / self.target.name, tensors)
                yield path, self._read_back(path, tensors)
        except OSError as error:
            raise ModelError(f"Cannot write {self.target}: {error}") from error

    def _write_file(self, path: Path, tensors: StateDict) -> None:
        if self.source is None:
            state = {k: v.contiguous().clone() for k, v in self.module.state_dict().items()}
            save = safetensors.torch.save_file if _is_safetensors(path) else torch.save
            save(state | tensors, path)
        elif self.source.is_dir():
            path.mkdir()
            for file in self.source.iterdir():
                if _MODEL_DIRECTORY_FILE.fullmatch(file.name):
                    _edit_checkpoint(file, path / file.name, tensors, None)
        elif weights.is_onnx(self.source):
            from conceptserve.baking.repair.onnx_editing import edit_onnx_file

            try:
                edit_onnx_file(self.source, path, {k: v.numpy() for k, v in tensors.items()})
            except KeyError:
                raise self._create_mismatch_error() from None
        else:
            _edit_checkpoint(self.source, path, tensors, self.weights_key)

    def _read_back(self, path: Path, tensors: StateDict) -> StateDict:
        """Return the values of `tensors` in `path`, whose other tensors must be unchanged."""
        if auto_loader.is_self_contained_model(path):
            loaded = auto_loader.open_model(auto_loader.CUSTOM_ARCHITECTURE, path, ModelSettings())
            module = loaded.convert(self.input_shape) if loaded.convert else loaded.module
            actual = module.state_dict()
        else:
            checkpoint = weights.read_checkpoint(path, self.weights_key)
            actual = weights.match_state_keys(checkpoint.state, self.module)
        for key, expected in (self.module.state_dict() | tensors).items():
            if key.endswith("num_batches_tracked"):
                continue
            tolerance = _ROUNDING_TOLERANCE if key in tensors else 0
            has_shape = key in actual and actual[key].shape == expected.shape
            if not has_shape or not actual[key].float().allclose(expected.float(), tolerance, 1e-7):
                raise self._create_mismatch_error()
        return {key: actual[key].float().clone() for key in tensors}

    def _create_mismatch_error(self) -> ModelError:
        return ModelError(
            f"{self.source} does not hold the weights that the bundle was baked with, so "
            "--save-weights cannot copy it. Restore that file, or move it away to get a plain "
            "state dict."
        )


def _find_source(bundle: Bundle) -> Path | None:
    """Return the file or directory that `bundle` was baked from, if it records one."""
    settings = bundle.recipe.model
    if settings.weights:
        if is_placeholder(settings.weights):
            return None
        return resolve_local_path(settings.weights, bundle.origin.data or ".")
    if not auto_loader.is_hub_name(settings.architecture):
        return None
    auto_loader.open_model(settings.architecture, None, ModelSettings())  # Downloads its files.
    repository, _, revision = settings.architecture.rpartition(":")[2].partition("@")
    return Path(hf_hub_download(repository, "config.json", revision=revision or None)).parent


def _is_safetensors(path: Path) -> bool:
    return path.suffix.lower() == _SAFETENSORS_SUFFIX


def _can_copy(source: Path, target_suffix: str) -> bool:
    """Return whether a file with `target_suffix` can have the format of `source`."""
    if source.is_dir():
        return target_suffix not in _WEIGHTS_SUFFIXES
    if target_suffix == _SAFETENSORS_SUFFIX:
        return _is_safetensors(source)
    # Files from before PyTorch 1.6 are not archives.
    return zipfile.is_zipfile(source) and not _is_safetensors(source)


def _edit_checkpoint(source: Path, target: Path, tensors: StateDict, key: str | None) -> None:
    """Copy `source` to `target`, with those of `tensors` that it holds under the entry `key`."""
    if _is_safetensors(source):
        state = safetensors.torch.load_file(source)
        for name, tensor in _match_tensors(state, tensors, key or "").items():
            state[name] = tensor.to(state[name].dtype).contiguous()
        with safetensors.safe_open(source, "pt") as file:
            safetensors.torch.save_file(state, target, file.metadata())
    elif zipfile.is_zipfile(source):
        _edit_torch_archive(source, target, tensors, key)
    else:
        shutil.copyfile(source, target)


def _edit_torch_archive(source: Path, target: Path, tensors: StateDict, key: str | None) -> None:
    """Replace the bytes of `tensors` in a copy of a `torch.save` file.

    The pickle is copied and not written again, so objects that are unsafe to load are preserved.
    """
    with FakeTensorMode():  # Each storage then records its offset in the file.
        state = weights.read_checkpoint(source, key).state
    edits = [(state[name], tensor) for name, tensor in _match_tensors(state, tensors, "").items()]
    reader, writer = torch.PyTorchFileReader(str(source)), torch.PyTorchFileWriter(str(target))
    for name in reader.get_all_records():
        if name in ("version", ".data/version", ".data/serialization_id"):  # The writer adds them.
            continue
        data = bytearray(reader.get_record(name))
        offset = reader.get_record_offset(name)  # type: ignore[attr-defined]
        for view, tensor in edits:
            if view.untyped_storage()._checkpoint_offset == offset:
                storage = torch.frombuffer(data, dtype=view.dtype)
                storage.as_strided(view.shape, view.stride(), view.storage_offset()).copy_(tensor)
        writer.write_record(name, bytes(data), len(data))
    writer.write_end_of_file()


def _match_tensors(state: StateDict, tensors: StateDict, prefix: str) -> StateDict:
    """Return `tensors` under their names in `state`, which may have a wrapper's prefix."""
    matches = {}
    for key, tensor in tensors.items():
        names = [
            name
            for name, value in state.items()
            if name.startswith(prefix)
            and f".{name.replace('_orig_mod.', '')}".endswith(f".{key}")
            and value.shape == tensor.shape
        ]
        if names:
            matches[min(names, key=len)] = tensor
    return matches
