"""An engine model, trace replay and the demo fleet."""
