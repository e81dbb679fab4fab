"""The shapes of vLLM's replies and stream events."""

import time
from dataclasses import dataclass, field
from typing import Any

import msgspec

VERSION = "0.33.0"
FINGERPRINT = f"vllm-{VERSION}-simulated"
DONE = b"data: [DONE]\n\n"
Json = dict[str, Any]


def event(data: bytes) -> bytes:
    return b"data: %b\n\n" % data


def usage(prompt_tokens: int, completion_tokens: int, cached_tokens: int) -> Json:
    return {
        "prompt_tokens": prompt_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "completion_tokens": completion_tokens,
        "prompt_tokens_details": {"cached_tokens": cached_tokens},
    }


@dataclass(slots=True)
class Reply:
    chat: bool
    id: str
    model: str
    created: int = field(default_factory=lambda: int(time.time()))

    def choice(self, index: int, text: str, finish_reason: str) -> Json:
        content: Json = {"text": text, "prompt_logprobs": None, "prompt_token_ids": None}
        if self.chat:
            content = {"message": {"role": "assistant", "content": text, "refusal": None, "reasoning": None}}
        ending = {"logprobs": None, "finish_reason": finish_reason, "stop_reason": None, "token_ids": None}
        return {"index": index, **content, **ending}

    def whole(self, choices: list[Json], usage: Json, kv_transfer_params: Json | None, **more: object) -> bytes:
        kind = "chat.completion" if self.chat else "text_completion"
        return self._encode(
            kind,
            choices,
            {
                "service_tier": None,
                "system_fingerprint": FINGERPRINT,
                "usage": usage,
                **({"prompt_logprobs": None, "prompt_token_ids": None} if self.chat else {}),
                **more,
                "kv_transfer_params": kv_transfer_params,
            },
        )

    def role_event(self, index: int) -> bytes:
        delta = {"role": "assistant", "content": ""}
        choice = {"index": index, "delta": delta, "logprobs": None, "finish_reason": None}
        return self._event([choice], {"prompt_token_ids": None, "prompt_text": None})

    def text_event(self, index: int, text: str, finish_reason: str | None, more: Json) -> bytes:
        choice: Json = {"index": index, "delta": {"content": text}} if self.chat else {"index": index, "text": text}
        choice["logprobs"] = None
        choice["finish_reason"] = finish_reason
        if finish_reason or not self.chat:
            choice["stop_reason"] = None
        choice["token_ids"] = None
        return self._event([choice], more)

    def usage_event(self, usage: Json) -> bytes:
        return self._event([], {"usage": usage, "system_fingerprint": FINGERPRINT})

    def _event(self, choices: list[Json], more: Json) -> bytes:
        return event(self._encode("chat.completion.chunk" if self.chat else "text_completion", choices, more))

    def _encode(self, kind: str, choices: list[Json], more: Json) -> bytes:
        return msgspec.json.encode(
            {"id": self.id, "object": kind, "created": self.created, "model": self.model, "choices": choices, **more}
        )
