"""The model and the scorer as one function on a device, with one small copy back."""

import logging
import math
from functools import partial

import numpy as np
import torch
from torch import Tensor

from conceptserve.bundle.storage import Bundle
from conceptserve.core.arrays import Array, Batch, as_batch, as_tensor
from conceptserve.core.options import Options
from conceptserve.engines.agreement import compute_margins
from conceptserve.engines.base import DeviceEngine
from conceptserve.engines.torch.cuda import record_graphs
from conceptserve.explain.batch_options import NO_CLASS, OutputSizes, compute_grad_outputs
from conceptserve.explain.scorer import BatchScores, ClassScores, ConceptScorer, ConceptScores
from conceptserve.models.spec import create_probe_pixels

log = logging.getLogger(__name__)

# With heat maps, because `Explainer.explain` always keeps them, for `Result.plot`.
_DEFAULT_SIZES = OutputSizes(Options().top_k, int(Options().concepts), heatmaps=True)
_GRAPH_BATCH_SIZES = (1, 8, 32, 64)

PackedLayout = list[tuple[tuple[int, ...], bool]]
"""For the margins and each field of the scores: its shape for one image, and if it is integral."""


class GpuScorer:
    """Runs the model and the scorer on a GPU.

    Requests within `_DEFAULT_SIZES` replay a CUDA graph. Larger ones run eagerly.
    """

    def __init__(self, bundle: Bundle, engine: DeviceEngine, batch_size: int) -> None:
        self._engine = engine
        self._spec = spec = bundle.manifest.model
        pixels = create_probe_pixels(spec.preprocessing, 1)
        batch_options = [[NO_CLASS, NO_CLASS, 0, 0, 0, 1, 1.0]]
        example = [torch.tensor(array, device=engine.device) for array in (pixels, batch_options)]
        self._scorer = ConceptScorer.from_bundle(bundle, like=as_batch(example[0]))
        self._layout = self._score_and_pack(_DEFAULT_SIZES, *example)[1]
        self._replay = record_graphs(
            lambda *batch: self._score_and_pack(_DEFAULT_SIZES, *batch)[0],
            example,
            [*_GRAPH_BATCH_SIZES, batch_size],
        )

    def __call__(
        self, batch: Batch, batch_options: Array, sizes: OutputSizes
    ) -> tuple[BatchScores, Array]:
        """Return a batch's scores and margins. If the explanation fails, it has no concepts."""
        pixels = as_tensor(batch)
        fits_graph = all(size <= limit for size, limit in zip(sizes, _DEFAULT_SIZES, strict=True))
        try:
            if self._replay and fits_graph and len(pixels) <= self._replay.max_batch_size:
                packed = self._replay(pixels, torch.from_numpy(batch_options))
                return _unpack_scores(packed.numpy(), self._layout)
            return self._run_eagerly(sizes, pixels, batch_options)
        except Exception as error:
            # On an out-of-memory error, the caller retries with smaller batches.
            if not sizes.explain or (isinstance(error, torch.OutOfMemoryError) and len(pixels) > 1):
                raise
            log.exception("The explanation failed")
        # Outside the `except` block, the failed attempt's tensors have been freed.
        return self._run_eagerly(sizes._replace(explain=False), pixels, batch_options)

    def _run_eagerly(
        self, sizes: OutputSizes, pixels: Tensor, batch_options: Array
    ) -> tuple[BatchScores, Array]:
        options = torch.tensor(batch_options, device=pixels.device)
        packed, layout = self._score_and_pack(sizes, pixels, options)
        return _unpack_scores(packed.cpu().numpy(), layout)

    def _score_and_pack(
        self, sizes: OutputSizes, pixels: Tensor, batch_options: Tensor
    ) -> tuple[Tensor, PackedLayout]:
        options = as_batch(batch_options)
        select_outputs = partial(compute_grad_outputs, options) if sizes.explain else None
        outputs = self._engine.run_on_device(pixels, select_outputs)
        scores = self._scorer(outputs, options, sizes)
        margins = compute_margins(outputs.logits, self._spec)
        arrays = margins, *scores.classes, *(scores.concepts or ())
        fields = [as_tensor(array) for array in arrays]
        layout = [(tuple(field.shape[1:]), not field.is_floating_point()) for field in fields]
        # float32 represents integers up to 2**24 exactly.
        return torch.cat([field[..., None].flatten(1).float() for field in fields], 1), layout


def _unpack_scores(packed: Array, layout: PackedLayout) -> tuple[BatchScores, Array]:
    parts = np.split(packed, np.cumsum([math.prod(shape) for shape, _ in layout])[:-1], axis=1)
    margins, *fields = [
        part.astype(np.int64 if is_integer else np.float32, copy=False).reshape(len(packed), *shape)
        for part, (shape, is_integer) in zip(parts, layout, strict=True)
    ]
    classes, concepts = fields[: len(ClassScores._fields)], fields[len(ClassScores._fields) :]
    scores = BatchScores(ClassScores(*classes), ConceptScores(*concepts) if concepts else None)
    return scores, margins
