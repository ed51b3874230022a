"""Validating a Redis URL, and connecting to the writable primary or cluster.

This adds what redis-py lacks: Sentinel URLs, cluster detection, following a replica to its
primary, and rejecting at startup a URL that would fail on every command.
"""

import re
import ssl
from contextlib import suppress
from typing import Any
from urllib.parse import unquote, urlsplit

from redis import ReadOnlyError, Redis, RedisCluster, ResponseError, Sentinel
from redis.backoff import NoBackoff
from redis.cluster import ClusterNode
from redis.connection import parse_url
from redis.exceptions import AskError, ClusterError
from redis.retry import Retry

from conceptserve.core.errors import OptionError

RedisClient = Redis | RedisCluster
Address = tuple[str, int]

# These indicate a failover or a moved slot. MOVED is an AskError.
_FAILOVER_ERRORS = (ReadOnlyError, AskError, ClusterError)
_SOCKET_TIMEOUT = 0.25
_DEFAULT_PORT, _SENTINEL_PORT = 6379, 26379
_SCHEMES = ("redis", "rediss", "unix", "redis+sentinel", "rediss+sentinel")
_URL_PARAMETERS = (
    "client_name db health_check_interval max_connections password protocol retry_on_timeout "
    "sentinel_password sentinel_username socket_connect_timeout socket_keepalive socket_timeout "
    "ssl_ca_certs ssl_ca_data ssl_ca_path ssl_cert_reqs ssl_certfile ssl_check_hostname "
    "ssl_ciphers ssl_keyfile ssl_min_version ssl_password username"
)


