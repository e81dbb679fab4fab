"""A real kube-apiserver over etcd, on loopback. No kubelet runs, so tests write the pods' status themselves."""

import asyncio
import json
import subprocess
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx
import trustme
import yaml

from tests.support.programs import require
from tests.support.redis import free_port

CHART = Path(__file__).parents[2] / "deploy/helm/pd-router"


class Cluster:
    def __init__(self, folder, port, http):
        self.folder, self.port, self.http = folder, port, http

    def call(self, method, path, body=None):
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        reply = self.http.request(method, path, content=body and json.dumps(body), headers={"content-type": kind})
        assert reply.is_success, reply.text
        return reply.json()

    def kubeconfig(self, token, port=None):
        server = {"server": f"https://127.0.0.1:{port or self.port}", "certificate-authority": f"{self.folder}/ca.pem"}
        config = {
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        path = self.folder / f"kubeconfig-{time.time_ns()}"
        path.write_text(yaml.safe_dump(config))
        path.chmod(0o600)
        return str(path)

    def install(self, namespace, *values):
        """Installs the chart where pods must meet the strictest security standard. Returns Helm's warnings."""
        labels = {"pod-security.kubernetes.io/warn": "restricted"}
        self.call("POST", "/api/v1/namespaces", {"metadata": {"name": namespace, "labels": labels}})
        command = [require("helm"), "install", "pd-router", CHART, "--namespace", namespace]
        command += [f"--set={value}" for value in values]
        environ = {"KUBECONFIG": self.kubeconfig("admin"), "HOME": str(self.folder)}
        done = subprocess.run(command, env=environ, capture_output=True, text=True, timeout=200)
        assert done.returncode == 0, done.stderr
        return [line for line in done.stderr.splitlines() if "symbolic link" not in line]

    def token(self, namespace, account):
        path = f"/api/v1/namespaces/{namespace}/serviceaccounts/{account}/token"
        return self.call("POST", path, {"spec": {}})["status"]["token"]


@contextmanager
def running_cluster(folder):
    etcd, api_server = require("etcd"), require("kube-apiserver")
    authority, port = trustme.CA(), free_port()
    authority.cert_pem.write_to_path(folder / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(folder / "server.pem")
    authority.private_key_pem.write_to_path(folder / "accounts.pem")
    (folder / "tokens.csv").write_text("admin,admin,admin,system:masters\n")
    store, peers = f"http://127.0.0.1:{free_port()}", f"http://127.0.0.1:{free_port()}"
    commands = [
        f"""{etcd} --data-dir=etcd --unsafe-no-fsync --listen-client-urls={store} --advertise-client-urls={store}
        --listen-peer-urls={peers} --initial-advertise-peer-urls={peers} --initial-cluster=default={peers}""",
        f"""{api_server} --etcd-servers={store} --bind-address=127.0.0.1 --advertise-address=127.0.0.1
        --secure-port={port} --tls-cert-file=server.pem --tls-private-key-file=server.pem --cert-dir=.
        --token-auth-file=tokens.csv --authorization-mode=RBAC --service-account-issuer=https://127.0.0.1
        --service-account-key-file=accounts.pem --service-account-signing-key-file=accounts.pem
        --service-cluster-ip-range=10.0.0.0/24 --endpoint-reconciler-type=none
        --disable-admission-plugins=ServiceAccount""",
    ]
    with ExitStack() as stack:
        log = stack.enter_context((folder / "log").open("w"))
        for command in commands:
            process = stack.enter_context(subprocess.Popen(command.split(), cwd=folder, stdout=log, stderr=log))
            stack.callback(process.kill)
        options = {"headers": {"authorization": "Bearer admin"}, "verify": False, "trust_env": False, "timeout": 60}
        http = stack.enter_context(httpx.Client(base_url=f"https://127.0.0.1:{port}", **options))
        deadline = time.monotonic() + 240
        while not _is_ready(http):
            assert process.poll() is None and time.monotonic() < deadline, (folder / "log").read_text()[-2000:]
            time.sleep(0.25)
        yield Cluster(folder, port, http)


def _is_ready(http):
    with suppress(httpx.TransportError):
        return http.get("/readyz").status_code == 200


class Cable:
    """Passes TCP connections on to a port, and can be pulled out."""

    def __init__(self, target_port):
        self.plugged, self._target_port, self._writers = True, target_port, []

    def pull(self):
        self.plugged = False
        while self._writers:
            self._writers.pop().transport.abort()

    async def _connect(self, reader, writer):
        if not self.plugged:
            return writer.close()
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self._target_port)
        self._writers += [writer, far_writer]
        await asyncio.gather(self._copy(reader, far_writer), self._copy(far_reader, writer))

    async def _copy(self, reader, writer):
        with suppress(OSError):
            while data := await reader.read(65536):
                writer.write(data)
        writer.close()

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._connect, "127.0.0.1", 0)
        self.port = self._server.sockets[0].getsockname()[1]
        return self

    async def __aexit__(self, *_):
        self.pull()
        self._server.close()
