"""The stored description of a bundle's model: its architecture, split and outputs."""

import math
import re
from collections.abc import Mapping
from functools import cached_property
from typing import Annotated, Literal

import numpy as np
from PIL import Image
from pydantic import AfterValidator, Field, JsonValue

from conceptserve.core.arrays import Batch, Pixels, as_batch, cast, get_array_namespace, sigmoid
from conceptserve.core.records import Record
from conceptserve.images.encoding import encode_image
from conceptserve.images.preprocessing.config import Preprocessing
from conceptserve.models.class_names import ClassNames

Count = Annotated[int, Field(ge=1, le=100_000)]
Activation = Literal["softmax", "sigmoid"]
OutputType = Literal["softmax", "sigmoid", "regression"]
HeadLayer = Literal[
    "linear", "batch_norm", "layer_norm", "dropout", "flatten",
    "relu", "leaky_relu", "gelu", "silu", "hardswish", "tanh",
]  # fmt: skip

# The parameters of timm's create_model and build_model_with_cfg that control loading or placement.
_LOADER_OPTION = re.compile(
    r"pretrained\w*|checkpoint_path|cache_dir|model_name|scriptable|exportable|no_jit|device|dtype"
)
_FORBIDDEN_KEY = re.compile(
    r"model_cls|model_cfg|variant|pruned|kwargs_filter|features_only|feature_cfg|feature_cls"
    r"|(\w+_)?(file|filename|dir|url|hub)(_\w+)?|(\w+_)?(?<!drop_)path"
)
_ARGUMENT_KEY = re.compile(r"[A-Za-z]\w*", re.ASCII)
# No dot, colon or slash. timm looks such names up in its own tables of layers.
_STRING_VALUE = re.compile(r"[\w\-]*", re.ASCII)


def is_loader_option(key: str) -> bool:
    """Return whether `key` controls how weights are loaded, and not the architecture."""
    return bool(_LOADER_OPTION.fullmatch(key))


def validate_arguments(arguments: Mapping[str, object]) -> dict[str, JsonValue]:
    """Return `arguments` with tuples as lists, or raise ValueError.

    A bundle may be untrusted, so its arguments are JSON that cannot name a file, URL or callable.
    """
    for key in arguments:
        is_forbidden = is_loader_option(key) or _FORBIDDEN_KEY.fullmatch(key)
        if is_forbidden or not _ARGUMENT_KEY.fullmatch(key):
            raise ValueError(f"the constructor argument {key[:100]!r} is not allowed in a bundle.")
    return {key: _validate_value(key, value) for key, value in arguments.items()}


def _validate_value(key: str, value: object) -> JsonValue:
    match value:
        case None | bool() | int():
            return value
        case float() if math.isfinite(value):
            return value
        case str() if _STRING_VALUE.fullmatch(value):
            return value
        case list() | tuple():
            return [_validate_value(key, item) for item in value]
        # The checkpoint reader replaces every pickled object with an OrderedDict.
        case dict() if type(value) is dict:
            return validate_arguments(value)
    actual = repr(value)[:100] if isinstance(value, str | float) else "a Python object"
    raise ValueError(
        f"the constructor argument {key} is {actual}; expected a finite number, a boolean, a name "
        "such as 'silu', or a list or dict of those."
    )


class Architecture(Record):
    """How to build the model without its weights."""

    library: str = Field(pattern=r"^\w+$")
    """A `ModelLoader.library`, or "custom" for a graph or for the user's own code."""
    # A bare name: timm would interpret a prefix or a path as a location to load from.
    name: str = Field(pattern=r"^\w[\w.\-]*$")
    outputs: Count | None = None
    """The number of classes. None means that of the published weights."""
    channels: Literal[1, 3] = 3
    revision: str | None = Field(None, pattern=r"^\w[\w.\-]*$")
    """The hub's commit that the published weights came from."""
    transform_input: bool = False
    """The argument of that name of torchvision's Inception v3 and GoogLeNet."""
    head: tuple[HeadLayer, ...] = ()
    """The layers of an `nn.Sequential` that replaced the architecture's own head."""
    arguments: Annotated[dict[str, JsonValue], AfterValidator(validate_arguments)] = {}
    """The keyword arguments of timm's `create_model` that were saved with the weights."""

    @property
    def reference(self) -> str:
        """The `--model` value for exactly this architecture and these published weights."""
        name = self.name if self.library == "timm" else f"{self.library}/{self.name}"
        return f"{name}@{self.revision}" if self.revision else name


