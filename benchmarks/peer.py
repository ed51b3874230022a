"""The fastest baseline: a prediction-only mosec server with OpenVINO, batching and simplejpeg.

Images are decoded and resized as in the model's preprocessing, but only the crop window is resized.
Normalization is part of the graph, which is compiled for fixed batch sizes.

Requires the `benchmarks` extra.
"""

import json
import os
import sys
from pathlib import Path
from typing import NamedTuple

import httpx
import mosec
import numpy as np
import simplejpeg
from PIL import Image

from conceptserve.engines import hardware
from conceptserve.engines.openvino.bindings import ov
from conceptserve.models.spec import ModelSpec
from processes import ChildProcess, find_free_port

TOP_CLASSES = 5


class PeerSettings(NamedTuple):
    workers: int
    """Process count. Cores are divided equally, with at least one thread per stream."""
    streams: int
    """Concurrent OpenVINO batches per worker, while the worker decodes the next batch."""
    batch: int
    wait_ms: int
    """Maximum time that mosec waits for a full batch."""


def list_candidate_settings():
    cores = hardware.count_cpus()
    shapes = sorted({(cores, 1), (1, cores), (1, 1), (2 * cores, 1)})
    return [PeerSettings(*shape, batch, 1) for shape in shapes for batch in (1, 4, 8)]


def export_model(bundle, directory, onnx=None):
    """Write the bundle's model, or the file `onnx`, as a graph from uint8 pixels to logits."""
    spec = bundle.manifest.model
    height, width, channels = spec.preprocessing.shape
    if onnx:
        model = ov.convert_model(onnx)
    else:
        from conceptserve.engines.openvino.conversion import convert_module
        from conceptserve.models.loading import restore_model

        example = np.zeros((2, channels, height, width), np.float32)
        model = convert_module(restore_model(spec, bundle.weights, None), example)
    model.reshape([-1, channels, height, width])
    steps = ov.preprocess.PrePostProcessor(model)
    steps.input().tensor().set_element_type(ov.Type.u8).set_layout(ov.Layout("NHWC"))
    steps.input().model().set_layout(ov.Layout("NCHW"))
    mean, std = (
        [255 * v for v in values] for values in (spec.preprocessing.mean, spec.preprocessing.std)
    )
    steps.input().preprocess().convert_element_type(ov.Type.f32).mean(mean).scale(std)
    directory.mkdir()
    ov.save_model(steps.build(), directory / "model.xml", compress_to_fp16=False)
    (directory / "spec.json").write_text(spec.model_dump_json())
    return directory


class Peer(ChildProcess):
    """The mosec server on loopback, ready when the constructor returns."""

    def __init__(self, directory, probe, settings):
        port = find_free_port()
        options = f"--address 127.0.0.1 --port {port} --timeout 120000 --log-level warning"
        env = {"PEER_MODEL": directory, "PEER_SETTINGS": json.dumps(settings), "OMP_NUM_THREADS": 1}
        super().__init__([sys.executable, __file__, *options.split()], env)
        self.url = f"http://127.0.0.1:{port}/inference"
        self.wait_for(lambda: self.output.count("worker is ready") >= settings.workers)
        self.wait_for(lambda: httpx.post(self.url, content=probe, timeout=60).is_success)


def _read_settings():
    return PeerSettings(*json.loads(os.environ["PEER_SETTINGS"]))


class Classifier(mosec.Worker):
    def __init__(self):
        super().__init__()
        directory, settings = Path(os.environ["PEER_MODEL"]), _read_settings()
        self.spec = ModelSpec.model_validate_json((directory / "spec.json").read_text())
        self.batch, self.queues = settings.batch, {}
        options = {
            "INFERENCE_PRECISION_HINT": "f32",
            "NUM_STREAMS": settings.streams,
            "INFERENCE_NUM_THREADS": max(
                settings.streams, hardware.count_cpus() // settings.workers
            ),
            "ENABLE_CPU_PINNING": False,
            "ENABLE_HYPER_THREADING": True,
        }
        # Images left over from full batches run at batch size 1, which avoids padding.
        for size in {1, settings.batch}:
            model = ov.Core().read_model(directory / "model.xml")
            model.reshape([size, *self.spec.preprocessing.shape])
            compiled = ov.Core().compile_model(model, "CPU", options)
            self.queues[size] = ov.AsyncInferQueue(compiled, settings.streams + 1)
            self.queues[size].set_callback(
                lambda request, logits: np.copyto(logits, request.get_output_tensor(0).data)
            )
        print("A worker is ready", flush=True)

    def deserialize(self, data):
        return data

    def serialize(self, data):
        return json.dumps(data).encode()

    def preprocess_jpeg(self, jpeg):
        preprocessing, pixels = self.spec.preprocessing, simplejpeg.decode_jpeg(jpeg, "RGBX")
        size = pixels.shape[1::-1]
        image = Image.frombuffer("RGBX", size, pixels, "raw", "RGBX", 0, 1)
        box = np.clip(preprocessing.compute_view(size).window_bounds, 0, size * 2).tolist()
        resized = image.resize(preprocessing.size[::-1], preprocessing.resample, box)
        return np.frombuffer(resized.tobytes("raw", "RGB"), np.uint8).reshape(preprocessing.shape)

    def forward(self, data):
        images = data if isinstance(data, list) else [data]
        logits, start = np.empty((len(images), len(self.spec.labels)), np.float32), 0
        while start < len(images):
            size = self.batch if start + self.batch <= len(images) else 1
            rows, start = slice(start, start + size), start + size
            pixels = np.stack([self.preprocess_jpeg(image) for image in images[rows]])
            self.queues[size].start_async([pixels], logits[rows])
        for queue in self.queues.values():
            queue.wait_all()
        results = [
            {self.spec.labels[k]: row[k] for k in np.argsort(-row)[:TOP_CLASSES]}
            for row in self.spec.compute_probabilities(logits)
        ]
        return results if isinstance(data, list) else results[0]


if __name__ == "__main__":
    server, peer_settings = mosec.Server(), _read_settings()
    server.append_worker(
        Classifier,
        num=peer_settings.workers,
        max_batch_size=peer_settings.batch * peer_settings.streams,
        max_wait_time=peer_settings.wait_ms,
    )
    server.run()
