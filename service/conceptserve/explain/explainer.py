"""The Explainer, which maps a batch of images to a result or an error for each."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from os import PathLike
from typing import TYPE_CHECKING, Any, Literal, Self, TypedDict, Unpack, overload

import numpy as np
from PIL import Image

from conceptserve.bundle.storage import WEIGHTS_FILENAME, Bundle, BundleLocation, open_bundle
from conceptserve.core.arrays import Array, Pixels
from conceptserve.core.errors import ConceptServeError, OptionError
from conceptserve.core.options import Options, Runtime
from conceptserve.core.records import validate
from conceptserve.core.result import Result
from conceptserve.engines.base import Inference
from conceptserve.engines.selection import open_engine
from conceptserve.explain import batch_options
from conceptserve.explain.batch_runner import (
    BatchRunner,
    BatchSettings,
    ExplainedImage,
    ImageRequest,
    StageCallback,
)
from conceptserve.explain.examples import ExampleFinder
from conceptserve.explain.overlay.plotter import Plotter
from conceptserve.explain.reporter import Reporter
from conceptserve.explain.scorer import ConceptScorer, Detections
from conceptserve.images.decoding.decoder import ImageSource, snapshot_image
from conceptserve.images.geometry import ImageMetadata, ViewGeometry
from conceptserve.images.preprocessing.preprocessor import preprocess_exact

if TYPE_CHECKING:
    from torch import nn

    from conceptserve.models.loading import ModelSource

Outcome = Result | ConceptServeError
SingleImage = str | PathLike[str] | bytes | bytearray | memoryview | Image.Image

_SINGLE_IMAGE_TYPES = (str, PathLike, bytes, bytearray, memoryview, Image.Image)


class _ExplainOptions(TypedDict, total=False):
    """The keyword parameters of `Explainer.explain`, for its overloads."""

    target: str | int | None
    versus: str | int | None
    top_k: int
    concepts: int | Literal["all"]
    heatmaps: bool
    explain: bool
    examples: int
    normalised: bool


@dataclass(frozen=True)
class ExplanationTrace:
    """One image's result with its pixels and activations, for analyses."""

    result: Result
    pixels: Pixels
    view: ViewGeometry
    orientation: int
    scorer: ConceptScorer
    detections: Detections
    logits: Array
    features: Array
    early_features: Array
    gradients: Array

    @property
    def target(self) -> int:
        assert self.result.target is not None
        return self.result.target.index

    def get_heatmap(self, concept: int, use_detector_maps: bool = False) -> Array:
        """Return the (rows, columns) heat map of `concept`. A detector's map is finer."""
        concepts = np.array([[concept]])
        heatmaps = self.scorer.compute_heatmaps(self.detections, concepts, use_detector_maps)
        return np.asarray(heatmaps[0, 0])


