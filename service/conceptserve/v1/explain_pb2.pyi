from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ExplainStreamRequest(_message.Message):
    __slots__ = ("id", "request")
    ID_FIELD_NUMBER: _ClassVar[int]
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    id: str
    request: ExplainRequest
    def __init__(self, id: _Optional[str] = ..., request: _Optional[_Union[ExplainRequest, _Mapping]] = ...) -> None: ...

class ExplainStreamResponse(_message.Message):
    __slots__ = ("id", "result", "error")
    ID_FIELD_NUMBER: _ClassVar[int]
    RESULT_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    id: str
    result: ExplainResponse
    error: Problem
    def __init__(self, id: _Optional[str] = ..., result: _Optional[_Union[ExplainResponse, _Mapping]] = ..., error: _Optional[_Union[Problem, _Mapping]] = ...) -> None: ...

class ExplainRequest(_message.Message):
    __slots__ = ("image", "model", "all_concepts", "top_k", "concepts", "target", "versus", "heatmaps", "explain", "examples", "target_index", "versus_index")
    IMAGE_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    ALL_CONCEPTS_FIELD_NUMBER: _ClassVar[int]
    TOP_K_FIELD_NUMBER: _ClassVar[int]
    CONCEPTS_FIELD_NUMBER: _ClassVar[int]
    TARGET_FIELD_NUMBER: _ClassVar[int]
    VERSUS_FIELD_NUMBER: _ClassVar[int]
    HEATMAPS_FIELD_NUMBER: _ClassVar[int]
    EXPLAIN_FIELD_NUMBER: _ClassVar[int]
    EXAMPLES_FIELD_NUMBER: _ClassVar[int]
    TARGET_INDEX_FIELD_NUMBER: _ClassVar[int]
    VERSUS_INDEX_FIELD_NUMBER: _ClassVar[int]
    image: bytes
    model: str
    all_concepts: bool
    top_k: int
    concepts: int
    target: str
    versus: str
    heatmaps: bool
    explain: bool
    examples: int
    target_index: int
    versus_index: int
    def __init__(self, image: _Optional[bytes] = ..., model: _Optional[str] = ..., all_concepts: bool = ..., top_k: _Optional[int] = ..., concepts: _Optional[int] = ..., target: _Optional[str] = ..., versus: _Optional[str] = ..., heatmaps: bool = ..., explain: bool = ..., examples: _Optional[int] = ..., target_index: _Optional[int] = ..., versus_index: _Optional[int] = ...) -> None: ...

class OverlayResponse(_message.Message):
    __slots__ = ("image", "media_type", "result")
    IMAGE_FIELD_NUMBER: _ClassVar[int]
    MEDIA_TYPE_FIELD_NUMBER: _ClassVar[int]
    RESULT_FIELD_NUMBER: _ClassVar[int]
    image: bytes
    media_type: str
    result: ExplainResponse
    def __init__(self, image: _Optional[bytes] = ..., media_type: _Optional[str] = ..., result: _Optional[_Union[ExplainResponse, _Mapping]] = ...) -> None: ...

class OverlayRequest(_message.Message):
    __slots__ = ("request", "format", "size", "chart")
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    FORMAT_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    CHART_FIELD_NUMBER: _ClassVar[int]
    request: ExplainRequest
    format: str
    size: int
    chart: bool
    def __init__(self, request: _Optional[_Union[ExplainRequest, _Mapping]] = ..., format: _Optional[str] = ..., size: _Optional[int] = ..., chart: bool = ...) -> None: ...

