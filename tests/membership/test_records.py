import time

import pytest

from router.errors import UsageError
from router.membership import records
from tests.membership.helpers import is_up, roles, under_load
from tests.support.engines import ScriptedEngine, running
from tests.support.redis import RedisServer
from tests.support.router import routed, until


async def test_engines_join_by_their_records_outlast_the_store_and_leave_when_stopped(monkeypatch):
    monkeypatch.setattr(records, "_SILENT_S", 0.3)
    with RedisServer() as redis:
        engines = [ScriptedEngine(role=role, state_uri=redis.uri) for role in ("prefill", "decode", "mixed")]
        async with running(*engines), routed(discover=True, engine_state_uri=redis.uri) as router:
            await until(lambda: all(is_up(router, engine) for engine in engines))
            assert roles(router) == {engine.url: engine.config.role for engine in engines}
            redis.kill()
            async with under_load(router) as more:
                await until(lambda: not any(engine.fresh_report(time.monotonic()) for engine in router.service.fleet))
                await more()
            assert len(roles(router)) == 3
            await engines[2].stop()
            await until(lambda: len(router.service.fleet) == 2)


@pytest.mark.parametrize("discover", [False, True])
async def test_a_record_adds_no_engine_without_the_flag_and_overrules_no_flag(tmp_path, discover):
    uri = tmp_path.as_uri()
    async with (
        running(ScriptedEngine(state_uri=uri), ScriptedEngine(state_uri=uri)) as (declared, stranger),
        routed(decode=[declared], engine_state_uri=uri, discover=discover) as router,
    ):
        ties = router.service.fleet.ties.records
        await until(lambda: len(ties) == 2 and all(tie.heard_at - tie.first_heard_at > 1 for tie in ties.values()))
        assert roles(router) == {declared.url: "decode"} | ({stranger.url: "mixed"} if discover else {})


async def test_discover_needs_a_store():
    with pytest.raises(UsageError, match="needs --engine-state-uri"):
        async with routed(discover=True):
            pass
