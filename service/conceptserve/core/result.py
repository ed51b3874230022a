"""The response models: the result for one image, and the error (RFC 9457).

proto/conceptserve/v1/explain.proto is generated from these classes, and numbers each field by
its position here: add new fields at the end.
"""

import base64
import io
from http import HTTPStatus
from typing import TYPE_CHECKING, Protocol, Self

from pydantic import BaseModel, ConfigDict, Field

from conceptserve.core.errors import ConceptServeError, OptionError, format_suggestions
from conceptserve.core.options import OverlayOptions
from conceptserve.core.text import format_percent, format_value

if TYPE_CHECKING:
    from PIL.Image import Image

    from conceptserve.core.arrays import Array, ImageInput

_MODEL_LABELLED_DESCRIPTION = (
    "An image-text model, and no person, marked its examples or chose its name."
)
NO_PREDICTED_LABEL = "No label is predicted"
JPEG_URI_PREFIX = "data:image/jpeg;base64,"


class ResponseModel(BaseModel):
    # Unknown fields are dropped, so that a client can parse a newer server's responses.
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class ModelInfo(ResponseModel):
    """What gave the answer."""

    name: str
    bundle: str = Field(description="The bundle's digest.")
    precision: str
    decoding: str = Field(
        "exact",
        description="`fast` if this JPEG took a shortcut or, for a served model, if one may.",
    )
    engine: str | None = Field(None, description="What ran the model: `openvino` or `torch`.")
    repaired: bool = Field(
        False, description="Whether `conceptserve repair` changed the model's last layer."
    )


class ImageInfo(ResponseModel):
    """The upright photo as sent. All coordinates are in its pixels."""

    width: int
    height: int
    view: list[int] = Field(description="The part that the model saw: left, top, right, bottom.")


class Prediction(ResponseModel):
    """One output of the model."""

    label: str
    index: int
    probability: float | None = Field(description="Null for a regression model.")
    logit: float = Field(description="The raw output, before any softmax or sigmoid.")
    value: float | None = Field(None, description="The predicted value of a regression model.")

    def format_output(self) -> str:
        """Return the probability as a percentage, or the regression value."""
        if self.probability is None:
            return format_value(self.logit if self.value is None else self.value)
        return format_percent(self.probability)


class ConceptEntry(ResponseModel):
    id: str = Field(description="Stays the same when the concept is renamed.")
    name: str
    category: str
    suggested_name: str | None = Field(
        None, description="An untested guess at a name. Only bundles from 0.1.0 have it."
    )


class FilterVote(ConceptEntry):
    """A concept that the most active filters vote for."""

    confidence: float = Field(description="The share of those filters that vote for it.")
    filters: list[int] = Field(description="The voters, most active first.")
    model_labelled: bool = Field(False, description=_MODEL_LABELLED_DESCRIPTION)


class TcavEntry(ConceptEntry):
    """A concept's influence here, and on the target class where the bake saw images of it."""

    image_influence: float = Field(description="Gradient times presence, in this image.")
    influence: float | None = Field(None, description="The same, averaged over the class.")
    score: float | None = Field(None, description="The classic TCAV score.")
    p_value: float | None = Field(None, description="Of the influence, against random concepts.")
    q_value: float | None = Field(None, description="Corrected for the number of concepts.")
    model_labelled: bool = Field(False, description=_MODEL_LABELLED_DESCRIPTION)


class Rival(ResponseModel):
    """The class that the target is compared with."""

    label: str
    index: int
    logit: float


class Target(ResponseModel):
    """The explained class: baseline + listed contributions + omitted + unexplained = logit."""

    label: str
    index: int
    logit: float = Field(description="With `versus`, the difference of the two logits.")
    baseline: float = Field(description="The mean logit of the reference photos.")
    omitted: float = Field(description="The sum of the contributions that are not listed.")
    unexplained: float = Field(description="What no concept accounts for.")
    versus: Rival | None = None


