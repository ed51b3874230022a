"""The options of an explanation, of its overlay, and of the model's runtime."""

import operator
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self, TypedDict

from pydantic import Field, ValidationError, ValidatorFunctionWrapHandler, field_validator

from conceptserve.core.errors import OptionError
from conceptserve.core.records import Record, validate

ClassName = Annotated[str, Field(min_length=1, max_length=500, strict=True)]
ClassIndex = Annotated[int, Field(ge=0, lt=2**31, strict=True)]
OverlayFormat = Literal["jpeg", "png", "webp"]
Precision = Literal["auto", "float32", "bfloat16", "float16"]
Decoding = Literal["auto", "exact", "fast"]
EngineName = Literal["auto", "openvino", "torch"]

MAX_EXAMPLES = 8
CLASS_OPTIONS = ("target", "versus")
"""The options that name a class."""


class _CallerOptions(Record):
    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """Validate `values`, or raise OptionError.

        A key may be a flag (`top-k`) or a field name (`top_k`). None selects the default.
        """
        fields = {k.replace("-", "_"): v for k, v in values.items() if v is not None}
        return validate(cls, fields, OptionError)


class Options(_CallerOptions):
    """What to explain and how much to report. Every interface takes the same options."""

    top_k: int = Field(5, ge=1, le=100_000, description="How many predictions to list.")
    concepts: Annotated[int, Field(ge=0, le=100_000)] | Literal["all"] = Field(
        10, description="The most entries in each list of concepts, or `all`."
    )
    target: ClassName | ClassIndex | None = Field(
        None,
        description="The class or regression output to explain. A string is a label first. "
        "Default: the top class, or the first output.",
    )
    versus: ClassName | ClassIndex | None = Field(
        None, description="Explain why the target and not this class."
    )
    heatmaps: bool = Field(False, description="Add a heat map to each detected concept.")
    explain: bool = Field(True, description="False asks for the predictions alone.")
    examples: int = Field(
        0,
        ge=0,
        le=MAX_EXAMPLES,
        description="How many patches of each listed concept, and similar training images, to add. "
        "A server needs --examples.",
    )

    @field_validator("concepts", mode="wrap")
    @classmethod
    def _check_concepts(cls, value: Any, parse: ValidatorFunctionWrapHandler) -> Any:
        try:
            return parse(value)
        except ValidationError:
            raise ValueError("give a number from 0 to 100000, or 'all'") from None

    @field_validator(*CLASS_OPTIONS, mode="wrap")
    @classmethod
    def _check_class(cls, value: Any, parse: ValidatorFunctionWrapHandler) -> Any:
        try:
            # Accept NumPy and torch integer scalars, such as the result of `argmax`.
            is_index = hasattr(value, "__index__") and not isinstance(value, bool)
            return parse(operator.index(value) if is_index else value)
        except (ValidationError, TypeError):
            raise ValueError("give a label of 1 to 500 characters, or an index from 0") from None

    @classmethod
    def from_arguments(
        cls,
        target: str | int | None,
        versus: str | int | None,
        top_k: int | None,
        concepts: int | Literal["all"] | None,
        heatmaps: bool | None,
        explain: bool | None,
        examples: int | None,
    ) -> Self:
        """Call `parse` for a function that takes each option as a parameter."""
        report = {"top_k": top_k, "concepts": concepts, "heatmaps": heatmaps, "explain": explain}
        return cls.parse({"target": target, "versus": versus, "examples": examples, **report})


class OverlayOptions(_CallerOptions):
    """How a result is drawn. Every interface takes the same options."""

    format: OverlayFormat = Field("jpeg", description="The picture's file format.")
    size: int = Field(960, ge=256, le=2048, description="The picture's longer side, in pixels.")
    chart: bool = Field(
        True,
        description="True gives a 16:9 picture (4:3 with `examples`) with the summary and a chart. "
        "False gives the marked photo alone, in its own shape.",
    )

    @property
    def media_type(self) -> str:
        return f"image/{self.format}"


class LoadOptions(TypedDict):
    """The arguments of `Explainer.load` that most commands take."""

    model: str | None
    device: str
    engine: EngineName


class Runtime(Record):
    """Inference settings. The defaults select the fastest mode on this machine."""

    precision: Precision = Field(
        "auto", description="auto takes 16 bits only where they were measured to agree with 32."
    )
    decoding: Decoding = Field(
        "auto",
        description="fast decodes JPEGs on the GPU or, on a CPU, large ones at a smaller scale. "
        "auto takes it only with precision auto, and where it was measured to agree with exact.",
    )
    engine: EngineName = Field("auto", description="auto takes OpenVINO on a CPU.")
    device: str = Field(
        "auto", pattern=r"^(auto|cpu|cuda(:\d+)?)$", description="auto, cpu, cuda or cuda:N."
    )
    threads: int | None = Field(
        None, ge=1, le=1024, description="Cores to use. Default: all within the CPU quota."
    )
