"""Real servers in child processes, for the benchmarks and the tests."""

import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

BIN = Path(sys.executable).parent


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def wait_until(condition, timeout=60, description="the condition"):
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline:
        with suppress(httpx.TransportError):
            if value := condition():
                return value
        time.sleep(0.05)
    raise TimeoutError(f"waited {timeout} s for {description}")


class ChildProcess:
    """A process whose output goes to a temporary file. `stop` also kills its descendants."""

    def __init__(self, command, env=None, **popen_options):
        self._log = tempfile.NamedTemporaryFile("a+")  # noqa: SIM115
        self.process = subprocess.Popen(
            [str(part) for part in command],
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=subprocess.STDOUT,
            env=os.environ | {name: str(value) for name, value in (env or {}).items()},
            **popen_options,
        )

    @property
    def output(self):
        return Path(self._log.name).read_text()

    def list_process_tree(self):
        parent = psutil.Process(self.process.pid)
        return [parent, *parent.children(recursive=True)]

    def measure_memory(self):
        """Return the PSS of the process tree in bytes, which counts shared pages once."""
        return sum(process.memory_full_info().pss for process in self.list_process_tree())

    def wait_for(self, condition, timeout=180):
        def check_condition():
            if self.process.poll() is not None:
                raise RuntimeError(f"exited with {self.process.returncode}:\n{self.output}")
            return condition()

        try:
            return wait_until(check_condition, timeout, "a server")
        except BaseException as error:
            error.add_note(self.output[-3000:])
            self.stop()
            raise

    def stop(self):
        if self.process.poll() is None:
            processes = self.list_process_tree()
            self.process.send_signal(signal.SIGCONT)
            self.process.terminate()
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(10)
            for process in processes:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.stop()


class Gateway(ChildProcess):
    """`conceptserve serve`, ready when the constructor returns."""

    def __init__(self, *arguments, command=(BIN / "conceptserve", "serve"), **kwargs):
        super().__init__([*command, "--http-port", 0, "--grpc-port", 0, *arguments], **kwargs)
        match = self.wait_for(lambda: re.search(r"page at (\S+), gRPC at (\S+)\. ", self.output))
        self.url, self.grpc_address = match.groups()

    def metric(self, name, **labels):
        """Return the sum of the samples of metric `name` that match `labels`."""
        families = text_string_to_metric_families(httpx.get(f"{self.url}/metrics").text)
        return sum(
            sample.value
            for family in families
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        )


class Explorer(ChildProcess):
    """`conceptserve explore`, listening when the constructor returns."""

    def __init__(self, *arguments, command=BIN / "conceptserve", **kwargs):
        super().__init__([command, "explore", "--port", 0, *arguments], **kwargs)
        match = self.wait_for(lambda: re.search(r"is at (\S+)/\?token=(\w+) ", self.output))
        self.origin, self.token = match.groups()
        self.http = httpx.Client(timeout=30)
        """A client that holds the token's cookie."""
        response = self.http.get(self.origin, params={"token": self.token})
        self.url = self.origin + response.headers["location"]
        self.page = f"{self.url}?token={self.token}"
        """The page URL with the token, for a browser that has no cookie yet."""


class Redis(ChildProcess):
    def __init__(self, *arguments, port=None):
        self.port = port or find_free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        settings = ["--bind", "127.0.0.1", "--port", self.port, "--save", ""]
        super().__init__(["redis-server", *settings, *arguments])
        self.wait_for(lambda: "Ready to accept" in self.output)


QUIET_LOGS = """<Configuration><Appenders><Console name="out"/></Appenders>
<Loggers><Root level="warn"><AppenderRef ref="out"/></Root></Loggers></Configuration>"""


@contextmanager
def start_stock_torchserve(archive, probe, properties="", env=None):
    """Run an unmodified TorchServe through its launcher, serving `archive` as `model`."""
    ports = [find_free_port() for _ in range(5)]
    with tempfile.TemporaryDirectory(dir="/tmp") as directory:
        Path(directory, "log4j2.xml").write_text(QUIET_LOGS)
        Path(directory, "config.properties").write_text(
            "inference_address=http://127.0.0.1:{}\nmanagement_address=http://127.0.0.1:{}\n"
            "metrics_address=http://127.0.0.1:{}\ngrpc_inference_port={}\n"
            "grpc_management_port={}\ndisable_system_metrics=true\n".format(*ports)
            + properties
        )
        command = [
            *(BIN / "torchserve", "--start", "--foreground", "--ncs", "--disable-token-auth"),
            *("--ts-config", "config.properties", "--log-config", "log4j2.xml"),
            *("--model-store", archive.parent, "--models", f"model={archive.name}"),
        ]
        # TorchServe's base handler imports ONNX Runtime.
        default_env = {"TMPDIR": directory, "TEMP": directory, "ORT_DISABLE_TELEMETRY": 1}
        with ChildProcess(command, default_env | (env or {}), cwd=directory) as server:
            server.url = f"http://127.0.0.1:{ports[0]}/predictions/model"
            server.grpc_port = ports[3]
            server.wait_for(lambda: httpx.post(server.url, content=probe, timeout=60).is_success)
            yield server
