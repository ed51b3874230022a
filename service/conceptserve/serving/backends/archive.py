"""Writing TorchServe's model archive: a zip of a manifest, a configuration and the model."""

import json
import re
import sys
import zipfile
from collections.abc import Iterator, Mapping
from importlib import metadata
from importlib.machinery import ModuleSpec
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

from conceptserve.bundle.manifest import FORMAT
from conceptserve.bundle.storage import Bundle, extract_local_paths, rewrite_bundle
from conceptserve.core.errors import BundleError, ModelError, OptionError
from conceptserve.core.storage.staging import stage_output
from conceptserve.core.version import VERSION
from conceptserve.models.spec import ModelSpec, create_probe_pixels
from conceptserve.serving.backends.handler_settings import HandlerSettings

BATCH_SIZE = 4
_NAME_PATTERN = re.compile(r"[A-Za-z0-9][\w.\-]*", re.ASCII)
_WEIGHTS_FILE = "model.safetensors"
_REQUIREMENTS_FILE = "requirements.txt"
# What the handler imports, besides torch.
_HANDLER_REQUIREMENTS = (
    "cachetools filelock fsspec huggingface-hub msgspec numpy openvino pillow-heif pillow "
    "platformdirs pydantic redis safetensors scipy simplejpeg threadpoolctl timm "
    "torchcodec torchvision xxhash"
)
# The archive has these packages from another source. A partial copy would shadow them.
_PROVIDED_PACKAGES = frozenset({"conceptserve", "timm", "torch", "torchvision"})


class ExportedArchive(NamedTuple):
    model_files: list[str]
    """The paths in the archive of a custom model's source files."""
    bundle_digest: str
    """It differs from the original's if local paths had to be removed from the manifest."""


def build_descriptor_files(
    name: str, handler: HandlerSettings, config: Mapping[str, int] | None = None
) -> dict[str, str]:
    """Return the text of the files that describe a model to TorchServe, by path.

    `config` holds further keys for model-config.yaml, in TorchServe's spelling.
    """
    model = {
        "modelName": name,
        "modelVersion": "1.0",
        "handler": "conceptserve.handlers.torchserve",
        "configFile": "model-config.yaml",
    }
    if not handler.supervised:
        # TorchServe installs these only if its `install_py_dep_per_model` is true.
        model["requirementsFile"] = _REQUIREMENTS_FILE
    # A single request waits for the entire delay, and 0 means 100 ms.
    batching = {"batchSize": BATCH_SIZE, "maxBatchDelay": 1}
    values = {**batching, **(config or {}), "handler": handler.model_dump(exclude_defaults=True)}
    manifest = {"runtime": "python", "model": model, "archiverVersion": "0.12.0"}
    return {
        "MAR-INF/MANIFEST.json": json.dumps(manifest),
        "model-config.yaml": json.dumps(values, indent=2, ensure_ascii=False),  # JSON is YAML.
    }


