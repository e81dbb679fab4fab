"""How often prefills have come to an engine of late, and how much of its time they took."""

from math import exp

_HORIZON_PREFILLS = 40
_MEMORY_SAMPLES = 100


class Pace:
    """Forgets over a multiple of the mean prefill time, so it behaves alike on fast hardware and slow."""

    def __init__(self) -> None:
        self._samples = 0
        self._horizon_s = 1.0
        self._arrivals = self._work_s = self._updated_at = 0.0

    def add(self, prefill_s: float, now: float) -> None:
        kept = self._kept(now)
        self._arrivals, self._work_s, self._updated_at = self._arrivals * kept + 1, self._work_s * kept + prefill_s, now
        self._samples += 1
        self._horizon_s += (_HORIZON_PREFILLS * max(prefill_s, 1e-6) - self._horizon_s) / min(
            self._samples, _MEMORY_SAMPLES
        )

    def at(self, now: float) -> tuple[float, float]:
        """Arrivals a second, and the fraction of time spent on them."""
        per_s = self._kept(now) / self._horizon_s
        return self._arrivals * per_s, self._work_s * per_s

    def _kept(self, now: float) -> float:
        return exp(min(self._updated_at - now, 0.0) / self._horizon_s)
