"""Where each leg's prompt tokens came from. The parts always add up to the prompt."""

import msgspec

from router.handoff.dialects import STORE_DIALECTS
from router.handoff.history import AttemptHistory
from router.handoff.routes import ROUTES
from router.placement.demand import Usage
from router.placement.placer import Assignment

# The others tokenize, or fetch a stored response, whose usage was counted when it was made.
COMPUTING_ROUTES = frozenset(path for path, route in ROUTES.items() if route.work != "none")

_UNKNOWN = Usage()
_USUAL_BLOCK_TOKENS = 16


class TokenSources(msgspec.Struct, gc=False):
    prompt: int
    device_cache: int
    connector: int  # host memory, disk or a shared store
    transferred: int
    computed: int
    predicted_cached: int
    reported: bool  # the engine said how much was cached; otherwise the prediction stands in


def token_sources(attempt: AttemptHistory, leg: Assignment, answer: Usage | None) -> TokenSources | None:
    """None for a leg that wasn't seen to get through its prompt. `answer` is the usage that the client was sent."""
    source, prefilled = attempt.placement.prefill, attempt.prefill_usage
    if leg is source:
        return None if prefilled is None else _looked_up(leg, prefilled)
    if answer is None and attempt.first_token_at is None:
        return None
    answer = answer or _UNKNOWN
    if source is None:
        return _looked_up(leg, answer)
    prompt = answer.prompt_tokens or (prefilled or _UNKNOWN).prompt_tokens or leg.booking.prompt_tokens
    predicted, _ = _predicted(leg, prompt)
    if source.engine.dialect not in STORE_DIALECTS:
        # A decode engine repeats the prefill engine's count, so its own hit is never reported.
        return TokenSources(prompt, predicted, 0, prompt - predicted, 0, predicted, False)
    reported = answer.cached_tokens is not None
    cached = _whole_blocks(leg, prompt - 1) if answer.cached_tokens is None else min(answer.cached_tokens, prompt)
    own = min(predicted, cached)
    return TokenSources(prompt, own, cached - own, 0, prompt - cached, predicted, reported)


def _looked_up(leg: Assignment, usage: Usage) -> TokenSources:
    """An engine reports one figure for all its caches. The prediction says how much of it was cold."""
    prompt = usage.prompt_tokens or leg.booking.prompt_tokens
    predicted, cold = _predicted(leg, prompt)
    cached = predicted if usage.cached_tokens is None else min(usage.cached_tokens, prompt)
    device = min(cached, predicted - cold) if cold else cached
    return TokenSources(prompt, device, cached - device, 0, prompt - cached, predicted, usage.cached_tokens is not None)


def _predicted(leg: Assignment, prompt: int) -> tuple[int, int]:
    """The expected hit and its cold part, in the engine's tokens. The last token is always computed."""
    seen = leg.seen
    if seen is None or not seen.cached_tokens:
        return 0, 0
    scale = prompt / max(leg.booking.prompt_tokens, 1)
    cached = _whole_blocks(leg, min(round(seen.cached_tokens * scale), prompt - 1))
    return cached, min(round(seen.cold_tokens * scale), cached)


def _whole_blocks(leg: Assignment, tokens: int) -> int:
    report = leg.engine.report or leg.engine.scraped
    return max(tokens, 0) - max(tokens, 0) % ((report and report.state.block_size) or _USUAL_BLOCK_TOKENS)
