"""Running TorchServe's Java front end in a private directory, and calling it over gRPC.

TorchServe's launcher is not used, because it orphans the JVM on a signal and exits 0 on failure.
"""

import asyncio
import logging
import os
import re
import shutil
import signal
import socket
import sys
import tempfile
from collections import deque
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self

import grpc
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format
from google.protobuf.wrappers_pb2 import BytesValue

from conceptserve.core.errors import StartError
from conceptserve.core.storage.disk_cache import get_cache_directory
from conceptserve.serving.backends.handler_settings import get_jvm_gpu_environment

log = logging.getLogger(__name__)

MODEL_NAME = "model"

# When the gateway's end of the pipe closes, even on SIGKILL, a subshell removes the directory and
# kills the process group of the JVM and its workers.
_WATCHDOG_SCRIPT = """
exec 3<&0; (read -r _ <&3; rm -rf "$0"; kill -s KILL 0) >/dev/null 2>&1 &
exec "$@" </dev/null 3<&-
"""
_LOG_CONFIG = """<Configuration status="error">
  <Appenders><Console name="out"><PatternLayout pattern="%m%n"/></Console></Appenders>
  <Loggers><Root level="warn"><AppenderRef ref="out"/></Root></Loggers>
</Configuration>
"""
_IGNORED_OUTPUT = re.compile(r"sun\.reflect|SLF4J|Load model.*jdk|^\s*$")
_PREDICT_METHOD = "/org.pytorch.serve.grpc.inference.InferenceAPIsService/Predictions"
# The fields that we use of its request. Its response has `bytes` as field 1, like BytesValue.
_REQUEST_DESCRIPTOR = """
name: "request.proto" syntax: "proto3"
message_type {
  name: "Input"
  field { name: "key" number: 1 type: TYPE_STRING }
  field { name: "value" number: 2 type: TYPE_BYTES }
}
message_type {
  name: "Request"
  field { name: "model_name" number: 1 type: TYPE_STRING }
  field { name: "input" number: 3 label: LABEL_REPEATED type_name: "Input" }
}
"""
_pool = descriptor_pool.DescriptorPool()
_pool.Add(text_format.Parse(_REQUEST_DESCRIPTOR, descriptor_pb2.FileDescriptorProto()))
_Request: Any = message_factory.GetMessageClass(_pool.FindMessageTypeByName("Request"))


def find_torchserve() -> tuple[str, Path]:
    """Return the path of Java and the directory that contains TorchServe, or raise StartError."""
    home = os.environ.get("JAVA_HOME")
    java = (home and shutil.which("java", path=Path(home, "bin"))) or shutil.which("java")
    if not java:
        raise StartError(
            "TorchServe needs Java 17 or 21, and there is none. On Debian or Ubuntu: "
            "sudo apt-get install default-jre-headless. On macOS: brew install openjdk@21."
        )
    if not (spec := find_spec("ts")) or not spec.origin:
        raise StartError("TorchServe is not installed: pip install torchserve==0.12.0.")
    return java, Path(spec.origin).parents[1]


