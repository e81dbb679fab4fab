"""The extra ports for metrics and probes. Each serves a few of the application's paths, and nothing else."""

from collections.abc import Collection

from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from router.settings import Settings


def side_ports(settings: Settings) -> dict[tuple[str, int], set[str]]:
    wanted = [
        (settings.prometheus_host or settings.host, settings.prometheus_port, {"/metrics"}),
        (settings.host, settings.health_check_port, {"/health", "/liveness", "/readiness"}),
    ]
    ports: dict[tuple[str, int], set[str]] = {}
    for host, port, paths in wanted:
        if port is not None and port != settings.port:
            ports.setdefault((host, port), set()).update(paths)
    return ports


def only(paths: Collection[str], app: ASGIApp) -> ASGIApp:
    not_found = PlainTextResponse(f"this port serves only {', '.join(sorted(paths))}\n", 404)

    async def dispatch(scope: Scope, receive: Receive, send: Send) -> None:
        await (app if scope["path"] in paths else not_found)(scope, receive, send)

    return dispatch
