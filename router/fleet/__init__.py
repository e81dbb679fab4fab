"""The engines: their health, their records and the ledger."""
