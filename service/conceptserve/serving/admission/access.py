"""API keys, origin checks and listening sockets."""

import hashlib
import re
import socket
from collections.abc import Collection, Mapping
from pathlib import Path
from urllib.parse import urlsplit

from conceptserve.core.errors import ForbiddenError, StartError, UnauthenticatedError
from conceptserve.core.text import read_text
from conceptserve.serving.settings import Settings, is_loopback

_ORIGIN_PATTERN = re.compile(r"([a-z][a-z0-9+.-]*)://([a-z0-9_.-]+|\[[0-9a-f:]+\])(:\d+)?/?")


class AccessControl:
    """Checks API keys and origins. Unsafe settings raise StartError."""

    def __init__(self, settings: Settings) -> None:
        keys = (settings.api_keys or "").split(",")
        if settings.api_keys_file:
            keys += read_keys(settings.api_keys_file)
        # Digests are compared, so that timing reveals nothing about the keys.
        self._key_digests = {_hash_key(key) for key in keys if key.strip()}
        self.requires_key = bool(self._key_digests)
        if not self.requires_key and (settings.api_keys is not None or settings.api_keys_file):
            raise StartError("--api-keys or --api-keys-file is set, but contains no keys.")
        is_local = is_loopback(settings.host)
        if not (is_local or self._key_digests or settings.allow_unauthenticated):
            raise StartError(
                f"Anyone who can reach {settings.host} could use this server. Pass --api-keys or "
                "--allow-unauthenticated."
            )
        hosts = {name.strip().lower() for name in (settings.allowed_hosts or "").split(",")}
        self._allowed_hosts = hosts if is_local else None
        origins = (text.strip() for text in (settings.allowed_origins or "").split(","))
        self.allowed_origins = {_normalize_origin(text) for text in origins if text}
        """The origins that may send cross-origin requests, in the Origin header's form."""

    def check_key(self, headers: Mapping[str, str]) -> None:
        """Raise UnauthenticatedError if a key is required and `headers` has no valid one."""
        if not self._key_digests:
            return
        scheme, _, token = headers.get("authorization", "").partition(" ")
        keys = [headers.get("x-api-key", ""), token if scheme.lower() == "bearer" else ""]
        if self._key_digests.isdisjoint(map(_hash_key, keys)):
            raise UnauthenticatedError("Send a valid API key as `Authorization: Bearer KEY`.")

    def check_origin(self, headers: Mapping[str, str]) -> None:
        """Raise ForbiddenError if the Host or Origin in `headers` is not allowed."""
        check_origin(headers, self._allowed_hosts, self.allowed_origins)


def read_keys(path: Path) -> list[str]:
    """Read one key per line from `path`. `#` starts a comment, unless it is inside a key.

    Other text is an error, so that a heading is not accepted as a key, and a name beside a key
    does not silently invalidate that key.
    """
    keys = []
    for line_number, line in enumerate(read_text(path).splitlines(), 1):
        key = re.split(r"(?:^|\s)#", line)[0].strip()
        # The message omits the line, which may be a secret.
        if re.search(r"[^!-~]|,|^([\"']).*\1$", key):
            raise StartError(
                f"Line {line_number} of {path} is not one key. Write one key on each line, in "
                "ASCII, without spaces, commas or quotes around it. Start a comment with ' #'."
            )
        if key:
            keys.append(key)
    return keys


def open_listening_socket(
    host: str, port: int, flag: str, reuse_port: bool = False
) -> socket.socket:
    """Listen on `host` and `port`, or raise a StartError that names the option `flag`."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, reuse_port=reuse_port)
    except OSError as error:
        raise StartError(f"Cannot listen on port {port}: {error.strerror}. See {flag}.") from error


def check_origin(
    headers: Mapping[str, str], hosts: set[str] | None, origins: Collection[str] = ()
) -> None:
    """Raise ForbiddenError for a cross-origin request from outside `origins`.

    The Host header must be loopback or in `hosts` (None allows any), because a page can resolve
    its own name to 127.0.0.1 (DNS rebinding).
    """
    host, origin = headers.get("host", "localhost").lower(), headers.get("origin")
    try:
        name = urlsplit(f"//{host}").hostname or "?"
        is_cross_origin = origin is not None and urlsplit(origin).netloc.lower() != host
    except ValueError:
        raise ForbiddenError("The Host or Origin header is malformed.") from None
    if hosts is not None and not is_loopback(name) and name not in hosts:
        raise ForbiddenError("This server answers only as localhost; see --allowed-hosts.")
    if is_cross_origin and origin not in origins:
        raise ForbiddenError("Pages from other origins may not use this server.")


def _normalize_origin(text: str) -> str:
    """Return `text` as a browser sends it: in lower case, without the scheme's default port."""
    if not (match := _ORIGIN_PATTERN.fullmatch(text.lower())):
        raise StartError(
            f"{text!r} in --allowed-origins is not an origin. Name each one in ASCII, like "
            "https://app.example or http://localhost:3000, with no path and no wildcard."
        )
    scheme, host, port = match.groups("")
    default_port = {"http": ":80", "https": ":443"}.get(scheme)
    return f"{scheme}://{host}{'' if port == default_port else port}"


def _hash_key(key: str) -> bytes:
    return hashlib.sha256(key.strip().encode(errors="replace")).digest()