class Explainer:
    """A bundle with its model. One instance can serve any number of threads."""

    def __init__(self, bundle: Bundle, inference: Inference) -> None:
        self.bundle, self.inference = bundle, inference
        self.engine, self.batcher = inference.engine, inference.batcher
        self.spec = bundle.manifest.model
        self.scorer = ConceptScorer.from_bundle(bundle, like=np.zeros(0))
        self.example_finder = ExampleFinder(bundle)
        self._reporter = Reporter(bundle)
        self._runner = BatchRunner(
            bundle, inference, self.scorer, self._reporter, self.example_finder
        )
        self.info = self._runner.info

    @classmethod
    def load(
        cls,
        bundle: BundleLocation | Bundle = None,
        *,
        model: "ModelSource | None" = None,
        many: bool = False,
        precision: str = "auto",
        decoding: str = "auto",
        device: str = "auto",
        engine: str = "auto",
        threads: int | None = None,
    ) -> Self:
        """Open a bundle and its model.

        Args:
            bundle: A directory, a URL, or the result of `bake`. Default: the built-in bundle.
            model: A custom architecture (a module, or "module:factory"), or a weights file.
            many: Optimise for long lists of images. Start-up is faster, but one image is slower.
            precision: "float32", "bfloat16" or "float16". "auto" lowers the precision only
                if the bundle records that this preserves the results.
            decoding: "exact" or "fast" for JPEGs. "auto" follows the same rule.
            device: "auto", "cpu" or a CUDA device.
            engine: "auto", "torch" or "openvino".
            threads: The number of threads. Default: one for each core.
        """
        runtime = {"precision": precision, "decoding": decoding, "threads": threads}
        runtime |= {"device": device, "engine": engine}
        opened = bundle if isinstance(bundle, Bundle) else open_bundle(bundle)
        spec = opened.manifest.model

        @cache
        def load_module() -> "nn.Module":
            from conceptserve.models.loading import restore_model

            return restore_model(spec, opened.weights, model)

        settings = validate(Runtime, runtime, OptionError)
        if model is not None:
            load_module()  # Verifies the weights, even if a converted model is cached.
        weights_digest = opened.manifest.files.get(WEIGHTS_FILENAME) if model is None else None
        agreements = opened.manifest.agreements
        inference = open_engine(spec, load_module, settings, agreements, many, weights_digest)
        return cls(opened, inference)

    @overload
    def explain(  # type: ignore[overload-overlap]  # A string is also an iterable.
        self, images: SingleImage, **options: Unpack[_ExplainOptions]
    ) -> Result: ...
    @overload
    def explain(
        self, images: Iterable[ImageSource], **options: Unpack[_ExplainOptions]
    ) -> list[Outcome]: ...
    def explain(
        self,
        images: Any,
        *,
        target: str | int | None = None,
        versus: str | int | None = None,
        top_k: int = 5,
        concepts: int | Literal["all"] = 10,
        heatmaps: bool = False,
        explain: bool = True,
        examples: int = 0,
        normalised: bool = False,
    ) -> Result | list[Outcome]:
        """Explain one image, or several.

        Args:
            images: A path, a file's bytes, a PIL image, an array (height, width, channels) or a
                torch tensor (channels, height, width). Floats range from 0 to 1. For several, pass
                a list of those, or an array or a tensor with a leading batch axis.
            target: The class to explain: a label or an index. Default: the top class.
            versus: Explain why the target and not this class.
            top_k: How many predictions to list.
            concepts: The maximum length of each list of concepts, or "all".
            heatmaps: Put a heat map in each entry of `concepts`, and so in the result's JSON.
                `Result.plot` and `Result.heatmap` work without it.
            explain: False returns only the predictions.
            examples: How many patches of each listed concept, and how many similar training
                images, to put in `Result.examples`. The bundle must have a gallery.
            normalised: The images are model inputs: tensors that are already resized,
                cropped, and normalised with the bundle's mean and std.

        Returns:
            For one image, its result; an invalid image raises. For several, a list in input order,
            with the error in place of each image that failed.
        """
        options = Options.from_arguments(
            target, versus, top_k, concepts, heatmaps, explain, examples
        )
        settings = BatchSettings(normalised, keep_heatmaps=True)
        is_batch = not isinstance(images, _SINGLE_IMAGE_TYPES) and getattr(images, "ndim", 4) == 4
        sources = images if is_batch else [images]
        outcomes = self._map_batches(sources, options, settings, self._create_plottable_result)
        if is_batch:
            return list(outcomes)
        (outcome,) = outcomes
        if isinstance(outcome, ConceptServeError):
            raise outcome
        return outcome

    def stream(
        self,
        images: Iterable[ImageSource],
        *,
        target: str | int | None = None,
        versus: str | int | None = None,
        top_k: int = 5,
        concepts: int | Literal["all"] = 10,
        heatmaps: bool = False,
        explain: bool = True,
        examples: int = 0,
        normalised: bool = False,
    ) -> Iterator[Outcome]:
        """Explain more images than fit in memory, and yield a result or an error for each.

        The parameters are those of `explain`. The results retain no image for `plot`.
        """
        options = Options.from_arguments(
            target, versus, top_k, concepts, heatmaps, explain, examples
        )
        settings = BatchSettings(normalised)
        return self._map_batches(images, options, settings, ExplainedImage.to_result)

    def run(
        self,
        requests: Sequence[ImageRequest],
        stopwatch: StageCallback | None = None,
        cores: int | None = None,
    ) -> list[Outcome]:
        """Run one batch of (image, options) `requests` on the calling thread.

        `cores` is the number of idle cores. Default: all, or one while another batch is running.
        """
        settings = BatchSettings(stopwatch=stopwatch, cores=cores)
        return self._runner.run(requests, settings, ExplainedImage.to_result)

    def run_json(
        self,
        requests: Sequence[ImageRequest],
        stopwatch: StageCallback | None = None,
        cores: int | None = None,
    ) -> list[bytes | ConceptServeError]:
        """Run a batch like `run`, but return JSON, which is faster to build than a `Result`."""
        settings = BatchSettings(stopwatch=stopwatch, cores=cores)
        return self._runner.run(requests, settings, ExplainedImage.to_json)

    def warm_up(self, cores: int | None = None) -> None:
        """Run each code path that a request can take, so that none waits for a compiler."""
        self._runner.warm_up(cores)

    def trace_images(self, images: Sequence[ImageSource], **options: Any) -> list[ExplanationTrace]:
        """Explain `images` with exact decoding, and keep their activations. Errors are raised."""
        preprocessed = [preprocess_exact(image, self.spec.preprocessing) for image in images]
        return self.trace_preprocessed(preprocessed, **options)

    def trace_preprocessed(
        self, preprocessed: Sequence[tuple[Pixels, ImageMetadata]], **options: Any
    ) -> list[ExplanationTrace]:
        """Trace images like `trace_images`, given the outputs of `preprocess_exact`."""
        parsed_options = Options.parse(options)
        requests = [(meta, parsed_options) for _, meta in preprocessed]
        option_rows = batch_options.encode_options(requests, self.spec)
        sizes = batch_options.compute_output_sizes(requests, len(self.bundle.manifest.concepts))
        batch = np.stack([pixels for pixels, _ in preprocessed])
        outputs = self.engine.run(batch, partial(batch_options.compute_grad_outputs, option_rows))
        detections = self.scorer.detect(outputs.features, outputs.early_features)
        scores = self.scorer(outputs, option_rows, sizes, detections)
        traces = []
        for row, outcome in enumerate(self._reporter.build_results(scores, requests, self.info)):
            if isinstance(outcome, ConceptServeError):
                raise outcome
            result = self.example_finder.add_examples(outcome, parsed_options.examples).to_result()
            pixels, meta = preprocessed[row]
            fields = {name: array[row] for name, array in vars(outputs).items()}
            fields |= {"scorer": self.scorer, "detections": detections.select_image(row)}
            traces.append(ExplanationTrace(result, pixels, meta.view, meta.orientation, **fields))
        return traces

    def _map_batches(
        self,
        images: Iterable[ImageSource],
        options: Options,
        settings: BatchSettings,
        convert: Callable[[ExplainedImage], Result],
    ) -> Iterator[Outcome]:
        """Run batches of `images` in a thread pool, and yield the outcomes in order."""
        self._runner.validate_options(options)  # An invalid option fails the whole call.
        # Batches are read ahead, and an iterator may reuse one object for every frame.
        if not isinstance(images, list | tuple):
            images = map(snapshot_image, images)
        run_batch = partial(self._runner.run, settings=settings, convert=convert)
        batches = self.batcher.map(run_batch, ((image, options) for image in images))
        return (outcome for batch in batches for outcome in batch)

    def _create_plottable_result(self, explained: ExplainedImage) -> Result:
        result = explained.to_result()
        result.attach_plotter(Plotter(self.example_finder, explained.image, explained.heatmaps))
        return result
