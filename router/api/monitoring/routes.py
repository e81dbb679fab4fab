"""/metrics, which is open, and the admin routes that explain."""

from itertools import islice
from typing import Annotated

import msgspec
from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import HTMLResponse

from router.api.auth import check_admin
from router.api.monitoring.scrape import scrape
from router.api.monitoring.status import status
from router.errors import RequestError
from router.service import Service
from router.telemetry.explanation import explain
from router.telemetry.exposition import CONTENT_TYPE
from router.telemetry.page import load_page
from router.telemetry.recent import MAX_RECENT
from router.telemetry.slices import gather_slowly
from router.telemetry.summary import Summary, summarise


def open_routes(service: Service) -> APIRouter:
    routes, page = APIRouter(), load_page()

    @routes.get("/metrics")
    async def metrics() -> Response:
        return Response(await scrape(service), media_type=CONTENT_TYPE)

    @routes.get("/")
    async def status_page(request: Request) -> Response:
        """A browser can't send a key with its first request, so a refusal is the same page, which then asks for it."""
        try:
            check_admin(service.settings.admin_api_key, request.scope)
        except RequestError as error:
            return HTMLResponse(page.html, error.status, {**page.headers, "www-authenticate": "Bearer"})
        return HTMLResponse(page.html, headers=page.headers)

    return routes


def decision_routes(service: Service) -> APIRouter:
    routes, telemetry = APIRouter(), service.telemetry

    @routes.get("/status")
    async def page_data() -> Response:
        return _json(await status(service))

    @routes.get("/decisions")
    async def decisions(limit: Annotated[int, Query(ge=1, le=MAX_RECENT)] = 100, troubled: bool = False) -> Response:
        telemetry.record_ended()
        oldest_open = [] if troubled else list(islice(telemetry.recent.open.values(), limit))
        ended = list(islice(telemetry.recent.newest(troubled=troubled), limit))
        lists = {"in_flight": oldest_open, "decisions": ended}
        return _json({name: await gather_slowly(summarise(d, Summary) for d in each) for name, each in lists.items()})

    @routes.get("/decisions/{request_id:path}")
    async def decision(request_id: str) -> Response:
        telemetry.record_ended()
        if (found := telemetry.recent.find(request_id)) is None:
            message = f"no recent request has the id {request_id[:200]!r}; --decision-log keeps more of them"
            raise RequestError(404, "decision_not_found", message)
        return _json(explain(found))

    return routes


def _json(content: object) -> Response:
    headers = {"cache-control": "no-store", "x-content-type-options": "nosniff"}
    return Response(msgspec.json.encode(content, enc_hook=str), headers=headers, media_type="application/json")
