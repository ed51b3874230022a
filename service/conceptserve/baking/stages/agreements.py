"""The stage that measures how well faster inference modes agree with float32."""

from pathlib import Path

from torch import nn

from conceptserve.baking.runner import ShardRunner
from conceptserve.baking.stages.images import BakeImage, ImageSets, deduplicate_images
from conceptserve.engines.agreement import MAX_IMAGES, MIN_IMAGES, Agreement, ProbeOutput
from conceptserve.engines.selection import EngineTrial, list_engine_trials
from conceptserve.images.preprocessing.fast_jpeg import get_reduction_factor


def measure_agreements(
    runner: ShardRunner, model: nn.Module, images: ImageSets
) -> tuple[Agreement, ...]:
    """Measure each faster mode for which `images` has enough samples.

    The float32 outputs come from the store, so each mode costs one more pass over its sample.
    """
    context, spec = runner.context, runner.context.spec
    candidates = deduplicate_images(images.training, *images.classes.values())
    # Synthetic and downscaled images are not representative of served images.
    originals = [image for image in candidates if isinstance(image.source.image, Path)]
    if len(originals) < MIN_IMAGES:
        return ()

    def is_large(image: BakeImage) -> bool:
        return get_reduction_factor(spec.preprocessing.compute_view(image.size)) > 1

    def measure_trial(trial: EngineTrial) -> Agreement | None:
        sample = list(filter(is_large, originals)) if trial.needs_large_images else originals
        if len(sample) < MIN_IMAGES:
            return None

        def read_output(index: int) -> ProbeOutput:
            stored = sample[index].read_activations(context)
            return ProbeOutput(stored.logits, stored.features)

        readers, stage = [image.source.read for image in sample[:MAX_IMAGES]], runner.progress.stage
        return trial.measure(context.inference, spec, lambda: model, readers, stage, read_output)

    return tuple(filter(None, map(measure_trial, list_engine_trials(context.inference, spec))))
