"""Running the shards of a stage on a thread pool or on a Ray cluster."""

import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import batched, chain
from typing import Any

from torch import nn

from conceptserve.baking.store import ActivationStore
from conceptserve.core.errors import ConceptServeError, DataError, OptionError
from conceptserve.core.progress import Progress
from conceptserve.core.threads import get_blas_controller, iter_prefetched, map_ordered
from conceptserve.engines.base import Batcher, Engine, Inference
from conceptserve.engines.selection import open_engine
from conceptserve.explain.explainer import Explainer
from conceptserve.models.spec import ModelSpec

_MAX_RAY_RETRIES = 5


@dataclass(frozen=True)
class WorkerContext:
    """The resources that are available to a `ShardFunction`."""

    spec: ModelSpec
    inference: Inference
    store: ActivationStore

    @property
    def engine(self) -> Engine:
        return self.inference.engine

    @property
    def batcher(self) -> Batcher:
        return self.inference.batcher


type ItemFunction[T, R] = Callable[[WorkerContext, T], R]
type ShardFunction[T, R] = Callable[[WorkerContext, list[T]], R]
"""Its result must depend only on its arguments, so that any worker can run or retry it."""


@dataclass
class ShardRunner:
    """Runs shards on local threads, and yields the results in shard order."""

    context: WorkerContext
    thread_count: int
    progress: Progress

    @staticmethod
    def from_explainer(explainer: Explainer, progress: Progress) -> "ShardRunner":
        spec, inference = explainer.spec, explainer.inference
        context = WorkerContext(spec, inference, ActivationStore.from_spec(spec, inference.name))
        return ShardRunner(context, explainer.batcher.concurrency, progress)

    def map[T, R](
        self, title: str, function: ShardFunction[T, R], items: Sequence[T], shard_size: int = 32
    ) -> Iterator[R]:
        """Yield the result of `function` for each shard of `items`, as progress stage `title`."""
        advance = self.progress.stage(title, len(items))
        shards = list(map(list, batched(items, shard_size)))
        for shard, result in zip(shards, self._run(function, shards), strict=True):
            advance(len(shard))
            yield result

    def map_items[T, R](
        self, title: str, function: ItemFunction[T, R], items: Sequence[T], shard_size: int = 32
    ) -> Iterator[R]:
        """Yield the result of `function` for each of `items`, sharded as in `map`."""
        shards = self.map(title, partial(_map_shard, function), items, shard_size)
        return chain.from_iterable(shards)

    def _run[T, R](self, function: ShardFunction[T, R], shards: list[list[T]]) -> Iterator[R]:
        return map_ordered(partial(function, self.context), shards, self.thread_count)


def _map_shard[T, R](
    function: ItemFunction[T, R], context: WorkerContext, shard: list[T]
) -> list[R]:
    return [function(context, item) for item in shard]


# In a Ray worker: the context of the most recent bake, by bake id.
_contexts: dict[str, WorkerContext] = {}


def _run_shard[T, R](
    bake_id: str, setup_refs: list[Any], function: ShardFunction[T, R], shard: list[T]
) -> R:
    import ray

    if bake_id not in _contexts:
        spec, module, runtime, store = ray.get(setup_refs[0])
        if not store.directory.is_dir():
            raise DataError(
                f"A Ray node cannot access {store.directory}: set CONCEPTSERVE_CACHE_DIR to a "
                "directory that all nodes share."
            )
        _contexts.clear()
        _contexts[bake_id] = WorkerContext(spec, open_engine(spec, lambda: module, runtime), store)
    with get_blas_controller().limit(limits=1):
        return function(_contexts[bake_id], shard)


class RayRunner(ShardRunner):
    """Runs shards on Ray nodes that share the data and the store. It retries if a worker dies."""

    def __init__(self, local_runner: ShardRunner, module: nn.Module, address: str) -> None:
        try:
            import ray
        except ImportError:
            raise OptionError("--ray needs the ray extra: pip install ray.") from None
        try:
            ray.init(address, ignore_reinit_error=True, log_to_driver=False, logging_level="ERROR")
        except (ConnectionError, ValueError) as error:
            raise DataError(f"Cannot reach Ray at {address}: {error}") from error
        context = local_runner.context
        super().__init__(context, int(ray.cluster_resources().get("CPU", 1)), local_runner.progress)
        # The workers share the driver's store, so their floating-point rounding must match.
        runtime = context.inference.to_runtime(threads=1)
        context.store.directory.mkdir(parents=True, exist_ok=True)
        self._ray, self._bake_id = ray, uuid.uuid4().hex
        # Ray does not resolve references inside a list, so workers fetch the setup on demand.
        self._setup_refs = [ray.put((context.spec, module, runtime, context.store))]
        remote = ray.remote(num_gpus=int(runtime.device == "cuda"), max_retries=_MAX_RAY_RETRIES)
        self._task = remote(_run_shard)

    def _run[T, R](self, function: ShardFunction[T, R], shards: list[list[T]]) -> Iterator[R]:
        arguments = self._bake_id, self._setup_refs, self._ray.put(function)
        tasks = (self._task.remote(*arguments, shard) for shard in shards)
        try:
            yield from map(self._ray.get, iter_prefetched(tasks, 4 * self.thread_count))
        except self._ray.exceptions.RayError as error:
            if isinstance(cause := getattr(error, "cause", None), ConceptServeError):
                raise cause from None
            raise DataError(f"The bake failed on Ray; run it again to resume. {error}") from error
