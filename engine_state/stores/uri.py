"""Store URIs as people type them. No error quotes the URI, since any part of a mistyped one may be a password."""

import re
from dataclasses import dataclass, field
from urllib.parse import unquote

from engine_state.stores.base import StoreUriError

DEFAULT_PREFIX = "engine_state:"
DEFAULT_TIMEOUT_S = 1.0
MAX_TIMEOUT_S = 10.0
_FORMS = "file:///folder, redis://host:6379/0, rediss://host, unix:///redis.sock or redis+sentinel://host/service"
_SCHEMES = ("redis", "rediss", "unix", "redis+unix", "redis+sentinel", "rediss+sentinel")
_TLS_OPTIONS = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile", "ssl_cert_reqs", "ssl_check_hostname")
_TIMEOUTS = ("socket_timeout", "socket_connect_timeout")
_OPTIONS = ("prefix", "db", "username", "password", "sentinel_password", *_TIMEOUTS, *_TLS_OPTIONS)
_HOST = re.compile(r"(?:\[([0-9A-Fa-f:.]+)\]|([\w-]{1,63}(?:\.[\w-]{1,63})*\.?))(?::(\d{1,5}))?", re.ASCII)


@dataclass(frozen=True, slots=True)
class RedisAddress:
    description: str
    hosts: tuple[tuple[str, int], ...]  # the server, or the sentinels; empty for a unix socket
    socket_path: str | None
    service: str | None  # the name under which the sentinels know the server
    db: int
    prefix: str
    timeout_s: float
    connect_timeout_s: float
    tls: dict[str, str | bool]  # arguments for the client; empty without TLS
    username: str | None
    password: str | None = field(repr=False)
    sentinel_password: str | None = field(repr=False)


def folder_of(uri: str) -> str | None:
    """The folder that a URI names, or None if it isn't a file URI."""
    uri = uri.strip()
    if uri.lower().startswith("file:"):
        uri = unquote(re.sub(r"(?i)^file:(//(localhost(?=/))?)?", "", uri))
        if not uri.startswith("/"):
            raise StoreUriError("a file URI needs an absolute path, so three slashes: file:///dev/shm/engine-state")
    if not uri.startswith("/"):
        return None
    if not uri.isprintable():
        raise StoreUriError("the folder's name holds a control character")
    return uri.rstrip("/") or "/"


def parse_redis_uri(uri: str) -> RedisAddress:
    scheme, separator, rest = uri.strip().partition("://")
    scheme = scheme.lower()
    if not separator or scheme not in _SCHEMES or not rest.isprintable():
        raise StoreUriError(f"not a store URI; expected {_FORMS}")
    rest, *query = re.split(r"\?(?=\w+=|$)", rest, maxsplit=1)
    options = _options("".join(query))
    credentials, _, location = ("", "", rest) if rest.startswith("/") and "unix" in scheme else rest.rpartition("@")
    username, _, password = credentials.partition(":") if ":" in credentials else ("", "", credentials)
    hosts, socket_path, service, db = _locate(scheme, location)
    prefix = options.get("prefix", DEFAULT_PREFIX).removesuffix(":") + ":"
    if prefix == ":" or not prefix.isprintable():
        raise StoreUriError("prefix must be printable and not empty")
    return RedisAddress(
        description=f"{scheme}://{location}" + ("" if prefix == DEFAULT_PREFIX else f"?prefix={prefix}"),
        hosts=hosts,
        socket_path=socket_path,
        service=service,
        db=_database(options.get("db", db)),
        prefix=prefix,
        timeout_s=_timeout(options, "socket_timeout"),
        connect_timeout_s=_timeout(options, "socket_connect_timeout"),
        tls=_tls(scheme, options),
        username=unquote(username) or options.get("username"),
        password=unquote(password) or options.get("password"),
        sentinel_password=options.get("sentinel_password"),
    )


def _options(query: str) -> dict[str, str]:
    options = {name: unquote(value) for name, _, value in (pair.partition("=") for pair in query.split("&") if pair)}
    if not options.keys() <= set(_OPTIONS):
        raise StoreUriError(f"unknown option in the Redis URI; the options are {', '.join(_OPTIONS)}")
    return options


def _locate(scheme: str, location: str) -> tuple[tuple[tuple[str, int], ...], str | None, str | None, str]:
    if "unix" in scheme:
        if not location.startswith("/"):
            raise StoreUriError("a unix socket URI needs an absolute path, so three slashes: unix:///run/redis.sock")
        return (), unquote(location), None, ""
    hosts, _, path = location.rstrip("/").partition("/")
    if "sentinel" not in scheme:
        return (_host(hosts, 6379),), None, None, path
    service, _, db = path.partition("/")
    if not service:
        raise StoreUriError("a Sentinel URI needs a service name: redis+sentinel://host:26379,host:26379/service")
    return tuple(_host(host, 26379) for host in hosts.split(",")), None, unquote(service), db


def _host(text: str, default_port: int) -> tuple[str, int]:
    match = _HOST.fullmatch(text)
    port = int(match[3] or default_port) if match else 0
    if not match or not 0 < port < 65536:
        raise StoreUriError("bad host or port in the Redis URI; expected host, host:port or [IPv6]:port")
    return match[1] or match[2], port


def _database(text: str) -> int:
    if not re.fullmatch(r"[0-9]{0,9}", text):
        raise StoreUriError("the Redis database must be a number, as in redis://host:6379/0")
    return int(text or 0)


def _timeout(options: dict[str, str], name: str) -> float:
    text = options.get(name, str(DEFAULT_TIMEOUT_S))
    if not re.fullmatch(r"[0-9]*\.?[0-9]+", text) or not 0 < float(text) <= MAX_TIMEOUT_S:
        raise StoreUriError(f"{name} must be above 0 and at most {MAX_TIMEOUT_S:g} seconds")
    return float(text)


def _tls(scheme: str, options: dict[str, str]) -> dict[str, str | bool]:
    given = {name: options[name] for name in _TLS_OPTIONS if name in options}
    if not scheme.startswith("rediss"):
        if given:
            raise StoreUriError("ssl options need a rediss:// URI")
        return {}
    verify = given.get("ssl_cert_reqs", "required").lower().removeprefix("cert_")
    if verify not in ("required", "optional", "none"):
        raise StoreUriError("ssl_cert_reqs must be required, optional or none")
    check_name = verify != "none" and given.get("ssl_check_hostname", "").lower() not in ("0", "false", "no")
    return {**given, "ssl": True, "ssl_cert_reqs": verify, "ssl_check_hostname": check_name}
