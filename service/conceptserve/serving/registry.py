"""The served bundles, and reloading one without dropping a request."""

import asyncio
import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from conceptserve.bundle.storage import MANIFEST_FILENAME, Bundle, open_bundle
from conceptserve.core.errors import ConceptServeError, NotFoundError, OptionError, UnavailableError
from conceptserve.core.options import Options
from conceptserve.core.result import ModelInfo
from conceptserve.explain.examples import ExampleFinder
from conceptserve.images.geometry import PreprocessedImage
from conceptserve.serving.admission import memory
from conceptserve.serving.admission.deadline_queue import DeadlineQueue
from conceptserve.serving.admission.response_memory import ResultSizeEstimator
from conceptserve.serving.observability import metrics
from conceptserve.serving.settings import Settings

log = logging.getLogger(__name__)

_NAME_PATTERN = r"[A-Za-z0-9_.\-]+"


class Backend(Protocol):
    """Runs one bundle for the gateway. All of its methods are called on the event loop."""

    info: ModelInfo
    """Set by `start`, as are `capacity` and `on_gpu`."""
    capacity: int
    """The number of concurrent images that keeps its batches full."""
    max_file_bytes: int
    """Larger files are preprocessed before they are sent to it."""
    on_gpu: bool
    """Whether it runs on a GPU, which then also does the fast decoding."""

    @property
    def ready(self) -> bool:
        """Whether it can serve a request now."""

    async def start(self) -> None:
        """Load the model, and return once a real inference has succeeded."""

    async def run(
        self, image: bytes | PreprocessedImage, options: Options, arrival_time: float
    ) -> bytes:
        """Return the result of `image` as JSON, or raise a ConceptServeError.

        `arrival_time` is a `time.perf_counter()` value. Cancelling drops work that has not started.
        """

    async def stop(self) -> None:
        """Release the model and its threads or processes. It is also called if `start` fails."""


@dataclass
class LoadedModel:
    bundle: Bundle
    backend: Backend
    drift_meter: metrics.DriftMeter
    queue: DeadlineQueue
    """Holds the images that exceed the backend's capacity."""
    size_estimator: ResultSizeEstimator
    example_finder: ExampleFinder | None = None
    """None without --examples."""
    active_request_count: int = 0

    def require_example_finder(self) -> ExampleFinder:
        """Return `example_finder`, or raise OptionError if the model serves no examples."""
        if self.example_finder is None:
            raise OptionError("`examples` is disabled: the server was started without --examples.")
        self.example_finder.require_gallery()
        return self.example_finder


@dataclass
class ModelEntry:
    """A served model name. The bundle at `location` can be replaced at run time."""

    name: str
    location: str | None
    loaded: LoadedModel | None = None
    fingerprint: object = None

    def require_loaded(self) -> LoadedModel:
        """Return the loaded model, or raise UnavailableError."""
        if self.loaded is None:
            raise UnavailableError("The model is still loading.")
        return self.loaded

    @contextmanager
    def acquire_model(self) -> Iterator[LoadedModel]:
        """Yield the loaded model, whose backend runs until the block exits even after a reload."""
        loaded = self.require_loaded()
        loaded.active_request_count += 1
        try:
            yield loaded
        finally:
            loaded.active_request_count -= 1

    def estimate_result_bytes(self, options: Options) -> int:
        return self.loaded.size_estimator.estimate_bytes(options) if self.loaded else 0

    def compute_fingerprint(self) -> object:
        """Return a value that changes with the directory's files or its symlink's target."""
        if self.location is None:
            return None
        try:
            files = sorted(Path(self.location).resolve().iterdir())
            return [(str(file), file.stat().st_ino, file.stat().st_ctime_ns) for file in files]
        except OSError:
            return self.fingerprint  # The directory is being replaced.

    def has_changed(self) -> bool:
        return self.compute_fingerprint() != self.fingerprint


