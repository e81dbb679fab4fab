"""One engine without noise, which notes when each request's tokens come."""

from router.simulation.model import Engine, EngineConfig, Request, VirtualClock


class Bench:
    def __init__(self, clock=None, shared_store=None, **config):
        self.clock = clock or VirtualClock()
        self.engine = Engine(self.clock, EngineConfig(**{"noise": 0, **config}), shared_store=shared_store)
        self.counters = self.engine.counters
        self.first_at, self.last_at = {}, {}
        self._count = 0

    def submit(self, tokens, max_tokens, text=None, **fields):
        """Prompts of one `text` are prefixes of each other. Without it, the prompt is new."""
        self._count += 1
        name = f"r{self._count}"
        hashes = [hash((text or name, index)) for index in range(tokens // self.engine.config.block_size)]
        request = Request(name, tokens, max_tokens, hashes, self._on_tokens, **fields)
        self.engine.submit(request)
        return request

    def serve(self, *arguments, **fields):
        """Submits a request, and runs until just after its end."""
        request = self.submit(*arguments, **fields)
        while not request.finished:
            self.clock.run(self.clock.now() + 0.01)
        return request

    def _on_tokens(self, request, count):
        self.first_at.setdefault(request, self.clock.now())
        self.last_at[request] = self.clock.now()
