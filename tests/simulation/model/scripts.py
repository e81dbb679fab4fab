"""Scripted requests, played step by step on the engine model and on vLLM's own Scheduler alike."""

import random
from dataclasses import dataclass
from pathlib import Path

RECORDING = Path(__file__).with_name("vllm_steps.txt")
BLOCK = 16
ANSWER_TOKEN = 7
HANDOFF_STEPS = 3  # until a transfer ends, or a prefill's blocks are read


@dataclass(frozen=True)
class Arrival:
    step: int
    id: str
    tokens: int
    max_tokens: int
    leg: str = "local"  # or "prefill" or "decode"
    shared: int = 0  # its first tokens that are common to all prompts
    abort_step: int | None = None

    @property
    def prompt(self):
        return [1] * self.shared + [ord(self.id)] * (self.tokens - self.shared)


@dataclass(frozen=True)
class Script:
    arrivals: list[Arrival]
    blocks: int = 1000
    step_tokens: int = 256
    max_running: int = 16


@dataclass
class Step:
    chunks: list[tuple[str, int]]
    receiving: list[str]
    pinned: list[str]
    waiting: int
    free_blocks: int

    def __str__(self):
        chunks = " ".join(f"{name}:{tokens}" for name, tokens in self.chunks)
        return f"[{chunks}] receiving={''.join(sorted(self.receiving))} waiting={self.waiting} free={self.free_blocks}"


def random_script(seed):
    """Every kind of leg, hang-ups and a shared prefix, in a pool that is too small for them."""
    draw = random.Random(seed)
    arrivals = [Arrival(0, "A", 100, 1, shared=96)]
    for name in "abcdefghijklmnop":
        step, leg = arrivals[-1].step + draw.randrange(1, 4), draw.choice(["local", "local", "prefill", "decode"])
        tokens, max_tokens = draw.randrange(100, 500), 1 if leg == "prefill" else draw.randrange(2, 30)
        abort_step = step + draw.randrange(1, 12) if draw.random() < 0.2 else None
        arrivals.append(Arrival(step, name, tokens, max_tokens, leg, draw.choice([0, 0, 96]), abort_step))
    return Script(arrivals, blocks=draw.randrange(50, 90), max_running=draw.randrange(3, 8))


SCRIPTS = {
    "chunks-beside-streams": Script([Arrival(0, "a", 20, 9), Arrival(1, "b", 900, 3), Arrival(2, "c", 300, 2)]),
    "run-slots": Script([Arrival(0, name, 30, 2 + index) for index, name in enumerate("abcde")], max_running=2),
    "prefix-cache": Script(
        [Arrival(0, "a", 600, 2, shared=600), Arrival(1, "b", 640, 2, shared=500), Arrival(6, "c", 592, 2, shared=592)]
    ),
    "eviction-from-the-end": Script(
        [Arrival(0, "a", 400, 1, shared=400), Arrival(3, "b", 300, 1), Arrival(6, "c", 400, 1, shared=400)], blocks=32
    ),
    "nobody-passes-one-that-does-not-fit": Script(
        [Arrival(0, "a", 300, 5), Arrival(1, "b", 400, 2), Arrival(1, "c", 20, 2)], blocks=40
    ),
    "preemption": Script([Arrival(0, name, 90, 20) for name in "abc"], blocks=19),
    "transfer-waits-for-the-last-chunk": Script([Arrival(0, "a", 1200, 2), Arrival(1, "b", 200, 3, "decode")]),
    "pinned-blocks-hold-others-back": Script([Arrival(0, "a", 400, 1, "prefill"), Arrival(1, "b", 400, 2)], blocks=40),
    "transfers-at-once-keep-copies": Script([Arrival(0, name, 200, 3, "decode", shared=160) for name in "ab"]),
    "hang-ups": Script(
        [
            Arrival(0, "a", 200, 9, "decode", abort_step=1),
            Arrival(0, "b", 900, 9, abort_step=2),
            Arrival(1, "c", 50, 9, abort_step=2),
            Arrival(1, "d", 50, 9, abort_step=6),
        ]
    ),
    **{f"random-{seed}": random_script(seed) for seed in (0, 1, 18, 22, 90, 93)},
}


def play(script, engine):
    """One line for each step. `engine` has add, abort, deliver, release and step."""
    lines, due = [], {}
    for number in range(10_000):
        for arrival in script.arrivals:
            if arrival.step == number:
                engine.add(arrival)
            elif arrival.abort_step == number:
                engine.abort(arrival.id)
        for action, name in [handoff for handoff, step in due.items() if step == number]:
            action(name)
        step = engine.step()
        for action, names in ((engine.deliver, step.receiving), (engine.release, step.pinned)):
            for name in sorted(names):
                due.setdefault((action, name), number + HANDOFF_STEPS)
        lines.append(str(step))
        if number >= script.arrivals[-1].step and step.free_blocks == script.blocks and not step.waiting:
            return lines
    raise AssertionError(f"the script never ends: {lines[-1]}")
