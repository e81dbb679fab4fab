"""Retries never multiply the load on a fleet that is already failing."""

from router.handoff.failure import LegError, Retries, RetryBudget
from tests.support.placing import Table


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
