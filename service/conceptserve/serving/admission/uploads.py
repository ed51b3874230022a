"""Parsing images and options from a request body."""

import asyncio
import binascii
import io
import json
import re
from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

from google.protobuf.message import DecodeError, Message
from python_multipart.exceptions import FormParserError
from starlette.datastructures import Headers
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect, Request

from conceptserve.core import limits
from conceptserve.core.errors import OptionError, RequestError, TooLargeError
from conceptserve.core.options import Options
from conceptserve.core.records import validate
from conceptserve.images.preprocessing.cost import PreprocessingCost

IMAGE_KEYS = ("image", "images", "b64", "data")
# No image format starts with either of these.
_JSON_OBJECT_PATTERN = re.compile(rb"(\xef\xbb\xbf)?\s*\{")
_DATA_URI_PATTERN = re.compile(rb"\s*data:[^,]*,")
# Plain PPM is the only image format that consists solely of these characters.
_BASE64_PATTERN = re.compile(rb"(?!P[123]\s)[A-Za-z0-9+/_=\s-]+")
_URL_SAFE_TRANSLATION = bytes.maketrans(b"-_", b"+/")
_CHUNK_BYTES = 2**18

COPY_COST = PreprocessingCost(0, 0)
"""The cost of a parser that only copies the body once. The request's reservation covers that."""


@dataclass(frozen=True)
class Upload:
    """A request's images and unvalidated options, from any protocol."""

    images: list[bytes]
    text_options: dict[str, str] = field(default_factory=dict)
    """From a query or a form, where a number could be a class's label or its index."""
    typed_options: dict[str, Any] = field(default_factory=dict)
    """From JSON or protobuf, where an integer is an index. These override `text_options`."""

    @classmethod
    def from_form(cls, images: list[bytes], fields: dict[str, bytes]) -> Self:
        """Decode a form's `fields`. The one named `options` is JSON, and is removed from them."""
        options_json = fields.pop("options", None)
        text_options = {name: _decode_text(content) for name, content in fields.items()}
        if options_json is None:
            return cls(images, text_options)
        limits.check_bytes(len(options_json), _CHUNK_BYTES, "field `options`")
        return cls(images, text_options, parse_json_object(options_json, "field `options`"))

    @property
    def text_names(self) -> set[str]:
        """The names of the options whose value comes from `text_options`."""
        return self.text_options.keys() - self.typed_options.keys()

    def with_defaults(self, defaults: Mapping[str, str]) -> Self:
        """Return a copy whose missing options come from `defaults`, such as a query string."""
        return replace(self, text_options={**defaults, **self.text_options})

    def pop_option(self, name: str) -> object:
        """Remove an option that is not a field of `Options`, and return its value or None."""
        return self.typed_options.pop(name, self.text_options.pop(name, None))

    def pop_model(self) -> str | None:
        """Remove the option `model`, and return it."""
        if not isinstance(model := self.pop_option("model"), str | None):
            raise OptionError("model: expected a name as a string.")
        return model

    def parse_options(self) -> Options:
        """Validate the options, or raise OptionError. Only `text_options` are converted."""
        typed = {k: v for k, v in self.typed_options.items() if k in Options.model_fields}
        validate_typed_options(typed)
        return Options.parse(self.text_options | self.typed_options)


class FormPart(NamedTuple):
    name: str
    content: bytes
    is_file: bool


class _FormParser(MultiPartParser):
    """Keeps each part's bytes. Starlette would decode a part without a file name as text."""

    def __init__(self, headers: Headers, body: bytes, max_files: int) -> None:
        async def iter_chunks() -> AsyncGenerator[bytes]:
            for start in range(0, len(body), _CHUNK_BYTES):
                if start:
                    await asyncio.sleep(0)  # Yield to the event loop.
                yield body[start : start + _CHUNK_BYTES]

        super().__init__(headers, iter_chunks(), max_files=max_files)
        self.contents: list[io.BytesIO] = []
        self.has_closing_boundary = False

    def on_part_begin(self) -> None:
        super().on_part_begin()
        self.contents.append(io.BytesIO())

    def on_part_data(self, data: bytes, start: int, end: int) -> None:
        self.contents[-1].write(data[start:end])

    def on_end(self) -> None:
        self.has_closing_boundary = True


