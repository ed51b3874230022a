"""Planning a bake: everything that can fail before the model runs over the data."""

import time
from dataclasses import dataclass
from typing import Any

from torch import nn

from conceptserve.baking.config.model_loading import load_model
from conceptserve.baking.config.request import BakeRequest, resolve_request
from conceptserve.baking.inputs import BakeInputs, SkippedFiles, find_inputs
from conceptserve.baking.revisions.carry_over import CarryOver, prepare_carry_over
from conceptserve.baking.runner import ShardRunner, WorkerContext
from conceptserve.baking.store import ActivationStore, estimate_entry_bytes
from conceptserve.baking.validation import input_checks
from conceptserve.baking.validation.model_checks import check_engine, prepare_stored_model
from conceptserve.engines import hardware
from conceptserve.engines.selection import open_engine
from conceptserve.methods.detection.detectors import COARSE_BLANK_COUNT
from conceptserve.models.loaders.base import LoadedClassifier
from conceptserve.models.loading import ModelSource
from conceptserve.models.spec import ModelSpec
from conceptserve.sources.class_labels.reader import ClassImageSummary
from conceptserve.sources.labeller.model import BYTES_PER_IMAGE, Labeller


@dataclass(frozen=True)
class BakePlan:
    """A bake whose model is loaded and whose data is located, but which has not run."""

    request: BakeRequest
    loaded_model: LoadedClassifier
    spec: ModelSpec
    stored_module: nn.Module
    """The model as the bundle stores it."""
    inputs: BakeInputs
    class_summary: ClassImageSummary
    skips: SkippedFiles
    carry_over: CarryOver
    runner: ShardRunner
    labeller: Labeller | None
    start_time: float
    """Cache entries that were used since this Unix time belong to the bake."""

    @property
    def required_bytes(self) -> int:
        """The approximate size of the bake's activations and labeller embeddings on disk."""
        entry_count = self.inputs.image_count + COARSE_BLANK_COUNT
        labeller_bytes = self.labeller_image_count * BYTES_PER_IMAGE
        return entry_count * estimate_entry_bytes(self.spec) + labeller_bytes

    @property
    def labeller_image_count(self) -> int:
        """An upper bound on the number of images that the labeller runs on."""
        inputs, recipe = self.inputs, self.request.recipe

        def count_class_images(max_per_class: int) -> int:
            counts = (min(max_per_class, len(examples)) for examples in inputs.classes.values())
            return len(inputs.unsorted) + sum(counts)

        has_naming = recipe.is_discovery_enabled and recipe.discovery.names
        naming_count = count_class_images(recipe.discovery.photos) if has_naming else 0
        if not inputs.words:
            return naming_count
        real_count = sum(map(len, [*inputs.real_datasets, inputs.reference, inputs.extra_images]))
        real_count += count_class_images(recipe.tcav.max_class_photos)
        return min(real_count, recipe.labeller.max_photos + naming_count)


def create_plan(model: ModelSource | None = None, **settings: Any) -> BakePlan:
    """Load the model, find the data, and check both. The arguments are those of `bake`."""
    start_time = time.time()
    request = resolve_request(model, **settings)
    runtime, progress = request.config.to_runtime(), request.progress
    bake_model = load_model(request)
    request, loaded, spec = bake_model.request, bake_model.loaded_model, bake_model.spec

    inputs = find_inputs(request.recipe, request.root, spec)
    summary = input_checks.check_inputs(inputs, spec, bake_model.transform, progress)
    stored = prepare_stored_model(loaded, spec, inputs, progress)
    skips = SkippedFiles(progress)
    for name, dataset in inputs.datasets.items():
        skips.add(name, len(dataset.examples) + len(dataset.skipped), dataset.skipped)
    carry = prepare_carry_over(request, inputs, runtime)
    for concept, examples in carry.taught.items():
        inputs.taught += [example.to_example(concept.key) for example in examples]

    inference = open_engine(spec, lambda: loaded.module, runtime, is_bulk=True)
    check_engine(inference, loaded.module, spec, inputs)
    if bake_model.has_guessed_labels:
        input_checks.confirm_label_order(inputs, spec, inference, progress)
    context = WorkerContext(spec, inference, ActivationStore.from_spec(spec, inference.name))
    runner = ShardRunner(context, runtime.threads or hardware.count_cpus(), progress)
    labeller = None
    if request.config.needs_labeller:
        labeller = Labeller.open(request.config.labeller.model, runtime, progress)
    return BakePlan(
        request, loaded, spec, stored, inputs, summary, skips, carry, runner, labeller, start_time
    )
