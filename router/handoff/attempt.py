"""One try at a request: its legs, in the order that the dialect wants, until one has an answer for the client."""

import asyncio
import logging
import secrets
import time

from router.fleet.canary import canary
from router.fleet.engine import Engine
from router.handoff.admission import Ticket
from router.handoff.context import Context
from router.handoff.dialects.base import Handoff
from router.handoff.failure import LegError
from router.handoff.history import AttemptHistory
from router.handoff.lease import Lease
from router.handoff.leg import Leg
from router.handoff.replies import usage_of
from router.handoff.routes import RESPONSES
from router.handoff.stored import response_id
from router.placement.demand import Usage
from router.placement.placer import Assignment, Placement
from router.transport.relay import Relay
from router.transport.reply import Reply, TransportError

logger = logging.getLogger(__name__)


class Attempt:
    def __init__(self, context: Context, ticket: Ticket, placement: Placement, headers: bytes) -> None:
        self.history = AttemptHistory(placement)
        self.placement = placement
        self.prefill: Leg | None = None
        self.decode: Leg | None = None  # the only leg of a local plan
        self._context = context
        self._request = ticket.request
        self._avoid = ticket.avoid
        self._headers = headers
        self._unclaimed: Handoff | None = None  # while the prefill engine may be holding blocks for it
        self._lease: Lease | None = None
        self._answered_at: float | None = None
        self._side_task: asyncio.Task[None] | None = None

    async def run(self) -> Leg:
        """Returns the leg whose reply the client should get. Raises LegError."""
        leg = await self.find_answer()
        self.note_answer()
        return leg

    async def find_answer(self) -> Leg:
        """`run`, for a caller that sends the first token on before it calls `note_answer`."""
        placement = self.placement
        if placement.prefill is None:
            self.decode = self._leg(placement.decode)
            await self.decode.send(self._request.body, self._headers)
            return await self._answer(self.decode)
        self.prefill = self._leg(placement.prefill)
        source = self.prefill.engine
        try:
            handoff = await self._context.dialects[source.dialect].begin(self._request, source)
        except TransportError as error:
            raise self.prefill.error_for(error) from None
        if handoff.concurrent:
            return await self._together(handoff, self.prefill)
        return await self._in_turn(handoff, self.prefill)

    def note_answer(self) -> None:
        if self._answered_at is not None:
            self._context.placer.first_token(self.placement, self._answered_at)
            self._context.admission.wake(time.monotonic())

    def uses(self, engine: Engine) -> bool:
        return any(
            each is not None and each.engine is engine for each in (self.placement.prefill, self.placement.decode)
        )

    def check(self, now: float) -> None:
        if self.prefill is not None:
            self.prefill.check(now)
        if self.decode is not None:
            self.decode.check(now)
            if self._lease is not None and self.decode.sent and not self.decode.reply.ended:
                self._check_lease(self._lease, self.decode, now)

    def close(self, failure: LegError | None) -> None:
        """Stops whatever is still running, and sees to blocks that nobody will read."""
        prefill, decode, handoff = self.prefill, self.decode, self._unclaimed
        releaser, target = self._context.releaser, self.placement.decode.engine
        if self._side_task is not None:
            self._side_task.cancel()
        if handoff is not None and prefill is not None and decode is None and failure is None:
            releaser.linger(handoff, prefill.reply, target)
            return
        for leg in (prefill, decode):
            if leg is not None:
                leg.close()
        if handoff is None or decode is None or (self._lease is not None and self._lease.read):
            return
        if decode.sent and self._lease is not None and self._lease.may_have_ended(time.monotonic()):
            self._shun_cache(decode.engine)
        if decode.sent and not handoff.may_release_after(decode.reply):
            self._context.observer.unclaimed(handoff.source, "left_to_engine")
        elif not decode.sent or 400 <= decode.reply.status < 500:
            releaser.release(handoff, target)
        elif failure is not None and failure.cause in ("reset", "stale"):
            releaser.release_after_break(handoff, target)
        elif failure is not None and failure.reply is not None:
            self._context.observer.unclaimed(handoff.source, "left_to_engine")
        else:
            releaser.release(handoff, target, aborted=True)

    async def _in_turn(self, handoff: Handoff, prefill: Leg) -> Leg:
        headers, pinned = self._headers + handoff.prefill_headers(), handoff if handoff.pins else None
        while not prefill.sent or (prefill.reply.status != 200 and handoff.amend(prefill.reply)):
            await prefill.send(handoff.prefill_body(), headers)
            self._unclaimed = pinned
            await prefill.answer()
        accepted = handoff.accept(prefill.reply.body) if prefill.reply.status == 200 else prefill.reply
        self._unclaimed = pinned if accepted is True else None
        if prefill.reply.status == 200:
            self._prefilled(prefill, handoff)
        if isinstance(accepted, Reply):
            prefill.reply = accepted
            prefill.relay = Relay(accepted, prefill.booking) if accepted.is_stream else None
            return prefill
        if not accepted:
            raise LegError(prefill.engine, "prefill", "no_handoff", "it returned no hand-off parameters")
        self.decode = self._leg(self.placement.decode)
        if handoff.leased:
            self._lease = self._lease_from(prefill)
            if self._lease.is_lost(time.monotonic()):
                raise LegError(prefill.engine, "prefill", "lease", "its reply came too late to trust the lease")
        await self.decode.send(handoff.decode_body(), self._headers + handoff.decode_headers())
        return await self._answer(self.decode)

    async def _together(self, handoff: Handoff, prefill: Leg) -> Leg:
        """Each leg waits for the other, so the first to fail takes the other with it."""
        await prefill.send(handoff.prefill_body(), self._headers)
        self.decode = decode = self._leg(self.placement.decode)
        await decode.send(handoff.decode_body(), self._headers + handoff.decode_headers())

        async def follow_prefill() -> None:
            try:
                await prefill.answer()
                if prefill.reply.status != 200:
                    raise LegError(prefill.engine, "prefill", "refusal", "it refused the request", prefill.reply)
                self._prefilled(prefill, handoff)
            except LegError as error:
                if decode.phase != "stream":
                    decode.reply.abort(error)

        self._side_task = asyncio.create_task(follow_prefill())
        return await self._answer(decode)

    async def _answer(self, leg: Leg) -> Leg:
        await leg.answer()
        if leg.reply.status != 200:
            return leg
        now, lease = time.monotonic(), self._lease
        if lease is not None:
            lease.confirm(now)
            if not lease.read:
                raise LegError(leg.engine, leg.phase, "lease", "it answered too late to trust the hand-off's lease")
        if self._request.route.work == "generate" and self._request.engine_salt != leg.engine.cache_salt:
            raise LegError(leg.engine, leg.phase, "lease", "its cache fell under suspicion while it had the request")
        if self._unclaimed is not None:
            leg.engine.has_read_from.add(self._unclaimed.source.serial)
        self._unclaimed = self._lease = None
        self._answered_at = now
        if leg.relay is not None:
            leg.phase, self.history.first_token_at = "stream", now
        return leg

    def _leg(self, assignment: Assignment) -> Leg:
        if self._request.route is RESPONSES:  # which takes its id from the body alone
            self._request.set("request_id", response_id(assignment.booking, assignment.engine))
        self._context.dialects[assignment.engine.dialect].name_leg(self._request, assignment.booking.id)
        self._request.salt(assignment.engine.cache_salt)
        return Leg(self._context, self._request, assignment)

    def _prefilled(self, prefill: Leg, handoff: Handoff) -> None:
        now, placer, source = time.monotonic(), self._context.placer, prefill.engine
        usage = Usage() if prefill.reply.is_stream else usage_of(prefill.reply.body)
        self.history.prefilled_at, self.history.prefill_usage = now, usage
        source.health.request_succeeded(now)
        if handoff.source_identity != source.identity:
            if source.identity is not None and handoff.source_identity is not None:
                placer.fleet.cache_lost(source)
            source.identity = handoff.source_identity or source.identity
        placer.prefilled(self.placement, now, usage, avoid=self._avoid)
        self._context.admission.wake(now)

    def _lease_from(self, prefill: Leg) -> Lease:
        """The lease began when the prefill ended: just now, unless the engine or the router was frozen meanwhile."""
        source, now = prefill.engine, time.monotonic()
        reported_s = source.report.state.kv_lease_s if source.report else None
        started_at = max(prefill.booking.sent_at or now, source.health.responsive_until(now))
        return Lease(reported_s or self._context.limits.lease_s, started_at)

    def _shun_cache(self, engine: Engine) -> None:
        """It may have cached what it read too late. Under a new salt, no later request finds those blocks."""
        if engine.cache_salt == self._request.engine_salt:
            engine.cache_salt = secrets.token_hex(16)
            self._context.placer.fleet.cache_lost(engine)
            logger.warning(
                "%s may have cached KV that it read after its lease; this router now avoids all that it has cached, "
                "but other clients don't, so reset its prefix cache",
                engine.name,
            )

    def _check_lease(self, lease: Lease, decode: Leg, now: float) -> None:
        report = decode.engine.report
        if report is not None and self.prefill is not None:
            lease.follow(decode.booking.id, report, self.prefill.engine.health.probed_at)
        if lease.is_lost(now):
            decode.fail("lease", "it didn't read the KV while the lease held")
        elif not (lease.read or decode.booking.streamed or self._side_task):
            blind = report is None or report is not decode.engine.fresh_report(now) or report.state.prefills is None
            if blind and now > (decode.booking.sent_at or now) + lease.duration_s / 5:
                self._side_task = asyncio.create_task(self._ask_canary(lease, decode))

    async def _ask_canary(self, lease: Lease, decode: Leg) -> None:
        request = self._request
        if await canary(
            self._context.links,
            decode.engine,
            timeout_s=lease.duration_s,
            model=request.demand.model,
            priority=request.priority,
            headers=request.headers,
        ):
            # The canary also passes a read that is stuck on a frozen prefill engine, so that one must answer after it.
            passed_at = time.monotonic()
            while self.prefill is not None and self.prefill.engine.health.probed_at < passed_at:
                await asyncio.sleep(0.05)
            lease.confirm(time.monotonic())
