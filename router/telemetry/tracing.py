"""OpenTelemetry spans: one for the request, which both legs get as their parent, and under it one for each part."""

from urllib.parse import urlsplit

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import SERVICE_NAME, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import Span, SpanKind, StatusCode, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from router.errors import UsageError
from router.handoff.history import AttemptHistory, History
from router.placement.placer import Assignment
from router.telemetry.recent import MAX_MODEL_LENGTH
from router.telemetry.summary import unix_s
from router.telemetry.tally import decode_reason
from router.telemetry.timings import output_tokens

_EXPORT_TIMEOUT_S = 5


class Tracing:
    def __init__(self, endpoint: str) -> None:
        resource = Resource.create()
        if str(resource.attributes[SERVICE_NAME]).startswith("unknown_service"):
            resource = resource.merge(Resource({SERVICE_NAME: "pd-router"}))
        exporter = OTLPSpanExporter(_traces_url(endpoint), timeout=_EXPORT_TIMEOUT_S)
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer("pd-router")
        self._propagator = TraceContextTextMapPropagator()
        self._open: dict[History, Span] = {}

    def began(self, history: History) -> None:
        carrier = {"traceparent": history.traceparent.decode()} if history.traceparent else {}
        parent, start = self._propagator.extract(carrier), _nanos(history.arrived_at)
        span = self._open[history] = self._tracer.start_span(history.route, parent, SpanKind.SERVER, start_time=start)
        self._propagator.inject(carrier, set_span_in_context(span))
        history.traceparent = carrier["traceparent"].encode() if carrier else None

    def ended(self, history: History) -> None:
        span = self._open.pop(history, None)
        if span is None or not span.is_recording() or history.ended_at is None:
            return
        usage, model = history.prompt_usage(), history.demand.model if history.demand else None
        attributes = {
            "http.route": history.route,
            "http.response.status_code": history.status,
            "gen_ai.request.model": model and model[:MAX_MODEL_LENGTH],
            "gen_ai.usage.input_tokens": usage.prompt_tokens if usage else None,
            "gen_ai.usage.output_tokens": output_tokens(history),
            "pd_router.request_id": history.id,
            "pd_router.outcome": history.outcome,
        }
        span.set_attributes({name: value for name, value in attributes.items() if value is not None})
        if history.outcome in ("rejected", "failed", "cut"):
            span.set_status(StatusCode.ERROR, history.error_code or history.outcome)
        placed_at = history.attempts[0].placement.offer.now if history.attempts else history.ended_at
        queue = self._tracer.start_span("queue", set_span_in_context(span), start_time=_nanos(history.arrived_at))
        queue.end(_nanos(placed_at))
        for attempt in history.attempts:
            placement = attempt.placement
            if placement.prefill is not None:
                self._leg(span, attempt, placement.prefill, placement.plan.reason)
            self._leg(span, attempt, placement.decode, decode_reason(placement))
        span.end(_nanos(history.ended_at))

    def close(self) -> None:
        """Blocks until the last spans are sent, or have timed out."""
        self._provider.shutdown()

    def _leg(self, parent: Span, attempt: AttemptHistory, leg: Assignment, reason: str) -> None:
        booking = leg.booking
        cause = attempt.failure[2] if attempt.failure and attempt.failure[0] is leg.engine else None
        if booking.sent_at is None and cause is None:
            return
        attributes = {
            "pd_router.engine": leg.engine.name,
            "pd_router.engine_request_id": booking.id,
            "pd_router.reason": str(reason),
            "pd_router.state_source": leg.seen.load.source if leg.seen else "ledger",
        }
        start = _nanos(booking.sent_at or booking.booked_at)
        span = self._tracer.start_span(
            booking.leg, set_span_in_context(parent), SpanKind.CLIENT, attributes, None, start
        )
        if booking.leg != "prefill" and attempt.first_token_at is not None:
            span.add_event("first token", timestamp=_nanos(attempt.first_token_at))
        if cause is not None:
            span.set_status(StatusCode.ERROR, cause)
        span.end(_nanos(booking.ended_at) if booking.ended_at else None)


def _nanos(monotonic_s: float) -> int:
    return int(unix_s(monotonic_s) * 1e9)


def _traces_url(endpoint: str) -> str:
    url = (endpoint if "://" in endpoint else f"http://{endpoint}").strip().rstrip("/")
    try:
        parts = urlsplit(url)
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable:
        raise UsageError("--otlp-endpoint: expected a collector's OTLP/HTTP address, such as http://collector:4318")
    return url if url.endswith("/v1/traces") else f"{url}/v1/traces"
