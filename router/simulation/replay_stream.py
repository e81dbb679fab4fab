"""Read a streamed OpenAI answer for what a measurement needs of it."""

from dataclasses import dataclass

import msgspec

MAX_LINE_BYTES = 8 << 20


class _Delta(msgspec.Struct):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[msgspec.Raw] | None = None


class _Choice(msgspec.Struct):
    text: str | None = None
    delta: _Delta | None = None
    finish_reason: str | None = None

    @property
    def has_output(self) -> bool:
        delta = self.delta or _Delta()
        return bool(self.text or delta.content or delta.reasoning or delta.reasoning_content or delta.tool_calls)


class _Details(msgspec.Struct):
    cached_tokens: int | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _Details | None = None


class _Event(msgspec.Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: object = None


_EVENT = msgspec.json.Decoder(_Event)


class BrokenAnswer(Exception):
    """The server refused the request, or its stream went wrong."""


@dataclass
class Answer:
    """Feed it the body as it arrives. The counts are the server's, and None where it gave none."""

    first_token_at: float | None = None
    last_token_at: float = 0.0
    finished: bool = False
    events: int = 0
    prompt_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int | None = None
    _partial_line: bytes = b""

    def feed(self, data: bytes, now: float) -> None:
        *lines, self._partial_line = (self._partial_line + data).split(b"\n")
        if len(self._partial_line) > MAX_LINE_BYTES:
            raise BrokenAnswer(f"an event of over {MAX_LINE_BYTES >> 20} MiB")
        for line in lines:
            if line.startswith(b"data:") and line[5:].strip() not in (b"[DONE]", b""):
                try:
                    self._take(_EVENT.decode(line[5:]), now)
                except (msgspec.DecodeError, UnicodeDecodeError) as error:
                    raise BrokenAnswer(f"unreadable event: {error}") from None

    def _take(self, event: _Event, now: float) -> None:
        if event.error:
            raise BrokenAnswer(f"error in the stream: {event.error}")
        for choice in event.choices or ():
            if choice.finish_reason in ("abort", "error"):
                raise BrokenAnswer(f"finish_reason is {choice.finish_reason}")
            if choice.has_output or choice.finish_reason:
                self.first_token_at = now if self.first_token_at is None else self.first_token_at
                self.last_token_at = now
                self.events += choice.has_output
                self.finished |= bool(choice.finish_reason)
        if usage := event.usage:
            self.prompt_tokens, self.output_tokens = usage.prompt_tokens, usage.completion_tokens
            self.cached_tokens = (usage.prompt_tokens_details or _Details()).cached_tokens
