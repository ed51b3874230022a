"""The commands that check a bundle's numerical accuracy: `verify` and `precision`."""

from functools import partial
from pathlib import Path
from typing import Annotated, Literal

from typer import Exit, Option

from conceptserve.cli import arguments as shared
from conceptserve.cli.terminal import open_progress, print_document
from conceptserve.core.options import LoadOptions

_DEFAULT_TOLERANCE = 0.001
_TOLERANCE_HELP = (
    "The largest difference allowed in a served logit or probability. Default: "
    f"{_DEFAULT_TOLERANCE} in exact mode, and the measured error in a faster mode."
)


def verify(
    bundle: shared.BundleArgument,
    images: shared.ImagesArgument,
    model: Annotated[
        str | None, Option(help="The original, in any form that `bake` takes.")
    ] = None,
    weights: Annotated[Path | None, Option(help="Your own weights for that model.")] = None,
    transform: Annotated[
        str | None, Option(help="MODULE:NAME or `pretrained`. Your own weights need it.")
    ] = None,
    tolerance: Annotated[float | None, Option(min=0, help=_TOLERANCE_HELP)] = None,
    as_json: shared.JsonOption = False,
    precision: shared.PrecisionOption = "auto",
    decoding: shared.DecodingOption = "auto",
    engine: shared.EngineOption = "auto",
    device: shared.DeviceOption = "auto",
) -> None:
    """Check what `serve` would answer against your model and transform."""
    from conceptserve.analysis import verification
    from conceptserve.bundle.storage import open_bundle
    from conceptserve.engines.base import Mode
    from conceptserve.explain.explainer import Explainer
    from conceptserve.models.loading import is_factory_required

    files, original = shared.list_image_files(images), open_bundle(bundle)
    factory = model if is_factory_required(original.manifest.model, original.weights) else None
    pipeline = verification.load_reference_pipeline(original, model, weights, transform)
    load_explainer = partial(Explainer.load, original, model=factory, device=device, engine=engine)
    explainer, exact_explainer = load_explainer(precision=precision, decoding=decoding), None
    is_automatic = tolerance is None and precision == "auto" and decoding != "fast"
    if is_automatic and explainer.inference.mode != Mode():
        exact_explainer = load_explainer(precision="float32", decoding="exact")
    tolerance = _DEFAULT_TOLERANCE if tolerance is None else tolerance
    with open_progress() as progress:
        advance = progress.stage("Comparing", len(files))
        document = verification.verify_bundle(
            explainer, pipeline, files, tolerance, advance, exact_explainer
        )
    print_document(document, as_json)
    if not document.data["passed"]:
        raise Exit(1)


def precision(
    bundle: shared.BundleArgument,
    images: shared.ImagesArgument,
    out: Annotated[
        str | None, Option(help="Write a copy of the bundle that records the measurement.")
    ] = None,
    enlarge: Annotated[
        bool, Option(help="Enlarge the photos that are too small for fast decoding on a CPU.")
    ] = True,
    only: Annotated[
        Literal["float32", "bfloat16", "float16"] | None,
        Option(help="Measure only the modes that have this precision."),
    ] = None,
    as_json: shared.JsonOption = False,
    model: shared.ModelOption = None,
    device: shared.DeviceOption = "auto",
    engine: shared.EngineOption = "auto",
) -> None:
    """Measure whether 16 bits and fast decoding keep the answers."""
    from conceptserve.analysis.precision import measure_precision

    files = shared.list_image_files(images)
    load_options = LoadOptions(model=model, device=device, engine=engine)
    with open_progress() as progress:
        document = measure_precision(
            bundle, files, out, enlarge, progress.stage, only_precision=only, **load_options
        )
    print_document(document, as_json)
    if not any(agreement["holds"] for agreement in document.data["agreements"]):
        raise Exit(1)
