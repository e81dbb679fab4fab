"""URLs work as people type them."""

import pytest

from router.transport.address import parse_address


@pytest.mark.parametrize(
    ("typed", "url"),
    [
        ("http://gpu1:8000/", "http://gpu1:8000"),
        ("http://gpu1:8000/v1", "http://gpu1:8000"),
        (" GPU1:8000/v1/chat/completions ", "http://gpu1:8000"),
        ("https://gpu1/team/v1/", "https://gpu1:443/team"),
        ("[::1]:8000", "http://[::1]:8000"),
    ],
)
def test_a_url_is_normalised(typed, url):
    assert parse_address(typed).url == url


@pytest.mark.parametrize(
    ("typed", "cause"),
    [("::1:8000", "host or port"), ("gpu1:0", "host or port"), ("grpc://gpu1", "http://"), ("a:b@gpu1", "--api-key")],
)
def test_a_bad_url_names_its_cause(typed, cause):
    with pytest.raises(ValueError, match=cause):
        parse_address(typed)
