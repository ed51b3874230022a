"""The [model] table of a recipe. The command line imports it, so it must not import NumPy."""

import re
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import TypeAdapter, field_validator

from conceptserve.core.records import Record, Scope, Setting, SettingKind
from conceptserve.images.decoding.pixel_rules import PixelRules

if TYPE_CHECKING:
    from conceptserve.models.spec import HeadLayer
else:
    HeadLayer = str  # `_validate_head` checks the names.

DEFAULT_MODEL = "resnet18.tv_in1k"


class ModelSettings(Record):
    """Which model to bake, and how images are preprocessed for it."""

    architecture: Annotated[
        str,
        Setting(Scope.ARCHITECTURE, "What the weights belong to, if the model is a weights file."),
    ] = DEFAULT_MODEL
    weights: Annotated[
        str | None,
        Setting(
            Scope.WEIGHTS,
            "A state dict or safetensors file. Default: the published weights.",
            SettingKind.PATH,
        ),
    ] = None
    weights_key: Annotated[
        str | None,
        Setting(
            Scope.ARCHITECTURE,
            "Which weights to take: an entry of the checkpoint, or a prefix of their names.",
        ),
    ] = None
    head: Annotated[
        tuple[HeadLayer, ...],
        Setting(
            Scope.ARCHITECTURE,
            "The layers of a replaced head, such as linear,relu,linear.",
            argument_type="str | Sequence[str]",
        ),
    ] = ()
    scores: Annotated[
        str | None,
        Setting(
            Scope.ARCHITECTURE,
            "Which of the model's outputs holds the class scores, such as 1 or species.",
        ),
    ] = None
    name: Annotated[
        str | None,
        Setting(Scope.ARCHITECTURE, "The model's name in results. Default: the architecture's."),
    ] = None
    labels: Annotated[
        str | tuple[str, ...] | None,
        Setting(
            Scope.WEIGHTS,
            "A file of class names, in the order of the model's outputs. Default: those in the "
            "checkpoint or its config, or else the names of the class directories.",
            SettingKind.PATH,
            argument_type="str | PathLike | Sequence[str]",
        ),
    ] = None
    layer: Annotated[
        str | None,
        Setting(
            Scope.ARCHITECTURE,
            "The module to read concepts from. Default: the last with a grid of features.",
        ),
    ] = None
    output: Annotated[
        Literal["auto", "softmax", "sigmoid", "regression"],
        Setting(
            Scope.DATA,
            "What the outputs mean: softmax for one class, sigmoid for several labels, "
            "regression for values.",
        ),
    ] = "auto"
    transform: Annotated[
        str | None,
        Setting(
            Scope.ARCHITECTURE,
            "Your evaluation transform as MODULE:NAME, or `pretrained` for the architecture's. "
            "Your own weights need this, or the preprocessing as numbers.",
            argument_type="str | Callable",
        ),
    ] = None
    preprocessing: Annotated[
        dict[str, Any],
        Setting(
            Scope.ARCHITECTURE,
            "`size`, `resize`, `mode`, `mean`, `std`, `value_range` and the other keys of a "
            "recipe's [model.preprocessing]. They override any other source.",
            SettingKind.TABLE,
            has_flag=False,
            data_keys=frozenset(PixelRules.model_fields),
        ),
    ] = {}
    transform_input: Annotated[
        bool | None,
        Setting(
            Scope.ARCHITECTURE,
            "Whether torchvision's Inception v3 or GoogLeNet rescales its input. Turn it off for "
            "one that was trained from scratch.",
        ),
    ] = None
    allow_low_accuracy: Annotated[
        bool, Setting(Scope.WEIGHTS, "Bake even if the model is at chance on the class images.")
    ] = False
    hold_norms: Annotated[
        bool, Setting(Scope.DATA, "Treat each layer norm's scale as a constant in gradients.")
    ] = True
    embed_weights: Annotated[
        bool,
        Setting(Scope.DATA, "Store published weights in the bundle too, so that it loads offline."),
    ] = False

    @field_validator("head", mode="before")
    @classmethod
    def _validate_head(cls, value: Any) -> Any:
        from conceptserve.models import spec

        layers = re.findall(r"[^,\s]+", value.lower()) if isinstance(value, str) else value
        return TypeAdapter(tuple[spec.HeadLayer, ...]).validate_python(layers) if layers else ()
