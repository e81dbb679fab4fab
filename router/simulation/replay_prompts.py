"""Prompts that have a workload's lengths and share what it shares, cut from one long row of random tokens."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from random import Random

from router.simulation.workloads import Turn

# With the space before it, each is four characters, and one token for common tokenizers.
_WORDS = (
    " the and for are but not you all any can had her was one our out day get has him his how man new now old see two"
    " way who boy did its let put say she too use act add age air arm art bad bag bed big box bus car cat cup cut dog"
    " end eye far few fit fly fun gas hit hot ice job key law leg lot low map mix net oil own pay red row run sea set"
)
_CHARS = 4
_POOL_TOKENS = 1 << 16
_NAME_TOKENS = 8
_TOKEN_IDS = range(1000, 20_000)  # clear of special tokens, and inside a 32,000-token vocabulary


class Prompts:
    """A segment opens with tokens drawn from its id, which set it apart. Two salts share no text."""

    def __init__(self, salt: int) -> None:
        random = Random(0)
        self._salt = salt
        self._text_pool = "".join(random.choices([" " + word for word in _WORDS.split()], k=_POOL_TOKENS))
        self._id_pool = random.choices(_TOKEN_IDS, k=_POOL_TOKENS)

    def text(self, turn: Turn) -> str:
        return "".join(self._text_pool[start * _CHARS : end * _CHARS] for start, end in self._cuts(turn))

    def token_ids(self, turn: Turn) -> list[int]:
        ids: list[int] = []
        for start, end in self._cuts(turn):
            ids += self._id_pool[start:end]
        return ids

    def messages(self, turn: Turn, earlier: Sequence[Turn]) -> list[dict[str, str]]:
        """The first segment is the system prompt, and each earlier turn that this one extends is followed by an answer.

        That answer has the recorded length but is not the engine's own text, so generated KV is never reused.
        """
        extended = {each.prompt_tokens: each for each in (*earlier, turn) if _extends(turn, each)}
        ancestors = [extended[tokens] for tokens in sorted(extended)]
        ends = [("system", turn.segments[0][1])] if len(ancestors[0].segments) > 1 else []
        for before, after in pairwise(ancestors):
            answer_end = min(before.prompt_tokens + before.output_tokens, after.prompt_tokens - 1)
            ends += [("user", before.prompt_tokens), ("assistant", answer_end)]
        text = self.text(turn)
        spans = pairwise([("", 0), *ends, ("user", turn.prompt_tokens)])
        return [{"role": role, "content": text[start * _CHARS : end * _CHARS]} for (_, start), (role, end) in spans]

    def _cuts(self, turn: Turn) -> Iterator[tuple[int, int]]:
        """Ranges of the pool, which put together are the prompt."""
        for segment_id, tokens in turn.spans():
            start = 0
            for index in range(min(tokens, _NAME_TOKENS)):
                start = hash((self._salt, segment_id, start, index)) % _POOL_TOKENS
                yield start, start + 1
            left = tokens - _NAME_TOKENS
            while left > 0:
                end = min(start + left, _POOL_TOKENS)
                yield start, end
                start, left = 0, left - (end - start)


def _extends(turn: Turn, earlier: Turn) -> bool:
    return turn.segments[: len(earlier.segments)] == earlier.segments
