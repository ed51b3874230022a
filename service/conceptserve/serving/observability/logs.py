"""Logs as JSON lines, and the optional log of results. Neither ever holds an image."""

import asyncio
import fcntl
import json
import logging
import os
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from datetime import UTC, datetime
from functools import partial
from io import FileIO
from pathlib import Path

import msgspec

from conceptserve.core.errors import StartError
from conceptserve.core.options import Options
from conceptserve.explain.result_structs import CONCEPT_LISTS, ResultStruct, round_logit
from conceptserve.methods.contributions import MAX_BASIS
from conceptserve.serving.observability import metrics

log = logging.getLogger(__name__)

request_id: ContextVar[str | None] = ContextVar("request_id", default=None)
caller_id: ContextVar[str | None] = ContextVar("caller_id", default=None)

LOGGED_OPTIONS = Options(concepts=MAX_BASIS)
"""Lists every detected concept that contributes, since at most MAX_BASIS do."""
MAX_CALLER_ID_LENGTH = 256
_CONTRIBUTION_KEYS = ("id", "name", "category", "confidence", "contribution")
# Formats 1 and 2 have no such key. Format 2 logs only the five largest contributions.
_LOG_FORMAT = 3
_MAX_HEAD_BYTES = 32 * 2**10
_CAPACITY_POLL_SECONDS = 0.005
MAX_PENDING_BYTES = 32 * 2**20
_RETRY_INTERVAL = 1.0
_CLOSE_TIMEOUT = 5.0
_STALL_TIMEOUT = 2.0


def set_caller_id(identifier: str | None) -> None:
    """Set the caller id to `identifier`, from a request body, unless a header has set one."""
    if identifier and not caller_id.get():
        # A JSON escape can give a lone surrogate, which UTF-8 cannot encode.
        caller_id.set(identifier[:MAX_CALLER_ID_LENGTH].encode(errors="backslashreplace").decode())


def set_request_context(identifier: str, headers: Mapping[str, str]) -> None:
    """Set the request id to `identifier`, and the caller id to the `X-Caller-Id` header."""
    request_id.set(identifier)
    caller_id.set(None)
    # HTTP servers read every header as Latin-1, and callers write UTF-8.
    header = headers.get("x-caller-id", "").encode("latin-1", "replace")
    set_caller_id(header.decode(errors="replace"))


def _format_current_time() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")


class JsonFormatter(logging.Formatter):
    """Formats a record as one line of JSON, with the current request's id."""

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": _format_current_time(),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
        }
        if identifier := request_id.get():
            line["request_id"] = identifier
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line | getattr(record, "fields", {}))


def configure_logging(level: str) -> None:
    """Send JSON logs to stderr: ours from `level` up, and libraries' from warnings up."""
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(JsonFormatter())
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.captureWarnings(True)
    logging.getLogger("conceptserve").setLevel(level.upper())


class ResultLog:
    """Appends each result to a file, as a line of JSON that `conceptserve history` can query."""

    def __init__(self, path: Path) -> None:
        try:
            self._file = LogFile(path)
        except OSError as error:
            raise StartError(f"Cannot write the result log {path}: {error.strerror}.") from error

    async def wait_for_capacity(self, body_size: int) -> None:
        """Wait until the line of a `body_size`-byte result can be queued, or writing is stalled.

        Otherwise a batch of large results would overflow the queue on a working disk.
        """
        while self._file.should_wait(_MAX_HEAD_BYTES + body_size):  # noqa: ASYNC110
            await asyncio.sleep(_CAPACITY_POLL_SECONDS)

    def write(
        self,
        model: str,
        image_digest: str,
        body: bytes,
        explained_body: bytes | None = None,
        batch_index: int = 0,
    ) -> None:
        """Queue the line for `body`, the JSON result of the image at `batch_index` in a request.

        `model` is the served name, and `image_digest` is the image's SHA-256. `explained_body` is a
        result for which `has_logged_contributions` is true, if there is one.
        """
        skip = ("filter_report", "tcav") if explained_body else CONCEPT_LISTS
        result = ResultStruct.from_json(explained_body or body, skip)
        top_prediction, target = result.predictions[0], result.target
        head: dict[str, object] = {
            "time": _format_current_time(),
            "request_id": request_id.get(),
            "caller_id": caller_id.get(),
            "batch_index": batch_index,
            "model": model,
            "image_sha256": image_digest,
            "label": top_prediction.label,
            "probability": top_prediction.probability,
            "novelty": result.novelty,
            "lift": None,
            "contributions": None,
            "log_format": _LOG_FORMAT,
        }
        if result.task == "regression":
            head["value"] = top_prediction.value
        elif result.task == "multi_label" and not result.predicted_labels:
            head |= {"label": "(no label)", "probability": None}
        if explained_body and target:
            head["lift"] = round_logit(target.logit - target.baseline)
            head["contributions"] = [
                {key: getattr(concept, key) for key in _CONTRIBUTION_KEYS}
                for concept in result.concepts
                if concept.contribution
            ]
        # To JSON the tab is only white space. It lets `history` skip the long result unparsed.
        line = b'%b,\t"result":%b}' % (msgspec.json.encode(head).removesuffix(b"}"), body)
        self._file.append(line)

    def close(self) -> None:
        self._file.close()


def has_logged_contributions(body: bytes, options: Options) -> bool:
    """Return whether `body`, the result for expanded `options`, lists the contributions to log.

    These are the top class's, for the detected concepts. `concepts=all` adds undetected ones.
    """
    if options.concepts == "all" or options.versus is not None:
        return False
    if options.target is None:
        return True
    result = ResultStruct.from_json(body, skip=CONCEPT_LISTS)
    return result.target is not None and result.target.index == result.predictions[0].index


