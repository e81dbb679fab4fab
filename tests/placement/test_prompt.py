import base64
import json
from random import Random

import msgspec
import pytest

from router.placement.demand import MAX_BLOCKS, Usage
from router.placement.media import MEDIA_TOKENS
from router.placement.prompt import PromptReader

TEXT = "The quick brown fox jumps over the lazy dog. " * 200


def read(body, model="m", reader=None):
    fields = msgspec.json.decode(json.dumps(body), type=dict[str, msgspec.Raw])
    return (reader or PromptReader()).read(fields, model)


def shared_blocks(a, b):
    return len(set(a.prefix.keys) & set(b.prefix.keys))


def user(content):
    return {"role": "user", "content": content}


def picture(seed, size=300_000):
    return base64.b64encode(Random(seed).randbytes(size)).decode()


@pytest.mark.parametrize(
    ("fixed", "turns"),
    [({"tools": [{"name": TEXT}]}, "messages"), ({"system": TEXT}, "messages"), ({"instructions": TEXT}, "input")],
)
def test_the_next_turn_continues_the_last_whatever_the_order_of_fields(fixed, turns):
    first = read({turns: [user(TEXT)], **fixed, "max_tokens": 5})
    second = read({"stream": True, **fixed, turns: [user(TEXT), {"role": "assistant", "content": None}, user(TEXT)]})
    assert shared_blocks(first, second) == len(first.prefix.keys) > 0
    assert first.prompt_tokens == pytest.approx(2 * len(TEXT) / 4, rel=0.02)
    assert first.prefix.ends[-1] > 0.95 * first.prompt_tokens


@pytest.mark.parametrize(
    ("change", "model"),
    [({"cache_salt": "x"}, "m"), ({}, "adapter"), ({"lora_path": "a"}, "m"), ({"tools": [{"name": "f"}]}, "m")],
)
def test_what_splits_an_engines_cache_splits_the_index(change, model):
    body = {"messages": [user(TEXT)]}
    assert shared_blocks(read(body), read(body | change, model)) == 0
    assert read(body).prefix == read(body | {"cache_salt": None}).prefix


def test_token_ids_cost_their_number():
    assert read({"prompt": [11, 22, 33]}).prompt_tokens == read({"prompt": [[11, 22], [33]]}).prompt_tokens == 3
    short, long = (read({"prompt": list(range(n))}, reader=PromptReader(keep_token_ids=True)) for n in (2000, 3000))
    assert (long.prompt_tokens, long.token_ids) == (3000, list(range(3000)))
    assert shared_blocks(short, long) == len(short.prefix.keys)


@pytest.mark.parametrize(
    "part",
    [
        lambda data: {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}},
        lambda data: {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}},
    ],
)
def test_an_image_is_not_costed_as_text_but_tells_prompts_apart(part):
    def asked(*seeds):
        return read({"messages": [user([{"type": "text", "text": TEXT}, *[part(picture(s)) for s in seeds]])]})

    assert asked(1, 2, 3).prompt_tokens == pytest.approx(len(TEXT) / 4 + 3 * MEDIA_TOKENS, rel=0.03)
    assert 0 < shared_blocks(asked(1), asked(2)) < shared_blocks(asked(1), asked(1, 2))


def test_base64_in_a_message_is_text():
    assert read({"messages": [user(picture(1))]}).prompt_tokens > 100_000


def test_tokens_for_each_byte_are_learned_for_each_model():
    reader, body = PromptReader(), {"prompt": TEXT}
    for _ in range(100):
        reader.learn(read(body, reader=reader), Usage(prompt_tokens=4500))
    assert read(body, reader=reader).prompt_tokens == pytest.approx(4500, rel=0.02)
    assert read(body, "other", reader).prompt_tokens == pytest.approx(len(TEXT) / 4, rel=0.01)


@pytest.mark.parametrize("value", [None, 7, "", [], {}, [[]], [1, "a"], "x" * 8_000_000, ["\ud7ff" * 999]], ids=type)
def test_any_value_is_read_into_a_bounded_prefix(value):
    demand = read({"prompt": value, "cache_salt": value}, reader=PromptReader(keep_token_ids=True))
    assert demand.prompt_tokens >= 1 and len(demand.prefix.keys) <= MAX_BLOCKS