async def read_body(request: Request, max_bytes: int, reserve: Callable[[int], None]) -> bytes:
    """Read a body of at most `max_bytes` bytes, calling `reserve` with each chunk's size."""
    limits.check_bytes(int(request.headers.get("content-length", 0)), max_bytes, "request")
    body = io.BytesIO()  # `getvalue` does not copy, unlike joining the chunks.
    try:
        async for chunk in request.stream():
            limits.check_bytes(body.tell() + len(chunk), max_bytes, "request")
            reserve(len(chunk))
            body.write(chunk)
    except ClientDisconnect:
        raise asyncio.CancelledError from None
    return body.getvalue()


def estimate_text_cost(body: bytes) -> PreprocessingCost:
    """Estimate the cost of parsing `body`, JSON or base64, from its size and value count."""
    count = body.count
    values, containers = count(b","), count(b"[") + 2 * count(b"{") + count(b'"') // 4
    objects = 14 * values + 130 * containers + 24 * count(b".")
    seconds = 8e-9 * len(body) + 150e-9 * values + 300e-9 * containers
    return PreprocessingCost(max(6 * len(body), 3 * len(body) + objects), seconds)


def is_text_body(body: bytes) -> bool:
    """Return whether a body is a JSON object or a data URI."""
    start = body[:_CHUNK_BYTES]
    return bool(_JSON_OBJECT_PATTERN.match(start) or _DATA_URI_PATTERN.match(start))


def parse_text_upload(max_images: int, body: bytes) -> Upload:
    """Read a data URI, or {"image": ...} with options beside it or under `options`."""
    if not _JSON_OBJECT_PATTERN.match(body):
        return Upload([decode_base64(body)])
    document = parse_json_object(body)
    values = [document.pop(key) for key in IMAGE_KEYS if key in document]
    if len(values) != 1:
        raise RequestError('A JSON body needs one key for its images: {"image": "BASE64"}.')
    images = values[0] if isinstance(values[0], list) else values
    check_image_count(len(images), max_images)
    if not isinstance(options := document.pop("options", {}), dict):
        raise RequestError("The key `options` must hold a JSON object.")
    return Upload([decode_json_image(image) for image in images], typed_options=options | document)


def parse_kserve_upload(max_images: int, body: bytes) -> Upload:
    """Parse {"instances": [...], "parameters": {options}}. `inputs` is an alias of `instances`."""
    document = parse_json_object(body)
    instances = document.get("instances", document.get("inputs"))
    if not isinstance(instances, list):
        raise RequestError('The body must be like {"instances": [{"b64": "..."}]}.')
    options = validate_typed_options(document.get("parameters", {}))
    check_image_count(len(instances), max_images)
    # KServe's sample for TorchServe names the class to explain beside the image.
    targets = [item.get("target") if isinstance(item, dict) else None for item in instances]
    if any(target != targets[0] for target in targets):
        raise RequestError("All instances of a request must have the same `target`.")
    if targets[0] is not None:
        options = validate_typed_options({"target": targets[0]} | options)
    return Upload([decode_json_image(instance) for instance in instances], typed_options=options)


def has_base64_prefix(body: bytes) -> bool:
    """Return whether a body starts as base64, a data URI or a JSON string does."""
    start = body[:256]
    return start.startswith(b'"') or _is_base64(start)


def parse_torchserve_upload(body: bytes) -> Upload:
    """Read one image as TorchServe's stock handler does: base64 may also be a JSON string."""
    with suppress(ValueError):
        body = json.loads(body).encode() if body.startswith(b'"') else body
    return Upload([decode_if_base64(body)])


async def parse_form_upload(headers: Mapping[str, str], max_images: int, body: bytes) -> Upload:
    """Read a form. Its files are images, and its fields are options."""
    parts = await read_form(headers, body, max_images)
    images = [part.content for part in parts if part.is_file]
    check_image_count(len(images), max_images)
    return Upload.from_form(images, {part.name: part.content for part in parts if not part.is_file})


