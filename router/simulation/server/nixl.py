"""vLLM's NixlConnector in pull mode. Reads, renewals and releases travel over a side channel on loopback.

A message there is one line of JSON on a connection of its own, and so is the reply.
"""

import asyncio
import ipaddress
from collections import deque
from collections.abc import Callable, Coroutine
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any, Literal

import msgspec

from router.simulation.model import ReadResult, Request
from router.simulation.server.bodies import Body
from router.simulation.server.connector import Connector, Site
from router.simulation.server.refusal import internal_error

PEER_TIMEOUT_S = 5.0
Verb = Literal["read", "renew", "release"]


class HandOff(msgspec.Struct):
    remote_engine_id: str
    remote_request_id: str
    remote_host: str
    remote_port: int
    remote_block_ids: list[list[int]]
    tp_size: int


class Message(msgspec.Struct):
    verb: Verb
    engine_id: str
    request_id: str
    content: int


class NixlConnector(Connector):
    name = "NixlConnector"

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        self._tasks: set[asyncio.Task[None]] = set()
        self._contacted: set[str] = set()
        self._unsent_releases: deque[RemoteKv] = deque(maxlen=1024)

    async def start(self) -> int:
        self._server = await asyncio.start_server(self._serve, self.site.host, self.site.side_port)
        self._port = self._server.sockets[0].getsockname()[1]
        return int(self._port)

    async def stop(self) -> None:
        self._server.close()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def prepare(self, body: Body, request: Request, finish_reason: str) -> None:
        self._send_unsent_releases()
        request.keep_kv = bool((body.kv_transfer_params or {}).get("do_remote_decode"))
        request.source = self._source(body)

    def refused(self, body: Body) -> None:
        """An idle engine that has yet to shake hands with the holder tells it only at its next request."""
        if (source := self._source(body)) is None:
            return
        self._send_unsent_releases()
        if self.site.engine.idle and source.hand_off.remote_engine_id not in self._contacted:
            self._unsent_releases.append(source)
        else:
            self.site.engine.between_steps(source.release)

    def reply_params(self, request: Request) -> dict[str, Any] | None:
        if not request.keep_kv:
            return None
        return {
            "do_remote_prefill": True,
            "do_remote_decode": False,
            "remote_block_ids": [list(range(1, request.blocks + 1))],
            "remote_engine_id": self.site.engine_id,
            "remote_request_id": request.id,
            "remote_host": self.site.host,
            "remote_port": self._port,
            "tp_size": 1,
            "dcp_size": 1,
            "pp_size": 1,
            "remote_num_tokens": request.computed_tokens,
            "remote_blocks_expiry_time": None,
            "remote_registration_generation": 1,
            "transfer_mode": "pull",
            "remote_prefill_cached_tokens": request.cached_tokens,
        }

    def cached_tokens(self, body: Body, request: Request) -> int:
        params = body.kv_transfer_params or {}
        if not params.get("do_remote_prefill"):
            return super().cached_tokens(body, request)
        on_prefill = params.get("remote_prefill_cached_tokens")
        return on_prefill if isinstance(on_prefill, int) else request.prompt_tokens

    def spawn(self, work: Coroutine[None, None, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def send(
        self, verb: Verb, to: HandOff, content: int = 0, done: Callable[[ReadResult], None] | None = None
    ) -> None:
        message = Message(verb, to.remote_engine_id, to.remote_request_id, content)
        result = ReadResult.FAILED
        with suppress(OSError, ValueError, OverflowError, asyncio.TimeoutError):
            result = await asyncio.wait_for(_ask(to.remote_host, to.remote_port, message), PEER_TIMEOUT_S)
        if result is not ReadResult.FAILED:
            self._contacted.add(to.remote_engine_id)
        elif done:
            await asyncio.sleep(self.site.transfer_failure_s)
        if done:
            done(result)

    def _source(self, body: Body) -> "RemoteKv | None":
        params = body.kv_transfer_params or {}
        if not params.get("do_remote_prefill"):
            return None
        try:
            return RemoteKv(self, msgspec.convert(params, HandOff))
        except msgspec.ValidationError:
            raise internal_error() from None  # the real scheduler would assert, or wait for ever

    def _send_unsent_releases(self) -> None:
        while self._unsent_releases:
            self.site.engine.between_steps(self._unsent_releases.popleft().release)

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(OSError, ValueError, msgspec.DecodeError):
            message = msgspec.json.decode(await reader.readline(), type=Message)
            writer.write(self._answer(message).value.encode() + b"\n")

    def _answer(self, message: Message) -> ReadResult:
        leases = self.site.engine.leases
        if message.engine_id != self.site.engine_id or not self._server.is_serving():
            return ReadResult.FAILED
        if message.verb == "read":
            return leases.read(message.request_id, message.content)
        (leases.renew if message.verb == "renew" else leases.release)(message.request_id)
        return ReadResult.RIGHT


@dataclass(slots=True)
class RemoteKv:
    connector: NixlConnector
    hand_off: HandOff

    def read(self, content: int, done: Callable[[ReadResult], None]) -> None:
        self.connector.spawn(self.connector.send("read", self.hand_off, content, done))

    def renew(self) -> None:
        self.connector.spawn(self.connector.send("renew", self.hand_off))

    def release(self) -> None:
        self.connector.spawn(self.connector.send("release", self.hand_off))


async def _ask(host: str, port: int, message: Message) -> ReadResult:
    if not ipaddress.ip_address(host).is_loopback:  # a request must not make a simulated engine call other machines
        return ReadResult.FAILED
    reader, writer = await asyncio.open_connection(host, port)
    with closing(writer):
        writer.write(msgspec.json.encode(message) + b"\n")
        return ReadResult((await reader.readline()).decode().strip())