class ExplainResponse(_message.Message):
    __slots__ = ("model", "image", "predictions", "filter_report", "tcav", "target", "concepts", "summary", "not_explained", "seen", "novelty", "task", "predicted_labels", "examples")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    IMAGE_FIELD_NUMBER: _ClassVar[int]
    PREDICTIONS_FIELD_NUMBER: _ClassVar[int]
    FILTER_REPORT_FIELD_NUMBER: _ClassVar[int]
    TCAV_FIELD_NUMBER: _ClassVar[int]
    TARGET_FIELD_NUMBER: _ClassVar[int]
    CONCEPTS_FIELD_NUMBER: _ClassVar[int]
    SUMMARY_FIELD_NUMBER: _ClassVar[int]
    NOT_EXPLAINED_FIELD_NUMBER: _ClassVar[int]
    SEEN_FIELD_NUMBER: _ClassVar[int]
    NOVELTY_FIELD_NUMBER: _ClassVar[int]
    TASK_FIELD_NUMBER: _ClassVar[int]
    PREDICTED_LABELS_FIELD_NUMBER: _ClassVar[int]
    EXAMPLES_FIELD_NUMBER: _ClassVar[int]
    model: ModelInfo
    image: ImageInfo
    predictions: _containers.RepeatedCompositeFieldContainer[Prediction]
    filter_report: _containers.RepeatedCompositeFieldContainer[FilterVote]
    tcav: _containers.RepeatedCompositeFieldContainer[TcavEntry]
    target: Target
    concepts: _containers.RepeatedCompositeFieldContainer[DetectedConcept]
    summary: str
    not_explained: str
    seen: _containers.RepeatedScalarFieldContainer[str]
    novelty: Novelty
    task: str
    predicted_labels: _containers.RepeatedCompositeFieldContainer[Prediction]
    examples: Examples
    def __init__(self, model: _Optional[_Union[ModelInfo, _Mapping]] = ..., image: _Optional[_Union[ImageInfo, _Mapping]] = ..., predictions: _Optional[_Iterable[_Union[Prediction, _Mapping]]] = ..., filter_report: _Optional[_Iterable[_Union[FilterVote, _Mapping]]] = ..., tcav: _Optional[_Iterable[_Union[TcavEntry, _Mapping]]] = ..., target: _Optional[_Union[Target, _Mapping]] = ..., concepts: _Optional[_Iterable[_Union[DetectedConcept, _Mapping]]] = ..., summary: _Optional[str] = ..., not_explained: _Optional[str] = ..., seen: _Optional[_Iterable[str]] = ..., novelty: _Optional[_Union[Novelty, _Mapping]] = ..., task: _Optional[str] = ..., predicted_labels: _Optional[_Iterable[_Union[Prediction, _Mapping]]] = ..., examples: _Optional[_Union[Examples, _Mapping]] = ...) -> None: ...

class Problem(_message.Message):
    __slots__ = ("type", "title", "status", "detail", "code")
    TYPE_FIELD_NUMBER: _ClassVar[int]
    TITLE_FIELD_NUMBER: _ClassVar[int]
    STATUS_FIELD_NUMBER: _ClassVar[int]
    DETAIL_FIELD_NUMBER: _ClassVar[int]
    CODE_FIELD_NUMBER: _ClassVar[int]
    type: str
    title: str
    status: int
    detail: str
    code: str
    def __init__(self, type: _Optional[str] = ..., title: _Optional[str] = ..., status: _Optional[int] = ..., detail: _Optional[str] = ..., code: _Optional[str] = ...) -> None: ...

class ModelInfo(_message.Message):
    __slots__ = ("name", "bundle", "precision", "decoding", "engine", "repaired")
    NAME_FIELD_NUMBER: _ClassVar[int]
    BUNDLE_FIELD_NUMBER: _ClassVar[int]
    PRECISION_FIELD_NUMBER: _ClassVar[int]
    DECODING_FIELD_NUMBER: _ClassVar[int]
    ENGINE_FIELD_NUMBER: _ClassVar[int]
    REPAIRED_FIELD_NUMBER: _ClassVar[int]
    name: str
    bundle: str
    precision: str
    decoding: str
    engine: str
    repaired: bool
    def __init__(self, name: _Optional[str] = ..., bundle: _Optional[str] = ..., precision: _Optional[str] = ..., decoding: _Optional[str] = ..., engine: _Optional[str] = ..., repaired: bool = ...) -> None: ...

class ImageInfo(_message.Message):
    __slots__ = ("width", "height", "view")
    WIDTH_FIELD_NUMBER: _ClassVar[int]
    HEIGHT_FIELD_NUMBER: _ClassVar[int]
    VIEW_FIELD_NUMBER: _ClassVar[int]
    width: int
    height: int
    view: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, width: _Optional[int] = ..., height: _Optional[int] = ..., view: _Optional[_Iterable[int]] = ...) -> None: ...

