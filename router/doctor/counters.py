"""The few counters in vLLM's /metrics that show where a prompt's KV came from."""

import re
from dataclasses import dataclass

from router.fleet.engine import Engine
from router.service import Service
from router.transport.reply import TransportError


@dataclass(frozen=True, slots=True)
class Counters:
    received_tokens: float  # through a connector
    prompt_tokens: float
    dialect: str | None  # if a connector's own metrics show it


async def read_counters(service: Service, engine: Engine) -> Counters | None:
    if all(card.get("owned_by") != "vllm" for card in engine.models.values()):
        return None  # reading TensorRT-LLM's /metrics would take the records from whoever collects them
    timeout_s = service.settings.health_check_timeout_secs
    try:
        text = (await service.links.fetch(engine.spec.address, "GET", "/metrics", timeout_s=timeout_s)).body
    except TransportError:
        return None
    received, prompts = _total(text, b"external_prefix_cache_hits"), _total(text, b"prompt_tokens")
    if received is None or prompts is None:
        return None
    return Counters(received, prompts, "nixl" if b"\nvllm:nixl_" in text else None)


def _total(text: bytes, name: bytes) -> float | None:
    values = re.findall(rb"(?m)^vllm:%b_total(?:\{.*\})? (\d+(?:\.\d+)?(?:e\+?\d+)?)$" % name, text)
    return sum(map(float, values)) if values else None
