"""Retries and fallbacks never multiply the load on a fleet that is already failing."""

import pytest

from router.handoff.failure import LegError, Retries, RetryBudget
from router.placement.placer import NoEngineError
from tests.support.placing import Table, prompt


def retried(budget, cause, requests, now):
    failure, count = LegError(Table("r1")["r1"], "prefill", cause, ""), 0
    for _ in range(requests):
        budget.earn()
        count += Retries(3).allow(failure, budget, now, handed_over=False)
    return count


def test_a_storm_of_errors_is_retried_for_a_fifth_of_requests_and_the_budget_refills():
    budget = RetryBudget()
    assert 200 <= retried(budget, "error", 1000, now=0) <= 240
    assert retried(budget, "refused", 100, now=0) == 100
    assert retried(budget, "busy", 30, now=10) == 30


def test_a_decode_engine_takes_on_long_prefills_one_at_a_time_and_a_large_one_never_for_want_of_a_prefill_engine():
    table = Table("p1 d1")
    assert table.place(prompt(("a", 8000)), fallback=True).fallback
    assert table.place(prompt(("b", 8000)), fallback=True) is None
    table["p1"].health.refused("gone")
    with pytest.raises(NoEngineError, match="too long"):
        table.place(prompt(("c", 20_000)))
