"""Where a request should run. No I/O here, and time is always an argument."""
