"""The steps of one batch: preprocess, run the model, score the concepts, build the results."""

import logging
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from conceptserve.bundle.storage import Bundle
from conceptserve.core.arrays import Array, Batch
from conceptserve.core.errors import ConceptServeError, OptionError
from conceptserve.core.options import Options
from conceptserve.core.result import ModelInfo, Result
from conceptserve.engines.agreement import compute_margins
from conceptserve.engines.base import Inference
from conceptserve.explain.batch_options import (
    DecodedRequests,
    compute_grad_outputs,
    compute_output_sizes,
    encode_options,
    resolve_class_indices,
)
from conceptserve.explain.examples import ExampleFinder
from conceptserve.explain.overlay.plotter import HeatmapGrids
from conceptserve.explain.reporter import Reporter
from conceptserve.explain.result_structs import ResultStruct
from conceptserve.explain.scorer import ConceptScorer
from conceptserve.images.decoding.decoder import ImageSource
from conceptserve.images.geometry import ImageMetadata
from conceptserve.images.preprocessing.preprocessor import convert_model_inputs
from conceptserve.models.spec import create_probe_jpeg, create_probe_pixels

log = logging.getLogger(__name__)

ImageRequest = tuple[ImageSource, Options]
StageCallback = Callable[[str, float], None]
"""Receives the name and the duration in seconds of each stage of a batch."""


class BatchSettings(NamedTuple):
    """How a batch is run. `Explainer.explain` and `Explainer.run` describe the fields."""

    normalised: bool = False
    keep_heatmaps: bool = False
    """Whether to compute heat maps for `Result.plot`, even if `Options.heatmaps` is False."""
    stopwatch: StageCallback | None = None
    cores: int | None = None


class ExplainedImage(NamedTuple):
    """One image's result, with what is needed to plot it."""

    result: ResultStruct
    image: ImageSource
    heatmaps: HeatmapGrids | None

    def to_result(self) -> Result:
        return self.result.to_result()

    def to_json(self) -> bytes:
        return self.result.to_json()