class ModelRegistry:
    """Loads the server's bundles, finds them by name, and reloads those that change."""

    def __init__(self, bundles: Sequence[str], settings: Settings) -> None:
        """Parse `bundles`, each a path or NAME=PATH. The first is the default model."""
        self._settings = settings
        entries = [_parse_entry(text) for text in bundles] or [ModelEntry("default", None)]
        self.entries = {entry.name: entry for entry in entries}
        if len(self.entries) < len(entries):
            raise OptionError("Two bundles have the same name: give them as NAME=PATH.")
        self.reload_requested = asyncio.Event()
        self.is_loading = False

    @property
    def ready(self) -> bool:
        return all(entry.loaded and entry.loaded.backend.ready for entry in self.entries.values())

    def get_engines(self) -> dict[str, str | None]:
        """Return the engine of each loaded model, by the entry's name."""
        entries = self.entries.items()
        return {name: entry.loaded.backend.info.engine for name, entry in entries if entry.loaded}

    def find_entry(self, name: str | None) -> ModelEntry:
        """Return the entry whose name, or else whose model's name, is `name`. None is the first."""
        if name in self.entries:
            return self.entries[name]
        for entry in self.entries.values():
            model = entry.loaded.bundle.manifest.model.name if entry.loaded else None
            if name in (None, "default", model):
                return entry
        raise NotFoundError(f"No such model. This server has: {', '.join(self.entries)}.")

    async def start(self) -> None:
        for entry in self.entries.values():
            await self._load(entry)

    async def watch_bundles(self) -> None:
        """Reload each bundle that changes, and all of them on request, until cancelled."""
        interval = self._settings.reload_interval or None
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(self.reload_requested.wait(), interval)
            is_forced = self.reload_requested.is_set()
            self.reload_requested.clear()
            for entry in self.entries.values():
                if is_forced or await asyncio.to_thread(entry.has_changed):
                    await self._reload(entry)

    async def stop(self) -> None:
        await asyncio.gather(*(e.loaded.backend.stop() for e in self.entries.values() if e.loaded))

    async def _reload(self, entry: ModelEntry) -> None:
        try:
            if not await self._load(entry):
                return
            metrics.RELOADS.labels(entry.name, "ok").inc()
        except Exception as error:
            metrics.RELOADS.labels(entry.name, "failed").inc()
            is_expected = isinstance(error, ConceptServeError)
            log.error("Reloading %s failed: %s", entry.name, error, exc_info=not is_expected)
        memory.collect_and_freeze()

    async def _load(self, entry: ModelEntry) -> bool:
        """Load the bundle of `entry` and replace the previous one. Return False if unchanged."""
        entry.fingerprint, previous = entry.compute_fingerprint(), entry.loaded
        bundle = await asyncio.to_thread(open_bundle, entry.location)
        finder = None
        if self._settings.examples:
            finder = await asyncio.to_thread(_open_example_finder, entry.name, bundle)
        if previous and previous.bundle.digest == bundle.digest:
            previous.example_finder = finder  # The gallery is outside the digest.
            return False
        backend = _create_backend(entry.name, bundle, self._settings)
        self.is_loading = True
        try:
            await backend.start()
        except BaseException:
            await backend.stop()
            raise
        finally:
            self.is_loading = False
        previous_meter = previous.drift_meter if previous else None
        drift_meter = metrics.DriftMeter(entry.name, bundle.manifest, previous_meter)
        queue, estimator = DeadlineQueue(backend.capacity), ResultSizeEstimator(bundle.manifest)
        entry.loaded = LoadedModel(bundle, backend, drift_meter, queue, estimator, finder)
        labels = entry.name, *_get_info_labels(backend.info)
        metrics.BUNDLE_INFO.labels(*labels).set(1)
        for result in ("ok", "failed"):  # `increase` alerts need an initial zero sample.
            metrics.RELOADS.labels(entry.name, result)
        metrics.RESTARTS.labels(entry.name)
        log.info("Serving %s from the bundle %s in %s on the %s engine", *labels)
        if previous:
            metrics.BUNDLE_INFO.remove(entry.name, *_get_info_labels(previous.backend.info))
            try:
                while previous.active_request_count:  # noqa: ASYNC110
                    await asyncio.sleep(0.05)
            finally:
                await previous.backend.stop()
        return True


def _parse_entry(text: str) -> ModelEntry:
    match = re.fullmatch(f"({_NAME_PATTERN})=(.+)", text)
    if match and not Path(text, MANIFEST_FILENAME).exists():
        return ModelEntry(match[1], match[2])
    return ModelEntry("-".join(re.findall(_NAME_PATTERN, Path(text).name)) or "default", text)


def _open_example_finder(name: str, bundle: Bundle) -> ExampleFinder:
    """Open and validate the gallery of `bundle`. Callers are never sent its file names."""
    finder = ExampleFinder(bundle, include_files=False)
    if finder.gallery is None:
        log.warning("--examples has no effect on %s, whose bundle has no gallery", name)
    return finder


def _create_backend(name: str, bundle: Bundle, settings: Settings) -> Backend:
    if settings.backend == "torchserve":
        from conceptserve.serving.backends.torchserve import TorchServeBackend

        return TorchServeBackend(name, bundle, settings)
    from conceptserve.serving.backends.embedded import EmbeddedBackend

    return EmbeddedBackend(name, bundle, settings)


def _get_info_labels(info: ModelInfo) -> tuple[str, str, str | None]:
    """Return the `bundle`, `precision` and `engine` labels of the `bundle_info` metric."""
    return info.bundle[:12], info.precision, info.engine
