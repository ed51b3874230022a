"""The form in which results are built, serialised and edited: msgspec structs.

`core.result.Result` defines and documents the schema, and is what users get. Building and
serialising it for each image would limit a GPU server's throughput. These structs have the same
fields in the same order, which a test checks.
"""

import msgspec
from msgspec.structs import replace

from conceptserve.core.options import Options
from conceptserve.core.result import Result

DECIMALS = 5
"""The precision of logits, contributions and confidences."""
CONCEPT_LISTS = ("filter_report", "tcav", "concepts")
"""The fields that hold megabytes with `concepts=all`. Decoding them blocks an event loop."""


class _Struct(msgspec.Struct, gc=False):
    """Results hold no reference cycles, so the garbage collector does not track them."""


class ModelStruct(_Struct):
    name: str
    bundle: str
    precision: str
    decoding: str
    engine: str | None
    repaired: bool


class ImageStruct(_Struct):
    width: int
    height: int
    view: list[int]


class PredictionStruct(_Struct):
    label: str
    index: int
    probability: float | None
    logit: float
    value: float | None


class _ConceptStruct(_Struct):
    id: str
    name: str
    category: str
    suggested_name: str | None


class VoteStruct(_ConceptStruct):
    confidence: float
    filters: list[int]
    model_labelled: bool


class TcavStruct(_ConceptStruct):
    image_influence: float
    influence: float | None
    score: float | None
    p_value: float | None
    q_value: float | None
    model_labelled: bool


class HeatmapStruct(_Struct):
    rows: int
    columns: int
    values: list[float]
    box: list[int]


class DetectionStruct(_ConceptStruct):
    confidence: float
    contribution: float
    peak: list[int]
    box: list[int]
    heatmap: HeatmapStruct | None
    model_labelled: bool
    description: str | None = None


class VersusStruct(_Struct):
    label: str
    index: int
    logit: float


class TargetStruct(_Struct):
    label: str
    index: int
    logit: float
    baseline: float
    omitted: float
    unexplained: float
    versus: VersusStruct | None


class NoveltyStruct(_Struct):
    score: float
    unfamiliar: bool


class ExampleStruct(_Struct):
    image: str
    label: str | None
    file: str | None
    similarity: float | None


class ConceptExamplesStruct(_Struct):
    id: str
    name: str
    patches: list[ExampleStruct]


class ExamplesStruct(_Struct):
    concepts: list[ConceptExamplesStruct]
    similar: list[ExampleStruct]


class ResultStruct(_Struct, kw_only=True):
    """One image's result. The defaults are those of a result without a concept report."""

    model: ModelStruct
    image: ImageStruct
    predictions: list[PredictionStruct]
    filter_report: list[VoteStruct] = []
    tcav: list[TcavStruct] = []
    target: TargetStruct | None = None
    concepts: list[DetectionStruct] = []
    summary: str = ""
    not_explained: str | None = None
    seen: list[str] = []
    novelty: NoveltyStruct | None
    task: str
    predicted_labels: list[PredictionStruct]
    examples: ExamplesStruct | None = None

    @classmethod
    def from_json(cls, body: bytes, skip: tuple[str, ...] = ()) -> "ResultStruct":
        """Decode a result. The fields in `skip` are not decoded, and keep their defaults."""
        if skip:
            fields = msgspec.json.decode(body, type=dict[str, msgspec.Raw])
            body = msgspec.json.encode({name: fields[name] for name in fields.keys() - skip})
        return msgspec.json.decode(body, type=cls)

    def to_json(self) -> bytes:
        return msgspec.json.encode(self)

    def to_result(self) -> Result:
        return Result.model_validate(msgspec.to_builtins(self))

    def truncate(self, max_concepts: int) -> "ResultStruct":
        """Return a copy with at most `max_concepts` entries in each list of concepts.

        The contributions of the removed concepts are added to `target.omitted`.
        """
        if self.target is None:
            return self
        # A sum, not a difference, so that it is exactly zero when nothing is removed.
        removed = sum(concept.contribution for concept in self.concepts[max_concepts:])
        return replace(
            self,
            filter_report=self.filter_report[:max_concepts],
            tcav=self.tcav[:max_concepts],
            concepts=self.concepts[:max_concepts],
            target=replace(self.target, omitted=round_logit(self.target.omitted + removed)),
        )


class ResultHeader(_Struct):
    """The few fields of a result that the server reads for each request."""

    target: TargetStruct | None
    not_explained: str | None
    seen: list[str]
    novelty: NoveltyStruct | None

    @classmethod
    def from_json(cls, body: bytes) -> "ResultHeader":
        return msgspec.json.decode(body, type=cls)

    @property
    def has_failed(self) -> bool:
        """Whether the explanation failed. Such a result is not cached."""
        return self.not_explained == "failed"


def round_logit(value: float) -> float:
    """Round to `DECIMALS`, and turn -0.0 into 0.0."""
    return round(value, DECIMALS) + 0.0


def remove_report(body: bytes, reason: str = "not_requested") -> bytes:
    """Return a result's JSON without its concept report, with `reason` as `not_explained`."""
    skip = *CONCEPT_LISTS, "target", "summary", "seen", "examples"
    result = ResultStruct.from_json(body, skip)
    return replace(result, not_explained=reason).to_json()


def truncate_result_json(body: bytes, options: Options) -> bytes:
    """Reduce a result's JSON to what `options.explain` and `options.concepts` ask for."""
    if not options.explain:
        return remove_report(body)
    if options.concepts == "all":
        return body
    return ResultStruct.from_json(body).truncate(options.concepts).to_json()


def parse_without_concept_lists(body: bytes) -> Result:
    """Parse a result's JSON, leaving the `CONCEPT_LISTS` and the examples empty."""
    return ResultStruct.from_json(body, skip=(*CONCEPT_LISTS, "examples")).to_result()