class BatchRunner:
    """Runs batches on one `Inference`, from any number of threads."""

    def __init__(
        self,
        bundle: Bundle,
        inference: Inference,
        scorer: ConceptScorer,
        reporter: Reporter,
        example_finder: ExampleFinder,
    ) -> None:
        self._inference, self._scorer, self._reporter = inference, scorer, reporter
        self._example_finder = example_finder
        self._spec, self._concept_count = bundle.manifest.model, len(bundle.manifest.concepts)
        self.info = ModelInfo(
            name=self._spec.name,
            bundle=bundle.digest,
            precision=inference.mode.precision,
            decoding=inference.mode.decoding,
            engine=inference.provider.library,
            repaired=bool(bundle.manifest.repairs),
        )
        # A list, because its `append` and `pop` are atomic.
        self._active_batches: list[None] = []
        self._exact = inference.exact and BatchRunner(
            bundle, inference.exact, scorer, reporter, example_finder
        )
        self._gpu_scorer = None
        if inference.device_engine:
            from conceptserve.explain.gpu_scorer import GpuScorer

            self._gpu_scorer = GpuScorer(bundle, inference.device_engine, inference.batcher.size)

    def run[T](
        self,
        requests: Sequence[ImageRequest],
        settings: BatchSettings,
        convert: Callable[[ExplainedImage], T],
    ) -> list[T | ConceptServeError]:
        """Return each request's error, or `convert` applied to its result.

        On an out-of-memory error, the batch is split and retried.
        """
        self._active_batches.append(None)
        try:
            run_batch = partial(self._run_batch, settings=settings)
            return [
                convert(outcome) if isinstance(outcome, ExplainedImage) else outcome
                for outcome in self._inference.batcher.run(run_batch, requests, lambda error: error)
            ]
        finally:
            self._active_batches.pop()

    def validate_options(self, options: Options) -> None:
        """Raise OptionError if `options` name an unknown class, or need a missing gallery."""
        resolve_class_indices(options, self._spec)
        if options.examples:
            self._example_finder.require_gallery()

    def warm_up(self, cores: int | None) -> None:
        """Run each code path that a request can take, or raise."""
        batcher, pixels = self._inference.batcher, create_probe_pixels(self._spec.preprocessing, 1)
        for core_count in (1, cores or batcher.concurrency):
            self._inference.engine.run(pixels, cores=core_count)
        requests = [(create_probe_jpeg(), Options())] * batcher.size
        for outcome in self.run(requests, BatchSettings(), ExplainedImage.to_result):
            if isinstance(outcome, ConceptServeError):
                raise outcome
        if self._exact:
            self._exact.warm_up(cores)

    def _run_batch(
        self, requests: Sequence[ImageRequest], settings: BatchSettings
    ) -> list[ExplainedImage | ConceptServeError]:
        start_time = time.perf_counter()
        outcomes: dict[int, ExplainedImage | ConceptServeError] = {}
        images: dict[int, ImageSource] = {}
        for index, (image, options) in enumerate(requests):
            try:
                self.validate_options(options)
                images[index] = image
            except OptionError as error:
                outcomes[index] = error.with_traceback(None)

        if settings.normalised:
            pixels, metas = convert_model_inputs(list(images.values()), self._spec.preprocessing)
        else:
            pixels, metas = self._inference.preprocess(list(images.values()))
        decoded: dict[int, tuple[ImageMetadata, Options]] = {}
        for index, meta in zip(images, metas, strict=True):
            if isinstance(meta, ImageMetadata):
                decoded[index] = meta, requests[index][1]
            else:
                outcomes[index] = meta
        if settings.stopwatch:
            settings.stopwatch("decode", time.perf_counter() - start_time)

        if decoded:
            sources = [images[index] for index in decoded]
            explained = self._explain_pixels(pixels, list(decoded.values()), sources, settings)
            outcomes.update(zip(decoded, explained, strict=True))
        return [outcomes[index] for index in range(len(requests))]

    def _explain_pixels(
        self,
        pixels: Batch,
        requests: DecodedRequests,
        images: list[ImageSource],
        settings: BatchSettings,
    ) -> list[ExplainedImage | ConceptServeError]:
        """Explain preprocessed images. `requests` and `images` follow the rows of `pixels`."""
        start_time = time.perf_counter()
        batch_options = encode_options(requests, self._spec)
        sizes = compute_output_sizes(requests, self._concept_count)
        if settings.keep_heatmaps and sizes.explain:
            sizes = sizes._replace(heatmaps=True)
        is_only_batch = len(self._active_batches) == 1
        cores = settings.cores or (self._inference.batcher.concurrency if is_only_batch else 1)

        if self._gpu_scorer and not settings.normalised:  # Those pixels are not on the device.
            scores, margins = self._gpu_scorer(pixels, batch_options, sizes)
            model_end_time = time.perf_counter()
        else:
            select_outputs = partial(compute_grad_outputs, batch_options) if sizes.explain else None
            outputs = self._inference.engine.run(pixels, select_outputs, cores)
            margins = compute_margins(outputs.logits, self._spec)
            model_end_time = time.perf_counter()
            try:
                scores = self._scorer(outputs, batch_options, sizes)
            except Exception:  # The predictions are still returned.
                log.exception("The explanation failed")
                scores = self._scorer(outputs, batch_options, sizes._replace(explain=False))

        outcomes: list[ExplainedImage | ConceptServeError] = []
        for row, result in enumerate(self._reporter.build_results(scores, requests, self.info)):
            if isinstance(result, ConceptServeError):
                outcomes.append(result)
                continue
            heatmaps = None
            if settings.keep_heatmaps and scores.concepts:
                grids = scores.concepts.heatmaps[row, : len(result.concepts)].copy()
                heatmaps = HeatmapGrids(grids, requests[row][0].view.window_box)
            image = pixels[row] if settings.normalised else images[row]
            result = self._example_finder.add_examples(result, requests[row][1].examples)
            outcomes.append(ExplainedImage(result, image, heatmaps))
        concept_seconds = time.perf_counter() - model_end_time

        if self._exact and (rows := self._find_near_ties(margins, requests)):
            near_ties = [(images[row], requests[row][1]) for row in rows]
            exact_settings = settings._replace(stopwatch=None, cores=cores)
            exact_outcomes = self._exact._run_batch(near_ties, exact_settings)
            for row, outcome in zip(rows, exact_outcomes, strict=True):
                outcomes[row] = outcome
        if settings.stopwatch:
            settings.stopwatch("model", time.perf_counter() - start_time - concept_seconds)
            settings.stopwatch("concepts", concept_seconds)
        return outcomes

    def _find_near_ties(self, margins: Array, requests: DecodedRequests) -> list[int]:
        """Return the rows whose class the faster mode may have changed, or whose margin is NaN."""
        is_low_precision = self._inference.mode.precision != "float32"
        rows = [row for row, (meta, _) in enumerate(requests) if is_low_precision or meta.fast_path]
        return [row for row in rows if not margins[row] > self._inference.tie_margin]
