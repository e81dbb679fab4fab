"""Files for running the router."""
