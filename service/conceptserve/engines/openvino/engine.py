"""The OpenVINO engine, which is the default on a CPU."""

import logging
from collections.abc import Callable

import numpy as np

from conceptserve.core.arrays import Array, Pixels
from conceptserve.engines import base
from conceptserve.engines.base import EngineSettings, GradOutputs, Inference, ModuleFactory
from conceptserve.engines.openvino import compilation, rewriting
from conceptserve.engines.openvino.bindings import ov
from conceptserve.engines.openvino.compilation import CompiledGraph, compile_lazily, join_batches
from conceptserve.engines.openvino.graph_cache import load_classifier_graph
from conceptserve.engines.openvino.graph_head import GraphHead
from conceptserve.models.spec import ModelSpec, create_probe_pixels

log = logging.getLogger(__name__)

_MAX_THREADS_PER_IMAGE = 8
# Real images have more rounding error than the probe, and all batch sizes must agree within 0.001.
_TIGHT_TOLERANCE = 1.5e-4
_WINOGRAD_WARNING = "Winograd's method changes the logits of %s, so batches of %d run without it."
_HeadFunction = Callable[[Pixels, Array, GradOutputs | None], base.HeadOutputs]


class OpenVinoProvider(base.Provider):
    def has_bfloat16(self) -> bool:
        return "BF16" in ov.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")

    def open(self, spec: ModelSpec, module: ModuleFactory, settings: EngineSettings) -> Inference:
        engine = OpenVinoEngine(spec, module, settings)
        batcher = base.Batcher(compilation.BATCH_SIZE, settings.threads)
        return self.on_cpu(engine, spec, settings, batcher, engine.linear_head)


class OpenVinoEngine:
    """Runs a converted model with one single-threaded stream per core, on shared weights.

    A single image uses one stream on several cores. With `is_bulk`, short batches are padded, so
    that one compiled variant is enough. A nonlinear head runs separately, in float32.
    """

    def __init__(self, spec: ModelSpec, module: ModuleFactory, settings: EngineSettings) -> None:
        self._spec, self._settings = spec, settings
        graph = load_classifier_graph(spec, module, settings.stored_model_digest)
        self._graph, self._get_variant = graph.model, compile_lazily(self._compile_variant)
        self.rewrites: dict[tuple[int, int], rewriting.RewriteSummary] = {}
        """The rewrites of each compiled variant that has any, by batch size and thread count."""
        self._head: _HeadFunction | None = None
        self.linear_head: base.LinearHead | None = None
        if spec.split.linear_head:
            self.linear_head = base.LinearHead(graph.head_weights, spec.split.layer.grid)
        elif graph.has_head(spec.split):
            self._head = GraphHead(graph.model, spec, settings.threads, settings.is_bulk)
            self._graph = graph.model.clone()
            self._graph.remove_result(self._graph.results[0])
        else:
            from conceptserve.engines.torch.traced_head import TracedHead

            self._head = TracedHead(module(), spec)

    def run(
        self, pixels: Pixels, grad_outputs: GradOutputs | None = None, cores: int = 1
    ) -> base.ModelOutputs:
        results = []
        for batch in compilation.split_fixed_batches(pixels, self._settings.is_bulk):
            threads = min(cores, _MAX_THREADS_PER_IMAGE) if len(batch) == 1 else 1
            results.append(self._get_variant(len(batch), threads)(batch))
        outputs = [join_batches(arrays, len(pixels)) for arrays in zip(*results, strict=True)]
        return self._run_head(pixels, outputs, grad_outputs)

    def _run_head(
        self, pixels: Pixels, outputs: list[Array], grad_outputs: GradOutputs | None
    ) -> base.ModelOutputs:
        """Complete the graph's `outputs` with the head's logits and gradients."""
        split = self._spec.split
        empty = np.zeros((len(pixels), *split.map_grid, 0), np.float32)
        early_features = outputs[-1] if split.early_layers else empty
        if self._head:
            logits, features, gradients = self._head(pixels, outputs[0], grad_outputs)
        else:
            logits, features, gradients = outputs[0], outputs[1], None
            if grad_outputs and self.linear_head:
                gradients = self.linear_head.compute_gradients(grad_outputs(logits))
        return base.ModelOutputs(logits, features, early_features, gradients)

    def _compile_variant(self, batch_size: int, threads: int) -> CompiledGraph:
        preprocessing, precision = self._spec.preprocessing, self._settings.mode.precision
        streams = self._settings.threads if threads == 1 else 1
        original = self._graph.clone()
        original.reshape([batch_size, *preprocessing.shape])
        for conservative in (False, True) if precision == "float32" else ():
            rewritten = original.clone()
            summary = rewriting.rewrite_graph(rewritten, threads, conservative)
            compiled = CompiledGraph(rewritten, precision, streams, threads)
            # A larger batch has more of its layers rewritten, so every variant is checked.
            pixels = create_probe_pixels(preprocessing, 1).repeat(batch_size, axis=0)
            logits = self._run_head(pixels, compiled(pixels), None).logits
            tolerance = _TIGHT_TOLERANCE if summary.is_aggressive else None
            if base.has_probe_logits(logits, self._spec, precision, tolerance):
                self.rewrites[batch_size, threads] = summary
                return compiled
            if not summary.is_aggressive:
                if summary.tile_sizes:
                    log.warning(_WINOGRAD_WARNING, self._spec.name, batch_size)
                break
        return CompiledGraph(original, precision, streams, threads)
