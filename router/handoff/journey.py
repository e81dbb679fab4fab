"""One request's life: attempts until one answers, then the relay. It ends in `run`, and nowhere else.

Nothing is retried once the client has a status line. From then on a failure is an error event.
"""

import asyncio
import logging
import time
from functools import partial
from math import inf

from router.errors import RequestError
from router.handoff.admission import Ticket
from router.handoff.attempt import Attempt
from router.handoff.context import Context
from router.handoff.failure import LegError, Retries
from router.handoff.history import History, Outcome
from router.handoff.leg import Leg
from router.handoff.replies import holds_closing, holds_error, usage_in, usage_of, with_cached_tokens
from router.handoff.request import Request
from router.placement.demand import Usage
from router.transport.client import Client
from router.transport.relay import Relay
from router.transport.reply import Headers, Reply

logger = logging.getLogger(__name__)

_STREAM_CHECK_S = 2.0
_HUNG_UP = RequestError(499, "hung_up", "the client hung up")
_NOT_RELAYED = frozenset(
    b"connection content-length date keep-alive server trailer transfer-encoding upgrade x-request-id".split()
)


class Journey:
    def __init__(self, context: Context, request: Request, client: Client, history: History) -> None:
        self._context = context
        self._request = request
        self._client = client
        self._history = history
        self._attempt: Attempt | None = None
        self._task: asyncio.Task[object] | None = asyncio.current_task()
        self._stopped: RequestError | None = None
        self.check_at = 0.0  # the sweep may leave it alone until then

    async def run(self) -> None:
        client, history = self._client, self._history
        self._context.retry_budget.earn()
        self._context.observer.began(history)
        client.watch(partial(self.stop, _HUNG_UP))
        ending: Reply | RequestError | bytes = _HUNG_UP
        try:
            ending = await self._serve()
        except RequestError as error:
            ending = error
        except asyncio.CancelledError:
            if self._stopped is None:
                raise
            ending = self._stopped
        except Exception:
            logger.exception("request %s met a fault in the router or its policy", history.id)
            ending = RequestError(500, "router_error", "the router failed; its log has the cause")
        finally:
            self._task = None
            client.unwatch()
            self._close_attempt(None)
            self._record(ending)
        await self._say_last(ending)

    def check(self, now: float) -> None:
        """Call on each tick from `check_at` on. One sweep is cheaper than a timer for every phase of every request."""
        if self._attempt is not None:
            self._attempt.check(now)
        total_s = self._context.limits.total_s
        if self._client.answered:  # only time-outs are left, and thousands of streams make the sweep dear
            self.check_at = now + min(self._context.limits.idle_s / 20, (total_s or inf) / 20, _STREAM_CHECK_S)
        if total_s is not None and now - self._history.arrived_at > total_s:
            self.stop(RequestError(504, "request_timeout", f"request time-out: not finished in {total_s:g} s"))

    def stop(self, reason: RequestError) -> None:
        if self._task is not None and self._stopped is None:
            self._stopped = reason
            self._task.cancel()

    async def _serve(self) -> Reply | bytes:
        """Returns a whole reply for the client, or the last bytes of a stream that it has been sent."""
        context, history = self._context, self._history
        retries, failure = Retries(context.limits.retries), None
        headers = self._request.headers
        if history.traceparent is not None:
            headers += b"traceparent: %b\r\n" % history.traceparent
        while True:
            ticket = Ticket(self._request, history.arrived_at, retries.avoid, retries.fallback)
            try:
                placement = await context.admission.admit(ticket)
            except RequestError:
                if failure is None or failure.cause in ("refused", "no_handoff", "stale"):
                    raise
                return _last_word(failure)
            attempt = self._attempt = Attempt(context, ticket, placement, headers)
            if failure is not None and failure.cause == "busy" and attempt.uses(failure.engine):
                return _last_word(failure)
            history.attempts.append(attempt.history)
            context.observer.placed(history, attempt.history)
            try:
                leg = await attempt.find_answer()
            except LegError as error:
                failure = error
                if not self._may_retry(attempt, failure, retries):
                    return _last_word(failure)
            else:
                return await self._deliver(attempt, leg)

    def _may_retry(self, attempt: Attempt, failure: LegError, retries: Retries) -> bool:
        self._close_attempt(failure)
        handed_over = attempt.prefill is not None and attempt.decode is not None
        return retries.allow(failure, self._context.retry_budget, time.monotonic(), handed_over=handed_over)

    async def _deliver(self, attempt: Attempt, leg: Leg) -> Reply | bytes:
        prefill_usage = attempt.history.prefill_usage
        cached_tokens = prefill_usage.cached_tokens if prefill_usage else None
        if leg.relay is not None:
            if cached_tokens is not None:
                leg.relay.edit = partial(with_cached_tokens, cached_tokens)
            await leg.relay.open(self._client, self._headers(leg.reply))
            attempt.note_answer()
            if not leg.reply.ended:
                await leg.reply.changed()
            return self._stream_ending(leg, leg.relay)
        attempt.note_answer()
        if leg.reply.status == 200:
            self._history.usage = usage_of(leg.reply.body)
            leg.engine.health.request_succeeded(time.monotonic())
            if cached_tokens is not None and cached_tokens != self._history.usage.cached_tokens:
                leg.reply.body = with_cached_tokens(cached_tokens, leg.reply.body)
        return leg.reply

    def _stream_ending(self, leg: Leg, relay: Relay) -> bytes:
        route, events, rest = self._request.route, relay.last_events(), relay.unfinished_event()
        if holds_error(events):
            self._close_attempt(LegError(leg.engine, "stream", "error", "its stream ended in an error event"))
            self._history.outcome = "cut"
            return b""
        if rest and (leg.reply.error is not None or not holds_closing(rest, route)):
            rest = b""
        if rest or holds_closing(events, route):
            usage = usage_in(events)
            output_tokens = usage.output_tokens or leg.booking.generated
            self._history.usage = Usage(usage.prompt_tokens, usage.cached_tokens, output_tokens)
            leg.engine.health.request_succeeded(time.monotonic())
            return rest
        failure = leg.reply.error
        if not isinstance(failure, LegError):
            failure = LegError(leg.engine, "stream", "cut", "its stream ended before the answer did")
        self._close_attempt(failure)
        raise failure.for_client()

    def _close_attempt(self, failure: LegError | None) -> None:
        attempt, self._attempt = self._attempt, None
        if attempt is None:
            return
        if failure is not None:
            attempt.history.failure = (failure.engine, failure.phase, failure.cause)
            failure.judge_engine(time.monotonic())
        try:
            attempt.close(failure)
        finally:
            self._context.admission.leave(attempt.placement, self._history.usage)

    def _record(self, ending: Reply | RequestError | bytes) -> None:
        history = self._history
        history.ended_at = time.monotonic()
        history.status = 200 if isinstance(ending, bytes) or self._client.answered else ending.status
        history.error_code = ending.code if isinstance(ending, RequestError) else None
        if ending is _HUNG_UP:
            history.outcome = "hung_up"
        elif isinstance(ending, RequestError) and self._client.answered:
            history.outcome = "cut"
        history.outcome = history.outcome or outcome_of(history.status)
        self._context.observer.ended(history)

    async def _say_last(self, ending: Reply | RequestError | bytes) -> None:
        client = self._client
        if isinstance(ending, bytes):
            await client.close_stream(ending)
        elif isinstance(ending, Reply):
            await client.respond(ending.status, self._headers(ending), ending.body)
        elif ending is _HUNG_UP:
            return
        elif client.answered:
            name = b"event: error\n" if self._request.route.closing else b""
            await client.close_stream(b"%bdata: %b\n\n" % (name, ending.body()))
        else:
            await client.respond(ending.status, [*ending.headers(), id_header(self._history)], ending.body())

    def _headers(self, reply: Reply) -> Headers:
        headers = [header for header in reply.headers if header[0] not in _NOT_RELAYED]
        if reply.status in (429, 503) and all(name != b"retry-after" for name, _ in headers):
            headers.append((b"retry-after", b"1"))
        return [*headers, id_header(self._history)]


def id_header(history: History) -> tuple[bytes, bytes]:
    return b"x-request-id", history.id.encode()


def outcome_of(status: int) -> Outcome:
    if status in (429, 503):
        return "rejected"
    return "ok" if status < 400 else "client_error" if status < 500 else "failed"


def _last_word(failure: LegError) -> Reply:
    if failure.reply is None:
        raise failure.for_client()
    return failure.reply
