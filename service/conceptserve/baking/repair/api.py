"""`conceptserve.repair`, the Python form of the repair command."""

import copy
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from os import PathLike
from pathlib import Path

from torch import nn

from conceptserve.analysis.document import format_count, format_names
from conceptserve.baking.repair import fitting
from conceptserve.baking.repair.cue_selection import find_concepts
from conceptserve.baking.repair.export import WeightsExporter
from conceptserve.baking.repair.last_layer import LastLayer, LayerInputEngine, find_last_layer
from conceptserve.baking.repair.observations import Observations, Observer
from conceptserve.baking.repair.proof import RepairProof, measure_repair
from conceptserve.baking.repair.result import RepairResult, RepairStatus
from conceptserve.baking.repair.revision import RepairedModel, write_repaired_bundle
from conceptserve.bundle import storage
from conceptserve.bundle.repairs import DEFAULT_MAX_ACCURACY_DROP, RepairRecord
from conceptserve.bundle.storage import Bundle, BundleLocation
from conceptserve.core.errors import OptionError
from conceptserve.core.options import Runtime
from conceptserve.core.progress import Progress, QuietProgress
from conceptserve.core.records import validate
from conceptserve.engines.selection import open_engine
from conceptserve.explain.explainer import Explainer
from conceptserve.models.loading import ModelSource, restore_model
from conceptserve.sources.class_labels.reader import read_classes

type PathArgument = str | PathLike[str]

# The fraction of the images, or of the bundle's sample of its own, that must be in both.
_MIN_TRAINING_OVERLAP = 0.1


def repair(
    bundle: BundleLocation | Bundle,
    images: PathArgument,
    *,
    out: PathArgument,
    ignore: str | Sequence[str] = (),
    test: PathArgument | None = None,
    image_directory: PathArgument | None = None,
    save_weights: PathArgument | None = None,
    max_accuracy_drop: float = DEFAULT_MAX_ACCURACY_DROP,
    model: ModelSource | None = None,
    device: str = "auto",
    engine: str = "auto",
    threads: int | None = None,
    progress: Progress | None = None,
) -> RepairResult:
    """Write a copy of a bundle whose model's last linear layer ignores some concepts.

    Args:
        bundle: The bundle, or its directory or URL. None is the default bundle.
        images: Labeled images: a directory with one subdirectory per class, or a table.
        out: The new bundle's directory or URL.
        ignore: Names or ids of concepts. Default: the shortcuts that an audit of `images` confirms.
        test: Other labeled images to measure on. Default: held-out folds of `images`.
        image_directory: Where the images of a table are. Default: beside it.
        save_weights: A new file for the changed model, in the form in which it was baked.
        max_accuracy_drop: How far overall accuracy may fall, from 0 to 1.
        model: A custom architecture or a weights file, as for `Explainer.load`. It is not changed.
        device: "auto", "cpu" or a CUDA device.
        engine: "auto", "torch" or "openvino".
        threads: The number of threads. Default: one for each core.
        progress: Receives each stage and note.

    Returns:
        The measurements, and the new bundle. If there is no shortcut, or the measurements do not
        support the repair, nothing is written, `bundle` is None and `summary` says why.

    Raises:
        ConceptServeError: The model does not end in a linear layer, or an argument is invalid.
    """
    progress = progress or QuietProgress()
    storage.ensure_output_is_empty(out)
    if not 0 <= max_accuracy_drop <= 1:
        raise OptionError(f"max_accuracy_drop is {max_accuracy_drop}; expected 0 to 1.")
    settings = {"device": device, "engine": engine, "threads": threads, "precision": "float32"}
    runtime = validate(Runtime, settings, OptionError)
    previous = bundle if isinstance(bundle, Bundle) else storage.open_bundle(bundle)
    spec = previous.manifest.model
    if spec.output == "regression":
        raise OptionError(f"A repair needs classes, but {spec.name} is a regression model.")
    names = [ignore] if isinstance(ignore, str) else list(ignore)
    concept_indices = find_concepts(previous, names)
    classes = _read_labeled_images(previous, images, image_directory)
    test_classes = test and _read_labeled_images(previous, test, image_directory, is_test=True)
    module = restore_model(spec, previous.weights, model)
    layer, exporter = find_last_layer(module, spec), None
    if save_weights is not None:
        _ensure_separate_outputs(Path(save_weights), out, previous)
        exporter = WeightsExporter.from_bundle(previous, module, Path(save_weights), progress)
        exporter.check_round_trip(layer.keys)

    observer = Observer(_open_explainer(previous, module, layer, runtime, model), progress)
    observed = observer.observe_images(classes, concept_indices)
    if not observed.cues:
        return _create_empty_result(observed)
    is_training_data = _is_bake_data(previous, observed)
    fit = fitting.fit_layer(observed, layer, spec, is_training_data, max_accuracy_drop)
    measured, changes = observed, fit.held_out
    if test_classes:
        measured = observer.observe_test_images(test_classes, observed.selection)
        changes = fitting.compute_changes(fit.update, measured)
    proof = measure_repair(measured, changes, is_training_data and not test)
    result = RepairResult(
        status="refused",
        summary="",
        concepts=observed.selection.concepts,
        proof=proof,
        measured_on="test" if test else "folds",
        strength=fit.strength,
        limits=_list_limits(previous, observed, measured, is_training_data),
        skipped=[*observed.skipped, *(measured.skipped if test else ())],
    )
    if objection := proof.find_objection(max_accuracy_drop):
        return replace(result, summary=f"Nothing was written. {objection}")

    tensors = layer.compute_tensors(module.state_dict(), fitting.to_layer_update(fit.update, spec))
    record = _create_record(previous, observed, layer, proof, is_automatic=not names)
    logits = observed.outputs.logits
    new_logits = logits + fit.update.compute_change(observed.outputs.layer_inputs)
    with exporter.stage_export(tensors) if exporter else nullcontext(tensors) as stored_tensors:
        pooled = observed.outputs.pooled_features
        repaired = RepairedModel(
            module, layer, fit.update, stored_tensors, record, classes, pooled, (logits, new_logits)
        )
        # PyTorch needs no conversion, which would take longer than a gallery of a few classes.
        runtime = runtime.model_copy(update={"engine": "torch"} if engine == "auto" else {})
        new_bundle = write_repaired_bundle(previous, repaired, out, runtime, progress)
    return replace(
        result,
        status="repaired",
        summary=f"Repaired: the model in {out} ignores {format_names(record.concept_names)}.",
        bundle=new_bundle,
        weights_file=exporter.target if exporter else None,
    )


