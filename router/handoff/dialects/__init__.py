"""One file for each connector. Nothing else on a request's path branches on an engine's or a connector's name."""

from router.handoff.dialects.detect import DIALECTS, Dialects

__all__ = ["DIALECTS", "STORE_DIALECTS", "TRANSFER_FIELDS", "Dialects"]

STORE_DIALECTS = frozenset(name for name, dialect in DIALECTS.items() if dialect.through_store)

# Each names hosts for an engine to contact, or can stop its scheduler, so a client's own never pass.
TRANSFER_FIELDS = frozenset(
    {
        "kv_transfer_params",
        "ec_transfer_params",
        "bootstrap_host",
        "bootstrap_port",
        "bootstrap_room",
        "bootstrap_pair_key",
        "disagg_prefill_dp_rank",
        "disaggregated_params",
    }
)
