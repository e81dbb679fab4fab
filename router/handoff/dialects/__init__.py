"""One file for each connector. Nothing outside this package branches on an engine's or a connector's name."""

from router.handoff.dialects.detect import DIALECTS, Dialects

__all__ = ["DIALECTS", "TRANSFER_FIELDS", "Dialects"]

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