def is_form(headers: Mapping[str, str], body: bytes) -> bool:
    """Return whether a body is a multipart form. The content type alone is often wrong."""
    content_type = headers.get("content-type", "").lower()
    return content_type.startswith("multipart/") and body[:64].lstrip().startswith(b"--")


async def read_form(headers: Mapping[str, str], body: bytes, max_files: int) -> list[FormPart]:
    """Return the parts of a multipart form, in order."""
    parser = _FormParser(Headers(headers), body, max_files + 1)
    try:
        form = await parser.parse()
    except (MultiPartException, FormParserError, LookupError) as error:
        if "Too many files" in str(error):
            check_image_count(max_files + 1, max_files)
        raise RequestError(f"The form cannot be read: {error}") from None
    await form.close()
    contents, parser.contents = parser.contents, []  # The parser is in a reference cycle.
    if not parser.has_closing_boundary:
        raise RequestError(
            f"The form is truncated: its {len(body):,} bytes end without the closing boundary "
            "(--BOUNDARY--), so its last part may be incomplete."
        )
    return [
        FormPart(name, content.getvalue(), is_file=not isinstance(value, str))
        for (name, value), content in zip(form.multi_items(), contents, strict=True)
    ]


def parse_json_object(content: bytes, description: str = "body") -> dict[str, Any]:
    """Parse a JSON object, or raise RequestError. `description` is the noun in the message."""
    try:
        document = json.loads(content)
    except (ValueError, RecursionError):
        raise RequestError(f"The {description} is not JSON.") from None
    if not isinstance(document, dict):
        raise RequestError(f"The {description} must be a JSON object.")
    return document


def parse_protobuf[T: Message](message_type: type[T], content: bytes) -> T:
    """Parse `content` as a `message_type`, or raise RequestError."""
    try:
        return message_type.FromString(content)
    except DecodeError:
        raise RequestError(f"The message is not a {message_type.DESCRIPTOR.name}.") from None


def validate_typed_options(options: Any) -> dict[str, Any]:
    """Validate JSON or protobuf `options` strictly, without the coercion that a query gets."""
    validate(Options, options, OptionError, strict=True)
    return dict(options)


def decode_json_image(value: object) -> bytes:
    """Decode a JSON `value`: base64 or a data URI, alone or inside an object."""
    # KServe's own examples nest it twice, as in {"image_bytes": {"b64": ...}}.
    for _ in range(2):
        if isinstance(value, dict):
            candidates = [value[key] for key in IMAGE_KEYS if key in value]
            nested = [child for child in value.values() if isinstance(child, dict)]
            value = next(iter(candidates + nested), None)
    return decode_base64(value)


def decode_if_base64(value: object) -> bytes:
    """Return `value` if it is an image file's bytes, and otherwise decode it as base64."""
    return value if isinstance(value, bytes) and not _is_base64(value) else decode_base64(value)


def decode_base64(value: object) -> bytes:
    """Decode base64 in either alphabet, or a data URI. Line breaks and padding are optional."""
    text = value.encode(errors="replace") if isinstance(value, str) else value
    if isinstance(text, bytes):
        if text.startswith((b"http:", b"https:")):
            raise RequestError("The server fetches no URLs: send the image itself, in base64.")
        start = prefix.end() if (prefix := _DATA_URI_PATTERN.match(text)) else 0
        digits = text[start:].translate(_URL_SAFE_TRANSLATION, b" \t\r\n").rstrip(b"=")
        with suppress(binascii.Error):
            return binascii.a2b_base64(digits + b"=" * (-len(digits) % 4), strict_mode=True)
    raise RequestError("Each image must be a file in base64, or a data URI.")


def check_image_count(count: int, max_images: int) -> None:
    """Raise a RequestError unless `count` is between 1 and `max_images`."""
    if not count:
        raise RequestError("The request is empty: it holds no image.")
    if count > max_images:
        raise TooLargeError(f"The request holds too many images: the limit is {max_images}.")


def _is_base64(content: bytes) -> bool:
    return bool(_DATA_URI_PATTERN.match(content) or _BASE64_PATTERN.fullmatch(content))


def _decode_text(content: bytes) -> str:
    try:
        return content.decode()
    except UnicodeDecodeError:
        return content.decode("latin-1")
