"""What the readers of both syntaxes share."""

MAX_TOKENS = 1 << 24


class BadRow(Exception):
    def __init__(self, line: int, message: str) -> None:
        super().__init__(message)
        self.line = line
