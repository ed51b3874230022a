"""PyTorch settings that apply to one pass of a model, and are then restored."""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from operator import attrgetter
from typing import Any

import torch
from threadpoolctl import ThreadpoolController

from conceptserve.core.threads import SharedSetting

# The operations under `torch.backends` that can round float32 to fewer bits.
_OPERATIONS = {"cuda": ("cudnn.conv", "cuda.matmul"), "cpu": ("mkldnn.conv", "mkldnn.matmul")}


@contextmanager
def apply_torch_settings(
    device: torch.device, threads: int, precision: str, enable_grad: bool
) -> Iterator[None]:
    """Override the host program's PyTorch settings within the block.

    `threads` limits each CPU operation. `precision` is "float32", which is then exact, or the
    dtype to autocast to.
    """
    use_autocast = precision != "float32"
    dtype = getattr(torch, precision) if use_autocast else None
    with (
        _set_thread_count(threads),
        _IEEE_FLOAT32_SETTINGS[device.type],
        torch.inference_mode(False),
        torch.set_grad_enabled(enable_grad),
        # A CUDA graph must not capture the weights in autocast's cache.
        torch.autocast(device.type, dtype, use_autocast, cache_enabled=False),
    ):
        yield


@contextmanager
def _set_thread_count(count: int) -> Iterator[None]:
    """Set the number of threads for the calling thread alone.

    `torch.set_num_threads` also sets it for every thread that has not used torch yet, and those
    would keep it. So the per-thread limits of OpenMP and MKL are set directly.
    """
    previous_count = torch.get_num_threads()  # A thread's first call also resets those limits.
    with ExitStack() as stack:
        if previous_count != count:
            stack.enter_context(_get_openmp_controller().limit(limits=count))
            if set_mkl_threads := _get_mkl_thread_setter():
                stack.callback(set_mkl_threads, set_mkl_threads(count))
        yield


@cache
def _get_openmp_controller() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="openmp")


@cache
def _get_mkl_thread_setter() -> Callable[[int], int] | None:
    """Return the MKL function that sets this thread's limit and returns the previous one.

    torch links MKL statically, where threadpoolctl does not find it.
    """
    return getattr(ctypes.CDLL(torch._C.__file__), "MKL_Set_Num_Threads_Local", None)


@contextmanager
def _set_ieee_float32(device_type: str) -> Iterator[None]:
    """Turn off TF32, which cuDNN uses by default and which moves logits by more than 0.001."""
    with ExitStack() as stack:
        # torch has an older and a newer flag for cuDNN, and raises on reading the older if they
        # differ. Setting the older one changes both.
        with suppress(RuntimeError):
            if device_type == "cuda" and torch.backends.cudnn.allow_tf32:
                stack.callback(setattr, torch.backends.cudnn, "allow_tf32", True)
                torch.backends.cudnn.allow_tf32 = False
        for operation in attrgetter(*_OPERATIONS[device_type])(torch.backends):
            if (previous := operation.fp32_precision) not in ("none", "ieee"):
                stack.callback(_restore_precision, operation, previous)
                operation.fp32_precision = "ieee"
        yield


def _restore_precision(operation: Any, precision: str) -> None:
    operation.fp32_precision = "none"  # The value may have been inherited from its backend.
    if operation.fp32_precision != precision:
        operation.fp32_precision = precision


_IEEE_FLOAT32_SETTINGS = {
    device_type: SharedSetting(partial(_set_ieee_float32, device_type))
    for device_type in _OPERATIONS
}
