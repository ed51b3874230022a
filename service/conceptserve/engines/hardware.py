"""Counting the cores, memory and GPUs that this process may use."""

import ctypes
import math
import os
import platform
from pathlib import Path

_CUDA_DRIVER_LIBRARY = "nvcuda.dll" if platform.system() == "Windows" else "libcuda.so.1"
# CU_DEVICE_ATTRIBUTE_COMPUTE_MODE and CU_COMPUTEMODE_DEFAULT in cuda.h.
_COMPUTE_MODE_ATTRIBUTE, _SHARED_MODE = 20, 0


def count_cpus(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """Return the number of cores that this process may use, within the `cgroup` CPU quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    for filenames in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        try:
            quota, period = " ".join((cgroup / name).read_text() for name in filenames).split()
        except OSError:
            continue
        if quota.isdecimal():  # "max" and "-1" mean no quota.
            return max(1, min(cores or 1, math.ceil(int(quota) / int(period))))
    return cores or 1


def get_container_memory_limit(cgroup: Path = Path("/sys/fs/cgroup")) -> int | None:
    """Return the container's memory limit in bytes, or None if it has none."""
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        try:
            text = (cgroup / name).read_text().strip()
        except OSError:
            continue
        # No limit is written as "max", or in the older cgroups as nearly 2**63.
        return int(text) if text.isdecimal() and int(text) < 2**60 else None
    return None


def get_memory_bytes() -> int:
    """Return the smaller of the container's memory limit and the physical memory."""
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min(get_container_memory_limit() or physical, physical)


def count_gpus() -> int:
    """Return the number of CUDA devices. Without a driver, the slow import of torch is skipped."""
    if _load_cuda_driver() is None:
        return 0
    import torch

    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def describe_missing_gpu() -> str:
    """Return a sentence that explains why PyTorch finds fewer GPUs than were requested."""
    if _load_cuda_driver() is None:
        return f"NVIDIA's driver, {_CUDA_DRIVER_LIBRARY}, cannot be loaded; check LD_LIBRARY_PATH."
    import torch

    if torch.version.cuda is None:
        return "This build of PyTorch has no CUDA."
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return f"CUDA_VISIBLE_DEVICES is {visible!r}."
    return f"It needs a driver for CUDA {torch.version.cuda}; see what nvidia-smi lists."


def get_shareable_gpu_bytes(device_index: int) -> int:
    """Return a GPU's memory, or 0 unless its compute mode is known to allow several processes.

    PyTorch does not expose the compute mode, so the driver is queried.
    """
    driver = _load_cuda_driver()
    device, mode, size = ctypes.c_int(), ctypes.c_int(), ctypes.c_size_t()
    failed = (
        driver is None
        or driver.cuInit(0)
        or driver.cuDeviceGet(ctypes.byref(device), device_index)
        or driver.cuDeviceGetAttribute(ctypes.byref(mode), _COMPUTE_MODE_ATTRIBUTE, device)
        or driver.cuDeviceTotalMem_v2(ctypes.byref(size), device)
    )
    return 0 if failed or mode.value != _SHARED_MODE else size.value


def _load_cuda_driver() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL(_CUDA_DRIVER_LIBRARY)
    except OSError:
        return None
