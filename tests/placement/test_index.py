from collections import OrderedDict
from random import Random

import msgspec
import pytest

from engine_state.record import Tier
from router.placement.demand import Prefix, Usage
from router.placement.peers import Note
from router.placement.prefix_index import PrefixIndex
from router.placement.prompt_lru import PromptLru
from tests.support.placing import Table, prompt

TOKEN_BYTES = 100_000


def test_it_keeps_what_a_cache_of_single_blocks_would():
    random, lru, blocks = Random(3), PromptLru(), OrderedDict()
    for _ in range(2000):
        path = tuple(random.choices("ab", k=random.randrange(1, 9)))
        keys = [hash(path[: depth + 1]) % 2**64 for depth in range(len(path))]
        assert sum(shared for _, shared in lru.path(keys)) == sum(key in blocks for key in keys)
        lru.insert(Prefix(keys, range(1, len(keys) + 1)), len(keys), None)
        lru.trim(40)
        for key in reversed(keys):
            blocks[key] = blocks.pop(key, None)
        while len(blocks) > 40:
            blocks.popitem(last=False)


def test_it_forgets_at_the_capacity_that_the_engine_reports():
    table = Table("r1")
    table.report("r1", capacity=32_000)
    for name in "abc":
        table.serve(prompt((name, 16_000)))
    assert table.hit("r1", prompt(("b", 16_000))).cached_tokens == 16_000
    assert table.hit("r1", prompt(("a", 16_000))).cached_tokens == 0


def test_misses_that_the_engine_reports_shrink_its_cache():
    table = Table("p1 d1")
    before = table.placer.index.capacity_tokens(table["p1"])
    for _ in range(20):
        table.prefill(placement := table.place(prompt(("a", 8000))), Usage(8000, 0))
        table.placer.finish(placement, table.now)
    assert table.placer.index.capacity_tokens(table["p1"]) < before / 2


def test_one_cap_bounds_all_engines_together():
    index = PrefixIndex(max_bytes=100_000)
    table = Table("p1 p2 d1 d2", index=index)
    for number in range(400):
        table.serve(prompt((number, 2000)))
        assert index.bytes <= 100_000
    assert index.bytes > 90_000


def tiered(names, tier, index=None):
    table = Table(names, index=index)
    table.report(names, capacity=32_000, kv_bytes_per_token=TOKEN_BYTES, tiers=(tier,))
    for name in "abc":
        table.serve(prompt((name, 16_000)), only=table["r1"])
    return table


def test_a_cold_hit_is_priced_at_its_reload_time_in_stored_bytes():
    host, small, disk = (
        tiered("r1", Tier(name, 10**11, bytes_per_token=size)).hit("r1", prompt(("a", 16_000)))
        for name, size in (("host", None), ("host", TOKEN_BYTES / 4), ("disk", None))
    )
    assert host.cached_tokens == host.cold_tokens == 16_000
    assert small.reload_s == pytest.approx(host.reload_s / 4)
    assert 0 < host.prefill_s < disk.prefill_s
    flat = tiered("r1", Tier("host", 10**11), PrefixIndex(tiers=False))
    assert flat.hit("r1", prompt(("a", 16_000))).cached_tokens == 0


def test_a_full_cold_tier_is_no_kv_wall():
    assert not tiered("r1", Tier("host", 10**11, 10**11)).hit("r1", prompt(("z", 10))).full


def test_a_hit_in_a_shared_store_earns_no_affinity():
    offer = tiered("r1 r2", Tier("shared", 10**11)).place(prompt(("a", 16_000))).offer
    assert [c.cached_tokens for c in offer.local] == [16_000, 16_000]
    assert offer.local[0].reload_s == offer.local[1].reload_s > 0


@pytest.mark.parametrize("reported", [True, False])
@pytest.mark.parametrize(
    ("rule", "branching", "continuing"),
    [("block", 10_000, 12_000), ("prompt_end", 0, 12_000), ("interval:4096", 8192, 12_000), ("none", 0, 0)],
)
def test_a_hybrid_model_resumes_only_at_a_snapshot(rule, branching, continuing, reported):
    table = Table("r1", prefix_reuse={} if reported else {"*": rule})
    table.report("r1", prefix_reuse=rule if reported else "block")
    table.serve(prompt(("document", 10_000), ("question", 2000)))
    continued = table.hit("r1", prompt(("document", 10_000), ("question", 2000), ("more", 1000)))
    assert continued.cached_tokens == continuing
    branched = table.hit("r1", prompt(("document", 10_000), ("another", 2000)))
    assert branched.cached_tokens == pytest.approx(branching, rel=0.05)


def test_another_routers_notes_give_its_load_cache_and_sessions():
    sender, hearer = Table("p1 p2 p3 d1 d2"), Table("p1 p2 p3 d1 d2")
    hearer.serve(prompt(("unrelated", 10)))
    sender.placer.on_note = lambda note: hearer.placer.peers.apply(
        msgspec.msgpack.decode(msgspec.msgpack.encode(note), type=Note), hearer.now
    )
    placement = sender.start(prompt(("a", 9000), session="s"))
    assert hearer.load(placement.decode.engine.name).requests == 1
    sender.placer.finish(placement, sender.now)
    assert not any(engine.ledger.open for engine in hearer.fleet)
    chosen = hearer.place(prompt(("a", 9000), ("b", 100), session="s")).plan.prefill
    assert (chosen.engine.name, chosen.cached_tokens, chosen.home) == (placement.prefill.engine.name, 9000, True)
