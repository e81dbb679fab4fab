import pytest

from engine_state import periodic
from tests.support.redis import redis_server  # noqa: F401


@pytest.fixture(params=["file", "redis"])
def uri(request, tmp_path):
    return f"file://{tmp_path}" if request.param == "file" else request.getfixturevalue("redis_server").uri


@pytest.fixture
def running(monkeypatch):
    """Starts a publisher or a reader, and stops it after the test."""
    monkeypatch.setattr(periodic, "RETRY_S", 0.01)
    threads = []

    def start(thread):
        threads.append(thread)
        thread.start()
        return thread

    yield start
    for thread in threads:
        thread.stop()
