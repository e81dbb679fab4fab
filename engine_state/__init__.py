"""The state feed: a scheduler's record, the stores that carry it, its publisher and its reader."""
