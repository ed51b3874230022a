"""Assignment of worker processes to GPUs, with a fake CUDA driver."""

from types import SimpleNamespace

import pytest

from conceptserve.core.errors import ModelError
from conceptserve.engines import hardware
from conceptserve.serving.backends.gpu_sharing import assign_worker_gpus
from conceptserve.serving.settings import Settings

EXCLUSIVE_PROCESS = 3


def create_fake_driver(gigabytes, mode, status):
    def create_getter(value):
        return lambda out, *_: setattr(out._obj, "value", value) or 0

    return SimpleNamespace(
        cuInit=lambda flags: status,
        cuDeviceGet=create_getter(0),
        cuDeviceGetAttribute=create_getter(mode),
        cuDeviceTotalMem_v2=create_getter(gigabytes * 10**9),
    )


# The expected values follow docs/operations.md: each process needs 3 cores, 5 GB of the host's
# memory and 7 GB of the GPU's, and at most 6 share a GPU.
@pytest.mark.parametrize(
    ("host", "settings", "expected_indices"),
    [
        ({}, {}, [0] * 5),
        ({}, {"threads": 64}, [0] * 6),
        ({}, {"threads": 2}, [0]),
        ({"gpus": 2}, {}, [0, 1, 0, 1]),
        ({"gpus": 2}, {"device": "cuda:1"}, [1] * 5),
        ({}, {"threads": 8}, [0, 0]),
        ({}, {"threads": 9}, [0, 0, 0]),
        ({"gpu_gb": 20}, {}, [0, 0]),
        ({"gpu_gb": 21}, {}, [0, 0, 0]),
        ({"host_gb": 14}, {}, [0, 0]),
        ({"host_gb": 15}, {}, [0, 0, 0]),
        ({"host_gb": 19, "gpus": 2}, {}, [0, 1]),
        ({"host_gb": 6}, {}, [0]),
        ({"mode": EXCLUSIVE_PROCESS}, {}, [0]),
        ({"status": 999}, {}, [0]),
        ({}, {"processes": 3, "backend": "torchserve"}, [0, 0]),
        ({}, {"device": "cpu"}, []),
        ({"gpus": 0}, {}, []),
    ],
)
def test_assign_worker_gpus_respects_core_and_memory_limits(
    monkeypatch, host, settings, expected_indices
):
    host = {"gpus": 1, "gpu_gb": 80, "host_gb": 128, "mode": 0, "status": 0} | host
    fake_driver = create_fake_driver(host["gpu_gb"], host["mode"], host["status"])
    monkeypatch.setattr(hardware, "_load_cuda_driver", lambda: fake_driver)
    monkeypatch.setattr(hardware, "count_gpus", lambda: host["gpus"])
    monkeypatch.setattr(hardware, "get_memory_bytes", lambda: host["host_gb"] * 10**9)
    assert assign_worker_gpus(Settings(**{"threads": 16} | settings)) == [
        f"cuda:{index}" for index in expected_indices
    ]


def test_assign_worker_gpus_fails_when_cuda_is_requested_without_driver(monkeypatch):
    monkeypatch.setattr(hardware, "_load_cuda_driver", lambda: None)
    with pytest.raises(ModelError, match=r"libcuda\.so\.1, cannot be loaded"):
        assign_worker_gpus(Settings(device="cuda"))
