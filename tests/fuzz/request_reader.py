"""Fuzzes the request reader against Python's json, which engines use.

pip install atheris && python -m tests.fuzz.request_reader -max_total_time=180
"""

import json

from tests.fuzz.driver import fuzz

SEEDS = [
    b'{"model":"m","prompt":"hi","max_tokens":4,"n":2,"stream":true,"priority":1,"user":"u","cache_salt":"s"}',
    b'{"prompt":[[11,22],[33]],"echo":true,"logprobs":1,"logit_bias":{"5":-Infinity},"min_tokens":2}',
    b'{"prompt":[11,22,33],"kv_transfer_params":{"a":1},"vllm_xargs":{"kv_transfer_params":{},"b":"\\ud83d"}}',
    b'{"messages":[{"role":"user","content":[{"type":"text","text":"\\u00e9"},{"type":"image_url","image_url":'
    b'{"url":"data:image/png;base64,AAAA"}}]}],"tools":[{"type":"function"}],"session_id":"s","prompt":["a"]}',
    b'\xef\xbb\xbf{"input":"x","instructions":"y","max_output_tokens":9,"tools":[{"type":"mcp"}],"system":"z"}',
]


def check(data):
    from router.api.describe import describe
    from router.errors import RequestError
    from router.handoff.dialects import TRANSFER_FIELDS
    from router.handoff.routes import CHAT, COMPLETIONS, RESPONSES
    from router.placement.prompt import PromptReader

    route = (CHAT, COMPLETIONS, RESPONSES)[len(data) % 3]
    try:
        request = describe(route, data, {}, b"", PromptReader())
    except RequestError as error:
        assert error.status == 400 and json.loads(error.body())
        return
    demand, prefill_body = request.demand, request.one_token_body({})
    assert demand.prompt_tokens >= 0 and isinstance(demand.session_key, int)
    assert len(demand.prefix.keys) == len(demand.prefix.ends)
    try:
        sent = json.loads(data.decode("utf-8-sig"))
    except (ValueError, RecursionError):
        return  # the engine will refuse it
    forwarded = json.loads(request.body)
    extra = forwarded.get("vllm_xargs")
    assert TRANSFER_FIELDS.isdisjoint([*forwarded, *(extra if isinstance(extra, dict) else ())])
    for name in sent.keys() - TRANSFER_FIELDS - {"vllm_xargs"}:
        assert json.dumps(forwarded[name]) == json.dumps(sent[name])
    assert json.loads(prefill_body)[route.length_fields[0]] == 1
    prompt = sent.get("prompt")
    if sent.get("n") not in (None, 1) or (
        isinstance(prompt, list) and prompt[1:] and isinstance(prompt[0], str | list)
    ):
        assert not demand.splittable


if __name__ == "__main__":
    fuzz(check, SEEDS)