def _read_labeled_images(
    bundle: Bundle, path: PathArgument, image_directory: PathArgument | None, is_test: bool = False
) -> dict[int, list[Path]]:
    """Call `read_classes`. Test images may be a directory although `images` is a table."""
    is_ignored = image_directory is None or (is_test and not Path(path).is_file())
    directory = None if is_ignored else Path(image_directory or "")
    return read_classes(Path(path), bundle.manifest.model, directory)


def _ensure_separate_outputs(weights_file: Path, out: PathArgument, previous: Bundle) -> None:
    for directory in (Path(out).resolve(), previous.path):
        if weights_file.resolve().is_relative_to(directory) or directory.is_relative_to(
            weights_file.resolve()
        ):
            raise OptionError(f"--save-weights {weights_file} overlaps the bundle {directory}.")


def _open_explainer(
    bundle: Bundle, module: nn.Module, layer: LastLayer, runtime: Runtime, model: ModelSource | None
) -> Explainer:
    """Open `bundle` on a `LayerInputEngine`. Only PyTorch exposes an input that is not pooled."""
    manifest = bundle.manifest
    runtime = runtime.model_copy(update={} if layer.is_pooled else {"engine": "torch"})
    digest = manifest.files.get(storage.WEIGHTS_FILENAME) if model is None else None
    # An engine may move its module to a GPU.
    inference = open_engine(
        manifest.model, lambda: copy.deepcopy(module), runtime, (), False, digest
    )
    engine = LayerInputEngine(inference.engine, layer)
    return Explainer(bundle, replace(inference, engine=engine, device_engine=None))


def _is_bake_data(bundle: Bundle, observed: Observations) -> bool:
    """Return whether the bake saw many of the images, which are then probably training images."""
    if (reference := bundle.novelty_reference) is None:
        return False
    features = observed.outputs.pooled_features
    overlap = reference.count_stored_images(features) / min(len(features), len(reference.kept))
    return overlap >= _MIN_TRAINING_OVERLAP


def _create_empty_result(observed: Observations) -> RepairResult:
    count = format_count(len(observed.outputs.logits), "photo")
    summary = f"An audit of {count} confirms no shortcut, so nothing was written."
    if observed.selection.limits:
        summary = f"Nothing was written: an audit of {count} cannot decide if there is a shortcut."
    status: RepairStatus = "refused" if observed.selection.limits else "no_shortcut"
    return RepairResult(status, summary, limits=observed.selection.limits, skipped=observed.skipped)


def _list_limits(
    bundle: Bundle, observed: Observations, measured: Observations, is_training_data: bool
) -> list[str]:
    limits, labels = list(observed.selection.limits), bundle.manifest.model.labels
    if measured is observed and is_training_data:
        limits.append(
            "The bake saw these photos. If the model was trained on them, it is less accurate on "
            "new photos than the figures before the repair show: add --test."
        )
    if measured is not observed and (count := observed.count_shared_images(measured)):
        limits.append(
            f"{count:,} of the test photos were also used for the fit, which inflates the figures "
            "after the repair."
        )
    sample = observed.samples[0]
    count = len(labels) - len(fitting.list_fitted_classes(sample))
    if sample.binary_label is None and count:
        limits.append(
            f"The weights of {format_count(count, 'class')} with fewer than "
            f"{fitting.MIN_CLASS_IMAGES} photos are unchanged. Other classes' new weights can "
            "still affect their accuracy."
        )
    return limits


def _create_record(
    previous: Bundle,
    observed: Observations,
    layer: LastLayer,
    proof: RepairProof,
    is_automatic: bool,
) -> RepairRecord:
    overall, worst = proof.overall, proof.worst_group
    assert worst is not None
    return RepairRecord(
        concepts=observed.selection.concepts,
        is_automatic=is_automatic,
        parameters=layer.keys,
        previous_bundle=previous.digest,
        previous_weights_digest=previous.manifest.model.weights_digest,
        image_count=len(observed.outputs.logits),
        accuracy=(overall.before.accuracy, overall.after.accuracy),
        worst_group_accuracy=(worst.before.accuracy, worst.after.accuracy),
    )
