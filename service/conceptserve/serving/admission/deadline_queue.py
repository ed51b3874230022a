"""An earliest-deadline-first queue, which runs short jobs first without starving long ones."""

import asyncio
import heapq
import itertools
import math
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import NamedTuple

# deadline = arrival time + this factor × estimated duration.
_DEADLINE_FACTOR = 4


class _Waiter(NamedTuple):
    deadline: float
    sequence_number: int
    amount: float
    future: asyncio.Future[None]


def compute_deadline(seconds: float, batch_index: int = 0) -> float:
    """Return the deadline of a job that arrives now and takes `seconds`.

    Deadlines grow with `batch_index`, so that other requests interleave with a batch's images.
    """
    return time.monotonic() + _DEADLINE_FACTOR * seconds * (batch_index + 1)


class DeadlineQueue:
    """Runs at most `slots` jobs at once, whose amounts total at most `capacity`.

    Jobs start strictly in deadline order, so one that does not fit blocks those behind it. A job
    larger than `capacity` runs alone.
    """

    def __init__(self, slots: float = math.inf, capacity: float = math.inf) -> None:
        self.slots, self.capacity = slots, capacity
        self.running, self.used = 0, 0.0
        self._waiters: list[_Waiter] = []
        self._sequence_numbers = itertools.count()

    @asynccontextmanager
    async def acquire_slot(self, deadline: float, amount: float = 0) -> AsyncIterator[None]:
        """Wait in `deadline` order, then hold a slot and `amount` of capacity during the block."""
        future = asyncio.get_running_loop().create_future()
        waiter = _Waiter(deadline, next(self._sequence_numbers), amount, future)
        heapq.heappush(self._waiters, waiter)
        self._start_next()
        try:
            await future
            yield
        finally:
            if not future.cancelled():
                self.running -= 1
                self.used = self.used - amount if self.running else 0
            elif waiter in self._waiters:
                self._waiters.remove(waiter)
                heapq.heapify(self._waiters)
            self._start_next()

    def _start_next(self) -> None:
        while self._waiters and self.running < self.slots:
            waiter = self._waiters[0]
            if not waiter.future.cancelled():
                if self.running and self.used + waiter.amount > self.capacity:
                    return
                self.running, self.used = self.running + 1, self.used + waiter.amount
                waiter.future.set_result(None)
            heapq.heappop(self._waiters)
