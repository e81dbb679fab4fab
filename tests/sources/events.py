"""KV events as engines send them, and a publisher with a replay buffer."""

import asyncio
from collections import deque

import msgspec
import zmq
import zmq.asyncio

BLOCK = 4


def hashes_of(tokens):
    return [hash(tuple(tokens[:end])) for end in range(BLOCK, len(tokens) + 1, BLOCK)]


def stored(tokens, start=0, **fields):
    """The whole blocks of a prompt, from block `start`."""
    hashes = hashes_of(tokens)
    return {
        "type": "BlockStored",
        "block_hashes": hashes[start:],
        "parent_block_hash": hashes[start - 1] if start else None,
        "token_ids": list(tokens[start * BLOCK : len(hashes) * BLOCK]),
        "block_size": BLOCK,
        "lora_id": None,
        "medium": "GPU",
        **fields,
    }


def removed(tokens, start=0, **fields):
    return {"type": "BlockRemoved", "block_hashes": hashes_of(tokens)[start:], "medium": "GPU", **fields}


def batch(*events):
    return msgspec.msgpack.encode([1.0, events, 0])


class Publisher:
    """On loopback. `replay_topic=False` frames replies as vLLM 0.18 does."""

    def __init__(self, *, kept=100, replay_topic=True):
        self.port = self.replay_port = "*"
        self._kept, self._replay_topic = kept, replay_topic

    async def __aenter__(self):
        self._context = zmq.asyncio.Context()
        self._live, self._replay = self._context.socket(zmq.XPUB), self._context.socket(zmq.ROUTER)
        self.port, self.replay_port = _bind(self._live, self.port), _bind(self._replay, self.replay_port)
        self.sequence, self._buffer = 0, deque(maxlen=self._kept)
        self._task = asyncio.create_task(self._serve_replays())
        return self

    async def __aexit__(self, *_):
        self._task.cancel()
        self._context.destroy(linger=0)

    async def restart(self):
        await self.__aexit__()
        await self.__aenter__()

    async def subscribed(self):
        assert (await asyncio.wait_for(self._live.recv(), 30))[0] == 1

    async def send(self, *events, lost=False):
        frames = [b"kv", self.sequence.to_bytes(8, "big"), batch(*events)]
        self._buffer.append(frames)
        self.sequence += 1
        if not lost:
            await self.send_frames(frames)

    async def send_frames(self, frames):
        await self._live.send_multipart(frames)

    def config(self, *, replay=True):
        replay_endpoint = f"tcp://*:{self.replay_port}" if replay else None
        return {"endpoint": f"tcp://*:{self.port}", "replay_endpoint": replay_endpoint, "topic": "kv"}

    async def _serve_replays(self):
        while True:
            client, _, start = await self._replay.recv_multipart()
            for frames in [*(each for each in self._buffer if each[1] >= start), [b"", b"\xff" * 8, b""]]:
                await self._replay.send_multipart([client, b"", *frames[0 if self._replay_topic else 1 :]])


def _bind(socket, port):
    socket.bind(f"tcp://127.0.0.1:{port}")
    return int(socket.last_endpoint.rpartition(b":")[2])
