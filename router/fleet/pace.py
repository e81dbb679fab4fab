"""How much of an engine's time prefills have taken of late."""

from math import exp

_HORIZON_PREFILLS = 40
_MEMORY_SAMPLES = 100


class Pace:
    """Forgets over a multiple of the mean prefill time, so it behaves alike on fast hardware and slow."""

    def __init__(self) -> None:
        self._samples = 0
        self._horizon_s = 1.0
        self._work_s = self._updated_at = 0.0

    def add(self, prefill_s: float, now: float) -> None:
        self._work_s, self._updated_at = self.busy_frac(now) * self._horizon_s + prefill_s, now
        self._samples += 1
        share = 1 / min(self._samples, _MEMORY_SAMPLES)
        self._horizon_s += share * (_HORIZON_PREFILLS * max(prefill_s, 1e-6) - self._horizon_s)

    def busy_frac(self, now: float) -> float:
        if not self._samples:
            return 0.0
        return self._work_s * exp(min(self._updated_at - now, 0.0) / self._horizon_s) / self._horizon_s
