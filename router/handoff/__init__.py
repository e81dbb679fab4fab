"""One request's life, and each connector's dialect."""
