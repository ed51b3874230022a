"""Comparing the served outputs with those of the user's model and transform."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import nn

from conceptserve.analysis.document import Document, Table
from conceptserve.bundle.storage import Bundle
from conceptserve.core.arrays import Array
from conceptserve.core.errors import ConceptServeError, ModelError
from conceptserve.core.result import Result
from conceptserve.engines.agreement import compute_logit_error, select_effective_agreements
from conceptserve.explain.explainer import Explainer
from conceptserve.images.decoding.decoder import decode_image, open_image
from conceptserve.images.decoding.pixel_formats import is_high_bit_depth
from conceptserve.images.decoding.pixel_rules import PixelRules
from conceptserve.images.geometry import apply_orientation
from conceptserve.models import auto_loader, loading, transforms
from conceptserve.models.execution.scores import ReferenceOutputs, compute_reference_outputs
from conceptserve.models.spec import ModelSpec, OutputType
from conceptserve.models.transforms import PRETRAINED, Transform

_ERROR_FACTOR = 2
"""A faster mode's error limit, as a multiple of the largest error that was measured for it."""


@dataclass(frozen=True)
class ReferencePipeline:
    """The model and the transform to compare with, and a description of each for the report."""

    module: nn.Module
    transform: Transform
    model_origin: str
    transform_origin: str
    output: OutputType | None = None
    """The output type that the model's own config declares, unless the recipe overrode it."""


@dataclass(frozen=True)
class _ImageComparison:
    file: str
    difference: float | None
    """The largest difference of a logit. None if the model gives only probabilities."""
    probability_difference: float | None
    """None for a regression model."""
    rms_difference: float
    """The root mean square difference of the logits."""
    same_top_1: bool
    """For a multi-label model, whether the same labels are predicted."""
    cause: str | None
    """Why the bundle's decoded pixels differ from Pillow's, if they do."""

    @property
    def largest_difference(self) -> float:
        return max(self.difference or 0, self.probability_difference or 0)


def load_reference_pipeline(
    bundle: Bundle, model: str | None, weights: Path | None, transform: str | None
) -> ReferencePipeline:
    """Load the model and the transform to compare with. `bundle` supplies any that are None.

    `model` is any model that `bake` takes. `transform` is MODULE:NAME or "pretrained". It is
    optional only for published weights, a model with a processor, or a bake with "pretrained".
    """
    spec, settings = bundle.manifest.model, bundle.manifest.recipe.model
    if model is not None and loading.is_model_path(model):
        weights, model = Path(model), None
    if model is None or loading.is_factory(model) or auto_loader.is_hub_name(model):
        settings = settings.model_copy(update={"head": ()})
    is_repaired, uses_bundle_weights = (
        bool(bundle.manifest.repairs),
        (model, weights) == (None, None),
    )
    if uses_bundle_weights:
        # A Hugging Face model is compared with its original, which also has the processor.
        baked_from = Path(bundle.origin.data or "", bundle.recipe.model.weights or "")
        if auto_loader.is_hub_name(settings.architecture):
            model = settings.architecture
        elif bundle.origin.data and settings.weights and baked_from.is_dir():
            weights = baked_from
    if model is None and weights and auto_loader.is_self_contained_model(weights):
        loaded = auto_loader.open_model(auto_loader.CUSTOM_ARCHITECTURE, weights, settings)
        architecture, published, origin = loaded.architecture, False, str(weights)
    elif model is None:
        restored = loading.restore_model(spec, bundle.weights, None)
        loaded = loading.load_model(restored, weights, weights_key=settings.weights_key)
        architecture = spec.architecture
        published = architecture.library != "custom" and not (architecture.outputs or weights)
        origin = f"the bundle's own architecture with {weights or 'the weights in the bundle'}"
    else:
        # A factory that was baked with a separate weights file gives only the architecture.
        lacks_weights = loading.is_factory(model) and (settings.weights or is_repaired)
        file = weights or (bundle.weights if lacks_weights else None)
        if not file or loading.is_factory(model):
            settings = settings.model_copy(update={"transform_input": None, "head": ()})
        loaded = auto_loader.open_model(model, file, settings, bundle.weights)
        architecture, published = loaded.architecture, loaded.is_pretrained
        origin = f"{model} with {weights or 'the weights in the bundle'}" if file else model
    if is_repaired and uses_bundle_weights:  # Only the original's transform applies.
        loaded = replace(loaded, module=loading.restore_model(spec, bundle.weights, None))
        origin = "the bundle's own architecture with the repaired weights in the bundle"
    origin += ", in ONNX Runtime" if loaded.convert else ", in plain PyTorch"
    output = loaded.output if settings.output == "auto" else None
    if loaded.transform is not None and transform in (None, PRETRAINED):
        function, description = loaded.transform, "the model's own processor"
    elif transform is not None and transform != PRETRAINED:
        function, description = transforms.import_transform(transform), transform
        transforms.reject_augmentation(function)
    elif published or PRETRAINED in (transform, settings.transform):
        function = loading.get_pretrained_transform(architecture, loaded.module)
        description = f"the one published with {architecture.name}"
        description += "; no transform of yours was compared"
    else:
        raise ModelError(
            "These are your own weights, so only your transform can show that the bundle prepares "
            "images as you do. Add --transform MODULE:NAME, or --transform pretrained if you "
            "evaluate with the architecture's."
        )
    return ReferencePipeline(loaded.module, function, origin, description, output)