def expand_options_for_log(options: Options) -> Options:
    """Expand `options` to list enough concepts for the log, without another forward pass."""
    if not options.explain:
        # `target` and `versus` are kept, so that they are validated with or without the log.
        defaults = LOGGED_OPTIONS.model_dump(include={"explain", "concepts", "heatmaps"})
        return options.model_copy(update=defaults)
    if options.concepts != "all" and options.concepts < MAX_BASIS:
        return options.model_copy(update={"concepts": MAX_BASIS})
    return options


class LogFile:
    """Writes lines from a background thread, and reopens `path` if the file is moved or deleted.

    While writing fails, as on a full disk, up to MAX_PENDING_BYTES are queued, and later lines are
    dropped and counted. The constructor raises OSError if `path` cannot be opened.
    """

    def __init__(self, path: Path) -> None:
        self._path = path.absolute()
        self._file: FileIO | None = self._open()
        self._pending = bytearray()
        self._is_failing = False
        self._write_start_time: float | None = None
        self._condition = threading.Condition()
        self._closing = threading.Event()
        self._writer = threading.Thread(target=self._write_until_closed, daemon=True)
        self._writer.start()

    def should_wait(self, line_size: int) -> bool:
        """Return whether a line of `line_size` bytes does not fit now, but will shortly."""
        start_time = self._write_start_time
        is_stalled = start_time is not None and time.monotonic() - start_time > _STALL_TIMEOUT
        return not (self._has_capacity(line_size) or self._is_failing or is_stalled)

    def append(self, line: bytes) -> None:
        """Queue `line`, which has no trailing newline."""
        with self._condition:
            if not self._has_capacity(len(line)):
                metrics.RESULT_LOG_DROPPED.inc()
                return
            self._pending += line + b"\n"
            self._condition.notify()

    def close(self) -> None:
        """Flush the queued lines, waiting at most `_CLOSE_TIMEOUT` seconds."""
        with self._condition:
            self._closing.set()
            self._condition.notify()
        self._writer.join(_CLOSE_TIMEOUT)
        if lost_count := self._pending.count(b"\n"):
            log.error("%d lines were never written to the result log %s", lost_count, self._path)

    def _has_capacity(self, line_size: int) -> bool:
        return not self._pending or len(self._pending) + line_size < MAX_PENDING_BYTES

    def _write_until_closed(self) -> None:
        is_closing = False
        while not is_closing:
            with self._condition:
                # The timeout lets an idle writer close a deleted file and free its space.
                if not self._pending and not self._closing.is_set():
                    self._condition.wait(_RETRY_INTERVAL)
                is_closing, lines = self._closing.is_set(), bytes(self._pending)
            self._write_start_time = time.monotonic()
            try:
                self._write(lines)
            except OSError as error:
                metrics.RESULT_LOG_ERRORS.inc()
                if not self._is_failing:
                    log.error("Cannot write the result log %s: %s", self._path, error.strerror)
                self._is_failing = True
                self._close_file()
                self._closing.wait(_RETRY_INTERVAL)
            else:
                if self._is_failing:
                    log.info("The result log is being written again")
                self._is_failing = False
            self._write_start_time = None
        self._close_file()

    def _write(self, lines: bytes) -> None:
        """Write `lines`, a prefix of the queue, and dequeue those that were written completely."""
        if self._file and not self._is_at_path(self._file):
            self._close_file()
        if not lines:
            return
        file = self._file = self._file or self._open()
        with _lock_file(file):
            self._repair_last_line(file)
            self._write_lines(file, lines)

    def _repair_last_line(self, file: FileIO) -> None:
        """Add the newline that is missing if a process crashed in the middle of a write."""
        if size := os.fstat(file.fileno()).st_size * file.seekable():
            with suppress(PermissionError, FileNotFoundError), self._path.open("rb", 0) as reader:
                if os.pread(reader.fileno(), 1, size - 1) not in (b"\n", b""):
                    os.write(file.fileno(), b"\n")

    def _write_lines(self, file: FileIO, lines: bytes) -> None:
        written_bytes = 0
        try:
            while written_bytes < len(lines):
                written_bytes += os.write(file.fileno(), memoryview(lines)[written_bytes:])
        finally:
            complete_bytes = lines.rfind(b"\n", 0, written_bytes) + 1
            with self._condition:
                del self._pending[:complete_bytes]
            # A partial line would corrupt the next. Another process's lines are never truncated.
            partial_bytes = written_bytes - complete_bytes
            if partial_bytes and file.seekable() and file.tell() == os.fstat(file.fileno()).st_size:
                file.truncate(file.tell() - partial_bytes)

    def _open(self) -> FileIO:
        return FileIO(self._path, "a", opener=partial(os.open, mode=0o600))

    def _is_at_path(self, file: FileIO) -> bool:
        try:
            return os.path.samestat(self._path.stat(), os.fstat(file.fileno()))
        except FileNotFoundError:
            return False

    def _close_file(self) -> None:
        file, self._file = self._file, None
        if file:
            with suppress(OSError):  # NFS reports an earlier write's failure here.
                file.close()


@contextmanager
def _lock_file(file: FileIO) -> Iterator[None]:
    """Lock `file`, so that another process does not mistake a write in progress for a crash."""
    with suppress(OSError):  # Some network file systems have no locks.
        fcntl.flock(file, fcntl.LOCK_EX)
    try:
        yield
    finally:
        with suppress(OSError):
            fcntl.flock(file, fcntl.LOCK_UN)
