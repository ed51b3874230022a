"""The commands that deploy a bundle: `serve`, `explore` and `export`."""

import os
import shlex
import sys
from importlib.util import find_spec
from inspect import Signature
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from conceptserve.cli import arguments as shared
from conceptserve.cli.terminal import print_error, print_line
from conceptserve.core.errors import OptionError
from conceptserve.core.options import LoadOptions
from conceptserve.core.records import validate
from conceptserve.serving.settings import Settings

if TYPE_CHECKING:
    from conceptserve.serving.server import ServerInfo

_BUNDLES_ARGUMENT = Argument(
    metavar="[[NAME=]BUNDLE]...", envvar="CONCEPTSERVE_BUNDLES", help="Without any, the default."
)
BundlesArgument = Annotated[list[str] | None, _BUNDLES_ARGUMENT]


def serve(bundles: BundlesArgument = None, **flags: Any) -> None:
    """Serve predictions with their explanations over REST and gRPC."""
    from conceptserve.serving import supervisor

    supervisor.serve(bundles or [], validate(Settings, flags, OptionError), _print_startup_message)


def _create_signature() -> Signature:
    """Return the signature of `serve`, with a flag and a variable for each field of `Settings`."""
    parameters = [shared.create_parameter("bundles", BundlesArgument)]
    for name, field in Settings.model_fields.items():
        flag, variable = f"--{name.replace('_', '-')}", f"CONCEPTSERVE_{name.upper()}"
        option = Option(flag, envvar=variable, help=field.description)
        annotation: Any = Annotated[field.annotation, option]
        parameters.append(shared.create_parameter(name, annotation, field.default))
    return Signature(parameters)


serve.__signature__ = _create_signature()  # type: ignore[attr-defined]
serve.__annotations__ = {}


def _print_startup_message(server_info: "ServerInfo") -> None:
    scikit_image = find_spec("skimage")
    assert scikit_image is not None
    image = Path(scikit_image.origin or "").with_name("data") / "chelsea.png"
    url = server_info.url.replace("//0.0.0.0", "//127.0.0.1").replace("//[::]", "//[::1]")
    header = ' -H "Authorization: Bearer $KEY"' if server_info.requires_key else ""
    engines = ", ".join(f"{name} on {engine}" for name, engine in server_info.engines.items())
    try:
        print(
            f"Ready: REST and a page at {url}, gRPC at {server_info.grpc_address}. "
            f"Serving {engines}. Try:\n\n"
            f"  curl{header} --data-binary @{shlex.quote(str(image))} {url}/v1/explain\n",
            flush=True,
        )
    except OSError:
        # stdout is closed, but serving continues. Redirect it, since Python flushes it on exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def explore(
    bundle: shared.OptionalBundleArgument = None,
    test: Annotated[
        Path | None,
        Option(metavar="IMAGES", help="Held-out photos: a folder for each class, or a table."),
    ] = None,
    images: Annotated[Path | None, Option(help="The folder of the --test table's photos.")] = None,
    port: Annotated[int, Option(min=0, max=65535, help="0 takes a free one.")] = 8765,
    model: shared.ModelOption = None,
    device: shared.DeviceOption = "auto",
    engine: shared.EngineOption = "auto",
) -> None:
    """Explore a model's classes, concepts and photos in the browser."""
    from conceptserve.explorer.server import run_explorer
    from conceptserve.explorer.tasks.held_out import HeldOutTask

    if images and not test:
        raise OptionError("--images locates the photos of a --test table, but --test is not set.")
    held_out = HeldOutTask(path=str(test), images=str(images or "")) if test else None

    def print_url(url: str) -> None:
        print(f"The explorer is at {url} until you press Ctrl-C.", flush=True)

    load_options = LoadOptions(model=model, device=device, engine=engine)
    run_explorer(bundle, port, print_url, load_options, held_out)


def export(
    out: Annotated[Path, Option(metavar="FILE.mar", help="The archive; it names the model.")],
    bundle: shared.OptionalBundleArgument = None,
    redis: Annotated[
        str | None, Option(help="Cache results here. A URL with a password is never stored.")
    ] = None,
    model: shared.ModelOption = None,
    precision: shared.PrecisionOption = "auto",
    decoding: shared.DecodingOption = "auto",
    threads: Annotated[int | None, Option(min=1, help="For each worker. Default: one.")] = None,
) -> None:
    """Write a model archive for your own TorchServe."""
    from conceptserve.bundle.storage import open_bundle
    from conceptserve.serving.backends import archive
    from conceptserve.serving.backends.handler_settings import HandlerSettings

    settings = HandlerSettings(
        model=model, redis=redis, precision=precision, decoding=decoding, threads=threads
    )
    exported = archive.export_archive(loaded_bundle := open_bundle(bundle), out, settings)
    print_line(f"Wrote {out}")
    if exported.model_files:
        print_line(f"It holds the source files that {model} imports:")
        for name in exported.model_files:
            print_line(f"  {name}")
    if exported.bundle_digest != loaded_bundle.digest:
        print_error(
            "The bundle's manifest held local paths, so the archive has a copy without them. "
            f"Its digest is {exported.bundle_digest}."
        )
    if redis and archive.has_credentials(redis):
        print_error(
            "The Redis URL has credentials, so the archive does not hold it. To cache results, "
            "set CONCEPTSERVE_REDIS to that URL in TorchServe's environment."
        )
