"""vLLM's NixlConnector: the prefill engine returns parameters, with which the decode engine pulls the KV."""

import msgspec

from router.fleet.engine import Engine
from router.handoff.dialects.base import Dialect, Handoff
from router.handoff.request import Request

_HOLD_FOR_DECODE = msgspec.Raw(b'{"do_remote_decode":true,"do_remote_prefill":false}')
_NO_SUCH_MODEL = "pd-router-release"


class _Prefilled(msgspec.Struct):
    kv_transfer_params: msgspec.Raw = msgspec.Raw(b"null")


class _Parameters(msgspec.Struct):
    remote_engine_id: str | None = None


_decode_reply = msgspec.json.Decoder(_Prefilled).decode
_decode_parameters = msgspec.json.Decoder(_Parameters).decode


class NixlHandoff(Handoff):
    leased = True

    def prefill_body(self) -> bytes:
        return self.request.one_token_body({"kv_transfer_params": _HOLD_FOR_DECODE})

    def accept(self, prefill_reply: bytes) -> bool:
        try:
            self._parameters = _decode_reply(prefill_reply).kv_transfer_params
            engine_id = _decode_parameters(self._parameters).remote_engine_id
        except (ValueError, RecursionError):
            return False
        if engine_id is not None:
            self.source_identity = engine_id.partition("_dp")[0]
        return engine_id is not None

    def decode_body(self) -> bytes:
        return self.request.body_with({"kv_transfer_params": self._parameters})

    def release_body(self) -> bytes:
        """vLLM has no route for this, but frees the blocks of a hand-off that it refuses."""
        refused = {"model": _NO_SUCH_MODEL, "prompt": "x", "max_tokens": 1, "kv_transfer_params": self._parameters}
        return msgspec.json.encode(refused)


class Nixl(Dialect):
    async def begin(self, request: Request, source: Engine) -> Handoff:
        return NixlHandoff(request, source)
