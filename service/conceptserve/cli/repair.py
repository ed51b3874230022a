"""The command `repair`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from conceptserve.bundle.repairs import DEFAULT_MAX_ACCURACY_DROP
from conceptserve.cli import arguments as shared
from conceptserve.cli.terminal import ensure_writable, open_progress, print_document, print_error
from conceptserve.core.options import LoadOptions

_IGNORE_HELP = "A concept's name or id. Repeatable. Default: the shortcuts that an audit confirms."


def repair(
    bundle: shared.BundleArgument,
    images: Annotated[
        Path, Argument(metavar="IMAGES", help="A folder with one subfolder per class, or a table.")
    ],
    out: Annotated[str, Option(help="The new bundle's folder or URL.")],
    ignore: Annotated[list[str] | None, Option(metavar="CONCEPT", help=_IGNORE_HELP)] = None,
    test: Annotated[
        Path | None,
        Option(
            metavar="IMAGES", help="Measure on these photos. Default: held-out folds of IMAGES."
        ),
    ] = None,
    table_images: Annotated[
        Path | None, Option("--images", help="Where the photos of a table are.")
    ] = None,
    save_weights: Annotated[
        Path | None,
        Option(
            metavar="FILE", help="Also write the changed checkpoint, ONNX file or model folder."
        ),
    ] = None,
    max_accuracy_drop: Annotated[
        float, Option(min=0, max=1, help="How far overall accuracy may fall, from 0 to 1.")
    ] = DEFAULT_MAX_ACCURACY_DROP,
    as_json: shared.JsonOption = False,
    html: shared.HtmlOption = None,
    full: shared.FullOption = False,
    model: shared.ModelOption = None,
    device: shared.DeviceOption = "auto",
    engine: shared.EngineOption = "auto",
) -> None:
    """Remove a shortcut by refitting the model's last layer.

    If the worst group does not improve, it writes nothing and exits with 1.
    """
    from conceptserve.baking.repair.api import repair as repair_bundle

    ensure_writable(html)
    with open_progress() as progress:
        result = repair_bundle(
            bundle,
            images,
            out=out,
            ignore=ignore or (),
            test=test,
            image_directory=table_images,
            save_weights=save_weights,
            max_accuracy_drop=max_accuracy_drop,
            progress=progress,
            **LoadOptions(model=model, device=device, engine=engine),
        )
    for skipped in result.skipped:
        print_error(f"Skipped {skipped['file']}: {skipped['error']}")
    print_document(result.to_document(), as_json, html, full)
    if result.status == "refused":
        raise Exit(1)
