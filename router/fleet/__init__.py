"""The engines: membership, health, state sources and the ledger."""
