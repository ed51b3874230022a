"""Queue order, memory budgets and admission errors. No test depends on job duration."""

import asyncio
import os
import signal
import time
import weakref
from contextlib import suppress
from functools import partial

import psutil
import pytest

from conceptserve.core.errors import (
    ConceptServeError,
    OverloadedError,
    TooLargeError,
)
from conceptserve.engines.hardware import get_container_memory_limit
from conceptserve.serving.admission.deadline_queue import DeadlineQueue, compute_deadline
from conceptserve.serving.admission.memory import MB, MemoryBudget, UploadBuffer, UploadReservation
from conceptserve.serving.admission.process_pool import ProcessPool
from conceptserve.serving.admission.response_memory import ResponseBuffer, ResponseReservation
from conceptserve.serving.grpc.calls import ReceiveLimiter
from conceptserve.serving.settings import Settings


async def yield_to_event_loop():
    for _ in range(10):
        await asyncio.sleep(0)


class Jobs:
    """Queued jobs that hold their slot until they are cancelled."""

    def __init__(self, queue):
        self.queue, self.tasks, self.started = queue, {}, []

    async def add(self, name, deadline, amount=0):
        async def run_job():
            async with self.queue.acquire_slot(deadline, amount):
                self.started.append(name)
                await asyncio.Event().wait()

        self.tasks[name] = asyncio.create_task(run_job())
        await yield_to_event_loop()

    async def cancel(self, *names):
        for name in names:
            self.tasks[name].cancel()
        await yield_to_event_loop()


def test_deadline_queue_runs_single_images_before_remaining_batch_items():
    async def run_scenario():
        jobs = Jobs(DeadlineQueue(slots=1))
        for position in range(4):
            await jobs.add(position, compute_deadline(100, position))
        await jobs.add("as costly", compute_deadline(100))
        await jobs.add("cheap", compute_deadline(1))
        for _ in range(5):
            await jobs.cancel(jobs.started[-1])
        return jobs.started

    assert asyncio.run(run_scenario()) == [0, "cheap", "as costly", 1, 2, 3]


def test_deadline_queue_enforces_capacity_without_starving_large_job():
    async def run_scenario():
        jobs = Jobs(queue := DeadlineQueue(capacity=10))
        for deadline, (name, amount) in enumerate(
            {"a": 4, "b": 4, "huge": 99, "c": 1, "d": 9}.items()
        ):
            await jobs.add(name, deadline, amount)
        assert (jobs.started, queue.used) == (["a", "b"], 8)
        await jobs.cancel("a", "b")
        assert jobs.started[2:] == ["huge"]
        await jobs.cancel("huge", "c")  # "c" is cancelled just as it acquires its slot.
        assert (jobs.started[3:], queue.used) == (["d"], 9)

    asyncio.run(run_scenario())


def test_memory_budget_depends_on_cores_container_limit_and_setting(tmp_path):
    def compute_budget_mb(cores, container_mb=None, **settings):
        budget = MemoryBudget.from_settings(
            Settings(**settings), cores, container_mb and container_mb * MB
        )
        return budget.upload_bytes // MB, budget.decoding_bytes // MB, budget.response_bytes // MB

    assert compute_budget_mb(1) == compute_budget_mb(2, 6144) == (180, 720, 180)
    assert compute_budget_mb(8) == (720, 2880, 720)
    assert compute_budget_mb(8, 2400) == (200, 800, 200)
    assert compute_budget_mb(2, 1200) == (145, 400, 100)  # The largest request still fits.
    assert compute_budget_mb(2, 1000, request_memory_mb=2400) == (400, 1600, 400)
    assert get_container_memory_limit(tmp_path) is None
    (tmp_path / "memory").mkdir()
    for name, text, limit in [
        ("memory/memory.limit_in_bytes", "9223372036854771712", None),
        ("memory/memory.limit_in_bytes", "1024", 1024),
        ("memory.max", "max", None),
        ("memory.max", "2048", 2048),
    ]:
        (tmp_path / name).write_text(f"{text}\n")
        assert get_container_memory_limit(tmp_path) == limit