def verify_bundle(
    explainer: Explainer,
    pipeline: ReferencePipeline,
    files: Sequence[Path],
    tolerance: float,
    advance: Callable[[int], None],
    exact_explainer: Explainer | None = None,
) -> Document:
    """Run `files` through `explainer` and `pipeline`, and report the differences.

    `tolerance` is the maximum difference in a logit or a probability. If `explainer` uses a faster
    mode, pass the bundle in exact mode as `exact_explainer`. `tolerance` then applies to that, and
    `explainer` must keep each prediction and stay within its measured error.
    """
    spec, info = explainer.spec, explainer.info
    explainers = [explainer, exact_explainer] if exact_explainer else [explainer]
    comparisons: list[list[_ImageComparison]] = [[] for _ in explainers]
    errors, step_counts = {}, Counter[str]()
    streams = (e.stream(files, top_k=len(spec.labels), explain=False) for e in explainers)
    for file, *results in zip(files, *streams, strict=True):
        advance(1)
        if failures := [error for error in results if isinstance(error, ConceptServeError)]:
            errors[str(file)] = str(failures[0])
            continue
        image, steps, cause = _open_with_pillow(file, spec.preprocessing)
        step_counts.update(steps)
        reference = _run_pipeline(pipeline, image, spec)
        for rows, result in zip(comparisons, results, strict=True):
            rows.append(_compare_result(result, reference, spec, str(file), cause))
    compared, exact = comparisons[0], comparisons[-1]
    error_limit = _get_error_limit(explainer) if exact_explainer else None
    faults = [
        (row.file, row.largest_difference, row.cause)
        for row in sorted(exact, key=lambda row: -row.largest_difference)
        if row.largest_difference > tolerance
    ]
    if exact_explainer and not faults:
        faults = [
            (row.file, row.largest_difference, f"{cause} Serve with --precision float32.")
            for row, exact_row in zip(compared, exact, strict=True)
            if (cause := _find_mode_fault(row, exact_row, tolerance, error_limit))
        ]

    largest_exact = _get_maximum(row.largest_difference for row in exact)
    extra_steps = [f"{n} first {step} as the bundle does it" for step, n in step_counts.items()]
    decoding = "; ".join(['Pillow\'s open() and convert("RGB")', *extra_steps])
    data = {
        "passed": bool(compared) and not errors and not faults,
        "compared_with": {
            "model": pipeline.model_origin,
            "transform": pipeline.transform_origin,
            "decoding": decoding,
        },
        "tolerance": tolerance,
        "engine": info.engine,
        "precision": info.precision,
        "decoding": info.decoding,
        "largest_difference": _get_maximum(row.difference for row in compared),
        "largest_probability_difference": _get_maximum(r.probability_difference for r in compared),
        "largest_exact_difference": largest_exact if exact_explainer else None,
        "rms_limit": error_limit,
        "images": [*map(asdict, compared), *({"file": f, "error": e} for f, e in errors.items())],
    }
    fault_rows = [*faults[:10], *((file, None, error) for file, error in errors.items())]
    note = f"The bundle does this: {spec.preprocessing.describe()}. "
    note += "To change it, bake again with --from and --transform."
    if explainer.bundle.manifest.repairs:
        note += " Its model was repaired: compare it with the file from `repair --save-weights`."
    fault_table = Table("Beyond the tolerance", ("File", "Difference", "Cause"), fault_rows, note)
    summary = _build_summary_tables(data, compared, spec, has_exact=bool(exact_explainer))
    return Document(f"Verifying {spec.name}", data, [*summary, fault_table])


