"""The policies, by name."""

from router.errors import UsageError
from router.placement.offer import Policy, Rules
from router.placement.policies.lexicographic import Lexicographic

DEFAULT_POLICY = "lexicographic"
POLICIES: dict[str, type[Policy]] = {"lexicographic": Lexicographic}


def make_policy(name: str, rules: Rules) -> Policy:
    if name not in POLICIES:
        raise UsageError(f"--policy: no policy is named {name!r}; choose from {', '.join(POLICIES)}")
    return POLICIES[name](rules)
