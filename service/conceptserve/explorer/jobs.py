"""A queue that runs one long job at a time, with progress reporting and cancellation."""

import logging
import secrets
import threading
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from queue import SimpleQueue
from typing import Any, Literal

from conceptserve.core.errors import ConceptServeError, ConflictError

log = logging.getLogger(__name__)


class _Cancelled(BaseException):
    """Stops a job. Like KeyboardInterrupt, it is not caught by `except Exception`."""


@dataclass
class ExplorerJob:
    """One task's state, which the page polls. It is also the task's `Progress`."""

    kind: str
    source: str = ""
    """The URL path of the bundle that it started from."""
    id: str = field(default_factory=lambda: secrets.token_hex(8))
    state: Literal["running", "done", "failed", "cancelled"] = "running"
    title: str = "Starting"
    done: int = 0
    total: int = 0
    messages: list[str] = field(default_factory=list)
    not_carried_over: list[str] = field(default_factory=list)
    """The concepts, edits and notes that the output bundle lacks, each with the cause."""
    report: dict[str, Any] | None = None
    """A repair's outcome, with the accuracies before and after."""
    error: str | None = None
    address: str | None = None
    """The URL path of the output bundle or images. It may be set before the job ends."""
    out: str | None = None
    """The output bundle's directory or URL."""
    cancelling: bool = False

    def stage(self, title: str, total: int) -> Callable[[int], None]:
        self.title, self.done, self.total = title, 0, total
        self._advance(0)
        return self._advance

    def note(self, message: str) -> None:
        self.messages.append(message)

    def _advance(self, steps: int) -> None:
        if self.cancelling:
            raise _Cancelled
        self.done = min(self.done + steps, self.total)


JobFunction = Callable[[ExplorerJob], None]


class JobQueue:
    """Accepts one job at a time, and retains the latest until it is dismissed.

    Jobs run on the main thread, in `run_until_closed`. Ctrl-C therefore interrupts a job as it
    would a command, and the job removes its partial output.
    """

    def __init__(self) -> None:
        self._latest_job: ExplorerJob | None = None
        self._queue = SimpleQueue[tuple[ExplorerJob, JobFunction] | None]()
        self._lock = threading.Lock()

    def get_status(self) -> ExplorerJob | None:
        latest = self._latest_job
        return latest and replace(latest)

    def start(self, job: ExplorerJob, function: JobFunction) -> None:
        with self._lock:
            if (latest := self._latest_job) and latest.state == "running":
                raise ConflictError(f"Wait for the {latest.kind} job to end, or cancel it.")
            self._latest_job = job
            self._queue.put((job, function))

    def cancel(self) -> None:
        if latest := self._latest_job:
            latest.cancelling = True

    def dismiss(self) -> None:
        """Discard the latest job, if it has ended."""
        with self._lock:
            if self._latest_job and self._latest_job.state != "running":
                self._latest_job = None

    def run_until_closed(self) -> None:
        for job, function in iter(self._queue.get, None):
            _run_job(job, function)

    def close(self) -> None:
        self._queue.put(None)


def _run_job(job: ExplorerJob, function: JobFunction) -> None:
    try:
        function(job)
    except _Cancelled:
        job.state = "cancelled"
    except ConceptServeError as error:
        job.error, job.state = str(error), "failed"
    except Exception:
        log.exception("The %s job failed", job.kind)
        job.error, job.state = "The terminal shows the cause.", "failed"
    else:
        job.state = "done"
