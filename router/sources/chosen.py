"""Puts together the sources that the settings switch on."""

from collections.abc import Awaitable, Callable
from importlib.util import find_spec
from typing import TYPE_CHECKING

from router.errors import UsageError
from router.placement.placer import Placer
from router.placement.prompt import PromptReader
from router.settings import Settings
from router.sources.counts import Counts
from router.sources.events.tokenizer import Tokenizer
from router.sources.scrapes.scraper import Scraper
from router.transport.links import Links

if TYPE_CHECKING:
    from router.sources.events.index import KvIndex


class Sources:
    """Raises UsageError."""

    def __init__(self, settings: Settings, placer: Placer, prompts: PromptReader, links: Links) -> None:
        self.counts = Counts()
        self.chores: list[Callable[[], Awaitable[None]]] = []
        self.tokenizer: Tokenizer | None = None
        if settings.scrape_interval_secs is not None:
            if settings.scrape_interval_secs > settings.engine_state_stale_secs / 2:
                raise UsageError("--scrape-interval-secs must be at most half of --engine-state-stale-secs")
            self.chores.append(Scraper(placer.fleet, links, self.counts, period_s=settings.scrape_interval_secs).run)
        if settings.prefix_index == "exact":
            index = placer.exact = _kv_index(settings, placer, links, self.counts)
            placer.before_booking.append(index.expect)
            prompts.keep_token_ids = True
            self.tokenizer = Tokenizer(links, self.counts, index.followed, timeout_s=settings.tokenize_timeout_secs)
            self.chores.append(index.run)
        elif settings.kv_events_port or settings.kv_events_replay_port:
            raise UsageError("--kv-events-port needs --prefix-index exact")


def _kv_index(settings: Settings, placer: Placer, links: Links, counts: Counts) -> "KvIndex":
    if find_spec("zmq") is None:
        raise UsageError("--prefix-index exact needs pyzmq: install pd-router with its kv-events extra")
    from router.sources.events.index import KvIndex
    from router.sources.events.publishers import GivenPorts

    if settings.kv_events_replay_port and not settings.kv_events_port:
        raise UsageError("--kv-events-replay-port needs --kv-events-port")
    ports = GivenPorts(settings.kv_events_port, settings.kv_events_replay_port) if settings.kv_events_port else None
    return KvIndex(placer.fleet, links, counts, ports=ports, max_blocks=settings.exact_index_blocks)