class Jvm:
    """A running TorchServe. `port` is its gRPC port, and `exit_task` finishes when it exits."""

    def __init__(self, process: asyncio.subprocess.Process, directory: Path, port: int) -> None:
        self._process, self._directory, self.port = process, directory, port
        self.last_lines: deque[str] = deque(maxlen=15)
        self.exit_task = asyncio.create_task(self._wait_for_exit())
        self._log_task = asyncio.create_task(self._log_output())

    @classmethod
    async def start(cls, files: dict[str, str], max_bytes: int, queue_size: int) -> Self:
        """Start TorchServe with one model, which `files` (text by path) describe."""
        java, home = find_torchserve()
        # A socket's path is limited to about 100 bytes.
        parent = tempfile.gettempdir()
        directory = Path(tempfile.mkdtemp(prefix="ts-", dir=parent if len(parent) < 64 else "/tmp"))
        any_port = "127.0.0.1", 0
        with socket.create_server(any_port) as first, socket.create_server(any_port) as second:
            port, management_port = first.getsockname()[1], second.getsockname()[1]
        properties = {
            # Only the gRPC endpoints cannot use Unix sockets.
            **{f"{api}_address": f"unix:{directory}/{api}" for api in ("inference", "management")},
            **{f"grpc_{api}_address": "127.0.0.1" for api in ("inference", "management")},
            "grpc_inference_port": port,
            "grpc_management_port": management_port,
            "enable_metrics_api": "false",
            "disable_system_metrics": "true",
            "allowed_urls": "none",
            "max_request_size": max_bytes + 2**16,
            "max_response_size": 2**30,
            "job_queue_size": queue_size,
        }
        contents = {f"store/{MODEL_NAME}/{name}": text for name, text in files.items()}
        contents["config.properties"] = "".join(f"{k}={v}\n" for k, v in properties.items())
        contents["log4j2.xml"] = _LOG_CONFIG
        for name, text in contents.items():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            (directory / name).write_text(text, encoding="utf-8")
        command = [
            *(java, "-Xms64m", "-Xmx512m", "-XX:MaxDirectMemorySize=2g", "-XX:+UseSerialGC"),
            # The JVM only forwards bytes, and the optimising JIT would take cores from the model.
            *("-XX:TieredStopAtLevel=1", "-XX:-UsePerfData", "-XX:+ExitOnOutOfMemoryError"),
            *(f"-Dmodel_server_home={home}", f"-Djava.io.tmpdir={directory}"),
            *("-Dfile.encoding=UTF-8", f"-Dlog4j.configurationFile={directory}/log4j2.xml"),
            *("-cp", f"{home}/ts/frontend/*", "org.pytorch.serve.ModelServer"),
            *("--python", sys.executable, "-f", "config.properties", "-s", f"{directory}/store"),
            *("-ncs", "--disable-token-auth", "-m", f"{MODEL_NAME}={MODEL_NAME}"),
        ]
        process = await asyncio.create_subprocess_exec(
            *("sh", "-c", _WATCHDOG_SCRIPT, str(directory), *command),
            cwd=directory,
            env=_build_environment(),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
            start_new_session=True,
            limit=2**24,
        )
        return cls(process, directory, port)

    async def stop(self) -> None:
        """Kill TorchServe. It has no state to save, and the gateway has drained its requests."""
        if not self.exit_task.done():
            self._kill()
        await self.exit_task

    async def _wait_for_exit(self) -> None:
        # wait() would also wait for the workers, which hold the pipes.
        while self._process.returncode is None:  # noqa: ASYNC110
            await asyncio.sleep(0.1)
        self._kill()
        await self._log_task
        shutil.rmtree(self._directory, ignore_errors=True)

    def _kill(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)

    async def _log_output(self) -> None:
        assert self._process.stdout is not None
        async for raw in self._process.stdout:
            if not _IGNORED_OUTPUT.search(line := raw.decode(errors="replace").rstrip()):
                self.last_lines.append(line)
                log.warning("TorchServe: %s", line)


class TorchServeClient:
    """A gRPC client for one model. Call it with the request's inputs, by name."""

    def __init__(self, port: int, model: str) -> None:
        options = [
            ("grpc.max_receive_message_length", -1),
            ("grpc.enable_http_proxy", 0),
            ("grpc.initial_reconnect_backoff_ms", 100),
            ("grpc.max_reconnect_backoff_ms", 200),
        ]
        self._channel = grpc.aio.insecure_channel(f"127.0.0.1:{port}", options)
        self._call: Any = self._channel.unary_unary(
            _PREDICT_METHOD, _Request.SerializeToString, BytesValue.FromString
        )
        self._model = model

    async def __call__(self, **inputs: bytes) -> bytes:
        entries = [{"key": key, "value": value} for key, value in inputs.items()]
        response: BytesValue = await self._call(_Request(model_name=self._model, input=entries))
        return response.value

    async def close(self) -> None:
        await self._channel.close()


def _build_environment() -> dict[str, str]:
    """Return our environment without secrets or TS_ overrides, and with absolute paths."""
    excluded = ("TS_", "CONCEPTSERVE_API_KEYS", "CONCEPTSERVE_REDIS")
    environment = {k: v for k, v in os.environ.items() if not k.startswith(excluded)}
    inherited = [part for part in os.environ.get("PYTHONPATH", "").split(os.pathsep) if part]
    environment["PYTHONPATH"] = os.pathsep.join(str(Path(part).resolve()) for part in inherited)
    environment["CONCEPTSERVE_CACHE_DIR"] = str(get_cache_directory().resolve())
    return environment | get_jvm_gpu_environment()
