"""A model of one vLLM engine. It does no I/O, and runs on any clock with `now()` and `call_at()`.

    clock = VirtualClock()
    config = EngineConfig(H20_QWEN3_30B, block_size=512)  # coarse blocks simulate faster
    prefill, decode = Engine(clock, config, "p0"), Engine(clock, config, "d0")

    def hand_over(done: Request, tokens: int) -> None:
        decode.submit(Request("r1-d", 9000, 200, hashes, on_tokens, source=prefill.leases.source(done.id)))

    prefill.submit(Request("r1-p", 9000, 1, hashes, hand_over, keep_kv=True))
    clock.run()

`hashes` has one integer for each full block, which stands for everything up to that block's end. `on_tokens(request,
count)` hears of the first token alone, then of whole runs of steps; `request.finished` marks its last call, and
`request.failed` a failed transfer. `engine.state()` is the record that the plugin would publish now, `engine.counters`
has totals, and `engine.abort(request)` is a hang-up.
"""

from router.simulation.model.clock import Clock, VirtualClock
from router.simulation.model.config import EngineConfig
from router.simulation.model.counters import Counters
from router.simulation.model.engine import Engine
from router.simulation.model.hardware import H20_QWEN3_30B, H100_LLAMA2_70B, PROFILES, Hardware
from router.simulation.model.request import KvSource, ReadResult, Request
from router.simulation.model.tiers import TierConfig, TierStore

__all__ = [
    "H20_QWEN3_30B",
    "H100_LLAMA2_70B",
    "PROFILES",
    "Clock",
    "Counters",
    "Engine",
    "EngineConfig",
    "Hardware",
    "KvSource",
    "ReadResult",
    "Request",
    "TierConfig",
    "TierStore",
    "VirtualClock",
]
