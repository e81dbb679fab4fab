"""One completion or chat request: its sequences in the engine, and its reply."""

import secrets
from dataclasses import dataclass
from functools import partial

from router.simulation.model import Engine, Request
from router.simulation.server import bodies, text, wire
from router.simulation.server.bodies import Body
from router.simulation.server.connector import Connector
from router.simulation.server.http import Exchange
from router.simulation.server.refusal import internal_error
from router.simulation.server.text import TOKEN_BYTES


@dataclass(slots=True)
class Choice:
    request: Request
    prompt: bytes
    sample: int
    right_answer: bytes
    finish_reason: str
    output: bytes = b""


class Generation:
    """Raises Refusal on construction if vLLM's handler would refuse the body."""

    def __init__(self, engine: Engine, connector: Connector, exchange: Exchange, body: Body, adapter: str) -> None:
        self._engine = engine
        self._connector = connector
        self._exchange = exchange
        self._body = body
        self._adapter = adapter
        self._root_hash = text.digest((body.cache_salt or "").encode(), adapter)
        name = exchange.headers.get("x-request-id") or body.request_id or secrets.token_hex(8)
        self._reply = wire.Reply(
            body.chat, f"{'chatcmpl' if body.chat else 'cmpl'}-{name}", adapter or engine.config.model
        )
        self._kv_transfer_params: wire.Json | None = None
        self.choices: list[Choice] = []
        for index, prompt in enumerate(bodies.prompts(body)):
            self._add_prompt(index, prompt)
        self._unfinished = len(self.choices)

    def start(self) -> None:
        for choice in self.choices:
            self._connector.prepare(self._body, choice.request)
        self._exchange.on_hang_up = self._abort
        for choice in self.choices:
            self._engine.submit(choice.request)
        if self._body.stream:
            self._exchange.start_stream()

    def _add_prompt(self, index: int, prompt: bytes) -> None:
        body, config = self._body, self._engine.config
        prompt_tokens = len(prompt) // TOKEN_BYTES
        bodies.check_limits(body, prompt_tokens, config.context_tokens)
        content = text.digest(prompt, self._adapter)
        hashes = text.block_hashes(prompt, config.block_size, self._root_hash)
        parent_id = f"{self._reply.id}{'' if body.chat else f'-{index}'}-{secrets.token_hex(4)}"
        for sample in range(samples := body.n or 1):
            answer, length, reason = bodies.planned_answer(body, content, sample, config.context_tokens - prompt_tokens)
            request_id = f"{sample}_{parent_id}" if samples > 1 else parent_id
            on_tokens = partial(self._on_tokens, len(self.choices))
            request = Request(request_id, prompt_tokens, length, hashes, on_tokens, content=content)
            self.choices.append(Choice(request, prompt, sample, answer, reason))

    def _abort(self) -> None:
        self._unfinished = 0
        for choice in self.choices:
            self._engine.abort(choice.request)

    def _on_tokens(self, index: int, request: Request, count: int) -> None:
        if not self._unfinished:
            return
        if request.failed:
            self._fail()
            return
        choice, end = self.choices[index], request.generated_tokens
        answer = choice.right_answer
        if request.corrupt:
            answer = text.answer(request.content, choice.sample, end, corrupt=True)
        tokens = answer[(end - count) * TOKEN_BYTES : end * TOKEN_BYTES]
        choice.output += tokens
        if request.finished:
            self._hash_answer(choice)
            self._kv_transfer_params = self._kv_transfer_params or self._connector.reply_params(request)
            self._unfinished -= 1
        if self._body.stream:
            self._stream(index, tokens, first=end == count)
        elif not self._unfinished:
            self._respond()

    def _hash_answer(self, choice: Choice) -> None:
        hashes, block_size = choice.request.block_hashes, self._engine.config.block_size
        rest = choice.prompt[len(hashes) * block_size * TOKEN_BYTES :] + choice.output
        parent = hashes[-1] if hashes else self._root_hash
        choice.request.block_hashes = [*hashes, *text.block_hashes(rest, block_size, parent)]

    def _stream(self, index: int, tokens: bytes, first: bool) -> None:
        choice, exchange, options = self.choices[index], self._exchange, self._body.stream_options
        finished = choice.request.finished
        if first and self._body.chat:
            exchange.write(self._reply.role_event(index))
        more: wire.Json = {"kv_transfer_params": self._kv_transfer_params if finished else None}
        if options and options.include_usage and options.continuous_usage_stats:
            more["usage"] = self._usage()
        exchange.write(self._reply.text_event(index, tokens.decode(), choice.finish_reason if finished else None, more))
        if not self._unfinished:
            if options and options.include_usage:
                exchange.write(self._reply.usage_event(self._usage()))
            exchange.write(wire.DONE)
            exchange.end_stream()

    def _respond(self) -> None:
        shapes = []
        more: wire.Json = {}
        for index, choice in enumerate(self.choices):
            shapes.append(shape := self._reply.choice(index, choice.output.decode(), choice.finish_reason))
            if self._body.return_token_ids:
                shape["token_ids"] = text.to_ids(text.encode(choice.output.decode()))
                (more if self._body.chat else shape)["prompt_token_ids"] = text.to_ids(choice.prompt)
        self._exchange.respond(200, self._reply.whole(shapes, self._usage(), self._kv_transfer_params, **more))

    def _usage(self) -> wire.Json:
        firsts = [choice.request for choice in self.choices if choice.sample == 0]
        return wire.usage(
            sum(request.prompt_tokens for request in firsts),
            sum(choice.request.generated_tokens for choice in self.choices),
            self._connector.cached_tokens(self._body, firsts[0]),
        )

    def _fail(self) -> None:
        self._abort()
        error = internal_error()
        if self._body.stream:
            self._exchange.write(wire.event(error.body))
            self._exchange.write(wire.DONE)
            self._exchange.end_stream()
        else:
            self._exchange.respond(error.status, error.body)
