"""How fast an engine is thought to be."""

from dataclasses import dataclass


@dataclass(slots=True)
class Speed:
    """Starting values, which traffic corrects."""

    base_s: float = 0.03
    tokens_per_s: float = 15_000.0
    attention_tokens: float = 16_000.0  # the context at which attention costs as much as the rest

    def prefill_s(self, prompt_tokens: int, uncached_tokens: int) -> float:
        context = max(prompt_tokens - uncached_tokens / 2, 0.0)
        return self.base_s + uncached_tokens * (1 + context / self.attention_tokens) / self.tokens_per_s
