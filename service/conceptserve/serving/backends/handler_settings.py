"""The TorchServe handler's settings, and the report that it sends to the gateway."""

import os

from pydantic import Field

from conceptserve.core.options import Runtime
from conceptserve.core.records import Record
from conceptserve.core.result import ModelInfo

IMAGE_FIELDS = ("data", "body", "image")
"""The fields of a TorchServe request that may hold its image."""

_VISIBLE_GPUS_VARIABLE = "CUDA_VISIBLE_DEVICES"
_SAVED_GPUS_VARIABLE = "CONCEPTSERVE_CUDA_VISIBLE_DEVICES"
_UNSET = "unset"
_MAX_WORKERS = 256


def get_jvm_gpu_environment() -> dict[str, str]:
    """Return the environment variables that keep TorchServe's JVM from counting GPUs itself.

    It would crash on a GPU UUID, treat -1 as a GPU, and prefer nvidia-smi to PyTorch. So it gets
    plain indices to assign to its workers, and each worker calls `restore_visible_gpus`.
    """
    saved = os.environ.get(_VISIBLE_GPUS_VARIABLE, _UNSET)
    indices = ",".join(map(str, range(_MAX_WORKERS)))
    return {_VISIBLE_GPUS_VARIABLE: indices, _SAVED_GPUS_VARIABLE: saved}


def restore_visible_gpus() -> None:
    """Undo `get_jvm_gpu_environment`, if it was applied. Call it before CUDA is first used."""
    if (saved := os.environ.pop(_SAVED_GPUS_VARIABLE, None)) == _UNSET:
        del os.environ[_VISIBLE_GPUS_VARIABLE]
    elif saved is not None:
        os.environ[_VISIBLE_GPUS_VARIABLE] = saved


class HandlerSettings(Runtime):
    """The keys under `handler:` in the archive's model-config.yaml."""

    bundle: str = "bundle"
    """Relative to the archive."""
    model: str | None = None
    working_folder: str | None = None
    """The directory from which `model` is resolved. Default: the archive."""
    redis: str | None = Field(None, repr=False)
    expects_redis: bool = False
    """The URL given to `export` had credentials, so it must come from CONCEPTSERVE_REDIS."""
    redis_prefix: str = "conceptserve:"
    cache_ttl: int = 3600
    lone_threads: int | None = None
    """The thread count for a request marked `alone`, meaning that other workers are idle."""
    supervised: bool = False
    """Whether our gateway is the caller. A `BatchReport` then precedes each response, and a load
    failure is sent as the response, so that the gateway can report its cause."""


class BatchReport(Record):
    """The line that a supervised handler sends before each response, for the gateway's metrics."""

    size: int
    """The number of requests in the batch, without health probes."""
    stages: dict[str, float]
    """The seconds that each stage of the batch took."""
    first: bool
    """True for one response of each batch, so that the batch is counted once."""
    is_error: bool
    """Whether the JSON that follows is a `Failure`, and not a result."""
    model: ModelInfo | None
    """None if the model could not be loaded."""