class RedisConnector:
    """Opens clients for `url`. An invalid one raises an OptionError that quotes no part of it."""

    def __init__(self, url: str) -> None:
        try:
            self._parse_url(url)
        except ValueError:
            raise OptionError(
                "The Redis URL must be like redis://:password@host:6379/0 or "
                "redis+sentinel://:password@host1,host2/name, with any of / ? # & in the password "
                "percent-encoded."
            ) from None
        self._cluster_nodes: list[Address] = []

    def check_certificates(self) -> None:
        """Raise OptionError unless the files that the URL names for TLS can be used."""
        settings = self._settings
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        try:
            if "ssl_ca_certs" in settings:
                context.load_verify_locations(settings["ssl_ca_certs"])
            if "ssl_certfile" in settings:
                key, password = settings.get("ssl_keyfile"), settings.get("ssl_password", "")
                context.load_cert_chain(settings["ssl_certfile"], key, password)
        except OSError as error:
            message = f"Cannot load a certificate or key in the Redis URL: {error.strerror}."
            raise OptionError(message) from None

    def connect(self, probe_key: str) -> RedisClient:
        """Return a new client for the current primary or cluster, or raise redis-py's error.

        `probe_key` must be writable by the client, and must not exist.
        """
        address = self._addresses[0]
        if self._sentinel_name:
            with Sentinel(self._addresses, sentinel_kwargs=self._sentinel_settings) as sentinel:
                address = sentinel.discover_master(self._sentinel_name)
        elif self._cluster_nodes or self._is_cluster(address):
            return self._connect_to_cluster(probe_key)
        return self._connect_to_primary(address, probe_key)

    @staticmethod
    def is_command_error(error: Exception) -> bool:
        """Return whether `error`, such as OOM, concerns one command and needs no reconnection."""
        return isinstance(error, ResponseError) and not isinstance(error, _FAILOVER_ERRORS)

    def _is_cluster(self, address: Address) -> bool:
        if not self._socket_path:
            with self._create_client(address) as client, suppress(ResponseError):
                client.execute_command("CLUSTER", "SLOTS")
                return True
        return False

    def _connect_to_primary(self, address: Address, probe_key: str) -> Redis:
        client = self._create_client(address)
        try:
            _check_writable(client, probe_key)
        except ReadOnlyError:
            # After a failover, the former primary's ROLE names the new one.
            role, host, port, *_ = client.execute_command("ROLE")
            if role != b"slave":
                raise
            client = Redis(host.decode(), port, **self._settings)
            _check_writable(client, probe_key)
        return client

    def _connect_to_cluster(self, probe_key: str) -> RedisCluster:
        # The URL's node may have failed, so the last known nodes are tried too.
        nodes = [ClusterNode(*address) for address in (*self._addresses, *self._cluster_nodes)]
        settings = {name: value for name, value in self._settings.items() if name != "db"}
        cluster = RedisCluster(startup_nodes=nodes, **settings)
        self._cluster_nodes = [(node.host, node.port) for node in cluster.get_nodes()]
        cluster.ping(target_nodes=RedisCluster.PRIMARIES)
        _check_writable(cluster, probe_key)
        return cluster

    def _create_client(self, address: Address) -> Redis:
        return Redis(*address, unix_socket_path=self._socket_path, **self._settings)

    def _parse_url(self, url: str) -> None:
        parts = urlsplit(url.strip())
        scheme, _, sentinel = parts.scheme.partition("+")
        # An unescaped /, # or ? in a password would turn its start into a port, which is logged.
        has_stray_at = scheme != "unix" and "@" in parts.path + parts.fragment
        has_stray_at |= any("@" in field.partition("=")[0] for field in parts.query.split("&"))
        if parts.scheme not in _SCHEMES or has_stray_at:
            raise ValueError
        credentials, _, hosts = parts.netloc.rpartition("@")
        default_port = _SENTINEL_PORT if sentinel else _DEFAULT_PORT
        nodes = [urlsplit(f"//{host}") for host in hosts.split(",")]
        self._addresses = [(n.hostname or "localhost", n.port or default_port) for n in nodes]
        path, self._sentinel_name = parts.path, None
        self._socket_path = unquote(path) if scheme == "unix" else None
        if sentinel:
            name, _, path = path.removeprefix("/").partition("/")
            self._sentinel_name = unquote(name)
        if "" in (self._socket_path, self._sentinel_name) or (not sentinel and "," in hosts):
            raise ValueError
        if not self._socket_path and not re.fullmatch(r"/?\d*/?", path):
            raise ValueError
        database = "" if self._socket_path else path.strip("/")
        parameters: dict[str, Any] = parse_url(f"redis://{credentials}@/{database}?{parts.query}")
        _check_parameters(parameters, tls=scheme == "rediss")
        login = {key: parameters.pop(f"sentinel_{key}", None) for key in ("username", "password")}
        self._settings: dict[str, Any] = {
            "socket_timeout": _SOCKET_TIMEOUT,
            "socket_connect_timeout": _SOCKET_TIMEOUT,
            "retry": Retry(NoBackoff(), 0),
            "ssl": scheme == "rediss",
            **parameters,
        }
        self._sentinel_settings: dict[str, Any] = self._settings | login | {"db": 0}


def _check_parameters(parameters: dict[str, Any], tls: bool) -> None:
    """Reject URL `parameters` that redis-py accepts but that would fail every command."""
    if "ssl" in parameters or (not tls and any(name.startswith("ssl_") for name in parameters)):
        raise OptionError("For TLS, start the Redis URL with rediss://, and leave out `ssl=`.")
    if parameters.keys() - _URL_PARAMETERS.split():
        raise OptionError(
            "The Redis URL has an unknown parameter, or a ? or & in the password that is not "
            f"percent-encoded. The parameters are {', '.join(_URL_PARAMETERS.split())}."
        )
    if parameters.get("protocol", 2) not in (2, 3):
        raise OptionError("In the Redis URL, protocol must be 2 or 3.")
    if parameters.get("ssl_cert_reqs", "none") not in ("none", "optional", "required"):
        raise OptionError("In the Redis URL, ssl_cert_reqs must be none, optional or required.")


def _check_writable(client: RedisClient, probe_key: str) -> None:
    """Raise a failover error unless `client` is a primary. A full one still serves reads."""
    try:
        client.set(probe_key, b"", xx=True)  # It stores nothing, since the key does not exist.
    except ResponseError as error:
        if isinstance(error, _FAILOVER_ERRORS):
            raise
