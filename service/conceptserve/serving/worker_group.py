"""Sharing readiness and metrics between a server's processes.

Each process writes its metrics to a file, and a scrape merges the files. prometheus_client's
multiprocess mode is unsuitable. It cannot remove a series, so a replaced bundle's reference
ratios would keep feeding the drift alert. It also ignores `Gauge.set_function`, which `ready`
and `queue_depth` use, and drops the process metrics and the label `process` on counters.
"""

import asyncio
import multiprocessing
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from ctypes import Array, c_byte
from dataclasses import dataclass
from pathlib import Path

from prometheus_client import Metric, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from conceptserve.serving.observability.metrics import REGISTRY

_HEARTBEAT_SECONDS = 0.2
_HEARTBEATS_PER_REPORT = 5
# Otherwise an older report could replace a newer one, and a counter would decrease.
_REPORT_LOCK = threading.Lock()


@dataclass(frozen=True)
class WorkerGroup:
    """The group's shared state, as seen by the process at `index`."""

    index: int
    readiness: "Array[c_byte]"
    """A flag for each process, in shared memory."""
    metrics_directory: Path

    @property
    def ready(self) -> bool:
        """Whether all processes are ready, since a connection may reach any of them."""
        return all(self.readiness)

    async def run_heartbeat(self, is_ready: Callable[[], bool], stop: Callable[[], None]) -> None:
        """Publish this process's readiness and metrics, and call `stop` if the parent dies."""
        parent = multiprocessing.parent_process()
        assert parent is not None
        while parent.is_alive():
            await asyncio.to_thread(self._publish_metrics)
            for _ in range(_HEARTBEATS_PER_REPORT):
                self.readiness[self.index] = is_ready()
                await asyncio.sleep(_HEARTBEAT_SECONDS)
        stop()

    def render_metrics(self) -> bytes:
        """Return every process's metrics, at most a second old, with the label `process`."""
        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        """Merge the processes' metrics. This is prometheus_client's collector interface."""
        families: dict[str, Metric] = {}
        for index in range(len(self.readiness)):
            report = self._publish_metrics() if index == self.index else self._read_metrics(index)
            for family in text_string_to_metric_families(report.decode()):
                merged = Metric(family.name, family.documentation, family.type)
                families.setdefault(family.name, merged).samples += [
                    sample._replace(labels=sample.labels | {"process": str(index)})
                    for sample in family.samples
                ]
        return iter(families.values())

    def _read_metrics(self, index: int) -> bytes:
        with suppress(OSError):
            return (self.metrics_directory / f"{index}.prom").read_bytes()
        return b""

    def _publish_metrics(self) -> bytes:
        """Return this process's metrics, and write them to its file unless the disk is full."""
        file = self.metrics_directory / f"{self.index}.prom"
        with _REPORT_LOCK:
            report = generate_latest(REGISTRY)
            try:
                # A temporary-file cleaner may have removed the directory.
                self.metrics_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
                if self.metrics_directory.lstat().st_uid == os.getuid():
                    file.with_suffix(".part").write_bytes(report)
                    file.with_suffix(".part").replace(file)
            except OSError:
                with suppress(OSError):  # A stale report would make counters decrease.
                    file.unlink()
        return report
