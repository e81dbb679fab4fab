"""Fleets of doubles in each dialect behind the real router, and requests for each route."""

import json
from contextlib import asynccontextmanager
from dataclasses import dataclass

from router.simulation.model import H20_QWEN3_30B, TierConfig, TierStore
from router.simulation.server import NixlConnector, SharedStoreConnector, expected_text
from tests.support.connectors.mooncake import MooncakeConnector
from tests.support.connectors.peers import GENERATION_PATHS
from tests.support.connectors.sglang import SglangConnector
from tests.support.connectors.trtllm import TrtllmConnector
from tests.support.engines import ScriptedEngine, running
from tests.support.router import Routed, chat, completion, events_of, routed, text_of, until

COMPLETIONS, CHAT, MESSAGES, RESPONSES = GENERATION_PATHS
CONNECTORS = {
    "nixl": NixlConnector,
    "mooncake": MooncakeConnector,
    "shared-store": SharedStoreConnector,
    "sglang": SglangConnector,
    "trtllm": TrtllmConnector,
}
PROMPT = "one two three " * 30


class Double(ScriptedEngine):
    def __init__(self, store=None, **settings):
        super().__init__(**{"lease_s": 480, **settings})
        self._shared_store = store

    @property
    def legs(self):
        return [request for request in self.requests if request.path in GENERATION_PATHS]

    @property
    def received_tokens(self):
        return sum(rank.counters.transferred_tokens + rank.counters.tier_hit_tokens for rank in self.ranks)

    @property
    def declared(self):
        return f"{self.url} {self.side_ports[0] or 'none'}"


@dataclass
class Deployment:
    router: Routed
    prefills: list
    decodes: list

    @property
    def prefill(self):
        return self.prefills[0]

    @property
    def decode(self):
        return self.decodes[0]

    async def post(self, path, body):
        return await self.router.http.post(path, json=body)

    async def answers_right(self, path=CHAT, text=PROMPT, **fields):
        reply = await self.post(path, body_for(path, text, **fields))
        assert answer_in(reply, path) == right_answer(path, text)
        return reply

    async def is_clean(self):
        """No engine that lives is left working, holding blocks or waiting for KV, and none read the wrong KV."""
        await self.router.settled()
        engines = [engine for engine in (*self.prefills, *self.decodes) if engine._server]
        await until(lambda: not any(engine.open_requests or engine.used_blocks for engine in engines), 20)
        for engine in engines:
            assert not any(getattr(each, "waits", 0) or getattr(each, "crashed", 0) for each in engine.connectors)
            assert not any(rank.counters.wrong_reads or rank.counters.expired_leases for rank in engine.ranks)


def doubles(dialect, roles, **settings):
    store = None
    if dialect == "shared-store":
        store = TierStore(TierConfig("shared", 10**11), 16, H20_QWEN3_30B.kv_bytes_per_token)
    return [Double(store, **{"connector": CONNECTORS[dialect], "role": role, **settings}) for role in roles]


@asynccontextmanager
async def deploy(engines, **settings):
    async with running(*engines):
        prefills, decodes = ([e for e in engines if e.config.role == role] for role in ("prefill", "decode"))
        async with routed(prefill=[e.declared for e in prefills], decode=decodes, **settings) as router:
            await until(lambda: all(engine.health.status == "up" for engine in router.service.fleet))
            yield Deployment(router, prefills, decodes)


def fleet_of(dialect, prefills=1, decodes=1, engines=None, **settings):
    roles = ["prefill"] * prefills + ["decode"] * decodes
    return deploy(doubles(dialect, roles, **(engines or {})), **{"kv_connector": dialect, **settings})


def body_for(path, text=PROMPT, **fields):
    if path == RESPONSES:
        return {"model": "sim", "input": text, "max_output_tokens": 8, **fields}
    return (completion if path == COMPLETIONS else chat)(text, **fields)


def right_answer(path, text=PROMPT, **options):
    return expected_text((completion if path == COMPLETIONS else chat)(text), **options)


def answer_in(reply, path):
    if path in (CHAT, COMPLETIONS):
        return text_of(reply)
    assert reply.status_code == 200, reply.text
    if not reply.headers["content-type"].startswith("text/event-stream"):
        return (reply.json()["output"][0] if path == RESPONSES else reply.json())["content"][0]["text"]
    events = [json.loads(event) for event in events_of(reply)]
    assert events[-1]["type"] in ("message_stop", "response.completed", "response.incomplete"), events[-1]
    if path == RESPONSES:
        return "".join(event["delta"] for event in events if event["type"] == "response.output_text.delta")
    return "".join(event["delta"]["text"] for event in events if event["type"] == "content_block_delta")


def cached_tokens_in(reply, path):
    streamed = reply.headers["content-type"].startswith("text/event-stream")
    parts = [json.loads(event) for event in events_of(reply) if event != "[DONE]"] if streamed else [reply.json()]
    usage = [usage for part in parts if (usage := part.get("response", part).get("usage"))][-1]
    if path == MESSAGES:
        return usage["cache_read_input_tokens"], usage["input_tokens"] + usage["cache_read_input_tokens"]
    side = "input" if path == RESPONSES else "prompt"
    return usage[f"{side}_tokens_details"]["cached_tokens"], usage[f"{side}_tokens"]