class Prediction(_message.Message):
    __slots__ = ("label", "index", "probability", "logit", "value")
    LABEL_FIELD_NUMBER: _ClassVar[int]
    INDEX_FIELD_NUMBER: _ClassVar[int]
    PROBABILITY_FIELD_NUMBER: _ClassVar[int]
    LOGIT_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    label: str
    index: int
    probability: float
    logit: float
    value: float
    def __init__(self, label: _Optional[str] = ..., index: _Optional[int] = ..., probability: _Optional[float] = ..., logit: _Optional[float] = ..., value: _Optional[float] = ...) -> None: ...

class FilterVote(_message.Message):
    __slots__ = ("id", "name", "category", "suggested_name", "confidence", "filters", "model_labelled")
    ID_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    CATEGORY_FIELD_NUMBER: _ClassVar[int]
    SUGGESTED_NAME_FIELD_NUMBER: _ClassVar[int]
    CONFIDENCE_FIELD_NUMBER: _ClassVar[int]
    FILTERS_FIELD_NUMBER: _ClassVar[int]
    MODEL_LABELLED_FIELD_NUMBER: _ClassVar[int]
    id: str
    name: str
    category: str
    suggested_name: str
    confidence: float
    filters: _containers.RepeatedScalarFieldContainer[int]
    model_labelled: bool
    def __init__(self, id: _Optional[str] = ..., name: _Optional[str] = ..., category: _Optional[str] = ..., suggested_name: _Optional[str] = ..., confidence: _Optional[float] = ..., filters: _Optional[_Iterable[int]] = ..., model_labelled: bool = ...) -> None: ...

class TcavEntry(_message.Message):
    __slots__ = ("id", "name", "category", "suggested_name", "image_influence", "influence", "score", "p_value", "q_value", "model_labelled")
    ID_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    CATEGORY_FIELD_NUMBER: _ClassVar[int]
    SUGGESTED_NAME_FIELD_NUMBER: _ClassVar[int]
    IMAGE_INFLUENCE_FIELD_NUMBER: _ClassVar[int]
    INFLUENCE_FIELD_NUMBER: _ClassVar[int]
    SCORE_FIELD_NUMBER: _ClassVar[int]
    P_VALUE_FIELD_NUMBER: _ClassVar[int]
    Q_VALUE_FIELD_NUMBER: _ClassVar[int]
    MODEL_LABELLED_FIELD_NUMBER: _ClassVar[int]
    id: str
    name: str
    category: str
    suggested_name: str
    image_influence: float
    influence: float
    score: float
    p_value: float
    q_value: float
    model_labelled: bool
    def __init__(self, id: _Optional[str] = ..., name: _Optional[str] = ..., category: _Optional[str] = ..., suggested_name: _Optional[str] = ..., image_influence: _Optional[float] = ..., influence: _Optional[float] = ..., score: _Optional[float] = ..., p_value: _Optional[float] = ..., q_value: _Optional[float] = ..., model_labelled: bool = ...) -> None: ...

class Target(_message.Message):
    __slots__ = ("label", "index", "logit", "baseline", "omitted", "unexplained", "versus")
    LABEL_FIELD_NUMBER: _ClassVar[int]
    INDEX_FIELD_NUMBER: _ClassVar[int]
    LOGIT_FIELD_NUMBER: _ClassVar[int]
    BASELINE_FIELD_NUMBER: _ClassVar[int]
    OMITTED_FIELD_NUMBER: _ClassVar[int]
    UNEXPLAINED_FIELD_NUMBER: _ClassVar[int]
    VERSUS_FIELD_NUMBER: _ClassVar[int]
    label: str
    index: int
    logit: float
    baseline: float
    omitted: float
    unexplained: float
    versus: Rival
    def __init__(self, label: _Optional[str] = ..., index: _Optional[int] = ..., logit: _Optional[float] = ..., baseline: _Optional[float] = ..., omitted: _Optional[float] = ..., unexplained: _Optional[float] = ..., versus: _Optional[_Union[Rival, _Mapping]] = ...) -> None: ...

