"""The admin routes over the fleet's members."""

import time

from fastapi import APIRouter

from router.service import Service


def worker_routes(service: Service) -> APIRouter:
    routes = APIRouter()

    @routes.get("/workers")
    async def workers() -> dict[str, object]:
        now = time.monotonic()
        listed = [
            {
                "id": engine.name,
                "url": engine.spec.address.url,
                "role": engine.role,
                "status": engine.health.status,
                "is_healthy": engine.health.status == "up",
                "state_source": engine.load(now).source,
                "load": len(engine.ledger.open),
            }
            for engine in service.fleet
        ]
        return {"workers": listed, "total": len(listed)}

    return routes
