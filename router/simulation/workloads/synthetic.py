"""Built-in workloads. Each draws one conversation, with log-normal lengths and pauses."""

import math
from collections.abc import Callable
from random import Random

from router.simulation.workloads.traffic import OutsideRequest, Turn, chain


def chat(random: Random) -> tuple[Turn, ...]:
    """Short conversations with people, under one of eight system prompts of unequal popularity."""
    system = random.choices(range(8), weights=[1 / rank for rank in range(1, 9)])[0]
    return _dialogue(random, (system, 512 + 256 * system), turns=4, first=150, later=80, output=250, think_s=15)


def agent(random: Random) -> tuple[Turn, ...]:
    """Tool loops: one large preamble for all, a context that grows with each result, short answers and pauses."""
    return _dialogue(random, (0, 12_288), turns=12, first=5000, later=800, output=200, think_s=5)


def documents(random: Random) -> tuple[Turn, ...]:
    """One question about one of 64 long documents, some of them popular."""
    document = random.choices(range(64), weights=[1 / rank for rank in range(1, 65)])[0]
    opening = (document, Random(document).randrange(8000, 48_000))
    return _dialogue(random, opening, turns=1, first=60, later=0, output=200, think_s=0)


def reasoning(random: Random) -> tuple[Turn, ...]:
    """Short questions with very long answers, which fill the decode engines' KV."""
    return _dialogue(random, (0, 128), turns=1, first=400, later=0, output=2500, think_s=0)


def unshared(random: Random) -> tuple[Turn, ...]:
    """Single requests with no prefix in common: only load matters."""
    return (Turn(chain([(random.getrandbits(60), _length(random, 2000))]), _length(random, 200)),)


def mixed(random: Random) -> tuple[Turn, ...]:
    """Chat, with agents and long documents in its way."""
    return random.choices([chat, agent, documents], weights=[16, 1, 3])[0](random)


# Each with its default arrivals a second.
SYNTHETIC: dict[str, tuple[Callable[[Random], tuple[Turn, ...]], float]] = {
    "chat": (chat, 4.0),
    "agent": (agent, 0.2),
    "documents": (documents, 1.0),
    "reasoning": (reasoning, 1.0),
    "unshared": (unshared, 8.0),
    "mixed": (mixed, 2.0),
}


def outside_prefills(random: Random, duration_s: float, every_s: float, tokens: int) -> tuple[OutsideRequest, ...]:
    """Cold prompts of `tokens` ± 25% for engines chosen at random, one at a random moment of each period."""
    requests = []
    for period in range(int(duration_s / every_s)):
        turn = Turn(chain([(random.getrandbits(60), math.ceil(tokens * random.uniform(0.75, 1.25)))]), 1)
        requests.append(OutsideRequest((period + random.random()) * every_s, random.getrandbits(30), turn))
    return tuple(requests)


def _dialogue(
    random: Random, opening: tuple[int, int], *, turns: int, first: int, later: int, output: int, think_s: float
) -> tuple[Turn, ...]:
    """The arguments are medians. Each prompt is the one before it, its answer and a new message."""
    parts = [opening, (random.getrandbits(60), opening[1] + _length(random, first))]
    dialogue = [Turn(chain(parts), _length(random, output))]
    for _ in range(_length(random, turns) - 1 if turns > 1 else 0):
        for tokens in (dialogue[-1].output_tokens, _length(random, later)):
            parts.append((random.getrandbits(60), parts[-1][1] + tokens))
        dialogue.append(Turn(chain(parts), _length(random, output), think_s * random.lognormvariate(0, 0.8)))
    return tuple(dialogue)


def _length(random: Random, median: int) -> int:
    return math.ceil(median * min(8.0, random.lognormvariate(0, 0.8)))
