"""Load read from an engine that has no plugin. Each kind of endpoint is one `Endpoint`."""
