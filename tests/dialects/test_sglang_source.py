"""The bodies for SGLang's workers, read by its own request classes (SGLANG_SOURCE: its unpacked wheel)."""

import importlib
import os
import sys
from pathlib import Path
from types import ModuleType

import pytest

from tests.dialects.fleets import CHAT, COMPLETIONS, MESSAGES, RESPONSES, fleet_of

pytestmark = pytest.mark.skipif("SGLANG_SOURCE" not in os.environ, reason="set SGLANG_SOURCE to an unpacked wheel")
_PACKAGES = ("", ".srt", ".srt.entrypoints", ".srt.entrypoints.openai", ".srt.entrypoints.anthropic")


@pytest.fixture(scope="module")
def protocols():
    """The two modules, without their packages' own imports, which need a GPU stack."""
    for suffix in (*_PACKAGES, ".utils"):
        name = f"sglang{suffix}"
        sys.modules[name] = ModuleType(name)
        sys.modules[name].__path__ = [str(Path(os.environ["SGLANG_SOURCE"], *name.split(".")))]
    sys.modules["sglang.utils"].convert_json_schema_to_str = None
    yield [importlib.import_module(f"sglang.srt.entrypoints.{api}.protocol") for api in ("openai", "anthropic")]
    for name in [name for name in sys.modules if name.partition(".")[0] == "sglang"]:
        del sys.modules[name]


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS, RESPONSES, MESSAGES])
async def test_both_legs_parse_and_every_added_field_is_one_that_sglang_reads(protocols, path):
    openai, anthropic = protocols
    kind = {
        CHAT: openai.ChatCompletionRequest,
        COMPLETIONS: openai.CompletionRequest,
        RESPONSES: openai.ResponsesRequest,
        MESSAGES: anthropic.AnthropicMessagesRequest,
    }[path]
    async with fleet_of("sglang", engines={"data_parallel_size": 2}, data_parallel_size=2) as fleet:
        await fleet.answers_right(path, stream=True)
        legs = [fleet.prefill.legs[0], fleet.decode.legs[0]]
    assert all(leg.json.keys() <= kind.model_fields.keys() for leg in legs)
    first, second = (kind.model_validate(leg.json) for leg in legs)
    assert first.pd_routing_kwargs() == second.pd_routing_kwargs()
    assert (first.bootstrap_host, first.bootstrap_port) == ("127.0.0.1", fleet.prefill.side_ports[0])
    assert first.bootstrap_room == legs[0].json["bootstrap_room"] < 1 << 63
    assert first.disagg_prefill_dp_rank == int(legs[0].headers["x-data-parallel-rank"])
    assert (first.stream, second.stream) == (False, True)


def test_its_models_name_the_owner_that_detection_looks_for(protocols):
    assert protocols[0].ModelCard(id="m").owned_by == "sglang"
