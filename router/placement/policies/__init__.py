"""The policies, by name."""

from importlib import import_module
from inspect import isabstract

from router.errors import UsageError
from router.placement.offer import Policy, Rules
from router.placement.policies import simple
from router.placement.policies.cost import Cost
from router.placement.policies.lexicographic import Lexicographic
from router.placement.policies.paired import Paired

DEFAULT_POLICY = "cost"
POLICIES: dict[str, type[Policy]] = {
    "cost": Cost,
    "lexicographic": Lexicographic,
    "round_robin": simple.RoundRobin,
    "random": simple.RandomChoice,
    "least_requests": simple.LeastRequests,
    "power_of_two": simple.PowerOfTwo,
    "cache_aware": simple.CacheAware,
    "consistent_hash": simple.ConsistentHash,
    "lmetric": simple.LMetric,
}


def make_policy(name: str, rules: Rules, prefill: str | None = None, decode: str | None = None) -> Policy:
    """Each name is a built-in policy or `module:Class`. `prefill` and `decode` replace `name` for one leg."""
    prefill, decode = prefill or name, decode or name
    if prefill == decode:
        return _find(prefill)(rules)
    return Paired(_find(prefill)(rules), _find(decode)(rules))


def _find(name: str) -> type[Policy]:
    if name in POLICIES:
        return POLICIES[name]
    module, _, attribute = name.partition(":")
    if not (attribute and all(part.isidentifier() for part in module.split("."))):
        raise UsageError(f"no policy is named {name!r}; choose from {', '.join(POLICIES)}, or give module:Class")
    try:
        found = getattr(import_module(module), attribute, None)
    except (ImportError, SyntaxError) as error:
        raise UsageError(f"policy {name}: {error}; the module must be installed, or on PYTHONPATH") from None
    if not (isinstance(found, type) and issubclass(found, Policy)) or isabstract(found):
        raise UsageError(f"policy {name}: expected a subclass of router.placement.offer.Policy that defines pick()")
    return found
