"""A context worker's reply as the client's answer, for when its first token was also the last."""

from typing import Any

import msgspec

from router.handoff.request import Request
from router.handoff.routes import CHAT
from router.transport.reply import Reply


def answer_from(prefill_reply: bytes, request: Request) -> Reply:
    """The reply must be known to have exactly one choice."""
    answer: dict[str, Any] = msgspec.json.decode(prefill_reply)
    choice = answer["choices"][0]
    answer.pop("prompt_token_ids", None)
    choice.pop("disaggregated_params", None)
    if not request.demand.streamed:
        return Reply.of(200, b"application/json", msgspec.json.encode(answer))
    if request.route is CHAT:
        answer["object"] = "chat.completion.chunk"
        choice["delta"] = choice.pop("message", None) or {}
        for index, call in enumerate(choice["delta"].get("tool_calls") or ()):
            call["index"] = index
    chunks = [answer | {"usage": None}]
    options = msgspec.json.decode(request.fields.get("stream_options", b"null"))
    if isinstance(options, dict) and options.get("include_usage", True):
        chunks.append(answer | {"choices": []})
    events = b"".join(b"data: %b\n\n" % msgspec.json.encode(chunk) for chunk in chunks)
    return Reply.of(200, b"text/event-stream", events + b"data: [DONE]\n\n")
