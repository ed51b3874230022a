"""How a model's outputs become predictions: one class, any number of labels, or values."""

from typing import Literal

from conceptserve.core.arrays import Batch, cast, get_array_namespace
from conceptserve.models.spec import ModelSpec

Task = Literal["single_label", "multi_label", "regression"]

NO_LABEL = -1
"""The class index under which a multi-label data set lists its images that have no label."""


def get_task(spec: ModelSpec) -> Task:
    """Return the model's task. A sigmoid over the mirrored logits -z and z selects one class."""
    if spec.output == "regression":
        return "regression"
    return "multi_label" if spec.output == "sigmoid" and not spec.split.mirrored else "single_label"


def get_output_noun(spec: ModelSpec) -> str:
    """Return what messages and tables call one of the model's outputs."""
    return {"single_label": "class", "multi_label": "label", "regression": "output"}[get_task(spec)]


def get_class_name(spec: ModelSpec, index: int) -> str:
    """Return the unambiguous label of a class index, which may be NO_LABEL."""
    return "(no label)" if index == NO_LABEL else spec.classes.get_unique_label(index)


def predict_labels(logits: Batch) -> Batch:
    """Return a mask of the labels that a multi-label model predicts: probability above 0.5."""
    return logits > 0


def compute_probabilities(spec: ModelSpec, logits: Batch) -> Batch:
    """Return float32 class probabilities on the device of `logits`; zeros for regression."""
    if spec.output == "regression":
        return cast(get_array_namespace(logits).zeros_like(logits), "float32")
    return cast(spec.compute_probabilities(logits), "float32")