class Layer(Record):
    """A module whose output is a grid of feature vectors."""

    name: str
    layout: Literal["channels_first", "channels_last", "tokens"]
    grid: tuple[Count, Count]
    channels: Count
    call_index: int = Field(0, ge=0)
    """Which call of the module, if a forward pass calls it more than once."""

    @property
    def label(self) -> str:
        """The module's name, with the call index if it is not 0."""
        return f"{self.name}@{self.call_index}" if self.call_index else self.name

    def as_grid(self, output: Batch) -> Batch:
        """Return the module's `output` as (batch, rows, columns, channels)."""
        if self.layout == "channels_first":
            return output.swapaxes(1, 2).swapaxes(2, 3)
        if self.layout == "tokens":
            rows, columns = self.grid
            return output[:, -rows * columns :].reshape(-1, rows, columns, self.channels)
        return output


class Branch(Layer):
    """One of several parallel layers, and how to align its grid with the image."""

    transposed: bool = False
    flipped_axes: tuple[Literal[1, 2], ...] = ()
    """Axes of (batch, rows, columns, channels), flipped after any transposition."""

    @property
    def aligned_grid(self) -> tuple[int, int]:
        return self.grid[::-1] if self.transposed else self.grid


class Split(Record):
    """The layers that concepts are read from, and what follows them."""

    layer: Layer
    branches: tuple[Branch, ...] = ()
    """If there are any, `layer` is not a module, but their concatenation along the channels."""
    early_layers: tuple[Layer, ...] = ()
    """Earlier, finer layers that help to locate concepts."""
    map_grid: tuple[Count, Count]
    linear_head: Literal[False] | str = False
    """The linear module, where only average pooling lies between the layer and it."""
    scores: str | None = None
    """Which of several outputs holds the class scores. None is "logits", or else the first."""
    squashed: bool = False
    """The model ends in a softmax or a sigmoid, whose input is the logits."""
    returned_probabilities: Activation | None = None
    """The model returns probabilities of this kind, but has no logits, as when it averages them."""
    force_gradients: bool = False
    """The model disables gradients after the layer, with `no_grad` or `detach`."""
    mirrored: bool = False
    """A single logit z represents two classes, whose logits are -z and z."""
    hold_norms: bool = True
    """Gradients treat a layer norm's scale as a constant."""

    @property
    def explained_layers(self) -> tuple[Layer, ...]:
        """The module outputs that make up `layer`."""
        return self.branches or (self.layer,)

    @property
    def channels(self) -> int:
        return sum(layer.channels for layer in (self.layer, *self.early_layers))


class ModelSpec(Record):
    """A bundle's model: its architecture, preprocessing, split and output labels."""

    name: str
    architecture: Architecture
    weights_digest: str = Field(pattern=r"^[0-9a-f]{64}$")
    preprocessing: Preprocessing
    split: Split
    output: OutputType
    labels: tuple[str, ...] = Field(min_length=1)
    synonyms: dict[int, tuple[str, ...]] = {}
    probe_logits: tuple[float, ...] = ()
    """The first logits for `create_probe_pixels`. An engine is checked against them at startup."""

    def compute_probabilities(self, logits: Batch) -> Batch:
        """Apply the softmax or sigmoid to `logits`, (batch, outputs), unless it is a regression."""
        xp, logits = get_array_namespace(logits), cast(logits, "float64")
        if self.output == "regression":
            return logits
        if self.output == "sigmoid":
            return sigmoid(logits)
        exponentials = xp.exp(logits - xp.amax(logits, axis=-1, keepdims=True))
        return as_batch(exponentials / exponentials.sum(axis=-1, keepdims=True))

    @cached_property
    def classes(self) -> ClassNames:
        return ClassNames(self.labels, self.synonyms)


def create_probe_pixels(preprocessing: Preprocessing, count: int = 2) -> Pixels:
    """Return `count` fixed, smooth test images, as uint8 (count, height, width, channels)."""
    height, width, channels = preprocessing.shape
    image, row, column, channel = np.ogrid[:count, :height, :width, :channels]
    waves = np.sin(row / (3 + image + channel)) + np.cos(column / (7 + 2 * image) + channel)
    return np.asarray(np.rint(127.4 + 60 * waves), dtype=np.uint8)


def create_probe_jpeg() -> bytes:
    """Return a small JPEG for server warm-up."""
    return encode_image(Image.effect_mandelbrot((64, 64), (-2, -1.5, 1, 1.5), 50))
