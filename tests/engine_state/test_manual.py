"""P2_ENGINE_STATE.md's examples, run as they are written."""

import os
import re
import subprocess
from dataclasses import fields
from pathlib import Path
from types import SimpleNamespace as Bag

from engine_state.record import EngineState
from tests.support.engines import ScriptedEngine
from tests.support.programs import require
from tests.support.router import routed, until

MANUAL = (Path(__file__).parents[2] / "P2_ENGINE_STATE.md").read_text()


def example(language):
    return re.findall(rf"(?s)```{language}\n(.*?)```", MANUAL)[-1]


async def router_sees_the_example(uri, publish):
    async with (
        ScriptedEngine() as engine,
        routed(worker_urls=[f"my-engine={engine.url}"], engine_state_uri=uri) as router,
    ):
        member = router.member(engine)
        await until(lambda: publish() or member.report)
        load = member.load(member.report.received_at)
    assert (load.source, load.running, load.waiting) == ("feed", 2, 1)
    assert (load.kv_used_frac, load.max_prefill_remaining) == (0.25, 900)


async def test_publishing_from_python(uri):
    running = [Bag(tokens_left=900), Bag(tokens_left=0)]
    names = {"uri": uri, "scheduler": Bag(running=running, waiting=[Bag()], used_blocks=1, total_blocks=4)}
    exec(example("python"), names)
    try:
        await router_sees_the_example(uri, lambda: None)
    finally:
        names["publisher"].stop()


async def test_publishing_from_a_shell(uri, tmp_path, redis_server):
    require("redis-cli")
    environment = os.environ | {"folder": str(tmp_path), "uri": redis_server.uri}

    def publish():
        subprocess.run(["sh", "-ec", example("sh")], env=environment, check=True, capture_output=True)

    await router_sees_the_example(uri, publish)


def test_every_field_is_described():
    assert [field.name for field in fields(EngineState) if f"`{field.name}`" not in MANUAL] == []
