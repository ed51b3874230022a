"""Stock TorchServe, as the baseline."""

import json
import shutil
import subprocess

import torch

from conceptserve.engines import hardware
from conceptserve.models import loading
from processes import BIN, start_stock_torchserve

CLIENTS = 16


def build_stock_archive(bundle, directory, onnx=False, weights=None):
    """Archive the bundle's model in eager mode or as ONNX, for the stock `image_classifier`.

    `onnx` is True to export the model, or the ONNX file that the bundle was baked from. `weights`
    is a file for the eager model, if the bundle does not locate them.
    """
    directory.mkdir()
    if onnx is True:
        model = loading.restore_model(bundle.manifest.model, bundle.weights, None)
        example = torch.zeros(2, 3, *bundle.manifest.model.preprocessing.size)
        program = torch.onnx.export(
            model, (example,), dynamic_shapes=({0: "batch"},), verbose=False
        )
        program.save(directory / "model.onnx", external_data=False)
    elif onnx:
        shutil.copyfile(onnx, directory / "model.onnx")
    if onnx:
        (directory / "onnx_handler.py").write_text(_ONNX_HANDLER)
        model_arguments = "--handler onnx_handler.py --serialized-file model.onnx"
    else:
        source = _EAGER_MODEL.format(bundle_path=str(bundle.path), weights=weights)
        (directory / "model.py").write_text(source)
        model_arguments = "--handler image_classifier --model-file model.py"
    labels = dict(enumerate(bundle.manifest.model.labels))
    (directory / "index_to_name.json").write_text(json.dumps(labels))
    arguments = (
        f"--model-name stock --version 1.0 {model_arguments} --extra-files index_to_name.json"
    )
    subprocess.run([BIN / "torch-model-archiver", *arguments.split()], cwd=directory, check=True)
    return directory / "stock.mar"


# TorchServe builds the one class that a model file defines. conceptserve only loads the weights.
_EAGER_MODEL = """
import torch
from conceptserve.bundle.storage import open_bundle
from conceptserve.models.loading import restore_model

class Model(torch.nn.Sequential):
    def __init__(self):
        bundle = open_bundle({bundle_path!r})
        super().__init__(restore_model(bundle.manifest.model, bundle.weights, {weights!r}))
"""

# TorchServe loads ONNX files, but its image handler can only call a torch module. Its default
# session uses every core, so each worker creates a session with OMP_NUM_THREADS threads.
_ONNX_HANDLER = """
import os, onnxruntime, torch
from ts.torch_handler import image_classifier

class Handler(image_classifier.ImageClassifier):
    def initialize(self, context):
        super().initialize(context)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = int(os.environ["OMP_NUM_THREADS"])
        self.model = onnxruntime.InferenceSession(self.model_pt_path, options)

    def inference(self, data):
        inputs = {self.model.get_inputs()[0].name: data.numpy()}
        return torch.from_numpy(self.model.run(None, inputs)[0])
"""


def start_stock_server(archive, probe, workers, batch):
    model = {"marName": archive.name, "minWorkers": workers, "maxWorkers": workers}
    model |= {"batchSize": batch, "maxBatchDelay": 1, "defaultVersion": True}
    environment = {"OMP_NUM_THREADS": hardware.count_cpus() // workers}
    properties = f"models={json.dumps({'model': {'1.0': model}, 'stock': {'1.0': model}})}\n"
    return start_stock_torchserve(archive, probe, properties + "job_queue_size=4096\n", environment)


def list_candidate_settings():
    """Return the (worker count, batch size) pairs to benchmark."""
    return [
        (workers, batch) for workers in sorted({1, hardware.count_cpus()}) for batch in (1, 4, 8)
    ]
