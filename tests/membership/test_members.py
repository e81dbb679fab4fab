import random

from router.fleet.booking import Booking
from router.fleet.fleet import Fleet
from router.fleet.spec import parse_spec
from router.membership.edits import Edit, merged
from router.membership.members import Listing, Members


def setup(ranks=1):
    fleet = Fleet()
    members = Members(fleet, ranks)

    def listed(source, *texts, role="decode"):
        members.set_list(source, [Listing(parse_spec(text, role), source) for text in texts])

    return fleet, members, listed


def names(fleet):
    return sorted(engine.name for engine in fleet if not engine.draining)


def address(text):
    return parse_spec(text, "decode").address


def test_a_source_never_undoes_anothers_members():
    fleet, members, listed = setup()
    listed("settings", "a:1")
    listed("kubernetes", "a:1", "b:1", role="prefill")
    members.edit(Edit(address("c:1"), parse_spec("c:1", "decode"), added=True))
    first = fleet.get("a:1")
    assert first.role == "decode"
    listed("settings")
    assert names(fleet) == ["a:1", "b:1", "c:1"] and fleet.get("a:1") is first and first.role == "prefill"
    listed("kubernetes")
    assert names(fleet) == ["c:1"]


def test_a_removal_lasts_as_long_as_the_listing():
    fleet, members, listed = setup()
    listed("kubernetes", "a:1")
    members.edit(Edit(address("a:1"), removed=True))
    listed("kubernetes", "a:1", "b:1")
    assert names(fleet) == ["b:1"]
    listed("kubernetes", "b:1")
    listed("kubernetes", "a:1", "b:1")
    assert names(fleet) == ["a:1", "b:1"]


def test_an_edit_to_an_engine_that_nobody_lists_lapses():
    fleet, members, listed = setup()
    members.merge([Edit(address("a:1"), removed=True, stamp=1)])
    members.tick(1e12)
    listed("settings", "a:1")
    assert names(fleet) == ["a:1"]


def test_a_name_moves_to_its_new_address_and_a_clash_adds_nothing():
    fleet, _, listed = setup(ranks=2)
    listed("kubernetes", "pod=a:1")
    fleet.get("pod@0").ledger.book(Booking("x", "decode", 1, 0, 0.0, 0.0))
    listed("kubernetes", "pod=b:1")
    listed("records", "pod=c:1")
    assert [(engine.name, engine.spec.address.host) for engine in fleet] == [("pod@0", "b"), ("pod@1", "b")]


def test_a_prefill_engine_leaves_only_when_its_kv_has_been_read():
    fleet, members, listed = setup()
    listed("settings", "d:1")
    listed("kubernetes", "p:1", role="prefill")
    prefill, decode = fleet.get("p:1"), fleet.get("d:1")
    first, second = Booking("1", "prefill", 9, 9, 0.1, 0.0), Booking("2", "decode", 9, 0, 0.0, 0.0)
    prefill.ledger.book(first)
    decode.ledger.book(second)
    listed("kubernetes")
    prefill.ledger.release(first, 1.0)
    members.tick(1.0)
    assert prefill in fleet and prefill.draining
    decode.ledger.first_token(second, 2.0)
    members.tick(2.0)
    assert prefill not in fleet


def test_edits_merge_to_the_same_in_any_order():
    chance = random.Random(1)
    edits = [Edit(address(f"e{n % 5}:1"), draining=chance.random() < 0.5, stamp=chance.randrange(3)) for n in range(60)]
    assert all(merged({}, chance.sample(edits, len(edits))) == merged({}, edits) for _ in range(20))
