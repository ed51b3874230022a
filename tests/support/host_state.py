"""Run inference in a host program, and print which process-wide settings changed."""

import gc
import logging
import os
import random
import sys
import warnings
from pathlib import Path

import numpy as np
import pillow_heif
import timm
import torch
from huggingface_hub import constants
from PIL import Image, ImageFile
from threadpoolctl import threadpool_info

import toy


def capture_settings():
    root = logging.getLogger()
    return {
        "environment": dict(os.environ),
        "hub": (constants.HF_HUB_DISABLE_TELEMETRY, constants.HF_HUB_ETAG_TIMEOUT),
        "blocked imports": {name for name, module in sys.modules.items() if module is None},
        "python": (gc.get_threshold(), sys.getrecursionlimit(), sys.stdout, sys.path[:]),
        "warnings": warnings.filters[:],
        "logging": (root.level, root.handlers[:], root.filters[:], root.manager.disable),
        "random": (random.getstate(), np.random.get_state()[2], torch.get_rng_state().tolist()),
        "numpy errors": np.geterr(),
        "threads": (torch.get_num_threads(), {pool["num_threads"] for pool in threadpool_info()}),
        "torch": (torch.is_grad_enabled(), torch.backends.cudnn.allow_tf32),
        "pillow": (Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES, "HEIF" in Image.OPEN),
        "heif": pillow_heif.options.THUMBNAILS,
    }


def run_inference(directory):
    from conceptserve.models.loading import load_model
    from specs import build_spec, open_cpu_engine

    load_model("test_resnet", directory / "weights.pt")
    model = load_model("toy:Deep").module
    for engine in ("openvino", "torch"):
        inference = open_cpu_engine(model, build_spec(model), engine=engine, threads=1)
        (pixels, _), *_ = inference.batcher.map(inference.preprocess, [directory / "photo.heic"])
        assert inference.engine.run(pixels).logits.shape == (1, len(toy.LABELS))


if __name__ == "__main__":
    work_directory = Path(sys.argv[1])
    torch.save(timm.create_model("test_resnet").state_dict(), work_directory / "weights.pt")
    pillow_heif.from_pillow(Image.new("RGB", (64, 64))).save(work_directory / "photo.heic")
    initial_settings = capture_settings()
    run_inference(work_directory)
    print([name for name, value in capture_settings().items() if value != initial_settings[name]])
