"""Metrics, the decision log, traces and the status page."""
