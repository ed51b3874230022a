"""Every setting of the server. Each is also a flag and an environment variable."""

import ipaddress
from pathlib import Path
from typing import Literal, Self

from pydantic import Field, model_validator

from conceptserve.core.limits import MAX_BYTES
from conceptserve.core.options import Runtime


def is_loopback(host: str) -> bool:
    """Return whether `host` is localhost or a loopback address."""
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


class Settings(Runtime):
    """The settings of `conceptserve serve`."""

    model: str | None = Field(
        None, description="MODULE:FACTORY for a custom architecture, or a weights file."
    )
    backend: Literal["embedded", "torchserve"] = Field(
        "embedded", description="Run the model in this process, or in a supervised TorchServe."
    )
    processes: int | None = Field(
        None,
        ge=1,
        le=256,
        description="Share the ports, cores and GPUs. Default: 1 on a CPU, and up to 6 per GPU.",
    )
    host: str = Field("127.0.0.1", description="The address to listen on.")
    http_port: int = Field(8080, ge=0, le=65535, description="0 takes a free one.")
    grpc_port: int = Field(50051, ge=0, le=65535, description="0 takes a free one.")
    torchserve_answer: Literal["probabilities", "result"] = Field(
        "probabilities",
        description="Answer /predictions as TorchServe's stock handler, or with the whole result.",
    )

    redis: str | None = Field(
        None, repr=False, description="Cache in Redis: redis[s]://[user:password@]host[:port][/db]."
    )
    redis_prefix: str = Field("conceptserve:", description="Put before every key in Redis.")
    cache_mb: int = Field(64, ge=0, description="The size of the in-process cache; 0 turns it off.")
    cache_ttl: int = Field(3600, ge=1, description="Seconds that a result stays cached.")

    max_bytes: int = Field(MAX_BYTES, ge=1024, le=MAX_BYTES, description="The largest request.")
    max_images: int = Field(64, ge=1, description="The most images in one request.")
    queue_size: int | None = Field(
        None,
        ge=1,
        description="Images admitted at once, per size class. Default: 32 per core, at least 128.",
    )
    request_memory_mb: int | None = Field(
        None,
        ge=64,
        description="Memory for uploads, responses and decoding large images. "
        "Default: 540 per core, at least 1080, and at most half of the container's limit.",
    )
    timeout: float = Field(
        60, gt=0, description="Seconds that a request may take, with its upload and its response."
    )
    explain_share: float = Field(
        1, ge=0, le=1, description="The share of images explained; the rest are only predicted."
    )
    examples: bool = Field(
        False, description="Allow `examples=N`, which shows training images to every caller."
    )

    api_keys: str | None = Field(None, repr=False, description="Keys, separated by commas.")
    api_keys_file: Path | None = Field(
        None, description="A file with one key on each line; # starts a comment."
    )
    allow_unauthenticated: bool = Field(False, description="Listen beyond loopback without keys.")
    allowed_hosts: str | None = Field(
        None, description="Host names by which a proxy reaches a loopback server, with commas."
    )
    allowed_origins: str | None = Field(
        None, description="Web pages that may call it (CORS), as https://app.example, with commas."
    )
    tls_cert: Path | None = Field(None, description="A PEM certificate chain, for REST and gRPC.")
    tls_key: Path | None = Field(None, description="Its private key.")

    reload_interval: float = Field(
        2, ge=0, description="Seconds between checks for a replaced bundle; 0 waits for SIGHUP."
    )
    drain_delay: float = Field(
        0, ge=0, description="Seconds to go on serving, unready, after SIGTERM."
    )
    result_log: Path | None = Field(None, description="Append each result here as a line of JSON.")
    log_level: Literal["debug", "info", "warning", "error"] = Field(
        "info", description="info logs each request."
    )
    otlp_endpoint: str | None = Field(
        None, description="Send traces to this OTLP/HTTP collector (the tracing extra)."
    )

    @model_validator(mode="after")
    def _check_tls_pair(self) -> Self:
        if (self.tls_cert is None) != (self.tls_key is None):
            raise ValueError("give both --tls-cert and --tls-key")
        return self

    @property
    def runtime(self) -> Runtime:
        return Runtime(**self.model_dump(include=set(Runtime.model_fields)))
