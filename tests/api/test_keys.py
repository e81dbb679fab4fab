"""Keys for clients, engines and admin routes are kept apart, and TLS works on both sides."""

import asyncio
import logging
import ssl
from contextlib import asynccontextmanager, suppress

import httpx
import pytest
import trustme

from router.api.auth import check_admin
from router.errors import RequestError, UsageError
from tests.support.engines import ScriptedEngine, running
from tests.support.router import completion, pair, routed, text_of, until

COMPLETIONS = "/v1/completions"
KEYS = {"client_api_key": ["client-secret"], "admin_api_key": "admin-secret", "api_key": "engine-secret"}


def bearer(key):
    return {"authorization": f"Bearer {key}"}


async def test_each_key_opens_only_its_own_door_and_none_is_logged(caplog):
    caplog.set_level(logging.DEBUG, "router")
    async with pair({"api_key": "engine-secret"}, **KEYS) as (router, *engines):
        for owner in ("client", "admin", "engine", "nobody"):
            headers = bearer(f"{owner}-secret")
            replies = [
                await router.http.post(COMPLETIONS, json=completion("a private prompt"), headers=headers),
                await router.http.get("/v1/models", headers=headers),
                await router.http.get("/workers", headers=headers),
            ]
            opened = [owner == "client", owner == "client", owner == "admin"]
            assert [reply.status_code for reply in replies] == [200 if each else 401 for each in opened]
        assert text_of(await router.http.post(COMPLETIONS, json=completion(), headers={"x-api-key": "client-secret"}))
        assert [(await router.http.get(path)).status_code for path in ("/health", "/readiness")] == [200, 200]
        seen = [request.headers for engine in engines for request in engine.requests]
        assert "secret" not in repr(router.service.settings)
    assert all(headers["authorization"] == "Bearer engine-secret" and "x-api-key" not in headers for headers in seen)
    assert "secret" not in caplog.text and "private prompt" not in caplog.text


async def test_a_router_with_no_keys_passes_the_clients_key_on():
    async with pair({"api_key": "theirs"}) as (router, _, _):
        assert text_of(await router.http.post(COMPLETIONS, json=completion(), headers=bearer("theirs")))
        assert (await router.http.get("/v1/models", headers=bearer("theirs"))).json()["data"][0]["id"] == "sim"
        assert (await router.http.post(COMPLETIONS, json=completion())).status_code == 401
        assert (await router.http.get("/v1/models")).status_code == 401


async def test_admin_routes_with_no_key_refuse_other_sites_and_proxies():
    async with pair() as (router, _, _):
        for headers, status in [
            ({}, 200),
            ({"origin": router.url, "sec-fetch-site": "same-origin"}, 200),
            ({"origin": "http://localhost:1"}, 403),
            ({"origin": "null"}, 403),
            ({"sec-fetch-site": "cross-site"}, 403),
            ({"host": "rebound.example", "origin": "http://rebound.example"}, 403),
            ({"x-forwarded-for": "192.0.2.1"}, 403),
        ]:
            assert (await router.http.get("/workers", headers=headers)).status_code == status, headers


def test_admin_routes_with_no_key_refuse_other_hosts():
    check_admin(None, {"headers": [], "client": ("::ffff:127.0.0.1", 1)})
    with pytest.raises(RequestError, match="only on loopback"):
        check_admin(None, {"headers": [(b"host", b"localhost")], "client": ("192.0.2.1", 1)})


@asynccontextmanager
async def behind_tls(engine, context):
    async def copy(reader, writer):
        with suppress(OSError):
            while data := await reader.read(65536):
                writer.write(data)
        writer.close()

    async def relay(reader, writer):
        upstream = await asyncio.open_connection("127.0.0.1", engine.port)
        await asyncio.gather(copy(reader, upstream[1]), copy(upstream[0], writer))

    server = await asyncio.start_server(relay, "127.0.0.1", 0, ssl=context)
    yield f"https://127.0.0.1:{server.sockets[0].getsockname()[1]}"
    server.close()


async def test_tls_on_both_sides_with_a_client_certificate(tmp_path):
    authority, trusted, own = trustme.CA(), tmp_path / "ca.pem", tmp_path / "own.pem"
    certificate = authority.issue_cert("127.0.0.1")
    authority.cert_pem.write_to_path(trusted)
    certificate.private_key_and_cert_chain_pem.write_to_path(own)
    engine_side = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=trusted)
    engine_side.verify_mode = ssl.CERT_REQUIRED
    certificate.configure_cert(engine_side)
    async with running(ScriptedEngine()) as (engine,), behind_tls(engine, engine_side) as url:
        async with (
            routed(worker_urls=[url], tls_cert_path=own, ca_cert_paths=[trusted], client_cert_path=own) as router,
            httpx.AsyncClient(verify=ssl.create_default_context(cafile=trusted), trust_env=False) as http,
        ):
            assert router.url.startswith("https:")
            assert text_of(await http.post(router.url + COMPLETIONS, json=completion(stream=True)))
        async with routed(worker_urls=[url], client_cert_path=own) as router:
            (member,) = router.service.fleet
            await until(lambda: "CERTIFICATE_VERIFY_FAILED" in member.health.cause)


@pytest.mark.parametrize("setting", ["tls_cert_path", "client_cert_path"])
async def test_a_missing_certificate_is_named(setting, tmp_path):
    with pytest.raises(UsageError, match=r"gone\.pem"):
        async with routed(worker_urls=["127.0.0.1:1"], **{setting: tmp_path / "gone.pem"}):
            pass
