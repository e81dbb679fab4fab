"""A TensorRT-LLM worker, which refuses every field that it doesn't know. It takes either leg, or a whole request."""

import base64
import hashlib
import hmac
import itertools
import json

from router.simulation.server import bodies, text
from router.simulation.server.refusal import Refusal
from tests.support.connectors.peers import LISTENING, Peer, Pull, as_one_token

_COMMON = (
    "model max_tokens n best_of echo logprobs stop stop_token_ids stream stream_options temperature top_p top_k seed "
    "user ignore_eos min_tokens response_format lora_request disaggregated_params"
)
_FIELDS = {
    "/v1/completions": f"{_COMMON} prompt".split(),
    "/v1/chat/completions": f"{_COMMON} messages prompt_token_ids max_completion_tokens tools tool_choice".split(),
}


def _refusal(message):
    refusal = Refusal(400, message)
    refusal.body = json.dumps({"object": "error", "message": message, "type": "BadRequestError", "code": 400}).encode()
    return refusal


def _forbid_others(fields, known, *place):
    for name in fields.keys() - set(known):
        raise _refusal(str([{"type": "extra_forbidden", "loc": ("body", *place, name)}]))


class OlderTrtllmConnector(Peer):
    owner = "tensorrt_llm"
    parameters = ("request_type", "first_gen_tokens", "ctx_request_id", "encoded_opaque_state", "draft_tokens")
    auth_key = None

    def __init__(self, site):
        super().__init__(site)
        self._ids = itertools.count(2048)

    def receive(self, exchange, serve):
        if exchange.path not in _FIELDS:
            return serve()
        fields = json.loads(exchange.body)
        _forbid_others(fields, _FIELDS[exchange.path])
        exchange.headers = {name: value for name, value in exchange.headers.items() if name != "x-request-id"}
        if params := fields.get("disaggregated_params"):
            _forbid_others(params, self.parameters, "disaggregated_params")
            leg = {"context_only": self._context, "generation_only": self._generation}[params["request_type"]]
            leg(exchange, fields, params)
            exchange.body = json.dumps(fields).encode()
        serve()

    def prepare(self, body, request, finish_reason):
        params = body.kv_transfer_params or {}
        if "hold" in params and finish_reason == "length":
            self.hold_when_done(request, params["hold"], self.site.ranks[0])
        elif "port" in params:
            request.source = Pull(LISTENING.get(params["port"]), params["name"])

    def _context(self, exchange, fields, params):
        if fields.get("stream"):
            raise _refusal("a context request can't be streamed")
        body = bodies.parse(exchange.body, chat=None)
        for prompt in bodies.prompts(body):
            bodies.check_limits(body, len(prompt) // text.TOKEN_BYTES, self.site.engine.config.context_tokens)
        name, respond = params.get("disagg_request_id") or next(self._ids), exchange.respond
        as_one_token(fields)
        fields |= {"kv_transfer_params": {"hold": name}, "return_token_ids": True}

        def with_parameters(status, body=b"", *rest):
            if status == 200:
                reply = json.loads(body)
                (choice,) = reply["choices"]
                reply["prompt_token_ids"] = reply.get("prompt_token_ids") or choice.pop("prompt_token_ids")
                choice["disaggregated_params"] = dict.fromkeys(self.parameters) | params
                if choice["finish_reason"] == "length":
                    state = base64.b64encode(b"%d" % self.port).decode()
                    held = {"ctx_request_id": name, "encoded_opaque_state": state}
                    choice["disaggregated_params"] |= {**held, "first_gen_tokens": choice.pop("token_ids")}
                body = json.dumps(reply).encode()
            respond(status, body, *rest)

        exchange.respond = with_parameters

    def _generation(self, exchange, fields, params):
        if self.auth_key:
            signed = {"ctx_info_endpoint": params.get("ctx_info_endpoint")}
            signed["encoded_opaque_state"] = params["encoded_opaque_state"]
            mac = hmac.new(self.auth_key.encode(), json.dumps(signed).replace(" ", "").encode(), hashlib.sha256)
            if exchange.headers.get("x-trtllm-disagg-auth") != f"sha256={mac.hexdigest()}":
                raise _refusal("Invalid internal disaggregated request authentication")
        ids = fields.get("prompt_token_ids") or fields.get("prompt")
        if not params.get("first_gen_tokens") or not isinstance(ids, list):
            raise _refusal("a generation request needs the context worker's first token and prompt ids")
        if [text.from_ids(ids)] != bodies.prompts(bodies.parse(exchange.body, chat=None)):
            raise _refusal("the prompt's ids are not those of its messages")
        port = int(base64.b64decode(params["encoded_opaque_state"]))
        fields["kv_transfer_params"] = {"port": port, "name": params["ctx_request_id"]}


class TrtllmConnector(OlderTrtllmConnector):
    parameters = (*OlderTrtllmConnector.parameters, "disagg_request_id", "ctx_info_endpoint", "ctx_dp_rank")

    def receive(self, exchange, serve):
        params = json.loads(exchange.body).get("disaggregated_params") if exchange.path in _FIELDS else None
        if params and not 1 << 40 <= (params.get("disagg_request_id") or 0) < 1 << 63:
            raise _refusal("a leg needs the id that it shares with the other")
        super().receive(exchange, serve)
