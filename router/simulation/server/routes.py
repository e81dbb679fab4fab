"""vLLM's HTTP routes, for one start of one engine."""

import time
from collections.abc import Callable
from dataclasses import asdict
from functools import partial

import msgspec

from router.simulation.model import Engine
from router.simulation.server import bodies, metrics, text, wire
from router.simulation.server.connector import Connector
from router.simulation.server.generation import Generation
from router.simulation.server.http import Exchange
from router.simulation.server.options import ServerOptions
from router.simulation.server.refusal import Refusal

BUSY = "The engine is currently busy and cannot accept new requests. Please try again later or on a different instance."


class Routes:
    def __init__(self, engine: Engine, connector: Connector, options: ServerOptions, others: Callable[[], int]) -> None:
        self._engine = engine
        self._connector = connector
        self._options = options
        self._open_generations = others
        self._metrics = metrics.Metrics(engine)
        # A handler answers the exchange itself, or returns the JSON to answer with.
        self.table: dict[tuple[str, str], Callable[[Exchange], object]] = {
            ("POST", "/v1/chat/completions"): partial(self._generate, chat=True),
            ("POST", "/v1/completions"): partial(self._generate, chat=False),
            ("POST", "/v1/chat/completions/render"): lambda exchange: self._render(exchange, chat=True)[0],
            ("POST", "/v1/completions/render"): partial(self._render, chat=False),
            ("POST", "/tokenize"): self._tokenize,
            ("GET", "/v1/models"): self._models,
            ("GET", "/health"): lambda exchange: exchange.respond(200),
            ("GET", "/ping"): lambda exchange: exchange.respond(200),
            ("GET", "/version"): lambda _: {"version": wire.VERSION},
            ("GET", "/load"): lambda _: {"server_load": self._open_generations()},
            ("GET", "/metrics"): lambda exchange: exchange.respond(200, self._metrics.render(), metrics.CONTENT_TYPE),
            ("GET", "/simulation/counters"): self._counters,
        }

    def handle(self, exchange: Exchange) -> None:
        key, path = self._options.api_key, exchange.path.partition("?")[0]
        if key and exchange.headers.get("authorization") != f"Bearer {key}":
            exchange.respond(401, b'{"error":"Unauthorized"}')
        elif handler := self.table.get((exchange.method, path)):
            try:
                if (reply := handler(exchange)) is not None:
                    exchange.respond(200, msgspec.json.encode(reply))
            except Refusal as refusal:
                exchange.respond(refusal.status, refusal.body)
        elif any(path == known for _, known in self.table):
            exchange.respond(405, b'{"detail":"Method Not Allowed"}')
        else:
            exchange.respond(404, b'{"detail":"Not Found"}')

    def _generate(self, exchange: Exchange, chat: bool) -> None:
        body = self._read(exchange, chat)
        limit = self._options.max_queued_requests
        try:
            generation = Generation(self._engine, self._connector, exchange, body, self._adapter(body))
            if limit is not None and self._open_generations() + len(generation.choices) > limit:
                raise Refusal(503, BUSY, "Service Unavailable")
        except Refusal:
            self._connector.refused(body)
            raise
        generation.start()

    def _read(self, exchange: Exchange, chat: bool | None) -> bodies.Body:
        if exchange.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
            raise Refusal(400, "Unsupported Media Type: Only 'application/json' is allowed", "Bad Request")
        return bodies.parse(exchange.body, chat)

    def _adapter(self, body: bodies.Body) -> str:
        model = self._engine.config.model
        if body.model and body.model != model and body.model not in self._options.adapters:
            message = f"The model `{body.model}` does not exist. Valid aliases: {model}."
            raise Refusal(404, message, "NotFoundError", "model")
        return body.model if body.model in self._options.adapters else ""

    def _render(self, exchange: Exchange, chat: bool | None) -> list[wire.Json]:
        body = self._read(exchange, chat)
        model = self._adapter(body) or self._engine.config.model
        return [{"token_ids": text.to_ids(prompt), "model": model} for prompt in bodies.prompts(body)]

    def _tokenize(self, exchange: Exchange) -> wire.Json:
        ids = self._render(exchange, chat=None)[0]["token_ids"]
        return {
            "count": len(ids),
            "max_model_len": self._engine.config.context_tokens,
            "tokens": ids,
            "token_strs": None,
        }

    def _models(self, _: Exchange) -> wire.Json:
        config = self._engine.config
        card = {"object": "model", "created": int(time.time()), "owned_by": "vllm", "permission": []}
        base = {
            "id": config.model,
            **card,
            "root": config.model,
            "parent": None,
            "max_model_len": config.context_tokens,
        }
        adapters = [{"id": name, **card, "root": name, "parent": config.model} for name in self._options.adapters]
        return {"object": "list", "data": [base, *adapters]}

    def _counters(self, _: Exchange) -> wire.Json:
        """Not one of vLLM's routes: the truth, for checks on an engine in another process."""
        engine = self._engine
        return {
            **asdict(engine.counters),
            "pinned_blocks": engine.leases.pinned_blocks,
            "used_blocks": engine.config.blocks_total - engine.cache.free_blocks,
            "open_requests": self._open_generations(),
        }
