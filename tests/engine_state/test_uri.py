import pytest

from engine_state.stores import StoreUriError, is_redis, key_prefix, open_store
from engine_state.stores.uri import parse_redis_uri


@pytest.mark.parametrize("uri", ["file:///a b", "FILE:///a%20b/", "file:/a b", "file://localhost/a b", " /a b/\n"])
def test_folders(uri):
    assert open_store(uri).description == "file:///a b"
    assert not is_redis(uri)


@pytest.mark.parametrize(
    ("uri", "expected"),
    [
        ("redis://h", {"hosts": (("h", 6379),), "db": 0, "password": None, "tls": {}}),
        ("REDIS://[::1]:7/3/", {"hosts": (("::1", 7),), "db": 3}),
        ("redis://u:hunter2%40@h", {"username": "u", "password": "hunter2@"}),
        ("redis://:hunter2@/#?:x@h", {"password": "hunter2@/#?:x", "hosts": (("h", 6379),)}),
        ("redis://hunter2@h", {"username": None, "password": "hunter2"}),
        ("redis://h?password=x@hunter2&db=2", {"password": "x@hunter2", "db": 2}),
        ("redis://h?socket_timeout=0.2", {"timeout_s": 0.2, "connect_timeout_s": 1}),
        ("rediss://h", {"tls": {"ssl": True, "ssl_cert_reqs": "required", "ssl_check_hostname": True}}),
        ("unix:///run/a@b.sock?db=1", {"socket_path": "/run/a@b.sock", "db": 1}),
        ("redis+unix://:hunter2@/r.sock", {"socket_path": "/r.sock", "password": "hunter2"}),
        ("redis+sentinel://:hunter2@a,b:1/main/2", {"hosts": (("a", 26379), ("b", 1)), "service": "main", "db": 2}),
    ],
)
def test_redis_forms(uri, expected):
    address = parse_redis_uri(uri)
    assert {name: getattr(address, name) for name in expected} == expected
    assert "hunter2" not in repr(address) + open_store(uri).description


def test_prefix():
    assert key_prefix("redis://h") == "engine_state:"
    assert key_prefix("redis://h?prefix=a") == key_prefix("redis://h/0?prefix=a:") == "a:"


@pytest.mark.parametrize(
    ("uri", "cause"),
    [
        ("", "not a store URI"),
        ("relative/folder", "not a store URI"),
        ("http://:hunter2@h", "not a store URI"),
        ("redis://:hunter2@h\nx", "not a store URI"),
        ("file://dev/shm", "three slashes"),
        ("file:///a%00", "control character"),
        ("unix://r.sock", "three slashes"),
        ("redis://", "host or port"),
        ("redis://user:hunter2", "host or port"),
        ("redis://h:99999", "host or port"),
        ("redis://a..b", "host or port"),
        ("redis://a,b", "host or port"),
        ("redis://h/hunter2", "database"),
        ("redis://:a?hunter2=b@h", "unknown option"),
        ("redis://h?socket_timeout=0", "socket_timeout"),
        ("redis://h?socket_timeout=inf", "socket_timeout"),
        ("redis://h?prefix=", "prefix"),
        ("redis://h?ssl_ca_certs=x", "rediss"),
        ("redis+sentinel://:hunter2@h", "service name"),
    ],
)
def test_a_bad_uri_gets_one_line_without_the_password(uri, cause):
    with pytest.raises(StoreUriError, match=cause) as caught:
        open_store(uri)
    assert "\n" not in str(caught.value)
    assert "hunter2" not in str(caught.value)
