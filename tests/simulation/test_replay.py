import asyncio
import json
import socket
from itertools import combinations, pairwise

import pytest
from aiohttp import web

from router.errors import UsageError
from router.simulation.replay import main
from router.simulation.replay_prompts import Prompts
from router.simulation.replay_stream import Answer
from router.simulation.workloads import Turn, WorkloadSpec, build_workload
from router.simulation.workloads.traffic import chain

ROLE = b'data: {"choices": [{"delta": {"role": "assistant", "content": ""}}]}\n\n'
TOKEN = 'data: {"choices": [{"delta": {"content": "é"}}]}\r\n\r\n'.encode()
LAST = b'data: {"choices": [{"text": "b", "finish_reason": "length"}]}\n\n'
USAGE = (
    b'data: {"choices": [], "usage": {"prompt_tokens": 100, "completion_tokens": 9,'
    b' "prompt_tokens_details": {"cached_tokens": 25}}}\n\ndata: [DONE]\n\n'
)
QUICK = ["--limit", "4", "--rate", "1000", "--max-think-s", "0"]


class Endpoint:
    def __init__(self):
        self.requests, self.status, self.body = [], 200, ROLE + TOKEN + LAST + USAGE

    async def models(self, request):
        allowed = request.headers.get("Authorization") == "Bearer key"
        return web.json_response({"data": [{"id": "listed"}]}, status=200 if allowed else 401)

    async def complete(self, request):
        self.requests.append((request.path, request.headers, await request.json()))
        return web.Response(status=self.status, body=self.body)


@pytest.fixture
async def endpoint():
    endpoint, app = Endpoint(), web.Application()
    app.add_routes([web.get("/v1/models", endpoint.models), web.post("/v1/{route:.*}", endpoint.complete)])
    runner = web.AppRunner(app)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    endpoint.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
    yield endpoint
    await runner.cleanup()


async def run(*argv):
    return await asyncio.to_thread(main, list(map(str, argv)))


def common(a, b):
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


def test_prompts_have_the_lengths_and_the_sharing_of_the_workload():
    turns = [turn for each in build_workload(WorkloadSpec(limit=6)).conversations for turn in each.turns[:2]]
    turns.append(Turn(chain([(1, 3), (2, 70_000)]), 1))
    prompts = Prompts(salt=1)
    for turn in turns:
        assert len(prompts.text(turn).split()) == len(prompts.token_ids(turn)) == turn.prompt_tokens
    for a, b in combinations(turns, 2):
        shared = len(set(a.block_ids(1)) & set(b.block_ids(1)))
        assert shared <= common(prompts.text(a), prompts.text(b)) // 4 <= shared + 2
        assert shared <= common(prompts.token_ids(a), prompts.token_ids(b)) <= shared + 1
    assert Prompts(salt=2).text(turns[0])[:32] != prompts.text(turns[0])[:32]


def test_a_stream_may_split_anywhere_and_a_role_is_no_token():
    answer, body = Answer(), ROLE + b": keep-alive\n\n" + TOKEN + LAST + USAGE
    for position in range(len(body)):
        answer.feed(body[position : position + 1], position)
    assert body.index(TOKEN) < answer.first_token_at < body.index(LAST) < answer.last_token_at < body.index(USAGE)
    assert (answer.finished, answer.events, answer.output_tokens, answer.cached_tokens) == (True, 2, 9, 25)


async def test_conversations_grow_message_by_message(endpoint, tmp_path):
    assert await run(endpoint.url + "/v1/", "--api-key", "key", "--json", tmp_path / "r.json", *QUICK) == 0
    sessions = {}
    for path, headers, body in endpoint.requests:
        assert (path, body["model"], body["ignore_eos"]) == ("/v1/chat/completions", "listed", True)
        sessions.setdefault(headers["X-Session-Id"], []).append(body["messages"])
    assert len(endpoint.requests) > len(sessions) == 4
    for history in sessions.values():
        assert [message["role"] for message in history[0]] == ["system", "user"]
        for before, after in pairwise(history):
            assert after[:-2] == before
            assert [message["role"] for message in after[-2:]] == ["assistant", "user"]
    document = json.loads((tmp_path / "r.json").read_text())
    assert (document["runs"][0]["requests"], document["runs"][0]["cache_hit_frac"]) == (len(endpoint.requests), 0.25)
    assert document["client_lateness_s"][0]["p99"] > 0


async def test_token_ids_and_outside_traffic(endpoint):
    flags = ["--api", "token-ids", "--no-session-header", "--max-turns", 1, "--limit", 3, "--rate", 1, "--speed", 100]
    outside = ["--outside-every-s", 0.9, "--outside-url", endpoint.url + "/v1/outside"]
    assert await run(endpoint.url, "--model", "m", *flags, *outside) == 0
    paths = sorted(path for path, _, _ in endpoint.requests)
    assert paths == ["/v1/completions"] * 3 + ["/v1/outside/v1/completions"] * 2
    assert all(type(body["prompt"][0]) is int and "X-Session-Id" not in head for _, head, body in endpoint.requests)


@pytest.mark.parametrize(
    ("status", "body", "message"),
    [
        (429, b"slow\x1b down", "HTTP 429: slow  down"),
        (200, TOKEN + b"data: [DONE]\n\n", "no finish_reason"),
        (200, TOKEN + b'data: {"error": {"message": "engine died"}}\n\n', "engine died"),
        (200, b"data: <html>\n\n", "unreadable event"),
    ],
)
async def test_failures_are_counted_and_explained(endpoint, capsys, status, body, message):
    endpoint.status, endpoint.body = status, body
    assert await run(endpoint.url, "--model", "m", *QUICK) == 1
    printed = capsys.readouterr()
    assert message in printed.err
    assert "100.0%" in printed.out


async def test_a_long_replay_stops_if_nothing_succeeds(endpoint, capsys):
    endpoint.status, endpoint.body = 404, b"no such model"
    with pytest.raises(UsageError, match="all failed"):
        await run(endpoint.url, "--model", "m", "--workload", "unshared", "--limit", 5000, "--rate", 100)
    assert "no such model" in capsys.readouterr().err


@pytest.mark.parametrize("path", ["/", "/v1", "/v1/chat/completions", "/v1/completions/"])
async def test_a_pasted_route_names_its_server(endpoint, path):
    assert await run(endpoint.url + path, "--model", "m", *QUICK) == 0
    assert {request[0] for request in endpoint.requests} == {"/v1/chat/completions"}


async def test_a_wrong_key_or_port_is_one_line(endpoint):
    with pytest.raises(UsageError, match="401; check --api-key"):
        await run(endpoint.url, *QUICK)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(UsageError, match="Cannot connect"):
            await run(f"http://127.0.0.1:{closed.getsockname()[1]}", *QUICK)