class Heatmap(ResponseModel):
    """A grid over the view, from 0 to 1 at the concept's peak."""

    rows: int
    columns: int
    values: list[float] = Field(description="Row by row, from the top left.")
    box: list[int] = Field(description="What it spans: the view, and a letterbox's bars beyond.")

    def to_grid_box(self, view: list[int]) -> tuple[float, float, float, float]:
        """Convert `view` (left, top, right, bottom) from image pixels to grid cells."""
        left, top, right, bottom = self.box

        def to_cell(pixel: int, start: int, end: int, count: int) -> float:
            return min(max((pixel - start) / (end - start), 0), 1) * count

        x0, x1 = (to_cell(x, left, right, self.columns) for x in view[::2])
        y0, y1 = (to_cell(y, top, bottom, self.rows) for y in view[1::2])
        return x0, y0, x1, y1


class DetectedConcept(ConceptEntry):
    """What is in the image, where, and what it adds to the target's logit."""

    confidence: float = Field(
        description="The probability that it is in the view, as its examples were labelled."
    )
    contribution: float
    peak: list[int] = Field(description="Where the evidence is strongest: x, y.")
    box: list[int] = Field(description="Around the peak: left, top, right, bottom.")
    heatmap: Heatmap | None = None
    model_labelled: bool = Field(False, description=_MODEL_LABELLED_DESCRIPTION)
    description: str | None = Field(
        None,
        description="Its look and position. Show it instead of `name`, which is then only a "
        "number, or does not fit this class of image.",
    )


class Novelty(ResponseModel):
    """How unlike the bundle's familiar photos the image is."""

    score: float = Field(
        description="From 0 to 1: the share of held-out familiar photos that were less unusual."
    )
    unfamiliar: bool = Field(description="The score is over 0.98, as for 2% of familiar photos.")


class ExampleImage(ResponseModel):
    """A training image from the bundle's gallery, or a patch of one."""

    image: str = Field(repr=False, description="A small JPEG, as a data URI.")
    label: str | None = Field(
        None, description="The training image's labels. Null if it has none, as in regression."
    )
    file: str | None = Field(None, description="Its directory and file name. Null from a server.")
    similarity: float | None = Field(None, description="From 0 to 1. Null for a patch.")

    def to_bytes(self) -> bytes:
        """Return the JPEG file."""
        return base64.b64decode(self.image.removeprefix(JPEG_URI_PREFIX))

    def _repr_jpeg_(self) -> bytes:
        return self.to_bytes()


class ConceptExamples(ResponseModel):
    """What one listed concept looks like in the training images."""

    id: str
    name: str
    patches: list[ExampleImage] = Field(
        description="The most typical, from the target class first."
    )


class Examples(ResponseModel):
    """Training images that illustrate a result."""

    concepts: list[ConceptExamples] = Field(description="For the first 64 of `concepts`, in order.")
    similar: list[ExampleImage] = Field(
        description="The images that are most alike in the listed concepts that contribute most."
    )


class ResultPlotter(Protocol):
    """Holds the data for plotting one result. `Explainer.explain` attaches it."""

    def get_heatmap(self, index: int) -> Heatmap | None:
        """Return the heat map of the concept at `index` in `Result.concepts`."""

    def plot(
        self, result: "Result", image: "ImageInput | None", options: OverlayOptions
    ) -> "Image":
        """Draw `result` on `image`, or on the explained image if that is None."""


