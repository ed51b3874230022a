"""Arguments that several commands take."""

from inspect import Parameter
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from conceptserve.core.errors import ImageError
from conceptserve.core.options import Decoding, EngineName, Precision, Runtime

_RUNTIME_HELP = {name: field.description for name, field in Runtime.model_fields.items()}


OptionalBundleArgument = Annotated[
    str | None, Argument(metavar="[BUNDLE]", help="A bundle; without one, the default.")
]
BundleArgument = Annotated[str, Argument(metavar="BUNDLE", help="A bundle, or `default`.")]
ImagesArgument = Annotated[list[Path], Argument(metavar="IMAGE|FOLDER...")]
ModelOption = Annotated[
    str | None, Option(help="MODULE:FACTORY if the bundle asks for it, or a weights file.")
]
PrecisionOption = Annotated[Precision, Option(help=_RUNTIME_HELP["precision"])]
DecodingOption = Annotated[Decoding, Option(help=_RUNTIME_HELP["decoding"])]
EngineOption = Annotated[EngineName, Option(help=_RUNTIME_HELP["engine"])]
LabellerOption = Annotated[
    str | None, Option(help="The image-text model behind words: a hub name or a folder [SigLIP].")
]
DeviceOption = Annotated[str, Option(help=_RUNTIME_HELP["device"])]
ThreadsOption = Annotated[int | None, Option(min=1, help=_RUNTIME_HELP["threads"])]
JsonOption = Annotated[bool, Option("--json", help="Print JSON.")]
HtmlOption = Annotated[Path | None, Option(help="Also write one self-contained HTML file.")]
FullOption = Annotated[bool, Option("--full", help="Add the statistics and the long tables.")]


def create_parameter(name: str, annotation: Any, default: object = None) -> Parameter:
    """Return a parameter for a command whose signature is generated from a pydantic model."""
    return Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def list_image_files(paths: list[Path]) -> list[Path]:
    """Return `paths` in order, with each directory replaced by its images, sorted by name."""
    from conceptserve.images.files import find_files

    files = []
    for path in paths:
        if not (matches := find_files(path) if path.is_dir() else [path]):
            raise ImageError(f"There are no images in {path}.")
        files += matches
    return files
