"""Choosing how many processes share each GPU.

A GPU runs the model faster than one Python interpreter can parse requests and serialise results.
"""

from conceptserve.core.options import Runtime
from conceptserve.engines import hardware, selection
from conceptserve.serving.settings import Settings

# The requirements of one process, including a second model during a reload.
_CORES_PER_PROCESS, _HOST_BYTES_PER_PROCESS, _GPU_BYTES_PER_PROCESS = 3, 5 * 10**9, 7 * 10**9
_MAX_PROCESSES_PER_GPU = 6


def list_gpu_devices(runtime: Runtime) -> list[str]:
    """Return the GPUs that `runtime` selects, such as ["cuda:0", "cuda:1"]."""
    device, _ = selection.select_device_and_engines(runtime)
    if device == "cuda":
        return [f"cuda:{index}" for index in range(hardware.count_gpus())]
    return [] if device == "cpu" else [device]


def assign_worker_gpus(settings: Settings) -> list[str]:
    """Return each GPU worker's device, round-robin: ["cuda:0", "cuda:1", "cuda:0", "cuda:1"]."""
    if not (gpus := list_gpu_devices(settings.runtime)):
        return []
    host_bytes = hardware.get_memory_bytes()
    gpu_bytes = min(hardware.get_shareable_gpu_bytes(int(gpu.partition(":")[2])) for gpu in gpus)
    # With TorchServe, each of the server's own processes has a set of workers.
    process_count = settings.processes or 1
    per_gpu = min(
        (settings.threads or hardware.count_cpus()) // _CORES_PER_PROCESS // len(gpus),
        host_bytes // _HOST_BYTES_PER_PROCESS // len(gpus) // process_count,
        gpu_bytes // _GPU_BYTES_PER_PROCESS // process_count,
        _MAX_PROCESSES_PER_GPU // process_count,
    )
    return gpus * max(per_gpu, 1)
