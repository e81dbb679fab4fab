"""Other routers' command lines. The examples are those in the --help of vllm-router 0.1.17 and SMG 1.13.0."""

import re
from pathlib import Path

import httpx
import pytest

from router.cli import main
from router.errors import UsageError
from router.placement.policies import POLICIES
from router.serve import listening
from router.settings import Settings, load_settings
from router.settings.other_routers import other_routers
from tests.support.engines import ScriptedEngine, running
from tests.support.redis import free_port
from tests.support.router import completion, pair, text_of, until

POOLS = "--decode {d1} --decode {d2}"
EXAMPLES = ["--worker-urls {w1} {w2}"] + [
    f"{flag} {rest}"
    for flag in ("--vllm-pd-disaggregation", "--pd-disaggregation")
    for rest in (
        "--prefill {p1} 9000 --prefill {p2} " + POOLS + " --policy cache_aware",
        "--prefill {p1} 9000 --prefill {p2} none --prefill {p3} " + POOLS,
        "--prefill {p1} --prefill {p2} " + POOLS + " --prefill-policy cache_aware --decode-policy power_of_two",
    )
]
ENGINE = ["--worker-urls", "127.0.0.1:1"]


@pytest.mark.parametrize("line", EXAMPLES)
async def test_an_example_command_line_serves(line):
    roles = {"w": "mixed", "p": "prefill", "d": "decode"}
    engines = {name: ScriptedEngine(role=roles[name[0]]) for name in re.findall(r"{(\w+)}", line)}
    async with running(*engines.values()), httpx.AsyncClient(trust_env=False, timeout=60) as http:
        argv = line.format(**{name: engine.url for name, engine in engines.items()}).split()
        async with listening(load_settings([*argv, "--port", "0"], {})) as router:
            await until(lambda: all(engine.health.status == "up" for engine in router.service.fleet))
            assert text_of(await http.post(f"{router.url}/v1/completions", json=completion()))
    legs = [name[0] for name, engine in engines.items() for _ in engine.generations]
    assert legs == (["p", "d"] if "--prefill" in line else ["w"])


@pytest.mark.parametrize("start", [[], ["launch"]])
def test_only_the_programs_name_changes(start, capsys):
    line = "--epd-disaggregation --encode 127.0.0.1:1 9000 --prefill 127.0.0.1:2 9001 --decode 127.0.0.1:3"
    assert main([*start, *line.split()]) == 2
    assert (
        capsys.readouterr().err
        == "pd-router: --epd-disaggregation is not supported: there is no separate encode stage\n"
    )


def test_every_flag_of_theirs_is_known():
    flags = (Path(__file__).parent / "their_flags.txt").read_text().split("\n", 1)[1].split()
    assert len(flags) > 200
    assert [f for f in flags if not other_routers().knows(f) and f.replace("-", "_") not in Settings.model_fields] == []


def test_the_table_names_only_what_exists_and_hides_none_of_ours():
    table = other_routers()
    assert set(table.policies.values()) <= POLICIES.keys() and table.policies.keys().isdisjoint(POLICIES)
    assert [flag for flag in table.flags() if flag.replace("-", "_") in Settings.model_fields] == []
    advice = " ".join([*table.means.values(), *table.ignored.values(), *table.missing.values()])
    assert {flag.replace("-", "_") for flag in re.findall(r"--([a-z-]+)", advice)} <= Settings.model_fields.keys()


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--pd-disaggregation", {"disaggregate": "always"}),
        ("--disaggregate auto --vllm-pd-disaggregation", {"disaggregate": "auto"}),
        ("--policy kv_aware --decode-policy least_load", {"policy": "lmetric", "decode_policy": "cost"}),
        ("--intra-node-data-parallel-size=2 --disable-retries", {"data_parallel_size": 2, "retries": 0}),
        ("--max-concurrent-requests -1 --log-level warn --backend vllm", {"log_level": "warning"}),
        ("--service-discovery --selector a=b c=d --cors-allowed-origins", {"selector": ["a=b", "c=d"]}),
    ],
)
def test_their_flags_mean_ours(line, expected, caplog):
    assert load_settings([*ENGINE, *line.split()], {}) == Settings(worker_urls=ENGINE[1:], **expected)
    assert not caplog.messages


def test_a_flag_with_no_meaning_gets_one_notice(caplog):
    argv = ["--cache-threshold", "0.5", "--cache-threshold", "0.6", "--max-tree-size", "9", *ENGINE]
    assert load_settings(argv, {}) == Settings(worker_urls=ENGINE[1:])
    assert [message.split(":")[0] for message in caplog.messages] == ["ignoring --cache-threshold, --max-tree-size"]


@pytest.mark.parametrize("line", ["--jwt-issuer x", "--kv-connector moriio", "--backend openai", "--enable-mesh"])
def test_a_flag_that_asks_for_something_missing_is_an_error(line):
    with pytest.raises(UsageError, match=f"{line.split()[0]}.* is not supported: "):
        load_settings([*ENGINE, *line.split()], {})


async def test_the_extra_ports_serve_only_their_own_paths():
    metrics, health = free_port(), free_port()
    async with pair(prometheus_port=metrics, prometheus_host="127.0.0.1", health_check_port=health) as (router, _, _):
        assert "pd_router_" in (await router.http.get(f"http://127.0.0.1:{metrics}/metrics")).text
        assert (await router.http.get(f"http://127.0.0.1:{health}/readiness")).status_code == 200
        for port in (metrics, health):
            assert (await router.http.get(f"http://127.0.0.1:{port}/workers")).status_code == 404
            assert (await router.http.post(f"http://127.0.0.1:{port}/v1/completions", json={})).status_code == 404


async def test_only_allowed_origins_may_call_and_never_the_admin_routes():
    ours, other = {"origin": "https://app.example"}, {"origin": "https://other.example"}
    asking = {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}
    async with pair(cors_allowed_origins=["https://app.example/"]) as (router, _, decode):
        http, allowed = router.http, "access-control-allow-origin"
        assert (await http.options("/v1/completions", headers=ours | asking)).headers[allowed] == ours["origin"]
        assert (await http.options("/v1/completions", headers=other | asking)).status_code == 400
        for stream in (False, True):
            reply = await http.post("/v1/completions", json=completion(stream=stream), headers=ours)
            assert text_of(reply) and reply.headers[allowed] == ours["origin"]
        assert allowed not in (await http.post("/v1/completions", json=completion(), headers=other)).headers
        assert not any("origin" in request.headers for request in decode.generations)
        assert (await http.get("/workers", headers=ours)).status_code == 403
