"""Runs the fuzzers' checks on their seeds, and on a few thousand seeded mutations of them."""

import random

import pytest

from tests.fuzz import event_scanner, request_reader


def mutated(seeds, dice):
    data, other = dice.choice(seeds), dice.choice(seeds)
    for _ in range(dice.randint(1, 3)):
        at, start = dice.randrange(len(data) + 1), dice.randrange(len(other))
        piece = dice.choice([b"", dice.randbytes(1), other[start : start + dice.randint(1, 30)]])
        data = data[:at] + piece + data[at + dice.choice([0, 0, 1, 5]) :]
    return data


@pytest.mark.parametrize("harness", [request_reader, event_scanner])
def test_seeds_and_their_mutations(harness):
    dice = random.Random(7)
    for data in [*harness.SEEDS, *[mutated(harness.SEEDS, dice) for _ in range(3000)]]:
        harness.check(data)
