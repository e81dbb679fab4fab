"""Proves that KV moves between two engines: one real hand-off, made by the code that serves, and a counter."""

import asyncio
import random
import secrets
import time
from collections.abc import Sequence
from dataclasses import replace

import msgspec

from router.api.describe import describe
from router.doctor.counters import Counters, read_counters
from router.doctor.findings import Finding, Level, quoted
from router.errors import RequestError
from router.fleet.engine import Engine
from router.handoff.admission import Ticket
from router.handoff.attempt import Attempt
from router.handoff.failure import LegError
from router.handoff.leg import Leg
from router.handoff.replies import usage_of
from router.handoff.request import Request
from router.handoff.routes import COMPLETIONS
from router.placement.offer import Rules
from router.placement.placer import NoEngineError, Placer
from router.placement.policies import make_policy
from router.placement.pools import Pools
from router.service import Service

MAX_PAIRS = 256

_PROMPT_WORDS = 600  # more than two of LMCache's chunks
_WORDS = ("red", "blue", "old", "new", "sun", "sea", "day", "one", "two", "map", "key", "car", "box", "cat", "run")
_COUNTER_LAG_S = 2.0
_HANDOFF_S = 120.0
_CONNECTOR = "Check that --kv-connector names the connector in both engines' --kv-transfer-config."
_NETWORK = (
    "Read the decode engine's log. It must reach the prefill engine's KV ports (for NIXL, set "
    "VLLM_NIXL_SIDE_CHANNEL_HOST to an address that it can reach), and both need the same model and KV layout."
)


class _PairPlacer(Placer):
    def __init__(self, service: Service, prefill: Engine, decode: Engine) -> None:
        rules = Rules("always")
        super().__init__(service.fleet, make_policy("round_robin", rules), rules)
        self._pair = replace(
            Pools.of([prefill, decode], rules, several_families=False),
            prefill=[prefill],
            decode=[decode],
            local=(),
            alone=(),
        )

    def pools(self, model: str | None) -> Pools:
        return self._pair


def pairs_among(engines: Sequence[Engine]) -> tuple[list[tuple[Engine, Engine]], int]:
    """The pairs to try, and how many there are. Past MAX_PAIRS, enough of them that every engine is in one."""
    sources = [e for e in engines if e.role in ("prefill", "mixed") and "prefill" in e.legs]
    targets = [e for e in engines if e.role in ("decode", "mixed") and "decode" in e.legs]
    every = [(p, d) for d in targets for p in sources if p is not d and _common_model(p, d)]
    if len(every) <= MAX_PAIRS:
        return every, len(every)
    chosen, seen = [], set[tuple[Engine, str]]()
    for prefill, decode in random.Random(0).sample(every, len(every)):
        if not (parts := {(prefill, "prefill"), (decode, "decode")}) <= seen:
            seen |= parts
            chosen.append((prefill, decode))
    return chosen, len(every)


