"""The router's own fleet, ledger, queue and placement, in virtual time. Only the HTTP around them is left out."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial

from router.errors import RequestError
from router.fleet.fleet import Fleet
from router.fleet.spec import parse_spec
from router.placement.demand import BYTES_PER_TOKEN, Demand, Prefix, Usage, block_ends
from router.placement.placer import Assignment, Placement, Placer
from router.placement.policies import make_policy
from router.placement.prefix_index import PrefixIndex
from router.placement.queue import Queue, QueueLimits, Waiter
from router.simulation.model import Clock, Engine, KvSource, Request
from router.simulation.trial import Trial
from router.simulation.workloads import Turn


@dataclass(slots=True, eq=False)
class Call:
    """One request, as far as it has come."""

    turn: Turn
    demand: Demand
    block_hashes: list[int]
    arrived_at: float
    on_end: Callable[["Call"], None]
    first_token_at: float | None = None
    cached_tokens: int | None = None
    error: str | None = None


@dataclass(slots=True)
class _Waiting:
    """What the queue takes for a future. It acts at once."""

    call: Call
    start: Callable[[Call, Placement], None]
    _done: bool = False

    def done(self) -> bool:
        return self._done

    def set_result(self, placement: Placement) -> None:
        self._done = True
        self.start(self.call, placement)

    def set_exception(self, error: Exception) -> None:
        if not isinstance(error, RequestError):
            raise error
        self._done, self.call.error = True, str(error)
        self.call.on_end(self.call)


def demand_of(turn: Turn, session: str | None) -> Demand:
    """What the router would read from this prompt's text, but for its size, which is exact."""
    ends = [end // BYTES_PER_TOKEN for end in block_ends(turn.prompt_tokens * BYTES_PER_TOKEN)]
    keys: list[int] = []
    for segment_id, segment_end in turn.segments:
        while len(keys) < len(ends) and ends[len(keys)] <= segment_end:
            keys.append(hash((segment_id, len(keys))) % 2**64)
    return Demand(turn.prompt_tokens, Prefix(keys, ends), session=session)


class VirtualRouter:
    def __init__(self, clock: Clock, engines: Mapping[str, Engine], trial: Trial, seed: int) -> None:
        self._clock = clock
        self._engines = engines
        self.fleet = Fleet()
        for name, role in zip(engines, trial.split.roles, strict=True):
            self.fleet.add(parse_spec(f"{name}={name}", role)).health.probe_passed(clock.now())
        rules = replace(trial.rules, seed=seed)
        if trial.flat_index:
            rules = replace(rules, prefix_reuse={"*": "block"})
        self.placer = Placer(
            self.fleet, make_policy(trial.policy, rules), rules, PrefixIndex(tiers=not trial.flat_index)
        )
        self._queue = Queue(self.placer, QueueLimits(timeout_s=QueueLimits().timeout_s / trial.speed))
        self.placer.peers.on_news = lambda: clock.call_at(clock.now(), self._wake)

    def take(self, call: Call) -> None:
        now, waiting = self._clock.now(), _Waiting(call, self._start)
        try:
            if placement := self._queue.place_at_once(call.demand, now):
                waiting.set_result(placement)
            else:
                self._queue.join(Waiter(call.demand, waiting), call.arrived_at, now)
        except RequestError as error:
            waiting.set_exception(error)

    def tick(self) -> None:
        self.fleet.tick(self._clock.now())
        self._queue.tick(self._clock.now())

    def _wake(self) -> None:
        self._queue.wake(self._clock.now())

    def _start(self, call: Call, placement: Placement) -> None:
        if placement.prefill is None:
            self._send(call, placement.decode, partial(self._on_tokens, call, placement))
        else:
            self._send(call, placement.prefill, partial(self._on_prefilled, call, placement))

    def _send(
        self, call: Call, leg: Assignment, on_tokens: Callable[[Request, int], None], source: KvSource | None = None
    ) -> None:
        keep_kv = leg.booking.leg == "prefill"
        prompt_tokens, max_tokens = call.turn.prompt_tokens, 1 if keep_kv else call.turn.output_tokens
        request = Request(leg.booking.id, prompt_tokens, max_tokens, call.block_hashes, on_tokens, keep_kv, source)
        self.placer.sent(leg, self._clock.now())
        self._engines[leg.engine.name].submit(request)

    def _on_prefilled(self, call: Call, placement: Placement, request: Request, tokens: int) -> None:
        assert placement.prefill is not None
        call.cached_tokens = request.cached_tokens
        self.placer.prefilled(placement, self._clock.now(), Usage(request.prompt_tokens, request.cached_tokens, 1))
        source = self._engines[placement.prefill.engine.name].leases.source(request.id)
        self._send(call, placement.decode, partial(self._on_tokens, call, placement), source)
        self._wake()

    def _on_tokens(self, call: Call, placement: Placement, request: Request, tokens: int) -> None:
        now = self._clock.now()
        placement.decode.booking.generated += tokens
        if call.first_token_at is None:
            call.first_token_at = now
            self.placer.first_token(placement, now)
            self._wake()
        if request.finished:
            if placement.prefill is None:
                call.cached_tokens = request.cached_tokens
            if request.failed or request.corrupt:
                call.error = "its KV was read after the lease had ended"
            usage = Usage(request.prompt_tokens, call.cached_tokens, request.generated_tokens)
            call.on_end(call)
            self._queue.finish(placement, now, usage)
