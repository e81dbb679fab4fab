"""The chaos run's clients: what they ask, when they hang up, and what they make of the answer."""

import asyncio
import enum
import itertools
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from random import Random

import aiohttp
import msgspec

from router.simulation.server import expected_text

PATIENCE_S = 30.0
_HANG_UP_SHARE = 1 / 3
_TOPICS = 50


class Verdict(enum.Enum):
    RIGHT = "right"
    HUNG_UP = "hung up"  # and what it had by then was right
    CUT = "cut, with an error"
    FAILED = "failed before the first token"
    HIDDEN_CUT = "cut, but looks complete"  # the body ended well and held no error, so a client library raises nothing
    WRONG = "wrong"


@dataclass(frozen=True, slots=True)
class Question:
    body: bytes
    chat: bool
    stream: bool
    answer: str
    hang_up_after_s: float | None = None
    hang_up_after_chars: int | None = None


@dataclass(frozen=True, slots=True)
class Result:
    verdict: Verdict
    detail: str = ""


class _Message(msgspec.Struct):
    content: str | None = None


class _Choice(msgspec.Struct):
    text: str | None = None
    delta: _Message | None = None
    message: _Message | None = None


class _Payload(msgspec.Struct):
    choices: list[_Choice] = []
    error: object = None


_decode = msgspec.json.Decoder(_Payload).decode


def questions(seed: int) -> Iterator[Question]:
    """Endless. A third carry on a recent conversation, so that wrong KV left in a cache comes to light."""
    draw = Random(seed)
    recent: deque[list[dict[str, str]]] = deque(maxlen=1000)
    for number in itertools.count():
        messages = [{"role": "system", "content": f"You know all about topic {draw.randrange(_TOPICS)}. " * 16}]
        if recent and draw.random() < 1 / 3:
            messages = draw.choice(recent)
        messages = [*messages, {"role": "user", "content": f"Question {number}. " * draw.randrange(5, 40)}]
        chat, stream = draw.random() < 0.8, draw.random() < 0.75
        prompt = {"messages": messages} if chat else {"prompt": "\n".join(each["content"] for each in messages)}
        body = msgspec.json.encode({"model": "sim", **prompt, "max_tokens": draw.randrange(24, 72), "stream": stream})
        answer = expected_text(body)
        if len(messages) < 8:
            recent.append([*messages, {"role": "assistant", "content": answer}])
        if draw.random() >= _HANG_UP_SHARE:
            yield Question(body, chat, stream, answer)
        elif stream and draw.random() < 0.5:
            yield Question(body, chat, stream, answer, hang_up_after_chars=draw.randrange(1, len(answer) // 2))
        else:
            yield Question(body, chat, stream, answer, hang_up_after_s=draw.uniform(0.001, 0.06))


def open_session() -> aiohttp.ClientSession:
    """It drops idle connections before any router would, so that no failure is the client's own."""
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=2)
    headers = {"content-type": "application/json"}
    return aiohttp.ClientSession(connector=connector, headers=headers, timeout=aiohttp.ClientTimeout())


async def ask(http: aiohttp.ClientSession, url: str, question: Question) -> Result:
    reader = _Reader(question)
    try:
        error = await asyncio.wait_for(reader.read(http, url), question.hang_up_after_s or PATIENCE_S)
    except asyncio.TimeoutError:
        reader.hung_up = question.hang_up_after_s is not None
        error = f"not finished in {PATIENCE_S:g} s"
    except (aiohttp.ClientError, msgspec.DecodeError) as broken:
        error = type(broken).__name__
    if not question.answer.startswith(reader.text):
        return Result(Verdict.WRONG)
    if reader.hung_up:
        return Result(Verdict.HUNG_UP)
    if error:
        return Result(Verdict.CUT if reader.text else Verdict.FAILED, error)
    return Result(Verdict.RIGHT if reader.text == question.answer else Verdict.HIDDEN_CUT)


class _Reader:
    """Its methods return the error that a client would see, or ""."""

    def __init__(self, question: Question) -> None:
        self.text = ""
        self.hung_up = False
        self._question = question

    async def read(self, http: aiohttp.ClientSession, url: str) -> str:
        path = "/v1/chat/completions" if self._question.chat else "/v1/completions"
        async with http.post(url + path, data=self._question.body) as reply:
            if reply.status != 200:
                return f"{reply.status} {(await reply.read())[:160].decode(errors='replace')}"
            return await self._read_stream(reply) if self._question.stream else self._take(await reply.read())

    async def _read_stream(self, reply: aiohttp.ClientResponse) -> str:
        rest, enough = b"", self._question.hang_up_after_chars
        async for data in reply.content.iter_any():
            *events, rest = (rest + data).split(b"\n\n")
            for event in events:
                if event.startswith(b"data: ") and event != b"data: [DONE]" and (error := self._take(event[6:])):
                    return error
            if enough is not None and len(self.text) >= enough:
                self.hung_up = True
                reply.close()
                break
        return ""

    def _take(self, data: bytes) -> str:
        payload = _decode(data)
        for choice in payload.choices:
            self.text += choice.text or (choice.delta or choice.message or _Message()).content or ""
        return "" if payload.error is None else f"200, then {str(payload.error)[:160]}"
