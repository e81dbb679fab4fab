"""Engine plugins that fill a record from a live scheduler."""
