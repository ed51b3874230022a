"""Thread pools that restore the process's BLAS and garbage collector settings afterwards."""

import gc
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache
from itertools import islice

from threadpoolctl import LibController, ThreadpoolController

_GC_THRESHOLD = 300_000


class SharedSetting:
    """A reference-counted change to a process-wide setting, shared by any number of threads.

    The first `with` block to start applies the change, and the last to end reverts it. If each
    block saved and restored the setting, a later one would restore an earlier one's change.
    """

    def __init__(self, apply: Callable[[], AbstractContextManager[object]]) -> None:
        # Re-entrant, since the garbage collector can close an abandoned generator at any time.
        self._lock = threading.RLock()
        self._apply, self._exit_stack, self._user_count = apply, ExitStack(), 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._user_count:
                self._exit_stack.enter_context(self._apply())
            self._user_count += 1

    def __exit__(self, *exc_info: object) -> None:
        with self._lock:
            self._user_count -= 1
            if not self._user_count:
                self._exit_stack.close()


def map_ordered[T, R](function: Callable[[T], R], items: Iterable[T], threads: int) -> Iterator[R]:
    """Apply `function` to `items` on a pool of `threads` threads, and yield the results in order.

    The pool uses all cores, so BLAS is limited to one thread until the iterator ends. The
    caller's arithmetic between results then rounds the same way on every run.
    """
    with _pool_settings:
        yield from map_streaming(function, items, threads)


def map_streaming[T, R](
    function: Callable[[T], R], items: Iterable[T], threads: int
) -> Iterator[R]:
    """Map like `map_ordered`, for a caller that may pause or abandon the iterator.

    BLAS is limited only while `function` runs. At most `2 * threads + 1` items are prefetched.
    """

    def call_limited(item: T) -> R:
        with _pool_settings, _select_per_thread_blas(get_blas_controller()).limit(limits=1):
            return function(item)

    pool = ThreadPoolExecutor(threads)
    try:
        for future in iter_prefetched(
            (pool.submit(call_limited, item) for item in items), 2 * threads
        ):
            yield future.result()
    finally:
        pool.shutdown(cancel_futures=True)


def iter_prefetched[T](items: Iterable[T], count: int) -> Iterator[T]:
    """Yield `items` in order, consuming the iterable `count` items ahead of the caller."""
    iterator = iter(items)
    pending = deque(islice(iterator, count))
    for item in iterator:
        pending.append(item)
        yield pending.popleft()
    yield from pending


def get_blas_controller() -> ThreadpoolController:
    """Return the controller of the BLAS libraries that NumPy and SciPy have loaded."""
    return _find_blas("scipy.linalg" in sys.modules)


@cache
def _find_blas(with_scipy: bool) -> ThreadpoolController:
    """Search the loaded libraries. `with_scipy` is a cache key: SciPy loads a second BLAS."""
    return ThreadpoolController().select(user_api="blas")


def _is_process_wide(library: LibController) -> bool:
    """Return whether the thread limit of `library` is global, as in NumPy's OpenBLAS."""
    return library.internal_api != "mkl" and getattr(library, "threading_layer", "") != "openmp"


@cache
def _select_per_thread_blas(controller: ThreadpoolController) -> ThreadpoolController:
    paths = [lib.filepath for lib in controller.lib_controllers if not _is_process_wide(lib)]
    return controller.select(filepath=paths)


def _set_threads(library: LibController, count: int) -> None:
    library.set_num_threads(count)
    # Otherwise threadpoolctl ignores every other thread, including the one that restores this.
    if hasattr(library, "clear_controlling_thread"):
        library.clear_controlling_thread()


@contextmanager
def _apply_pool_settings() -> Iterator[None]:
    with ExitStack() as stack:
        for library in filter(_is_process_wide, get_blas_controller().lib_controllers):
            if (count := library.num_threads) > 1:
                stack.callback(_set_threads, library, count)
                _set_threads(library, 1)
        # Results are many small acyclic objects. At Python's default threshold, garbage collection
        # takes as long as creating them.
        stack.callback(gc.set_threshold, *gc.get_threshold())
        gc.set_threshold(_GC_THRESHOLD)
        yield


_pool_settings = SharedSetting(_apply_pool_settings)
