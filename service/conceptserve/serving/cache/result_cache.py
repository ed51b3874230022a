"""Result caches, and deduplication of identical concurrent requests."""

import asyncio
import hashlib
import logging
import threading
from collections import Counter
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from cachetools import TTLCache

from conceptserve.core.options import Options
from conceptserve.core.result import ModelInfo
from conceptserve.core.version import compute_code_digest

if TYPE_CHECKING:
    from conceptserve.serving.cache.redis_connection import RedisClient

log = logging.getLogger(__name__)

_RECONNECT_INTERVAL = 1.0
_LOG_INTERVAL = 60
_UNAVAILABLE_MESSAGE = "Redis is unavailable, so nothing is cached"
# Read on import, so that it describes the code that runs even if the files are upgraded later.
_CODE_DIGEST = compute_code_digest()


def compute_cache_key(image_digest: str, model: ModelInfo, options: Options) -> str:
    """Return a key that covers everything on which a result depends."""
    parts = image_digest, _CODE_DIGEST, model.model_dump_json(), options.model_dump_json()
    return hashlib.sha256(" ".join(parts).encode()).hexdigest()


class MemoryCache:
    """A cache of at most `size` bytes in this process. It is not thread-safe."""

    def __init__(self, size: int, ttl: float) -> None:
        self._entries: TTLCache[str, bytes] = TTLCache(size, ttl, getsizeof=len)

    def get(self, key: str) -> bytes | None:
        return self._entries.get(key)

    def put(self, key: str, body: bytes) -> None:
        if len(body) <= self._entries.maxsize:
            self._entries[key] = body

    def close(self) -> None:
        self._entries.clear()


class RedisCache:
    """A cache in Redis: one server, a cluster, or the primary that Sentinel names.

    Calls block on the network, and never raise. After a failure or failover, every lookup misses
    immediately until a thread has reconnected.
    """

    def __init__(
        self, url: str, prefix: str, ttl: int, on_error: Callable[[], None] = lambda: None
    ) -> None:
        # Imported here, so that a server without Redis starts sooner.
        from conceptserve.serving.cache.redis_connection import RedisConnector

        self._connector = RedisConnector(url)
        self._connector.check_certificates()
        self._prefix, self._ttl, self._on_error = prefix, ttl, on_error
        self._client: RedisClient | None = None
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._recent_errors: TTLCache[tuple[str, type], None] = TTLCache(32, _LOG_INTERVAL)
        if not self._connect():
            threading.Thread(target=self._reconnect, daemon=True).start()

    def get(self, key: str) -> bytes | None:
        value = self._try_command(lambda client: client.get(self._prefix + key))
        if not isinstance(value, bytes):
            return None
        checksum, _, body = value.partition(b" ")
        return body if checksum == _compute_checksum(key, body) else None

    def put(self, key: str, body: bytes) -> None:
        value = b"%b %b" % (_compute_checksum(key, body), body)
        self._try_command(lambda client: client.set(self._prefix + key, value, ex=self._ttl))

    def close(self) -> None:
        """Stop using Redis, and stop trying to reach it."""
        self._closed.set()
        self._client = None

    def _try_command[T](self, command: Callable[["RedisClient"], T]) -> T | None:
        if (client := self._client) is None:
            return None
        try:
            return command(client)
        except Exception as error:  # redis-py's errors have no common base.
            if self._connector.is_command_error(error):
                self._report_error("Redis refused a command", error)
                return None
            self._report_error(_UNAVAILABLE_MESSAGE, error)
            with self._lock:
                if self._client is client:
                    self._client = None
                    threading.Thread(target=self._reconnect, args=[client], daemon=True).start()
        return None

    def _connect(self) -> bool:
        try:
            self._client = self._connector.connect(f"{self._prefix}probe")
        except Exception as error:
            self._report_error(_UNAVAILABLE_MESSAGE, error)
        return self._client is not None

    def _reconnect(self, failed_client: "RedisClient | None" = None) -> None:
        while not self._closed.wait(_RECONNECT_INTERVAL):
            if failed_client:  # Its in-flight commands have finished by now.
                with suppress(Exception):
                    failed_client.close()
                failed_client = None
            if self._connect():
                log.info("Reconnected to Redis")
                with self._lock:
                    self._recent_errors.clear()
                return

    def _report_error(self, message: str, error: Exception) -> None:
        """Count a failure, and log each kind at most once a minute."""
        self._on_error()
        with self._lock:
            if (key := (message, type(error))) not in self._recent_errors:
                self._recent_errors[key] = None
                log.warning("%s: %s: %s", message, type(error).__name__, error)


class SingleFlight[T]:
    """Runs identical concurrent requests once, and cancels the task when no caller awaits it."""

    def __init__(self) -> None:
        self._tasks: dict[str, asyncio.Task[T]] = {}
        self._waiter_counts = Counter[str]()

    async def run(self, key: str, work: Callable[[], Coroutine[Any, Any, T]]) -> tuple[T, bool]:
        """Await `work()` or the task running under `key`. Also return whether it was shared."""
        is_shared = key in self._tasks
        if not is_shared:
            self._tasks[key] = asyncio.create_task(work())
        self._waiter_counts[key] += 1
        try:
            return await asyncio.shield(self._tasks[key]), is_shared
        finally:
            self._waiter_counts[key] -= 1
            if not self._waiter_counts[key]:
                del self._waiter_counts[key]
                self._tasks.pop(key).cancel()


def _compute_checksum(key: str, body: bytes) -> bytes:
    """Hash `key` with `body`, so that a corrupt value or another key's value is a miss."""
    return hashlib.sha256(key.encode() + body).hexdigest()[:32].encode()
