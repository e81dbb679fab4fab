"""Reads a request's body, within limits on its size, its time, and the bytes that all requests hold together."""

import asyncio
from collections.abc import Mapping

from starlette.types import Receive

from router.errors import RequestError

_HELD_BYTES = 1 << 30


class HungUpError(Exception):
    pass


class Uploads:
    def __init__(self, max_bytes: int, timeout_s: float) -> None:
        self.max_bytes = max_bytes
        self.timeout_s = timeout_s
        self.held_bytes = 0

    async def read(self, receive: Receive, headers: Mapping[bytes, bytes]) -> bytes:
        """The body, which must be given to `drop`. Raises RequestError and HungUpError."""
        if headers.get(b"content-encoding", b"identity").lower() != b"identity":
            raise RequestError(415, "unsupported_encoding", "the body must not be compressed")
        length = headers.get(b"content-length", b"0")
        self._check(int(length) if length.isdigit() else 0, 0)
        task, late = asyncio.current_task(), False
        assert task is not None

        def give_up() -> None:
            nonlocal late
            late = task.cancel()

        timer = asyncio.get_running_loop().call_later(self.timeout_s, give_up)
        try:
            return await self._read_all(receive)
        except asyncio.CancelledError:
            if not late:
                raise
            raise RequestError(408, "upload_timeout", f"the body took over {self.timeout_s:g} s to arrive") from None
        finally:
            timer.cancel()

    def drop(self, body: bytes) -> None:
        self.held_bytes -= len(body)

    async def _read_all(self, receive: Receive) -> bytes:
        parts: list[bytes] = []
        size = 0
        try:
            while (message := await receive())["type"] == "http.request":
                part = message.get("body", b"")
                self._check(size + len(part), size)
                parts.append(part)
                size += len(part)
                self.held_bytes += len(part)
                if not message.get("more_body"):
                    return b"".join(parts)
            raise HungUpError
        except BaseException:
            self.held_bytes -= size
            raise

    def _check(self, size: int, already_held: int) -> None:
        if size > self.max_bytes:
            message = f"the body is larger than {self.max_bytes} bytes, the router's --max-payload-size"
            raise RequestError(413, "body_too_large", message)
        if self.held_bytes - already_held + size > max(_HELD_BYTES, 2 * self.max_bytes):
            raise RequestError(503, "too_many_bytes", "the router is holding too many large requests")
