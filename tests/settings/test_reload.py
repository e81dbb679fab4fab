import logging

import httpx
import pytest

from router.serve import listening
from router.settings import Loader, Settings
from router.settings.reload import LIVE, Reloader
from tests.support.engines import ScriptedEngine, running
from tests.support.router import completion, until


@pytest.fixture(autouse=True)
def quick(monkeypatch, caplog):
    monkeypatch.setattr(Reloader, "period_s", 0.02)
    caplog.set_level(logging.INFO)


def test_every_live_setting_exists():
    assert Settings.model_fields.keys() >= LIVE


async def test_a_changed_file_is_taken_whole_or_not_at_all(tmp_path, caplog):
    link = tmp_path / "router.yaml"

    async def save(text, logged):
        """As Kubernetes updates a ConfigMap: by swapping a link."""
        caplog.clear()
        target = tmp_path / f"{hash(text)}.yaml"
        target.write_text(text)
        (tmp_path / "next").symlink_to(target)
        (tmp_path / "next").replace(link)
        await until(lambda: logged in caplog.text)

    async def status(key):
        reply = await http.post(f"{router.url}/v1/completions", json=completion(), headers={"x-api-key": key})
        return reply.status_code

    async with running(ScriptedEngine(), ScriptedEngine()) as (old, new), httpx.AsyncClient(trust_env=False) as http:
        await save(f"engine: {old.url}\nclient_api_key: one", "")
        loader = Loader(["--config", str(link), "--port", "0"], {})
        async with listening(loader.load(), loader) as router:
            service = router.service
            await save(f"engine: {new.url}\nclient_api_key: two\nretries: 1\npolicy: random\nhost: '::1'", "restart")
            assert "a restart is needed to change host" in caplog.text
            assert (await status("one"), await status("two")) == (401, 200)
            assert (len(old.generations), len(new.generations)) == (0, 1)
            assert service.context.limits.retries == 1 and type(service.placer.policy).__name__ == "RandomChoice"

            for bad in ("retries: [", "polcy: cost", "policy: nonesuch", f"decode: {old.url}"):
                await save(f"engine: {old.url}\nclient_api_key: three\n{bad}", "keeping the old settings")
            await save("", "keeping the old settings")
            assert await status("two") == 200 and not old.generations

            await save(f"engine: {new.url}", "a restart is needed to change client_api_key")
            assert await status("none") == 401


async def test_an_emptied_file_removes_no_engine(tmp_path, caplog):
    """As `generate > router.yaml` leaves it, while it runs or if it fails."""
    path = tmp_path / "router.yaml"
    path.write_text("engine: 127.0.0.1:1")
    loader = Loader(["--config", str(path), "--port", "0"], {"PD_ROUTER_ADMIN_API_KEY": "key"})
    async with listening(loader.load(), loader) as router:
        path.write_text("")
        await until(lambda: str(path) in caplog.text)
        assert [engine.draining for engine in router.service.fleet] == [False]
