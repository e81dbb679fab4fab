"""Caches below GPU memory: host memory, disk, or a store that all engines share."""

from collections import OrderedDict
from dataclasses import dataclass

from engine_state.record import Tier


@dataclass(frozen=True, slots=True)
class TierConfig:
    name: str  # "host", "disk" or "shared"
    capacity_bytes: int
    bytes_per_s: float = 54e9  # as measured for host memory
    latency_s: float = 0.001
    size_ratio: float = 1.0  # of a stored page to the same page on the GPU


class TierStore:
    """Written through as blocks are computed; the least recently used go first. Engines may share one."""

    def __init__(self, config: TierConfig, block_size: int, kv_bytes_per_token: int) -> None:
        self.config = config
        self._bytes_per_token = kv_bytes_per_token * config.size_ratio
        self._block_bytes = block_size * self._bytes_per_token
        self._capacity_blocks = int(config.capacity_bytes / self._block_bytes)
        self.blocks: OrderedDict[int, bool] = OrderedDict()  # whether a request can resume at the block's end

    def put(self, block: int, resumable: bool) -> None:
        self.blocks[block] = self.blocks.pop(block, False) or resumable
        if len(self.blocks) > self._capacity_blocks:
            self.blocks.popitem(last=False)

    def reload_s(self, blocks: int) -> float:
        return self.config.latency_s + blocks * self._block_bytes / self.config.bytes_per_s

    def describe(self) -> Tier:
        used_bytes = int(len(self.blocks) * self._block_bytes)
        return Tier(self.config.name, self.config.capacity_bytes, used_bytes, self._bytes_per_token)
