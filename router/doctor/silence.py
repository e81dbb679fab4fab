"""Why an engine has no record. Where it runs on this host, its process's settings tell the causes apart."""

import os
import socket
from contextlib import suppress

import psutil

from engine_state.stores import StoreUriError, open_store
from engine_state.stores.uri import folder_of
from router.doctor.findings import Finding
from router.fleet.engine import Engine

PLUGIN = "pd_router_engine_state"

_SETTINGS = ("ENGINE_STATE_URI", "VLLM_PLUGINS")


def explain_silence(engine: Engine, uri: str) -> Finding:
    """Blocks."""
    store = open_store(uri).description
    fact, remedy = _local_cause(engine, uri, store) or (
        f"it publishes nothing to {store}",
        f"In the engine's environment, check in turn: `pip show pd-router` finds the plugin; ENGINE_STATE_URI names "
        f"{store}; VLLM_PLUGINS, if set, lists {PLUGIN}; "
        + ("that folder is mounted in both containers" if folder_of(uri) else "that Redis can be reached")
        + ". Its log says 'Publishing engine state' once all is well.",
    )
    return Finding("FAIL", engine.name, f"no record: {fact}", remedy)


def _local_cause(engine: Engine, uri: str, store: str) -> tuple[str, str] | None:
    if (found := _listener(engine)) is None:
        return None
    pid, its_uri, plugins = found
    if not its_uri:
        return "it was started without ENGINE_STATE_URI", f"Restart it with ENGINE_STATE_URI set to {store}."
    if plugins is not None and PLUGIN not in plugins.split(","):
        return (
            "VLLM_PLUGINS filters the plugin out",
            f"Add {PLUGIN} to its VLLM_PLUGINS, or unset that, and restart it.",
        )
    try:
        its_store, its_folder, folder = open_store(its_uri).description, folder_of(its_uri), folder_of(uri)
    except StoreUriError as error:
        return f"its ENGINE_STATE_URI is unusable: {error}", f"Restart it with ENGINE_STATE_URI set to {store}."
    if its_folder and folder:
        ours, theirs = _identity(folder), _identity(f"/proc/{pid}/root{its_folder}")
        if theirs != ours and (theirs or its_folder != folder):
            remedy = f"Give both one folder: mount the same volume in each, and name it as {store} does."
            return f"it writes to a folder that the router doesn't share ({its_store}, as it sees it)", remedy
    elif its_store != store:
        return f"it writes to {its_store}, not to {store}", "Give ENGINE_STATE_URI and --engine-state-uri one store."
    return (
        "its settings are right, so the plugin is most likely not installed",
        "Run `pip install pd-router` in the engine's environment, and restart it. If it is there already, the engine's "
        "log has a warning on 'engine state' that says why it can't publish.",
    )


def _listener(engine: Engine) -> tuple[int, str, str | None] | None:
    """The process behind the engine's port, and its two settings. None if that isn't plainly the engine itself."""
    address = engine.spec.address
    with suppress(psutil.Error, OSError):
        wanted = {str(info[4][0]) for info in socket.getaddrinfo(address.host, address.port)}
        own = {each.address for addresses in psutil.net_if_addrs().values() for each in addresses}
        hosts = wanted | {"0.0.0.0", "::"} if wanted & own else wanted
        places = {(host, address.port) for host in hosts}
        for each in psutil.net_connections("tcp"):
            if each.status == psutil.CONN_LISTEN and each.pid and each.laddr in places:
                process = psutil.Process(each.pid)
                environment = process.environ()
                its_uri, plugins = map(environment.get, _SETTINGS)
                # A port may belong to a proxy or a tunnel, and a process that renames itself loses its environment.
                if its_uri or ("PATH" in environment and any(map(_is_engine, process.cmdline()[:4]))):
                    return each.pid, (its_uri or "").strip(), plugins
    return None


def _is_engine(word: str) -> bool:
    return os.path.basename(word).partition(".")[0] in ("vllm", "sglang")


def _identity(folder: str) -> tuple[int, int] | None:
    try:
        status = os.stat(folder)
    except OSError:
        return None
    return status.st_dev, status.st_ino
