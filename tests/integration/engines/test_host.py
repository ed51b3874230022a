"""The library preserves the host process's global settings."""

import gc
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch

import toy
from conceptserve.core.threads import get_blas_controller, map_ordered
from conceptserve.engines.base import Batcher, make_one_hot_grad_outputs
from conceptserve.engines.openvino import head_gradient
from conceptserve.engines.torch.settings import apply_torch_settings
from conceptserve.models.spec import create_probe_pixels
from helpers import SUPPORT, run_cli
from specs import build_spec, open_cpu_engine


def run_on_new_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def get_process_settings(*ignored):
    return {
        controller.num_threads for controller in get_blas_controller().lib_controllers
    }, gc.get_threshold()


@pytest.fixture
def host_settings():
    """Set the BLAS and torch thread counts to 3, regardless of the CPU count."""
    # Use a temporary thread: threadpoolctl lets only one live thread set the limits.
    limits = run_on_new_thread(lambda: get_blas_controller().limit(limits=3))
    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    yield get_process_settings()
    torch.set_num_threads(threads)
    run_on_new_thread(limits.restore_original_limits)


@pytest.mark.parametrize("engine", ["openvino", "torch"])
def test_torch_thread_count_changes_only_during_inference(host_settings, engine, monkeypatch):
    # Without this rule, the OpenVINO engine runs the head in torch.
    monkeypatch.delitem(head_gradient._GRADIENT_RULES, "Tanh")
    spec, thread_counts = build_spec(model := toy.Deep()), []
    inference = open_cpu_engine(model, spec, engine=engine, threads=1)

    def record_thread_counts(logits):
        thread_counts.append((torch.get_num_threads(), run_on_new_thread(torch.get_num_threads)))
        return np.ones_like(logits)

    inference.engine.run(create_probe_pixels(spec.preprocessing), record_thread_counts)
    assert thread_counts == [(1, 3)]
    assert (torch.get_num_threads(), run_on_new_thread(torch.get_num_threads)) == (3, 3)


def test_overlapping_maps_limit_blas_until_last_ends(host_settings):
    first, second = (map_ordered(get_process_settings, range(9), 2) for _ in range(2))
    assert next(first)[0] == next(second)[0] == {1}
    list(first)
    assert get_process_settings()[0] == {1}
    run_on_new_thread(lambda: list(second))
    assert get_process_settings() == host_settings


def test_suspended_stream_restores_settings(host_settings):
    stream = Batcher(1, 1).map(get_process_settings, range(1))
    assert next(stream)[0] == {1}
    assert get_process_settings() == host_settings


def test_overlapping_streams_restore_settings(host_settings):
    barrier = threading.Barrier(2, timeout=60)

    def get_blas_threads(batch):
        settings = get_process_settings()
        barrier.wait()
        return settings[0]

    with ThreadPoolExecutor(2) as pool:
        results = pool.map(list, [Batcher(1, 1).map(get_blas_threads, range(20)) for _ in range(2)])
        assert list(results) == [[{1}] * 20] * 2
    assert get_process_settings() == host_settings


def test_tf32_is_disabled_only_during_gpu_inference(request):
    """The TF32 flags can be set without a GPU."""
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    request.addfinalizer(partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    matmul.fp32_precision = "tf32"
    first, second = (
        apply_torch_settings(torch.device("cuda"), 1, "float32", False) for _ in range(2)
    )
    with ThreadPoolExecutor(1) as pool:
        with first:
            pool.submit(second.__enter__).result()
        active_flags = cudnn.allow_tf32, matmul.fp32_precision
        pool.submit(second.__exit__, None, None, None).result()
    assert active_flags == (False, "ieee")
    assert (cudnn.allow_tf32, matmul.fp32_precision) == (True, "tf32")


@pytest.mark.parametrize("engine", ["openvino", "torch"])
def test_engine_ignores_host_autograd_mode_and_autocast(engine):
    spec = build_spec(model := toy.Deep())
    run = open_cpu_engine(model, spec, engine=engine).engine.run
    pixels, grad_outputs = (
        create_probe_pixels(spec.preprocessing),
        make_one_hot_grad_outputs([0, 1]),
    )
    expected = run(pixels, grad_outputs)
    with torch.inference_mode(), torch.autocast("cpu"):
        np.testing.assert_equal(vars(run(pixels, grad_outputs)), vars(expected))
        assert torch.is_inference_mode_enabled()
        assert torch.is_autocast_enabled("cpu")


@pytest.mark.slow
def test_explainer_preserves_global_state_of_fresh_process(tmp_path):
    assert run_cli(SUPPORT / "host_state.py", tmp_path, executable=sys.executable).stdout == "[]\n"
