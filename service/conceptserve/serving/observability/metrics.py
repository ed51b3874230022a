"""Prometheus metrics. No label ever holds a caller's text."""

from contextlib import suppress
from functools import partial

import prometheus_client
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Summary

from conceptserve.bundle.manifest import Manifest
from conceptserve.core.options import Options
from conceptserve.explain.result_structs import ResultHeader
from conceptserve.explain.summary import compute_unexplained_fraction
from conceptserve.methods.concept import Concept

prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]

REGISTRY = CollectorRegistry()
prometheus_client.ProcessCollector(registry=REGISTRY)

MAX_CONCEPTS = 200
"""Bounds the metrics' cardinality: each concept adds two series per replica."""
_NOVELTY = {False: "familiar", True: "unfamiliar", None: "unchecked"}
_LATENCY_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)
_BATCH_BUCKETS = (1, 2, 4, 8, 16, 32, 64, 128)
_CONCEPT_LABELS = ["model", "category", "concept"]

_Counter = partial(Counter, namespace="conceptserve", registry=REGISTRY)
_Gauge = partial(Gauge, namespace="conceptserve", registry=REGISTRY)
_Summary = partial(Summary, namespace="conceptserve", registry=REGISTRY)
_Histogram = partial(Histogram, namespace="conceptserve", registry=REGISTRY)
_Latency = partial(_Histogram, buckets=_LATENCY_BUCKETS)

REQUESTS = _Counter("requests", "Requests, by outcome.", ["interface", "code"])
REQUEST_SECONDS = _Latency("request_seconds", "From arrival to answer.", ["interface"])
IMAGES = _Counter("images", "Images, by outcome.", ["model", "code"])
CACHE_LOOKUPS = _Counter("cache_lookups", "Look-ups, by hit or miss.", ["model", "result"])
CACHE_ERRORS = _Counter("cache_errors", "Calls to Redis that failed.")
QUEUE_DEPTH = _Gauge("queue_depth", "Images admitted and not yet answered.")
UPLOAD_BYTES = _Gauge("upload_bytes", "Bytes held for the bodies of requests.")
RESPONSE_BYTES = _Gauge("response_bytes", "Bytes reserved for responses that are not yet sent.")
CONNECTION_RESETS = _Counter(
    "connection_resets", "Client connections that the server reset.", ["interface", "reason"]
)
DECODING_BYTES = _Gauge("decoding_bytes", "Bytes set aside for the large images being decoded.")
QUEUE_SECONDS = _Latency("queue_seconds", "An image's wait for the model.", ["model"])
STAGE_SECONDS = _Latency("stage_seconds", "A batch's time in a stage.", ["model", "stage"])
BATCH_SIZE = _Histogram("batch_size", "Images in a batch.", ["model"], buckets=_BATCH_BUCKETS)
READY = _Gauge("ready", "1 while /readyz answers 200.")
BUNDLE_INFO = _Gauge(
    "bundle_info", "What is being served.", ["model", "bundle", "precision", "engine"]
)
RELOADS = _Counter("bundle_reloads", "Replacements of a bundle, by outcome.", ["model", "result"])
RESTARTS = _Counter("backend_restarts", "Times that TorchServe was started again.", ["model"])
RESULT_LOG_ERRORS = _Counter("result_log_errors", "Writes to the result log that failed.")
RESULT_LOG_DROPPED = _Counter(
    "result_log_dropped", "Results left out of the log, for lack of room."
)

NOVELTY = _Counter(
    "novelty", "Images answered, by familiar, unfamiliar or unchecked.", ["model", "result"]
)
EXPLAINED = _Counter("explained", "Images answered with a report, cache hits included.", ["model"])
CONCEPT_SEEN = _Counter("concept_seen", "Explained images that show a concept.", _CONCEPT_LABELS)
CONCEPT_REFERENCE = _Gauge(
    "concept_reference_ratio", "Its share of the reference.", _CONCEPT_LABELS
)
UNEXPLAINED = _Summary(
    "unexplained_ratio",
    "The share of the top class's logit, above its baseline, that no concept accounts for.",
    ["model"],
)
UNEXPLAINED_REFERENCE = _Gauge(
    "unexplained_reference_ratio", "Its mean in the reference.", ["model"]
)


def observe_batch(model: str, size: int, stage_seconds: dict[str, float]) -> None:
    """Record a batch's size, and the seconds that each of its stages took."""
    BATCH_SIZE.labels(model).observe(size)
    for stage, seconds in stage_seconds.items():
        STAGE_SECONDS.labels(model, stage).observe(seconds)


def select_monitored_concepts(manifest: Manifest) -> list[Concept]:
    """Return human-labelled concepts first, each group by descending count in the reference."""
    seen = manifest.traffic.seen
    detectable = (concept for concept in manifest.concepts if concept.detectable)
    return sorted(detectable, key=lambda c: (c.model_labelled, -seen.get(c.id, 0)))[:MAX_CONCEPTS]


class DriftMeter:
    """Keeps the drift metrics of one served bundle."""

    def __init__(self, model: str, manifest: Manifest, previous: "DriftMeter | None") -> None:
        traffic, concepts = manifest.traffic, select_monitored_concepts(manifest)
        self._labels = {c.id: (model, c.category, c.name) for c in concepts}
        seen_ids = [key for key in self._labels if key in traffic.seen]
        references = {self._labels[key]: traffic.get_seen_fraction(key) for key in seen_ids}
        previous_labels = set(previous._labels.values() if previous else ())
        for labels in previous_labels - references.keys():
            with suppress(KeyError):
                CONCEPT_REFERENCE.remove(*labels)
        for labels in previous_labels - set(self._labels.values()):
            CONCEPT_SEEN.remove(*labels)
        for labels, fraction in references.items():
            CONCEPT_REFERENCE.labels(*labels).set(fraction)
        UNEXPLAINED_REFERENCE.labels(model).set(traffic.unexplained or 0)
        if traffic.unexplained is None:  # Without the series, its alert cannot fire.
            UNEXPLAINED_REFERENCE.remove(model)
        self._seen_counters = {k: CONCEPT_SEEN.labels(*v) for k, v in self._labels.items()}
        self._novelty_counters = {k: NOVELTY.labels(model, v) for k, v in _NOVELTY.items()}
        self._explained_counter = EXPLAINED.labels(model)
        self._unexplained = UNEXPLAINED.labels(model)

    def record_result(self, header: ResultHeader, options: Options) -> None:
        """Count one served result, whether it is new or from the cache."""
        self._novelty_counters[header.novelty.unfamiliar if header.novelty else None].inc()
        if (target := header.target) is None:
            return
        self._explained_counter.inc()
        for concept_id in self._seen_counters.keys() & header.seen:
            self._seen_counters[concept_id].inc()
        # The reference covers only each image's top class.
        if options.target is None and options.versus is None:
            lift = target.logit - target.baseline
            self._unexplained.observe(compute_unexplained_fraction(lift, target.unexplained))
