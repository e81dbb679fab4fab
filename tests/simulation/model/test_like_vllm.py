"""The model admits, chunks, preempts and frees as vLLM's own Scheduler was recorded doing, step for step."""

from dataclasses import astuple, replace

import pytest

from router.simulation.model import H20_QWEN3_30B, Engine, EngineConfig, Hardware, ReadResult, Request, VirtualClock
from tests.simulation.model.scripts import ANSWER_TOKEN, BLOCK, RECORDING, SCRIPTS, Step, play


class OneSecondSteps(Hardware):
    def step_s(self, *_):
        return 1.0

    def transfer_s(self, tokens, busy):
        return 0.0


class Source:
    done = None

    def read(self, content, done):
        self.done = done

    def renew(self): ...

    def release(self): ...


class Model:
    def __init__(self, script):
        hardware = OneSecondSteps(*astuple(H20_QWEN3_30B))
        config = EngineConfig(hardware, kv_tokens=script.blocks * BLOCK, noise=0, max_run_steps=1, lease_s=1e6)
        self._clock = VirtualClock()
        self._engine = Engine(
            self._clock, replace(config, max_step_tokens=script.step_tokens, max_running=script.max_running)
        )
        self._requests, self._sources, self._actions, self._now = {}, {}, [], 0
        schedule = self._engine.scheduler.schedule

        def recorded():
            batch = schedule()
            self._chunks = [(request.id, tokens) for request, tokens in batch.chunks]
            return batch

        self._engine.scheduler.schedule = recorded
        self._clock.call_at(0, self._act)

    def add(self, arrival):
        tokens = arrival.prompt + [ANSWER_TOKEN] * arrival.max_tokens
        hashes = [hash(tuple(tokens[:end])) for end in range(BLOCK, len(tokens) + 1, BLOCK)]
        request = Request(arrival.id, arrival.tokens, arrival.max_tokens, hashes, lambda *_: None)
        request.keep_kv = arrival.leg == "prefill"
        if arrival.leg == "decode":
            request.source = self._sources[arrival.id] = Source()
        self._requests[arrival.id] = request
        self._actions.append(lambda: self._engine.submit(request))

    def abort(self, name):
        self._actions.append(lambda: self._engine.abort(self._requests[name]))

    def deliver(self, name):
        self._actions.insert(0, lambda: self._sources[name].done(ReadResult.RIGHT))

    def release(self, name):
        self._actions.insert(0, lambda: self._engine.leases.release(name))

    def step(self):
        self._chunks = []
        self._clock.call_at(self._now + 1, self._act)  # set first, so it comes just before this step's end
        self._clock.run(self._now + 0.5)
        self._now += 1
        return Step(
            chunks=self._chunks,
            receiving=[name for name, request in self._requests.items() if request.loading],
            pinned=[name for name, r in self._requests.items() if r.keep_kv and r.finished and r.blocks],
            waiting=self._engine.state().num_waiting,
            free_blocks=self._engine.state().gpu_blocks_free,
        )

    def _act(self):
        actions, self._actions = self._actions, []
        for action in actions:
            action()


@pytest.mark.parametrize("name", SCRIPTS)
def test_steps_are_vllms(name):
    sections = [section.splitlines() for section in RECORDING.read_text().split("\n\n")]
    recorded = {title: steps for title, *steps in sections}
    assert play(SCRIPTS[name], Model(SCRIPTS[name])) == recorded[name]
