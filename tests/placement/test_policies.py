import pytest

from engine_state.record import Prefill
from router.errors import UsageError
from router.placement.offer import Rules
from router.placement.policies import POLICIES, make_policy
from tests.support.placing import Table, prompt, shares

LIVE = ["cost", "lexicographic"]


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("names", ["p1 p2 d1 d2", "m1 m2 m3", "r1 r2", "p1 m1"])
def test_every_policy_makes_valid_plans_and_uses_every_engine(policy, names):
    table, used = Table(names, policy), set()
    for number in range(40):
        placement = table.place(prompt((number, 2000)))
        source, target = (placement.prefill or placement.decode).engine, placement.decode.engine
        assert source.role != "decode" and target.role != "prefill"
        assert (source is target) == (placement.prefill is None)
        used |= {source.name, target.name}
    assert used == set(names.split()) or names == "p1 m1"


@pytest.mark.parametrize("policy", [*LIVE, "least_requests", "lmetric"])
def test_a_burst_between_two_samples_spreads_evenly(policy):
    table = Table("p1 p2 p3 d1 d2 d3", policy)
    table.report("p1 p2 p3 d1 d2", capacity=400_000)
    table.report("d3", running=1, capacity=400_000)
    burst = [table.place(prompt((number, 500))) for number in range(60)]
    for counts in (shares(p.prefill.engine for p in burst), shares(p.decode.engine for p in burst)):
        assert len(counts) == 3 and max(counts.values()) - min(counts.values()) <= 2


@pytest.mark.parametrize("policy", LIVE)
def test_long_prompts_are_charged_when_chosen(policy):
    table = Table("p1 p2 p3 p4 d1", policy)
    assert len(shares(table.place(prompt((number, 32_000))).prefill.engine for number in range(4))) == 4


@pytest.mark.parametrize("policy", LIVE)
@pytest.mark.parametrize("trouble", [{"stall": 16_000}, {"kv": 0.9}])
def test_an_engine_past_a_threshold_gets_no_handoff_while_another_can_take_it(policy, trouble):
    table = Table("p1 d1 d2", policy)
    table.report("d2", running=100, kv=0.95)
    assert table.serve(prompt(("a", 8000))).decode.engine.name == "d1"
    table.report("d1", running=1, **trouble)
    table.report("d2", running=100, kv=0.85)
    placement = table.place(prompt(("a", 8000)))
    assert placement.decode.engine.name == "d2"
    assert placement.plan.reason == ("avoided_stall" if "stall" in trouble else "avoided_kv_wall")


def test_when_all_are_past_a_threshold_the_least_bad_is_taken():
    table = Table("p1 d1 d2 d3")
    for name, stall in (("d1", 90_000), ("d2", 17_000), ("d3", 40_000)):
        table.report(name, running=1, stall=stall)
    assert table.place(prompt(("a", 500))).decode.engine.name == "d2"


@pytest.mark.parametrize("policy", LIVE)
def test_the_decode_target_is_chosen_again_when_prefill_ends(policy):
    table = Table("p1 d1 d2", policy)
    placement = table.place(prompt(("a", 8000)))
    planned = placement.decode.engine
    table.report(planned.name, running=1, stall=50_000, prefills=(Prefill("outside", "running", 50_000),))
    table.prefill(placement)
    assert placement.decode.engine is not planned and not planned.ledger.open


@pytest.mark.parametrize("policy", LIVE)
def test_an_engine_whose_publisher_stopped_at_zero_is_not_flooded(policy):
    table = Table("p1 d1 d2 d3", policy)
    table.report("d1 d2 d3")
    table.now += 3
    chosen = []
    for number in range(30):
        for name in ("d2", "d3"):
            table.report(name, running=len(table[name].ledger.open))
        chosen.append(table.start(prompt((number, 500))).decode.engine)
        table.now += 0.05
    assert table.load("d1").source == "ledger"
    assert 8 <= shares(chosen)["d1"] <= 12


def test_a_shared_system_prompt_does_not_pile_onto_one_engine():
    table = Table("p1 p2 p3 p4 d1")
    chats = []
    for number in range(200):
        chats.append(table.place(prompt(("system", 4000), (number, 100))).prefill.engine)
        if number % 10 == 0:
            table.place(prompt((f"other {number}", 1000)))
    assert len(shares(chats)) == 4 and max(shares(chats).values()) < 80