def export_archive(bundle: Bundle, output_path: Path, handler: HandlerSettings) -> ExportedArchive:
    """Write `bundle` to the archive `output_path`, to be run with the settings `handler`.

    The archive holds the weights and this package too, so it needs no network. A Redis URL with
    credentials is left out.
    """
    from conceptserve.models import loading
    from conceptserve.models.loaders import weights
    from conceptserve.serving.cache.redis_connection import RedisConnector

    if output_path.suffix != ".mar" or not _NAME_PATTERN.fullmatch(output_path.stem):
        raise OptionError("Name the archive NAME.mar, in letters, digits, '.', '-' and '_'.")
    module = loading.restore_model(bundle.manifest.model, bundle.weights, handler.model)
    factory = handler.model if loading.is_factory(handler.model) else None
    if factory and not bundle.weights:
        raise ModelError("This bundle's model is a stock one: export it without --model.")
    handler = handler.model_copy(update={"model": factory if bundle.weights else _WEIGHTS_FILE})
    if handler.redis and has_credentials(handler.redis):
        handler = handler.model_copy(update={"redis": None, "expects_redis": True})
    if handler.redis:
        # The certificates that a URL names need to exist only where the archive runs.
        RedisConnector(handler.redis)
    model_sources = _find_model_sources(factory, module, bundle.manifest.model) if factory else {}
    try:
        output_path.parent.mkdir(parents=True, exist_ok=True)
        with stage_output(output_path) as staged:
            manifest = bundle.manifest
            # Earlier releases left the user's paths in the manifest.
            if manifest.format < FORMAT and extract_local_paths(manifest, bundle.origin)[1].paths:
                bundle = rewrite_bundle(bundle, staged.parent / "bundle", manifest, gallery=False)
            with zipfile.ZipFile(staged, "w", strict_timestamps=False) as archive:
                for name, text in build_descriptor_files(output_path.stem, handler).items():
                    archive.writestr(name, text)
                archive.writestr(_REQUIREMENTS_FILE, format_requirements())
                for file in bundle.served_files:
                    archive.write(file, f"{handler.bundle}/{file.name}")
                if not bundle.weights:
                    archive.writestr(_WEIGHTS_FILE, weights.serialize_weights(module))
                for name, file in (model_sources | dict(_list_package_sources())).items():
                    archive.write(file, name)
    except OSError as error:
        raise BundleError(f"Cannot write {output_path}: {error.strerror}.") from error
    return ExportedArchive(sorted(model_sources), bundle.digest)


def has_credentials(url: str) -> bool:
    """Return whether a Redis URL may hold a secret, before its host or in its query.

    The URL is not parsed, because a badly escaped password would then be missed.
    """
    return "@" in url or "password" in unquote(url).lower()


def _find_model_sources(factory: str, module: Any, spec: ModelSpec) -> dict[str, Path]:
    """Return the local path of each imported project file, by its path in the archive.

    `module`, built by `factory` (MODULE:FACTORY), first runs once on the input that `spec`
    describes, to trigger imports inside `forward`. The project is the factory's top-level package
    and the modules beside it or in the working directory. Other site-packages are excluded.
    """
    import torch

    from conceptserve.models.execution.features import normalize_pixels

    pixels = torch.from_numpy(create_probe_pixels(spec.preprocessing))
    with torch.no_grad():
        module(normalize_pixels(pixels, spec.preprocessing))
    imported = _list_imported_files()
    package = factory.partition(":")[0].partition(".")[0]
    roots = {root for name, root, _ in imported if name.partition(".")[0] == package}
    roots.add(Path.cwd().resolve())
    project_roots = {root for root in roots if root.name not in ("site-packages", "dist-packages")}
    return {
        relative_path.as_posix(): root / relative_path
        for name, root, relative_path in imported
        if (top_level := name.partition(".")[0]) not in _PROVIDED_PACKAGES
        and (top_level == package or root in project_roots)
    }


def _list_imported_files() -> list[tuple[str, Path, Path]]:
    """Return each imported module's name, its import root, and its file relative to that root."""
    imported = []
    for module in list(sys.modules.values()):
        # A lazy module's `__getattr__` would import more.
        spec = getattr(module, "__dict__", {}).get("__spec__")
        if isinstance(spec, ModuleSpec) and spec.has_location and spec.origin:
            file = Path(spec.origin).absolute()
            depth = spec.name.count(".") + (spec.submodule_search_locations is not None)
            if depth < len(file.parents):
                root = file.parents[depth]
                imported.append((spec.name, root.resolve(), file.relative_to(root)))
    return imported


def _list_package_sources() -> Iterator[tuple[str, Path]]:
    """Yield the archive's path and the local path of each of this package's source files."""
    for package in ("conceptserve", "conceptserve.handlers"):
        directory = Path(str(files(package)))
        for file in sorted(directory.rglob("*.py")):
            yield Path(*package.split("."), file.relative_to(directory)).as_posix(), file


def format_requirements() -> str:
    """Return the text of the archive's requirements.txt."""
    names, declared = _HANDLER_REQUIREMENTS.split(), metadata.requires("conceptserve") or []
    required = [line for line in declared if re.split(r"[^\w-]", line)[0] in names]
    return "\n".join([f"# For the handler of conceptserve {VERSION}.", *required, ""])
