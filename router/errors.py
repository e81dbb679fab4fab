"""The two errors that a person is meant to read."""


class UsageError(Exception):
    """A mistake in a flag, a setting or an input file. The command prints it as one line."""


class RequestError(Exception):
    """A request that the router itself refuses or fails. The client gets it as an OpenAI-shaped error."""

    def __init__(self, status: int, code: str, message: str, *, retry_after_s: int | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.message = message
        self.retry_after_s = retry_after_s
