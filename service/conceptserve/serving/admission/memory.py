"""The memory budget for requests, upload accounting, and returning freed memory to the OS."""

import asyncio
import ctypes
import gc
from dataclasses import dataclass
from typing import Self

from conceptserve.core.errors import OverloadedError
from conceptserve.serving.settings import Settings

MB = 2**20
_MB_PER_CORE = 540
_MIN_RESPONSE_BYTES = 24 * MB
_SMALL_REQUEST_BYTES = MB
_SMALL_REQUEST_RESERVE_BYTES = 16 * MB
_COLLECT_THRESHOLD_BYTES = 32 * MB
_TRIM_THRESHOLD_BYTES = 16 * MB
_LIBC = ctypes.CDLL(None)
_M_ARENA_MAX = -8


@dataclass(frozen=True)
class MemoryBudget:
    """The bytes that one server process may use for requests."""

    upload_bytes: int
    """For the bodies of all requests, from their first byte until their response."""
    decoding_bytes: int
    """For the pixels of all the large images that are being decoded."""
    response_bytes: int
    """For the responses of all requests, from their admission to their last sent byte."""

    @classmethod
    def from_settings(cls, settings: Settings, cores: int, container_bytes: int | None) -> Self:
        """Compute the budget. `container_bytes` is the container's memory limit per process."""
        total = _MB_PER_CORE * max(cores, 2) * MB
        if settings.request_memory_mb:
            total = settings.request_memory_mb * MB
        elif container_bytes:
            total = min(total, container_bytes // 2)
        # The largest request must fit, and it is held twice while it is parsed.
        upload_bytes = max(total // 6, 2 * settings.max_bytes + _SMALL_REQUEST_RESERVE_BYTES + MB)
        return cls(upload_bytes, total * 4 // 6, max(total // 6, _MIN_RESPONSE_BYTES))


class UploadBuffer:
    """Counts the bytes of all the requests in progress, up to `capacity`."""

    def __init__(self, capacity: int) -> None:
        self.capacity, self.used_bytes, self._garbage_bytes = capacity, 0, 0

    def schedule_cleanup(self, byte_count: int, failed: bool = False) -> None:
        """Count `byte_count` freed bytes, and schedule a collection or trim above a threshold."""
        # A large request may succeed although one of its images failed.
        if failed or byte_count > _SMALL_REQUEST_BYTES:
            self._garbage_bytes += byte_count
            if self._garbage_bytes > _COLLECT_THRESHOLD_BYTES:
                asyncio.get_running_loop().call_later(0.01, self.collect_garbage)
        if byte_count > _TRIM_THRESHOLD_BYTES:
            schedule_heap_trim()

    def collect_garbage(self) -> None:
        """Free the bodies of failed requests.

        An error's traceback puts its request in a reference cycle. Python's collector is triggered
        by object counts, not bytes, so it would leave hundreds of such bodies in memory.
        """
        if self._garbage_bytes:
            self._garbage_bytes = 0
            gc.collect()


class UploadReservation:
    """The bytes that one request has reserved in an `UploadBuffer`."""

    def __init__(self, buffer: UploadBuffer) -> None:
        self._buffer, self.reserved_bytes = buffer, 0

    def reserve(self, byte_count: int) -> None:
        """Reserve `byte_count` more, or raise OverloadedError. Small requests have headroom."""
        buffer, limit = self._buffer, self._buffer.capacity
        if self.reserved_bytes + byte_count > _SMALL_REQUEST_BYTES:
            limit -= _SMALL_REQUEST_RESERVE_BYTES
        if buffer.used_bytes + byte_count > limit:
            raise OverloadedError(
                f"Upload buffer full: {buffer.used_bytes:,} of {limit:,} bytes in use "
                "(--request-memory-mb); try again."
            )
        self.reserved_bytes += byte_count
        buffer.used_bytes += byte_count

    def release(self, byte_count: int) -> None:
        self.reserved_bytes -= byte_count
        self._buffer.used_bytes -= byte_count

    def close(self, failed: bool) -> None:
        """Release the bytes of a request that has ended."""
        self._buffer.used_bytes -= self.reserved_bytes
        self._buffer.schedule_cleanup(self.reserved_bytes, failed)


class _MallocInfo(ctypes.Structure):
    """glibc's `struct mallinfo2`."""

    _NAMES = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"
    _fields_ = [(name, ctypes.c_size_t) for name in _NAMES.split()]


def get_allocated_bytes() -> int:
    """Return the bytes that `malloc` has allocated, or 0 without glibc 2.33 or later."""
    if (mallinfo := getattr(_LIBC, "mallinfo2", None)) is None:
        return 0
    mallinfo.restype = _MallocInfo
    info = mallinfo()
    return int(info.uordblks + info.hblkhd)


def limit_malloc_arenas() -> None:
    """Make all threads allocate from glibc's main heap. Call it before they start.

    `trim_heap` cannot shrink a per-thread arena, so each would stay at its peak size, and resident
    memory would grow for hours.
    """
    if hasattr(_LIBC, "mallopt"):
        _LIBC.mallopt(_M_ARENA_MAX, 1)


def collect_and_freeze() -> None:
    """Collect all garbage, and exclude the survivors from later collections. Call it after a load.

    A replaced model is in reference cycles in the oldest generation, which is seldom collected.
    Freezing stops later collections from traversing every module while requests wait.
    """
    gc.unfreeze()
    gc.collect()
    gc.freeze()


def schedule_heap_trim() -> None:
    """Call `trim_heap` on a thread, after a delay in which the caller drops its references."""
    loop = asyncio.get_running_loop()
    loop.call_later(0.02, loop.run_in_executor, None, trim_heap)


def trim_heap() -> None:
    """Return freed memory to the OS. glibc would otherwise retain it after a burst of load."""
    if hasattr(_LIBC, "malloc_trim"):
        _LIBC.malloc_trim(0)