async def check_pair(service: Service, prefill: Engine, decode: Engine) -> Finding:
    """No other check may be using `decode`, whose counter is the proof."""

    def finding(level: Level, fact: str, remedy: str = "") -> Finding:
        return Finding(level, f"{prefill.name} -> {decode.name}", fact, remedy)

    before, started_at = await read_counters(service, decode), time.monotonic()
    try:
        attempt, leg = await _hand_over(service, prefill, decode)
    except LegError as error:
        said = f" ({quoted(error.reply.body)})" if error.reply else ""
        remedy = _CONNECTOR if error.engine is prefill else _NETWORK
        return finding("FAIL", f"{error.engine.name} failed its leg in {prefill.dialect}: {error}{said}", remedy)
    except (NoEngineError, RequestError) as error:
        return finding("FAIL", f"no hand-off could be tried: {error}", "Run the doctor again when both are up.")
    took_s, usage = time.monotonic() - started_at, attempt.history.prefill_usage
    if leg.reply.status != 200:
        fact = f"{leg.engine.name} answered its {prefill.dialect} leg with {leg.reply.status}"
        return finding("FAIL", f"{fact} ({quoted(leg.reply.body)})", _CONNECTOR)
    if attempt.decode is None:
        return finding(
            "warn", "the answer ended at its first token, so nothing was handed over", "Run the doctor again."
        )
    tokens = usage_of(leg.reply.body).prompt_tokens or _PROMPT_WORDS
    if "local" not in decode.legs:
        return finding("ok", f"{tokens} tokens handed over by {prefill.dialect}, in {took_s:.2f} s")
    after = await _counted(service, decode, before, tokens) if before else None
    if before is None or after is None:
        fact = f"both legs answered, but {decode.name} has no counter that shows whether KV moved"
        return finding("warn", fact, "On vLLM, leave out --disable-log-stats.")
    received = after.received_tokens - before.received_tokens
    if received < tokens / 2:
        fact = f"no KV moved by {prefill.dialect}: {decode.name} received {received:.0f} of {tokens} tokens"
        return finding(
            "FAIL",
            fact,
            f"Pass --kv-connector {after.dialect}." if after.dialect not in (None, prefill.dialect) else _CONNECTOR,
        )
    legs_counted = 2 if prefill.spec.address == decode.spec.address else 1  # ranks share their /metrics
    if after.prompt_tokens - before.prompt_tokens > tokens * (legs_counted + 0.5):
        fact = f"both legs answered and {decode.name} received KV, but other requests moved its counters too"
        return finding("warn", fact, "For proof, run the doctor while it has no traffic.")
    fact = f"{received:.0f} of {tokens} tokens' KV moved by {prefill.dialect}, in {took_s:.2f} s"
    if usage is not None and usage.cached_tokens is None:
        remedy = "Start it with --enable-prompt-tokens-details, so that the router can check its cache predictions."
        return finding("warn", f"{fact}; {prefill.name} doesn't report cached tokens", remedy)
    return finding("ok", fact)


async def _hand_over(service: Service, prefill: Engine, decode: Engine) -> tuple[Attempt, Leg]:
    placer, request = _PairPlacer(service, prefill, decode), _request(service, prefill, decode)
    placement = placer.place(request.demand, time.monotonic())
    if placement is None:
        raise NoEngineError(f"{decode.name} has no room in its KV cache")
    attempt = Attempt(replace(service.context, placer=placer), Ticket(request, time.monotonic()), placement, b"")
    limit_s = service.settings.request_timeout_secs or _HANDOFF_S
    running, failure = asyncio.create_task(attempt.run()), None
    try:
        while not (await asyncio.wait([running], timeout=0.1))[0]:
            attempt.check(now := time.monotonic())
            leg = attempt.decode or attempt.prefill
            if leg and leg.sent and now - placement.offer.now > limit_s:
                leg.fail("timeout", f"nothing came in {limit_s:g} s")
        return attempt, running.result()
    except LegError as error:
        failure = error
        raise
    finally:
        running.cancel()
        attempt.close(failure)
        placer.finish(placement, time.monotonic())


def _request(service: Service, prefill: Engine, decode: Engine) -> Request:
    """A prompt that no cache holds."""
    model = _common_model(prefill, decode) or ""
    limits = [n // 2 for e in (prefill, decode) if isinstance(n := e.models[model].get("max_model_len"), int)]
    words = random.choices(_WORDS, k=min([_PROMPT_WORDS, *limits]))
    body = {"model": model, "prompt": " ".join([secrets.token_hex(8), *words]), "max_tokens": 2, "ignore_eos": True}
    return describe(COMPLETIONS, msgspec.json.encode(body), {}, b"", service.prompts)


async def _counted(service: Service, decode: Engine, before: Counters, tokens: int) -> Counters | None:
    """An engine may answer a moment before it counts."""
    deadline = time.monotonic() + _COUNTER_LAG_S
    while (after := await read_counters(service, decode)) and time.monotonic() < deadline:
        if after.received_tokens - before.received_tokens >= tokens / 2:
            break
        await asyncio.sleep(0.1)
    return after


def _common_model(prefill: Engine, decode: Engine) -> str | None:
    shared = (model for model in prefill.models if model in decode.models)
    return next((model for model in shared if prefill.family(model) == decode.family(model)), None)
