"""Lets pages of the allowed origins call the clients' routes. Admin routes are never opened to them."""

from collections.abc import Sequence

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from router.handoff.routes import route_for


def with_cors(app: ASGIApp, origins: Sequence[str]) -> ASGIApp:
    if not origins:
        return app

    async def without_origin(scope: Scope, receive: Receive, send: Send) -> None:
        """An engine that saw the header would answer it, and vLLM allows every origin."""
        await app({**scope, "headers": [each for each in scope["headers"] if each[0] != b"origin"]}, receive, send)

    allowed = [origin.lower().rstrip("/") for origin in origins]
    cors = CORSMiddleware(without_origin, allowed, ["*"], ["*"], expose_headers=["x-request-id", "retry-after"])

    async def dispatch(scope: Scope, receive: Receive, send: Send) -> None:
        for_clients = scope["path"].startswith("/v1/") or route_for("POST", scope["path"])
        await (cors if for_clients else app)(scope, receive, send)

    return dispatch
