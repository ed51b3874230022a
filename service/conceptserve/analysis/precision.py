"""Measuring a bundle's faster modes on this machine, with the user's images."""

from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path

from conceptserve.analysis.document import Document, Table
from conceptserve.bundle.storage import BundleLocation, ensure_output_is_empty, rewrite_bundle
from conceptserve.core.errors import OptionError
from conceptserve.core.progress import StageCallback
from conceptserve.engines import agreement, selection
from conceptserve.explain.explainer import Explainer
from conceptserve.images.decoding.decoder import read_image_file
from conceptserve.images.preprocessing.fast_jpeg import resize_for_fast_decoding
from conceptserve.models.loading import ModelSource, restore_model

_HEADINGS = {
    "precision": "Precision",
    "decoding": "Decoding",
    "photos": "Photos",
    "same_top_1": "Same top class",
    "shared_filters": "Top filters shared",
    "margin_error": "Margin error",
    "holds": "Holds",
}


def measure_precision(
    bundle: BundleLocation,
    files: Sequence[Path],
    out: str | None,
    enlarge: bool,
    stage: StageCallback,
    *,
    model: ModelSource | None = None,
    device: str = "auto",
    engine: str = "auto",
    only_precision: str | None = None,
) -> Document:
    """Compare each faster mode with exact float32 on `files`, and report which `auto` may use.

    `model`, `device` and `engine` are as for `Explainer.load`.

    Args:
        out: Where to write a copy of `bundle` that records the result, if anywhere.
        enlarge: Whether to enlarge images that are too small for fast decoding on a CPU.
        only_precision: Measure only the modes that have this precision.
    """
    if out:
        ensure_output_is_empty(out)
    exact = Explainer.load(
        bundle, model=model, device=device, engine=engine, many=True, precision="float32"
    )
    spec, measurements = exact.spec, []
    module = cache(partial(restore_model, spec, exact.bundle.weights, model))

    def read_image(file: Path, is_enlarged: bool) -> bytes:
        content = read_image_file(file)
        return resize_for_fast_decoding(content, spec.preprocessing) if is_enlarged else content

    for trial in selection.list_engine_trials(exact.inference, spec):
        if only_precision not in (None, trial.settings.mode.precision):
            continue
        is_enlarged = enlarge and trial.needs_large_images
        readers = [partial(read_image, file, is_enlarged) for file in files]
        if measured := trial.measure(exact.inference, spec, module, readers, stage):
            measurements.append(measured.model_copy(update={"enlarged": is_enlarged}))
    if not measurements:
        scope = f" in {only_precision}" if only_precision else ""
        raise OptionError(
            f"On this machine, the {exact.inference.name} engine has no faster mode{scope} "
            f"for {spec.name}, whose output is {exact.spec.output}."
        )
    if out:
        manifest = exact.bundle.manifest
        agreements = agreement.select_effective_agreements([*manifest.agreements, *measurements])
        rewrite_bundle(exact.bundle, out, manifest.model_copy(update={"agreements": agreements}))
    records = [record.model_dump() | {"holds": record.is_acceptable} for record in measurements]
    title = f"Agreement with exact float32 on {exact.inference.name}"
    note = (
        f"For a bundle that records it, `auto` takes a mode that keeps {agreement.MIN_SAME_TOP_1} "
        f"of the classes and {agreement.MIN_SHARED_FILTERS} of the filters on "
        f"{agreement.MIN_IMAGES} photos. Fast decoding counts only the photos that it applies to. "
        "An image whose two best logits are within the margin error is run again exactly."
    )
    table = Table.from_records(title, _HEADINGS, records, note)
    return Document(title, {"agreements": records}, [table])
