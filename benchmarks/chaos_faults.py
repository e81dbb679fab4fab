"""The chaos run's schedule: the same seed gives every router the same faults at the same times."""

from collections.abc import Sequence
from dataclasses import dataclass
from random import Random

REDIS, ROUTER = "redis", "router"
LEASE_S = 4.0
RECOVERY_S = 4.0  # after a fault, for its process to start and for a router to notice
CALM_END_S = 8.0


@dataclass(frozen=True, slots=True)
class Fault:
    target: str
    kind: str  # "kill" and then restart, or "freeze" and then thaw
    starts_s: float
    ends_s: float

    def recovered_by(self, now_s: float) -> bool:
        return self.ends_s + RECOVERY_S <= now_s

    def __str__(self) -> str:
        return f"{self.kind} {self.target} from {self.starts_s:.1f} to {self.ends_s:.1f} s"


def schedule(
    pools: Sequence[Sequence[str]], duration_s: float, seed: int, *, freeze_router: bool = False
) -> list[Fault]:
    """Faults overlap, but each pool always has an engine that is well and has recovered, so a path always has room."""
    draw = Random(seed)
    faults: list[Fault] = []
    now_s = 1.0
    while True:
        kind = draw.choice(["kill", "freeze"])
        ends_s = now_s + (draw.uniform(0, 3) if kind == "kill" else draw.uniform(0.25, 1.75) * LEASE_S)
        if ends_s > duration_s - CALM_END_S:
            return faults
        unwell = {fault.target for fault in faults if not fault.recovered_by(now_s)}
        spare = [well for pool in pools if len(well := [name for name in pool if name not in unwell]) > 1]
        targets = [name for well in spare for name in well] + ([] if REDIS in unwell else [REDIS])
        if freeze_router and kind == "freeze" and ROUTER not in unwell:
            targets += [ROUTER] * 3
        if targets:
            faults.append(Fault(draw.choice(targets), kind, now_s, ends_s))
        now_s += draw.uniform(0.5, 4)
