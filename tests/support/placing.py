"""A fleet and a placer with no sockets and no engines: the test says what each engine reports, and what time it is."""

from collections import Counter

from engine_state.record import EngineState
from router.fleet.fleet import Fleet
from router.fleet.spec import parse_spec
from router.placement.demand import Usage
from router.placement.offer import Rules
from router.placement.placer import Placer
from router.placement.policies import make_policy
from router.simulation.virtual_router import demand_of
from router.simulation.workloads.traffic import Turn, chain

ROLES = {"p": "prefill", "d": "decode", "m": "mixed", "r": "replica"}


def prompt(*parts, session=None):
    """Each part is a name and a number of tokens. Two prompts share the parts that they begin with alike."""
    ends, end = [], 0
    for name, tokens in parts:
        ends.append((int.from_bytes(str(name).encode(), "big"), end := end + tokens))
    return demand_of(Turn(chain(ends), 1), session)


def shares(engines):
    return Counter(engine.name for engine in engines)


class Table:
    """An engine's name starts with its role's initial."""

    def __init__(self, names, policy="cost", index=None, **rules):
        self.now = 100.0
        self.fleet = Fleet()
        for name in names.split():
            self.fleet.add(parse_spec(f"{name}={name}", ROLES[name[0]])).health.probe_passed(self.now)
        rules = Rules(seed=0, **rules)
        self.placer = Placer(self.fleet, make_policy(policy, rules), rules, index)

    def __getitem__(self, name):
        return self.fleet.get(name)

    def load(self, name):
        return self[name].load(self.now)

    def report(self, names, running=0, waiting=0, kv=0.0, stall=0, capacity=None, **fields):
        if capacity:
            fields |= {"block_size": 16, "gpu_blocks_total": capacity // 16}
        for name in names.split():
            self.fleet.receive([(name, EngineState(self.now, running, waiting, kv, stall, **fields))], self.now)

    def place(self, demand, **options):
        """Books the request and sends its first leg."""
        placement = self.placer.place(demand, self.now, **options)
        if placement is not None:
            self.placer.sent(placement.prefill or placement.decode, self.now)
        return placement

    def prefill(self, placement, usage=None):
        self.placer.prefilled(placement, self.now, usage or Usage())
        self.placer.sent(placement.decode, self.now)

    def start(self, demand, **options):
        """Takes the request to its first token, in the time that was predicted for its prefill."""
        placement = self.place(demand, **options)
        self.now += placement.plan.prefill.prefill_s
        if placement.prefill is not None:
            self.prefill(placement)
            self.now += placement.decode.engine.speed.handoff_s(placement.decode.seen.uncached_tokens)
        self.placer.first_token(placement, self.now)
        return placement

    def serve(self, demand, **options):
        placement = self.start(demand, **options)
        self.placer.finish(placement, self.now)
        return placement

    def hit(self, name, demand):
        """The candidate that the engine would be for this prompt."""
        seen = []
        self.placer.before_booking.append(lambda offer, plan: seen.extend(offer.local))
        self.serve(demand, only=self[name])
        self.placer.before_booking.pop()
        return seen[0]
