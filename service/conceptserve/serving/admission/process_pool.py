"""Child processes for jobs that would block the event loop or need much memory.

Decoders and parsers hold the GIL for seconds, and a thread cannot be interrupted. A child process
is killed when its caller is cancelled, which the standard library's pools cannot do to a single
worker. Run as a script, this module is the child.
"""

import asyncio
import logging
import os
import pickle
import re
import resource
import signal
import subprocess
import sys
import traceback
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, cast

from conceptserve.core.errors import ConceptServeError, TooLargeError, UnavailableError
from conceptserve.serving.admission.deadline_queue import DeadlineQueue
from conceptserve.serving.admission.memory import MB, trim_heap

log = logging.getLogger(__name__)

# For a child's libraries, and for address space that decoders reserve and never touch.
_OVERHEAD_BYTES = 384 * MB
# An operator or the kernel's OOM killer sends these. A crash, such as SIGSEGV, would recur.
_TERMINATION_SIGNALS = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_EXIT_TIMEOUT = 5


class ProcessPool:
    """At most `max_workers` child processes, whose jobs total at most `memory_bytes`.

    Workers start on demand and are reused. `niceness` lowers their priority.
    """

    def __init__(self, max_workers: int, memory_bytes: int, niceness: int = 0) -> None:
        self.queue = DeadlineQueue(max_workers, memory_bytes)
        self._worker_arguments = [str(memory_bytes), str(niceness)]
        self._idle_workers: list[_WorkerProcess] = []
        self._threads = ThreadPoolExecutor(max_workers, "process")

    async def run[T](self, job: Callable[[], T], memory_bytes: int, deadline: float) -> T:
        """Run the picklable `job` in a worker, and return its value. Cancelling kills the worker.

        `memory_bytes` is the job's peak memory, and `deadline` comes from `compute_deadline`.
        """
        async with self.queue.acquire_slot(deadline, memory_bytes):
            idle = self._idle_workers
            idle[:] = [worker for worker in idle if worker.process.poll() is None]
            worker = idle.pop() if idle else _WorkerProcess(self._worker_arguments)
            call = asyncio.get_running_loop().run_in_executor(self._threads, worker.call, job)
            try:
                outcome = await asyncio.shield(call)
            except asyncio.CancelledError:
                worker.process.kill()
                await asyncio.wait([call])  # Only then is its memory free.
                worker.stop()
                raise
            self._idle_workers.append(worker)
        if isinstance(outcome, ConceptServeError):
            raise outcome
        return cast(T, outcome)

    def close(self) -> None:
        while self._idle_workers:
            self._idle_workers.pop().stop()


class _WorkerProcess:
    """One child process. Jobs go to its standard input, and outcomes come from its output."""

    def __init__(self, arguments: list[str]) -> None:
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("CONCEPTSERVE_")}
        overrides = {"PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"}
        # Otherwise glibc keeps a decoder's freed buffers while Pillow allocates its own.
        overrides |= {"MALLOC_MMAP_THRESHOLD_": str(8 * MB), "MALLOC_TRIM_THRESHOLD_": str(32 * MB)}
        # A separate process group keeps Ctrl-C from killing it while the server drains.
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=inherited | overrides,
            process_group=0,
        )

    def call(self, job: Callable[[], object]) -> object:
        """Return the job's value or its error."""
        jobs, outcomes = cast(BinaryIO, self.process.stdin), cast(BinaryIO, self.process.stdout)
        try:
            pickle.dump(job, jobs, pickle.HIGHEST_PROTOCOL)
            jobs.flush()
            outcome = pickle.load(outcomes)
        except (OSError, EOFError, pickle.UnpicklingError):
            return self._create_exit_error()
        if isinstance(outcome, ChildProcessError):
            log.error("A request failed in a child process: %s", outcome)
            return ConceptServeError("The request failed; see the server's log.")
        return outcome

    def _create_exit_error(self) -> ConceptServeError:
        """Reap the child after its pipe has failed, and return the error for its job."""
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(_EXIT_TIMEOUT)
        status = self.process.returncode  # Read before `stop` sends a signal of our own.
        self.stop()
        if status and -status in _TERMINATION_SIGNALS:
            name = signal.Signals(-status).name
            return UnavailableError(f"The decoding process was killed by {name}; try again.")
        return ConceptServeError(f"The decoding process ended with {status}.")

    def stop(self) -> None:
        with suppress(OSError), self.process:  # Closes the pipes, and waits.
            self.process.kill()
        self.process.wait()


def _serve_jobs(memory_bytes: int, niceness: int) -> None:
    """Run jobs until the server closes the pipe, as it does even when it is killed."""
    outcomes = os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # A library's printing must not reach the pipe.
    warnings.simplefilter("ignore")
    os.nice(niceness)
    _limit_memory(memory_bytes + _OVERHEAD_BYTES)
    with suppress(EOFError, BrokenPipeError, pickle.UnpicklingError), outcomes:
        while True:
            _run_job(pickle.load(sys.stdin.buffer), outcomes)
            trim_heap()


def _run_job(job: Callable[[], object], output: BinaryIO) -> None:
    try:
        outcome = job()
    except ConceptServeError as error:
        outcome = type(error)(str(error))  # Without the traceback, which holds the job's data.
    except MemoryError:
        outcome = TooLargeError("The request is too large: decoding it ran out of memory.")
    except Exception:
        outcome = ChildProcessError(traceback.format_exc())
    pickle.dump(outcome, output, pickle.HIGHEST_PROTOCOL)
    output.flush()


def _limit_memory(extra_bytes: int) -> None:
    """Limit further allocation to `extra_bytes`, in case a header understates a file's cost."""
    with suppress(OSError, ValueError):  # Only Linux has this file, and enforces the limit.
        if match := re.search(r"VmData:\s+(\d+) kB", Path("/proc/self/status").read_text()):
            limit = 1024 * int(match[1]) + extra_bytes
            resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))


if __name__ == "__main__":
    _serve_jobs(*map(int, sys.argv[1:]))
