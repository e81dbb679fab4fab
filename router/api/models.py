"""The models that the fleet serves."""

from router.errors import RequestError
from router.service import Service
from router.transport.reply import Reply, TransportError

_MAX_NAMED = 50


def known_models(service: Service) -> dict[str, dict[str, object]]:
    return {name: entry for engine in service.fleet for name, entry in engine.models.items()}


async def require_model(service: Service, model: str | None) -> None:
    """For a model that no engine lists. It passes while an engine is up whose list couldn't be had."""
    fleet = service.fleet
    if any(not engine.models and engine.health.status != "down" for engine in fleet):
        return
    await service.prober.refresh_models()
    if not fleet.lists(model) and (names := sorted(known_models(service))):
        message = f"the model {model!r} does not exist; the models are {', '.join(names[:_MAX_NAMED])}"
        raise RequestError(404, "model_not_found", message)


async def ask_an_engine(service: Service, lines: bytes) -> Reply:
    """For engines that list their models only to a client with a key."""
    for engine in [engine for engine in service.fleet if engine.health.status == "up"][:3]:
        try:
            return await service.links.fetch(engine.spec.address, "GET", "/v1/models", lines, timeout_s=5.0)
        except TransportError:
            continue
    raise RequestError(503, "no_engine", "no engine is up to list its models")
