"""Tests against real engines, which run on a GPU as well as on a CPU. docs/vllm.md lists their variables."""

import os

import pytest

from tests.real.engines import RealEngine, variable

SLOW_ENGINE_TIMEOUT_S = 600


def pytest_collection_modifyitems(items):
    for item in items:
        if os.path.dirname(__file__) == str(item.path.parent):
            item.add_marker(pytest.mark.timeout(SLOW_ENGINE_TIMEOUT_S))


@pytest.fixture
def real_engines():
    return [RealEngine(url) for url in variable("REAL_ENGINE_URLS").split()]
