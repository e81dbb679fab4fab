import base64
import json
import random
from pathlib import Path

import msgspec
import pytest

from router.sources.events.batches import apply_batch
from router.sources.events.blocks import Blocks
from router.sources.events.tokens import PromptTokens
from tests.sources.events import BLOCK, batch, hashes_of, removed, stored

A = list(range(16))


def after(*events):
    blocks = Blocks()
    assert apply_batch(batch({"type": "AllBlocksCleared"}, *events), blocks) == 0
    return blocks


def depths(blocks, tokens=A, salt=None, adapter=None):
    return blocks.depths(PromptTokens([*tokens, 0], salt).keys(blocks.block_size, adapter))


def test_events_captured_from_vllm():
    lines = (Path(__file__).parent / "captures/vllm_events.jsonl").read_text().splitlines()
    payloads = [base64.b64decode(json.loads(line)[2]) for line in lines]
    prompts = [msgspec.msgpack.decode(payload)[1][-1]["token_ids"] for payload in payloads]
    blocks = Blocks()
    assert sum(apply_batch(payload, blocks) for payload in payloads) == 0
    assert depths(blocks, prompts[3]) == {"gpu": 64}
    assert depths(blocks, prompts[3][:63]) == {"gpu": 32}
    assert depths(blocks, prompts[0]) == {}  # cleared since
    assert depths(blocks, prompts[4]) == {}  # it follows a block that was never seen


def test_a_hit_is_the_unbroken_run_of_blocks_before_the_last_token():
    blocks = after(stored(A[:8]), stored(A, 2))
    assert depths(blocks) == {"gpu": 16}
    assert depths(blocks, A[:-1]) == {"gpu": 12}
    assert depths(blocks, [*A[:9], 99, *A[10:]]) == {"gpu": 8}
    assert depths(blocks, A[4:]) == {}
    assert depths(after(stored(A), removed(A[:8], 1))) == {"gpu": 4}


def test_a_block_that_was_stored_twice_is_removed_twice():
    assert depths(after(stored(A), stored(A), removed(A))) == {"gpu": 16}
    assert depths(after(stored(A), stored(A), removed(A), removed(A), removed(A), stored(A[:4]))) == {"gpu": 4}


def test_after_missed_events_only_a_known_first_block_is_trusted():
    blocks = Blocks()
    apply_batch(batch(stored(A, 2), stored([7] * 8)), blocks)
    assert (depths(blocks), depths(blocks, [7] * 12)) == (None, {"gpu": 8})


@pytest.mark.parametrize(
    ("place", "tier"),
    [
        *(({"medium": medium}, "host") for medium in ("CPU", "cpu", "CPU_PINNED")),
        *(({"medium": medium}, "disk") for medium in ("STORAGE", "DISK", "tape")),
        ({"medium": "EXTERNAL"}, "shared"),
        ({"medium": "STORAGE", "locality": "REMOTE"}, "shared"),
    ],
)
def test_offloaded_blocks_are_known_by_hash_and_outlive_the_gpus(place, tier):
    events = stored(A), stored(A, token_ids=[], block_size=0, **place), removed(A, 1)
    assert depths(after(*events)) == {"gpu": 4, tier: 16}
    assert depths(after(*events, removed(A, 3, **place), removed(A[:4], **place))) == {"gpu": 4, tier: 12}


@pytest.mark.parametrize(
    "fields",
    [
        {"lora_name": "fr", "extra_keys": [["fr", "s"], ["fr"], ["fr"], ["fr"]]},
        {"lora_name": "fr", "cache_salt": "s"},
    ],
    ids=["vllm", "sglang"],
)
def test_adapter_and_salt_keep_prompts_apart(fields):
    blocks = after(stored(A, **fields))
    assert depths(blocks, salt="s", adapter="fr") == {"gpu": 16}
    assert depths(blocks) == depths(blocks, salt="s") == depths(blocks, adapter="fr") == {}


def test_blocks_with_media_match_no_text():
    assert depths(after(stored(A, extra_keys=[None, [["image-1", 2]], None, None]))) == {"gpu": 4}


def test_a_hybrid_model_resumes_at_its_deepest_snapshot():
    mamba = {"group_idx": 1, "kv_cache_spec_kind": "mamba"}
    snapshots = [stored(A, block_hashes=[hashes_of(A)[n]], **mamba) for n in (0, 2)]
    blocks = after(*snapshots, stored(A, group_idx=0, kv_cache_spec_kind="full_attention"))
    assert (depths(blocks), depths(blocks, A[:8])) == ({"gpu": 12}, {"gpu": 4})
    apply_batch(batch(removed(A, group_idx=1)), blocks)
    assert depths(blocks) == {}


def test_other_encodings():
    as_arrays = [list(event.values()) for event in (stored(A), removed(A, 3))]
    assert depths(after(["AllBlocksCleared"], *as_arrays)) == {"gpu": 12}
    assert depths(after(stored(A, block_hashes=[b"a", b"b", b"c", b"d"], medium=None))) == {"gpu": 16}
    assert depths(after(stored(A, token_ids=[(token, token + 1) for token in A]))) == {"gpu": 16}


@pytest.mark.parametrize(
    "event",
    [
        *(None, [], [5], ["BlockStored"], {"type": "New"}, removed(A, block_hashes=[[1]])),
        *(stored(A, token_ids=ids) for ids in ([1, 2, 3], [-1] * 16, [2**40] * 16, [None] * 16, [[1]] * 16, "text")),
        *(stored(A, block_size=-4), stored(A, group_idx=10**6)),
    ],
)
def test_a_malformed_event_is_skipped_and_counted(event):
    blocks = Blocks()
    assert apply_batch(batch(event, stored(A[:8])), blocks) == 1
    assert depths(blocks) == {"gpu": 8}


def test_damaged_batches_never_raise():
    rng, payload, blocks = random.Random(1), batch(stored(A, extra_keys=[["s"]]), removed(A, 2)), Blocks()
    malformed = 0
    for _ in range(3000):
        damaged = bytearray(payload)
        for _ in range(rng.randint(1, 3)):
            damaged[rng.randrange(len(damaged))] = rng.randrange(256)
        malformed += apply_batch(bytes(damaged), blocks)
    assert malformed > 1000


def test_it_agrees_with_a_plain_model_of_a_cache_and_leaks_nothing():
    rng, blocks, held = random.Random(2), after(stored(A), removed(A)), set()
    for _ in range(2000):
        prompt = [token for _ in range(rng.randint(1, 5)) for token in [rng.randrange(2)] * BLOCK]
        prefixes = [tuple(prompt[:end]) for end in range(BLOCK, len(prompt) + 1, BLOCK)]
        hit = sum(prefix in held for prefix in prefixes)
        assert depths(blocks, prompt).get("gpu", 0) == hit * BLOCK
        apply_batch(batch(stored(prompt, hit)), blocks)
        held.update(prefixes)
        while len(held) > 20:
            victim = max(rng.sample(sorted(held), 3), key=len)
            for prefix in [each for each in held if each[: len(victim)] == victim]:
                held.remove(prefix)
                apply_batch(batch(removed(prefix, len(prefix) // BLOCK - 1)), blocks)
    assert len(blocks) == len(blocks._keys) == len(blocks._hashes) == len(held)
