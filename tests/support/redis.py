"""A real Redis on a free loopback port, which a test can freeze, kill and restart.

Use `with RedisServer() as server:`, or import the `redis_server` fixture.
"""

import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

from tests.support.programs import require


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class RedisServer:
    """`config` holds lines for redis.conf."""

    def __init__(self, *config, password=None, sentinel=False):
        self._program = require("redis-server")
        self._folder = tempfile.TemporaryDirectory(prefix="redis-")
        self._flags = ["--sentinel"] if sentinel else []
        self._process = None
        self.port = free_port()
        self.socket_path = f"{self._folder.name}/redis.sock"
        self.uri = f"redis://{f':{password}@' if password else ''}127.0.0.1:{self.port}/0"
        lines = ["bind 127.0.0.1", f"port {self.port}", f"dir {self._folder.name}", f"unixsocket {self.socket_path}"]
        lines += [] if sentinel else ['save ""']
        lines += [f'requirepass "{password}"'] if password else []
        self._config = Path(self._folder.name, "redis.conf")
        self._config.write_text("\n".join([*lines, *config, ""]))

    def start(self):
        """Also starts it again after `kill`: empty, on the same port."""
        self._process = subprocess.Popen([self._program, self._config, *self._flags], stdout=subprocess.DEVNULL)
        deadline = time.monotonic() + 30
        while self._process.poll() is None and time.monotonic() < deadline:
            with socket.socket(socket.AF_UNIX) as probe:
                if probe.connect_ex(self.socket_path) == 0:
                    return self
            time.sleep(0.01)
        self.kill()
        raise RuntimeError("redis-server did not start")

    def freeze(self):
        self._process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self._process.send_signal(signal.SIGCONT)

    def kill(self):
        self._process.kill()
        self._process.wait()

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.kill()
        self._folder.cleanup()


@pytest.fixture
def redis_server():
    with RedisServer() as server:
        yield server
