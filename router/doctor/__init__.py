"""`pd-router doctor`: checks a fleet with the flags of `serve`, and says what to change."""

from router.doctor.command import main

__all__ = ["main"]