@pytest.mark.parametrize("sessions", [True, False])
def test_chats_with_one_system_prompt_spread_out_and_each_stays_put(sessions):
    table, homes = Table("m1 m2 m3 m4"), {}
    for turn in range(1, 6):
        parts = {chat: [(f"{chat}/{each}", 1500) for each in range(turn)] for chat in range(20)}
        for chat in range(20):
            placement = table.start(prompt(("system", 1000), *parts[chat], session=f"s{chat}" if sessions else None))
            assert homes.setdefault(chat, placement).decode.engine is placement.decode.engine
            if turn > 1:
                table.placer.finish(placement, table.now)
        for placement in homes.values():
            table.placer.finish(placement, table.now)
    assert max(shares(placement.decode.engine for placement in homes.values()).values()) <= 6


def test_a_session_is_a_hint_that_yields_to_load():
    table = Table("p1 p2 p3 d1")
    home = table.serve(prompt(("a", 2000), session="s")).prefill.engine
    assert table.serve(prompt(("b", 2000), session="s")).prefill.engine is home
    table.report(home.name, running=1, stall=8000)
    assert table.serve(prompt(("c", 2000), session="s")).prefill.engine is not home


def test_a_long_prefill_keeps_off_an_engine_whose_conversations_are_between_turns():
    table = Table("r1 r2")
    for turn in range(1, 5):
        for chat in range(4):
            table.serve(prompt((chat, 3000), ("more", 100 * turn), session=f"s{chat}"), only=table["r1"])
        table.now += 2
    table.start(prompt(("stream", 100)), only=table["r2"])
    assert table.place(prompt(("long", 80_000))).decode.engine.name == "r2"


def test_auto_keeps_a_short_prompt_on_its_decode_engine_but_never_a_large_one():
    table = Table("p1 d1", disaggregate="auto")
    assert table.serve(prompt(("short", 200))).prefill is None
    table.serve(prompt(("large", 20_000)))
    assert table.serve(prompt(("large", 20_000), ("more", 10))).prefill is not None
    assert Table("p1 d1").serve(prompt(("short", 200))).prefill is not None


def test_a_large_pool_still_finds_the_cache_and_the_one_clear_engine():
    decodes = " ".join(f"d{number}" for number in range(60))
    table = Table(" ".join(f"p{number}" for number in range(60)) + " " + decodes)
    first = table.serve(prompt(("a", 20_000)))
    table.report(decodes, running=1, stall=50_000)
    table.report("d17")
    second = table.place(prompt(("a", 20_000), ("b", 100)))
    assert (second.prefill.engine, second.decode.engine.name) == (first.prefill.engine, "d17")


def test_consistent_hash_moves_only_a_lost_engines_sessions():
    table = Table("r1 r2 r3", "consistent_hash")
    before = [table.serve(prompt((n, 10), session=f"s{n}")).decode.engine.name for n in range(30)]
    table.fleet.remove(table["r3"])
    after = [table.serve(prompt((n, 10), session=f"s{n}")).decode.engine.name for n in range(30)]
    assert "r3" in before and all(old in (new, "r3") for old, new in zip(before, after, strict=True))


def test_a_users_policy_loads_by_module_and_name(tmp_path, monkeypatch):
    source = "from router.placement.offer import Policy\nclass Last(Policy):\n    pick = lambda s, d, cs, leg: cs[-1]\n"
    (tmp_path / "my_policy.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    placement = Table("p1 p2 d1 d2", "my_policy:Last").serve(prompt(("a", 10)))
    assert (placement.prefill.engine.name, placement.decode.engine.name) == ("p2", "d2")


@pytest.mark.parametrize(
    ("name", "cause"),
    [("fastest", "choose from cost"), ("no_such_module:X", "PYTHONPATH"), ("json:loads", "subclass"), (":", "choose")],
)
def test_a_bad_policy_name_says_why(name, cause):
    with pytest.raises(UsageError, match=cause):
        make_policy(name, Rules())
