"""vLLM's MooncakeConnector. The first rank's side port is the bootstrap server."""

from urllib.parse import urlsplit

from router.simulation.server.refusal import internal_error
from tests.support.connectors.peers import LISTENING, Peer, Pull


class MooncakeConnector(Peer):
    name = "MooncakeConnector"
    crashed = False  # the real scheduler would have failed an assertion

    def side_reply(self, path):
        if path == "/query":
            entries = [
                {"engine_id": rank.site.engine_id, "worker_addr": {"0": {"0": "tcp://"}}} for rank in self.site.ranks
            ]
            return dict(enumerate(entries))

    def prepare(self, body, request, finish_reason):
        params = body.kv_transfer_params or {}
        request.source = self._source(params)
        if params.get("do_remote_decode") and not request.source:
            self._check_role_is_not("decode")
            if params.get("transfer_id") and finish_reason == "length":
                self.hold_when_done(request, params["transfer_id"])

    def refused(self, body):
        if source := self._source(body.kv_transfer_params or {}):
            source.release()

    def cached_tokens(self, body, request):
        params = body.kv_transfer_params or {}
        if params.get("do_remote_prefill"):
            return params.get("remote_prefill_cached_tokens", request.prompt_tokens)
        return super().cached_tokens(body, request)

    def _source(self, params):
        if not params.get("do_remote_prefill"):
            return None
        self._check_role_is_not("prefill")
        address = urlsplit(params.get("remote_bootstrap_addr", ""))
        server = LISTENING.get(address.port) if address.scheme == "http" and not address.path else None
        ranks = server.site.ranks if server else ()
        holder = next((rank for rank in ranks if rank.site.engine_id == params.get("remote_engine_id")), None)
        return Pull(holder, params.get("transfer_id"))

    def _check_role_is_not(self, role):
        if self.site.engine.config.role == role:
            self.crashed = True
            raise internal_error()
