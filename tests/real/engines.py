"""Real engines, as the environment names them."""

import os
import re

import httpx
import pytest


def variable(name):
    """A missing one skips the test, or fails it when REAL_NO_SKIPS is set."""
    if not os.environ.get(name):
        (pytest.fail if os.environ.get("REAL_NO_SKIPS") else pytest.skip)(f"set {name} to test real engines")
    return os.environ[name]


class RealEngine:
    def __init__(self, url):
        self.url = url.rstrip("/")

    async def call(self, path, body=None, **options):
        async with httpx.AsyncClient(timeout=500, trust_env=False) as client:
            reply = await client.request("GET" if body is None else "POST", self.url + path, json=body, **options)
        assert reply.status_code == 200, reply.text
        return reply

    async def model(self):
        return (await self.call("/v1/models")).json()["data"][0]["id"]

    async def metric(self, name):
        """The sum over its series."""
        values = re.findall(rf"(?m)^{re.escape(name)}(?:{{.*}})? (\S+)$", (await self.call("/metrics")).text)
        assert values, f"{self.url} has no metric {name}"
        return sum(map(float, values))

    async def reaches(self, name, value):
        return await self.metric(name) >= value
