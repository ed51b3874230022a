"""The stage that runs the model, and writes each image's activations to the store."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from conceptserve.baking.runner import WorkerContext
from conceptserve.baking.store import StoredActivations
from conceptserve.core.arrays import Array, Pixels
from conceptserve.core.errors import ImageError, ModelError
from conceptserve.engines.base import make_one_hot_grad_outputs
from conceptserve.images.geometry import Size
from conceptserve.sources.dataset import Example, WindowImage, create_thumbnail


@dataclass(frozen=True, slots=True)
class StoreEntry:
    digest: str
    key: str
    size: Size


@dataclass(frozen=True)
class _UnstoredImage:
    key: str
    target: int | None
    pixels: Pixels
    geometry: Array


def store_activations(
    context: WorkerContext, shard: list[tuple[Example, int | None]]
) -> list[StoreEntry | str]:
    """Store the activations of each (example, class) in `shard`. Return its entry or its error."""
    preprocessing = context.spec.preprocessing
    results: list[StoreEntry | str] = []
    pending: dict[str, _UnstoredImage] = {}
    for example, label in shard:
        # The gradient of a linear head does not depend on the image.
        target = label if context.inference.linear_head is None else None
        try:
            data = example.read()
            digest = hashlib.sha256(data).hexdigest()
            key = digest + ("-window" if isinstance(example.image, WindowImage) else "")
            key += "" if target is None else f"-{target}"
            geometry = pending[key].geometry if key in pending else context.store.read_geometry(key)
            if geometry is None:
                pixels, meta = example.preprocess(data, preprocessing)
                geometry = np.array([*meta.view.image_size, meta.orientation])
                pending[key] = _UnstoredImage(key, target, pixels, geometry)
            results.append(StoreEntry(digest, key, (int(geometry[0]), int(geometry[1]))))
        except ImageError as error:
            results.append(str(error))
    context.batcher.run(partial(_run_batch, context), list(pending.values()))
    return results


def _run_batch(context: WorkerContext, batch: Sequence[_UnstoredImage]) -> list[_UnstoredImage]:
    # Pad the batch: rounding depends on its size, and a resumed bake must give the same numbers.
    padded = [*batch, *[batch[0]] * (context.batcher.size - len(batch))]
    grad_outputs = None
    if any(image.target is not None for image in batch):
        grad_outputs = make_one_hot_grad_outputs([image.target or 0 for image in padded])
    result = context.engine.run(np.stack([image.pixels for image in padded]), grad_outputs)
    if not np.isfinite(result.logits).all():
        raise ModelError("The model's logits are not finite for some images.")
    for row, image in enumerate(batch):
        gradients = np.zeros(0, np.float32)
        if image.target is not None and result.gradients is not None:
            gradients = result.gradients[row]
        outputs = result.logits[row], result.features[row], result.early_features[row], gradients
        thumbnail = create_thumbnail(image.pixels)
        context.store.put(image.key, StoredActivations(*outputs, thumbnail, image.geometry))
    return list(batch)
