"""Who is in the fleet: the sources that list engines, the operator's edits, and what routers tell each other."""