class DetectedConcept(_message.Message):
    __slots__ = ("id", "name", "category", "suggested_name", "confidence", "contribution", "peak", "box", "heatmap", "model_labelled", "description")
    ID_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    CATEGORY_FIELD_NUMBER: _ClassVar[int]
    SUGGESTED_NAME_FIELD_NUMBER: _ClassVar[int]
    CONFIDENCE_FIELD_NUMBER: _ClassVar[int]
    CONTRIBUTION_FIELD_NUMBER: _ClassVar[int]
    PEAK_FIELD_NUMBER: _ClassVar[int]
    BOX_FIELD_NUMBER: _ClassVar[int]
    HEATMAP_FIELD_NUMBER: _ClassVar[int]
    MODEL_LABELLED_FIELD_NUMBER: _ClassVar[int]
    DESCRIPTION_FIELD_NUMBER: _ClassVar[int]
    id: str
    name: str
    category: str
    suggested_name: str
    confidence: float
    contribution: float
    peak: _containers.RepeatedScalarFieldContainer[int]
    box: _containers.RepeatedScalarFieldContainer[int]
    heatmap: Heatmap
    model_labelled: bool
    description: str
    def __init__(self, id: _Optional[str] = ..., name: _Optional[str] = ..., category: _Optional[str] = ..., suggested_name: _Optional[str] = ..., confidence: _Optional[float] = ..., contribution: _Optional[float] = ..., peak: _Optional[_Iterable[int]] = ..., box: _Optional[_Iterable[int]] = ..., heatmap: _Optional[_Union[Heatmap, _Mapping]] = ..., model_labelled: bool = ..., description: _Optional[str] = ...) -> None: ...

class Novelty(_message.Message):
    __slots__ = ("score", "unfamiliar")
    SCORE_FIELD_NUMBER: _ClassVar[int]
    UNFAMILIAR_FIELD_NUMBER: _ClassVar[int]
    score: float
    unfamiliar: bool
    def __init__(self, score: _Optional[float] = ..., unfamiliar: bool = ...) -> None: ...

class Examples(_message.Message):
    __slots__ = ("concepts", "similar")
    CONCEPTS_FIELD_NUMBER: _ClassVar[int]
    SIMILAR_FIELD_NUMBER: _ClassVar[int]
    concepts: _containers.RepeatedCompositeFieldContainer[ConceptExamples]
    similar: _containers.RepeatedCompositeFieldContainer[ExampleImage]
    def __init__(self, concepts: _Optional[_Iterable[_Union[ConceptExamples, _Mapping]]] = ..., similar: _Optional[_Iterable[_Union[ExampleImage, _Mapping]]] = ...) -> None: ...

class Rival(_message.Message):
    __slots__ = ("label", "index", "logit")
    LABEL_FIELD_NUMBER: _ClassVar[int]
    INDEX_FIELD_NUMBER: _ClassVar[int]
    LOGIT_FIELD_NUMBER: _ClassVar[int]
    label: str
    index: int
    logit: float
    def __init__(self, label: _Optional[str] = ..., index: _Optional[int] = ..., logit: _Optional[float] = ...) -> None: ...

class Heatmap(_message.Message):
    __slots__ = ("rows", "columns", "values", "box")
    ROWS_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    BOX_FIELD_NUMBER: _ClassVar[int]
    rows: int
    columns: int
    values: _containers.RepeatedScalarFieldContainer[float]
    box: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, rows: _Optional[int] = ..., columns: _Optional[int] = ..., values: _Optional[_Iterable[float]] = ..., box: _Optional[_Iterable[int]] = ...) -> None: ...

class ConceptExamples(_message.Message):
    __slots__ = ("id", "name", "patches")
    ID_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    PATCHES_FIELD_NUMBER: _ClassVar[int]
    id: str
    name: str
    patches: _containers.RepeatedCompositeFieldContainer[ExampleImage]
    def __init__(self, id: _Optional[str] = ..., name: _Optional[str] = ..., patches: _Optional[_Iterable[_Union[ExampleImage, _Mapping]]] = ...) -> None: ...

class ExampleImage(_message.Message):
    __slots__ = ("image", "label", "file", "similarity")
    IMAGE_FIELD_NUMBER: _ClassVar[int]
    LABEL_FIELD_NUMBER: _ClassVar[int]
    FILE_FIELD_NUMBER: _ClassVar[int]
    SIMILARITY_FIELD_NUMBER: _ClassVar[int]
    image: str
    label: str
    file: str
    similarity: float
    def __init__(self, image: _Optional[str] = ..., label: _Optional[str] = ..., file: _Optional[str] = ..., similarity: _Optional[float] = ...) -> None: ...