def test_upload_buffer_reserves_capacity_for_small_uploads():
    buffer = UploadBuffer(100 * MB)
    UploadReservation(buffer).reserve(84 * MB)
    with pytest.raises(OverloadedError):
        UploadReservation(buffer).reserve(2 * MB)
    for _ in range(16):
        UploadReservation(buffer).reserve(MB)
    with pytest.raises(OverloadedError):
        UploadReservation(buffer).reserve(1)


def test_response_reservation_keeps_capacity_for_small_responses():
    buffer = ResponseBuffer(10 * MB, (released := []).append)
    with pytest.raises(TooLargeError, match="about 10 MB, and the limit is 9 MB"):
        ResponseReservation(buffer, copy_count=2).reserve(5 * MB)
    with ResponseReservation(buffer) as large, ResponseReservation(buffer) as small:
        large.reserve(9 * MB)
        with pytest.raises(OverloadedError, match="Response buffer full"):
            small.reserve(MB // 2)
        small.reserve(10_000)
        (pipelined := ResponseReservation(buffer)).is_pipelined = True
        with pytest.raises(OverloadedError):
            pipelined.reserve(10_000)
        large.resize(MB)
        assert buffer.used_bytes == MB + 10_000
    assert (buffer.used_bytes, released) == (0, [10_000, 9 * MB])


@pytest.mark.parametrize(
    ("signal_number", "expected_status"), [(signal.SIGKILL, 503), (signal.SIGUSR1, 500)]
)
def test_process_pool_reports_only_termination_as_retryable(signal_number, expected_status):
    async def run_job():
        await ProcessPool(1, 100 * MB).run(partial(signal.raise_signal, signal_number), MB, 0)

    with pytest.raises(ConceptServeError) as exc_info:
        asyncio.run(run_job())
    assert exc_info.value.http_status == expected_status


def test_upload_buffer_collects_garbage_of_failed_request():
    class Request:
        pass

    buffer, request = UploadBuffer(100 * MB), Request()
    request.error, request_ref = request, weakref.ref(request)
    (reservation := UploadReservation(buffer)).reserve(100)
    reservation.close(failed=True)
    del request
    buffer.collect_garbage()
    assert (request_ref(), buffer.used_bytes) == (None, 0)


def test_receive_limiter_rejects_pending_unary_calls_only_when_memory_grows():
    async def run_scenario():
        limiter, message_ready = (
            ReceiveLimiter(UploadBuffer(50 * MB), lambda: False),
            asyncio.Event(),
        )

        async def read_message():
            await message_ready.wait()
            return b"message"

        streaming_flags = [True, True, False, False, False]
        reads = [
            asyncio.create_task(limiter.receive(read_message(), is_streaming))
            for is_streaming in streaming_flags
        ]
        assert not (await asyncio.wait(reads, timeout=0.1))[0]
        buffered = bytes(80 * MB)
        await asyncio.wait(reads[3:], timeout=30)
        del buffered
        message_ready.set()
        return await asyncio.gather(*reads, return_exceptions=True)

    assert list(map(type, asyncio.run(run_scenario()))) == [bytes] * 3 + [OverloadedError] * 2


def test_process_pool_reuses_limits_replaces_and_kills_worker():
    async def run_scenario():
        pool = ProcessPool(1, 100 * MB)
        run = partial(pool.run, memory_bytes=MB, deadline=0)
        first_pid = await run(os.getpid)
        with pytest.raises(TooLargeError):
            await run(partial(bytes, 1000 * MB))
        with pytest.raises(ConceptServeError, match="see the server's log"):
            await run(partial(int, "x"))
        assert await run(os.getpid) == first_pid
        blocked_task = asyncio.create_task(run(partial(time.sleep, 1000)))
        await yield_to_event_loop()
        blocked_task.cancel()
        with suppress(asyncio.CancelledError):
            await blocked_task
        assert (psutil.pid_exists(first_pid), pool.queue.used) == (False, 0)
        with pytest.raises(ConceptServeError, match="ended with 7"):
            await run(partial(os._exit, 7))
        last_pid = await run(os.getpid)
        pool.close()
        assert not psutil.pid_exists(last_pid)

    asyncio.run(run_scenario())
