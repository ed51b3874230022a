"""The TorchServe handler: a thin adapter over the Explainer.

An exception here would fail a whole batch, and gRPC drops an item's status. So every item gets
JSON, either a result or {"error": problem}, and on REST the matching status too.
"""

import hashlib
import json
import logging
import os
from pathlib import Path
from typing import Any

from ts.context import Context

from conceptserve.core.errors import ConceptServeError, OptionError, RequestError
from conceptserve.core.options import Options, Runtime
from conceptserve.core.result import Failure, Problem
from conceptserve.core.threads import get_blas_controller
from conceptserve.engines import hardware
from conceptserve.explain.explainer import Explainer
from conceptserve.explain.result_structs import ResultHeader
from conceptserve.images.geometry import PreprocessedImage
from conceptserve.images.preprocessing.preprocessor import deserialize_image
from conceptserve.models.class_names import ClassNames
from conceptserve.serving.backends.gpu_sharing import list_gpu_devices
from conceptserve.serving.backends.handler_settings import (
    IMAGE_FIELDS,
    BatchReport,
    HandlerSettings,
    restore_visible_gpus,
)
from conceptserve.serving.cache.result_cache import RedisCache, compute_cache_key

log = logging.getLogger(__name__)


class Handler:
    """The class that TorchServe creates in each worker process."""

    _explainer: Explainer | ConceptServeError

    def initialize(self, context: Context) -> None:
        """Load the model. Under the gateway, a load error is returned for every request."""
        self._settings = settings = HandlerSettings(**context.model_yaml_config["handler"])
        properties = context.system_properties
        runtime = settings.model_dump(include=set(Runtime.model_fields))
        restore_visible_gpus()
        # TorchServe assigns `gpu_id` from GPUs that PyTorch may be unable to use.
        try:
            gpus = list_gpu_devices(Runtime(**runtime))
        except ConceptServeError:  # Loading raises it again, below.
            gpus = []
        if gpus:
            runtime["device"] = gpus[(properties.get("gpu_id") or 0) % len(gpus)]
        # TorchServe starts a worker for each core, unless there is a GPU.
        runtime["threads"] = settings.threads or (gpus and hardware.count_cpus() // len(gpus)) or 1
        url = None if settings.supervised else os.environ.get("CONCEPTSERVE_REDIS", settings.redis)
        self._cache = RedisCache(url, settings.redis_prefix, settings.cache_ttl) if url else None
        if settings.expects_redis and not url:
            log.warning("Nothing is cached, because CONCEPTSERVE_REDIS is not set.")
        bundle = Path(properties["model_dir"], settings.bundle).resolve()
        os.chdir(settings.working_folder or properties["model_dir"])
        try:
            self._explainer = Explainer.load(bundle, model=settings.model, **runtime)
            self._explainer.warm_up(settings.lone_threads)
        except ConceptServeError as error:
            if not settings.supervised:
                raise
            self._explainer = error
        get_blas_controller().limit(limits=1)

    def handle(self, batch: list[dict[str, Any]], context: Context) -> list[bytes]:
        """Return a response body for each request of a batch."""
        stages: dict[str, float] = {}
        bodies = []
        # The gateway's health probes share batches with requests, but are not counted.
        counted = [
            index
            for index, item in enumerate(batch)
            if self._settings.supervised and not item.pop("probe", None)
        ]
        model = self._explainer.info if isinstance(self._explainer, Explainer) else None
        for index, (outcome, is_hit) in enumerate(self._explain_batch(batch, stages)):
            context.set_response_content_type(index, "application/json")
            context.set_response_header(index, "X-Cache", "hit" if is_hit else "miss")
            if isinstance(outcome, ConceptServeError):
                problem = Problem.from_error(outcome)
                # A non-ASCII reason phrase crashes the worker.
                context.set_response_status(problem.status, problem.title, index)
                body = Failure(error=problem).model_dump_json().encode()
            else:
                body = outcome
            if self._settings.supervised:
                report = BatchReport(
                    size=len(counted),
                    stages=stages,
                    first=index in counted[:1],
                    is_error=isinstance(outcome, ConceptServeError),
                    model=model,
                )
                body = b"%b\n%b" % (report.model_dump_json().encode(), body)
            bodies.append(body)
        return bodies

    def _explain_batch(
        self, batch: list[dict[str, Any]], stages: dict[str, float]
    ) -> list[tuple[bytes | ConceptServeError, bool]]:
        """Return each request's result or error, and whether it came from the cache."""
        explainer, cache = self._explainer, self._cache
        if isinstance(explainer, ConceptServeError):
            return [(explainer, False)] * len(batch)
        exclusive_flags = [item.pop("alone", None) for item in batch if self._settings.supervised]
        cores = self._settings.lone_threads if all(exclusive_flags) else None
        spec = explainer.spec
        keys: list[str] = []
        responses: dict[str, tuple[bytes | ConceptServeError, bool]] = {}
        misses: dict[str, tuple[bytes | PreprocessedImage, Options]] = {}
        for index, item in enumerate(batch):
            # The gateway preprocesses large images itself, and sends the model input.
            metadata = item.pop("prepared", None) if self._settings.supervised else None
            try:
                image, options = _parse_request(item, spec.classes)
            except ConceptServeError as error:
                keys.append(str(index))
                responses[keys[-1]] = error, False
                continue
            digest = str(index) if metadata else hashlib.sha256(image).hexdigest()
            key = compute_cache_key(digest, explainer.info, options)
            keys.append(key)
            if metadata:
                misses[key] = deserialize_image(image, metadata, spec.preprocessing), options
            elif cache and (body := cache.get(key)):
                responses[key] = body, True
            else:
                misses[key] = image, options
        outcomes = explainer.run_json(list(misses.values()), stages.__setitem__, cores)
        for key, outcome in zip(misses, outcomes, strict=True):
            responses[key] = outcome, False
            if not cache or isinstance(outcome, ConceptServeError):
                continue
            if not ResultHeader.from_json(outcome).has_failed:
                cache.put(key, outcome)
        return [responses[key] for key in keys]


def _parse_request(item: dict[str, Any], classes: ClassNames) -> tuple[bytes, Options]:
    """Return a request's image and options. Options are fields, or JSON in the field `options`."""
    image = next((item[name] for name in IMAGE_FIELDS if name in item), b"")
    # A string is rejected, because the Explainer would read it as a path.
    if not isinstance(image, bytes | bytearray):
        raise RequestError("Send the image's bytes as the body, or in a field named data.")
    fields = {
        name: value.decode(errors="replace") if isinstance(value, bytes | bytearray) else value
        for name, value in item.items()
        if name not in IMAGE_FIELDS
    }
    options = fields.pop("options", {})
    try:
        options = dict(json.loads(options) if isinstance(options, str) else options)
    except (ValueError, TypeError, RecursionError):
        raise RequestError("The field `options` must be a JSON object.") from None
    parsed = Options.parse(options | fields)
    if parsed.examples:  # The gateway adds them itself.
        raise OptionError("`examples` needs `conceptserve serve --examples`.")
    return bytes(image), classes.resolve_options(parsed, from_text=fields)
