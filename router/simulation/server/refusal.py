"""An error reply, in vLLM's shape."""

import msgspec


class Refusal(Exception):
    def __init__(self, status: int, message: str, kind: str = "BadRequestError", param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.body = msgspec.json.encode({"error": {"message": message, "type": kind, "param": param, "code": status}})


def bad_parameter(name: str, message: str) -> Refusal:
    return Refusal(400, f"{message} (parameter={name})", param=name)


def schema_error(place: str, message: str) -> Refusal:
    return Refusal(400, f"1 validation error:\n  {{'loc': '{place}', 'msg': {message!r}}}", "Bad Request", place)


def internal_error() -> Refusal:
    return Refusal(500, "Internal server error", "InternalServerError")