def _build_summary_tables(
    data: dict[str, Any], compared: Sequence[_ImageComparison], spec: ModelSpec, has_exact: bool
) -> list[Table]:
    """Tabulate the JSON `data`. `has_exact` is whether exact mode was compared too."""
    rows: list[tuple[str, object]] = [
        ("Served with", "{engine}, {precision}, {decoding} decoding".format_map(data)),
        ("Images compared", len(compared)),
    ]
    if spec.output != "regression":
        rows.append(("Same prediction", sum(row.same_top_1 for row in compared)))
        rows.append(("Largest difference of a probability", data["largest_probability_difference"]))
    rows.append(("Largest difference of a logit", data["largest_difference"]))
    if has_exact:
        rows.append(("Limit on their root mean square", data["rms_limit"]))
        rows.append(("Largest difference in exact mode", data["largest_exact_difference"]))
    rows += [("Tolerance", data["tolerance"]), ("Passed", data["passed"])]
    origins = [(key.title(), text) for key, text in data["compared_with"].items()]
    outputs = Table("The served outputs against those", ("", ""), rows)
    return [Table("Compared with", ("", ""), origins), outputs]


def _compare_result(
    result: Result, reference: ReferenceOutputs, spec: ModelSpec, file: str, cause: str | None
) -> _ImageComparison:
    predictions = sorted(result.predictions, key=lambda prediction: prediction.index)
    logits = np.array([prediction.logit for prediction in predictions])
    expected_logits, expected = reference.logits[0].numpy(), reference.probabilities[0].numpy()
    probability_difference, is_same = None, True
    if spec.output != "regression":
        probabilities = np.array([prediction.probability for prediction in predictions])
        probability_difference = _get_largest_magnitude(probabilities - expected)
        is_same = bool(logits.argmax() == expected_logits.argmax())
    if spec.output == "sigmoid":
        is_same = bool(((logits > 0) == (expected_logits > 0)).all())
    has_logits = reference.has_logits and not spec.split.returned_probabilities
    difference = _get_largest_magnitude(logits - expected_logits) if has_logits else None
    rms = _get_largest_magnitude(compute_logit_error(logits, expected_logits))
    return _ImageComparison(file, difference, probability_difference, rms, is_same, cause)


def _get_largest_magnitude(values: Array | float) -> float:
    """Return the largest absolute value as a finite number, which JSON can hold."""
    return min(float(np.nan_to_num(np.abs(values).max(), nan=np.inf)), 1e30)


def _get_maximum(values: Iterable[float | None]) -> float | None:
    return max((value for value in values if value is not None), default=None)


def _get_error_limit(explainer: Explainer) -> float | None:
    """Return the limit on the RMS logit error of the explainer's mode, if one was measured."""
    inference = explainer.inference
    for record in select_effective_agreements(explainer.bundle.manifest.agreements):
        if (record.engine, record.mode) == (inference.name, inference.mode) and record.logit_error:
            return _ERROR_FACTOR * record.logit_error
    return None


def _find_mode_fault(
    served: _ImageComparison, exact: _ImageComparison, tolerance: float, error_limit: float | None
) -> str | None:
    """Return how a faster mode fails on one image, or None."""
    if exact.same_top_1 and not served.same_top_1:
        return "The faster mode changes the prediction."
    if error_limit is not None and served.rms_difference > error_limit + tolerance:
        return "The faster mode changes the logits by more than was measured for it."
    return None


def _open_with_pillow(file: Path, rules: PixelRules) -> tuple[Image.Image, list[str], str | None]:
    """Open `file` as training code does, so that the bundle's decoding is tested too.

    Return the image, the decoding steps that were copied from the bundle, and the cause of any
    difference from the bundle's pixels.
    """
    decoded, image = decode_image(file, rules), open_image(file)
    steps = ["turned upright by EXIF"] if decoded.orientation != 1 else []
    if not is_high_bit_depth(image):
        rgb = apply_orientation(image.convert("RGB"), decoded.orientation)
        if rgb.tobytes() == decoded.image.tobytes():
            return rgb, steps, None
        if image.has_transparency_data and rules.transparency == "white":
            return rgb, steps, 'The bundle puts white behind it: see transparency = "ignore".'
        if image.info.get("icc_profile") and rules.colour_profiles:
            return rgb, steps, "The bundle applies its ICC profile: see colour_profiles."
    # Pillow would clip it to white, so the bundle's decoding is used.
    return decoded.image, [*steps, "scaled to 8 bits"], None


def _run_pipeline(
    pipeline: ReferencePipeline, image: Image.Image, spec: ModelSpec
) -> ReferenceOutputs:
    inputs = torch.from_numpy(transforms.run_transform(pipeline.transform, image))[None]

    def run_model() -> object:
        try:
            return pipeline.module(inputs)
        except Exception as error:  # The user's code.
            raise ModelError(f"Your model failed on your transform's output: {error!r}") from error

    # One output of a classifier always has a sigmoid.
    is_binary = spec.split.mirrored and pipeline.output != "regression"
    output_type = spec.output if is_binary else pipeline.output or spec.output
    reference = compute_reference_outputs(run_model, spec.split, output_type, 1)
    if (output_count := reference.logits.shape[1]) != len(spec.labels):
        raise ModelError(f"Your model has {output_count} outputs; expected {len(spec.labels)}.")
    return reference
