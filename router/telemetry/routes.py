"""/metrics, which is open, and the admin routes that explain."""

from itertools import islice
from typing import Annotated

import msgspec
from fastapi import APIRouter, Query, Response

from router.errors import RequestError
from router.service import Service
from router.telemetry.explanation import explain
from router.telemetry.exposition import CONTENT_TYPE
from router.telemetry.recent import MAX_RECENT
from router.telemetry.scrape import scrape
from router.telemetry.slices import gather_slowly
from router.telemetry.summary import Summary, summarise


def open_routes(service: Service) -> APIRouter:
    routes = APIRouter()

    @routes.get("/metrics")
    async def metrics() -> Response:
        return Response(await scrape(service), media_type=CONTENT_TYPE)

    return routes


def decision_routes(service: Service) -> APIRouter:
    routes, telemetry = APIRouter(), service.telemetry

    @routes.get("/decisions")
    async def decisions(limit: Annotated[int, Query(ge=1, le=MAX_RECENT)] = 100, troubled: bool = False) -> Response:
        oldest_open = [] if troubled else list(islice(telemetry.recent.open.values(), limit))
        ended = list(islice(telemetry.recent.newest(troubled=troubled), limit))
        lists = {"in_flight": oldest_open, "decisions": ended}
        return _json({name: await gather_slowly(summarise(d, Summary) for d in each) for name, each in lists.items()})

    @routes.get("/decisions/{request_id:path}")
    async def decision(request_id: str) -> Response:
        if (found := telemetry.recent.find(request_id)) is None:
            message = f"no recent request has the id {request_id[:200]!r}; --decision-log keeps more of them"
            raise RequestError(404, "decision_not_found", message)
        return _json(explain(found, telemetry.store_dialects))

    return routes


def _json(content: object) -> Response:
    headers = {"cache-control": "no-store", "x-content-type-options": "nosniff"}
    return Response(msgspec.json.encode(content, enc_hook=str), headers=headers, media_type="application/json")