class Result(ResponseModel):
    """A prediction with its concept report."""

    # A slot, unlike a private attribute, is never compared, copied or pickled.
    __slots__ = ("_plotter",)

    model: ModelInfo
    image: ImageInfo
    predictions: list[Prediction]
    filter_report: list[FilterVote] = []
    tcav: list[TcavEntry] = []
    target: Target | None = None
    concepts: list[DetectedConcept] = []
    summary: str = ""
    not_explained: str | None = Field(
        None, description="Why there is no report: `not_requested`, `not_sampled` or `failed`."
    )
    seen: list[str] = Field(
        [], description="The ids of all concepts with a confidence of 0.5 or more, listed or not."
    )
    novelty: Novelty | None = Field(
        None, description="Absent if the bundle has no familiar photos to compare with."
    )
    task: str = Field("single_label", description="`single_label`, `multi_label` or `regression`.")
    predicted_labels: list[Prediction] = Field(
        [], description="For `multi_label`: every label with a probability above 0.5."
    )
    examples: Examples | None = Field(None, description="Absent unless `examples` was requested.")

    def plot(
        self, photo: "ImageInput | None" = None, *, size: int = 960, chart: bool = True
    ) -> "Image":
        """Draw the result as a PIL image, which a notebook displays and `save` writes.

        Args:
            photo: The explained image. Required only if the result no longer references it.
            size: The overlay's longer side, in pixels.
            chart: False returns the annotated image alone, without the summary and the chart.
        """
        options = OverlayOptions.parse({"size": size, "chart": chart})
        if not (plotter := self._get_plotter()):
            raise ConceptServeError(
                "Only a result from Explainer.explain can draw itself. "
                "For an overlay from a server, use Client.overlay."
            )
        return plotter.plot(self, photo, options)

    def heatmap(self, concept: DetectedConcept | str | int = 0) -> "Array":
        """Return the heat map of `concept`, of the image's shape `(height, width)`, from 0 to 1.

        `concept` is an entry of `concepts`, or its name, id or index. Pixels outside the
        model's view are 0.
        """
        import numpy as np
        from PIL import Image

        index, plotter = self._find_concept_index(concept), self._get_plotter()
        if not (grid := self.concepts[index].heatmap or (plotter and plotter.get_heatmap(index))):
            raise OptionError("This result has no heat maps: request them with heatmaps=True.")
        left, top, right, bottom = self.image.view
        values = np.reshape(grid.values, (grid.rows, grid.columns)).astype(np.float32)
        heatmap = np.zeros((self.image.height, self.image.width), np.float32)
        size, box = (right - left, bottom - top), grid.to_grid_box(self.image.view)
        resized = Image.fromarray(values).resize(size, Image.Resampling.BILINEAR, box)
        heatmap[top:bottom, left:right] = np.asarray(resized)
        return heatmap

    def describe_prediction(self) -> str:
        """Return the top class, every predicted label or the regression values, without reasons."""
        if self.task == "regression":
            return ", ".join(f"{p.label} {p.format_output()}" for p in self.predictions)
        predicted = self.predicted_labels if self.task == "multi_label" else self.predictions[:1]
        descriptions = [f"{p.label} ({p.format_output()})" for p in predicted]
        return ", ".join(descriptions) or NO_PREDICTED_LABEL

    def attach_plotter(self, plotter: ResultPlotter) -> None:
        """Enable `plot` and `heatmap` by attaching `plotter`."""
        object.__setattr__(self, "_plotter", plotter)

    def __repr__(self) -> str:
        if self.summary or not self.predictions:
            return f"<Result {self.summary!r}>"
        return f"<Result {self.describe_prediction()!r}, not explained>"

    def _repr_png_(self) -> bytes | None:
        """Return the PNG that Jupyter displays, or None to fall back to `repr`."""
        try:
            self.plot().save(file := io.BytesIO(), "PNG")
        except ConceptServeError:
            return None
        return file.getvalue()

    def _get_plotter(self) -> ResultPlotter | None:
        return getattr(self, "_plotter", None)

    def _find_concept_index(self, concept: DetectedConcept | str | int) -> int:
        key = concept.id if isinstance(concept, DetectedConcept) else concept
        if not isinstance(key, str):
            count = len(self.concepts)
            if not -count <= key < count:
                raise OptionError(f"There is no concept {key}: the result has {count}.")
            return key % count
        indices = [i for i, c in enumerate(self.concepts) if key in (c.id, c.name)]
        if len(indices) > 1:
            raise OptionError(f"Several concepts are called {key!r}: give an id or an entry.")
        if not indices:
            hint = format_suggestions(key, [c.name for c in self.concepts])
            raise OptionError(f"The result has no concept {key!r}.{hint}")
        return indices[0]


class Problem(ResponseModel):
    """Why a request or an image failed."""

    type: str = "about:blank"
    title: str
    status: int = Field(description="The HTTP status.")
    detail: str = Field(description="The cause, for people.")
    code: str = Field(description="The cause, for programs.")

    @classmethod
    def from_error(cls, error: ConceptServeError) -> Self:
        status = error.http_status
        # File names and query strings can hold lone surrogates, which JSON cannot.
        detail = str(error).encode(errors="backslashreplace").decode()
        return cls(title=HTTPStatus(status).phrase, status=status, detail=detail, code=error.code)

    def to_error(self) -> ConceptServeError:
        return ConceptServeError.from_code(self.code, self.detail)


class Failure(ResponseModel):
    """Stands in for the result of an image that failed."""

    error: Problem
