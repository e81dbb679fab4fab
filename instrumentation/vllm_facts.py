"""What doesn't change while a vLLM engine runs: its address, ranks, capacity, connector and caches."""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from engine_state.record import EngineState, Tier
from instrumentation.feed import Listener, blank_record

_LAUNCH_VARIABLE = "_ENGINE_STATE_VLLM_LAUNCH"
_ROLES = {"kv_producer": "prefill", "kv_consumer": "decode"}
_LEASE_VARIABLES = {"Nixl": "VLLM_NIXL_ABORT_REQUEST_TIMEOUT", "Mooncake": "VLLM_MOONCAKE_ABORT_REQUEST_TIMEOUT"}
_SECONDARY_TIERS = {"fs": "disk", "obj": "shared"}
_WINDOWED_KINDS = {"SlidingWindow", "ChunkedLocalAttention"}


@dataclass(frozen=True, slots=True)
class Launch:
    """What the command line said and the scheduler's process is never told."""

    listener: Listener = field(default_factory=Listener)
    dp_size: int = 1
    server_per_rank: bool = False


@dataclass(frozen=True, slots=True)
class _Connector:
    name: str
    options: dict[str, Any]
    instance: Any


def note_launch(arguments: Any) -> None:
    """Pass the parsed command line (config file included) to the processes that this one starts."""
    given = vars(arguments)
    many_ports = bool(given.get("data_parallel_multi_port_external_lb"))
    port = None if many_ports or given.get("headless") or given.get("uds") else given.get("port")
    listener = given.get("host"), port, bool(given.get("ssl_certfile"))
    own_rank = given.get("data_parallel_rank") is not None or bool(given.get("data_parallel_external_lb"))
    os.environ[_LAUNCH_VARIABLE] = json.dumps([listener, given.get("data_parallel_size") or 1, many_ports or own_rank])


def noted_launch() -> Launch:
    if _LAUNCH_VARIABLE not in os.environ:
        return Launch()
    listener, dp_size, server_per_rank = json.loads(os.environ[_LAUNCH_VARIABLE])
    return Launch(Listener(*listener), dp_size, server_per_rank)


def facts_of(scheduler: Any, launch: Launch) -> EngineState:
    config, facts = scheduler.vllm_config, blank_record()
    parallel = config.parallel_config
    facts.model = config.model_config.served_model_name
    facts.role = _ROLES.get(getattr(config.kv_transfer_config, "kv_role", ""), "mixed")
    # Ranks are counted behind one URL. vLLM tells each rank of a dense model that it is the only one.
    facts.dp_rank = 0 if launch.server_per_rank else parallel.data_parallel_index
    known_size = max(launch.dp_size, parallel.data_parallel_size)
    facts.dp_size = 1 if launch.server_per_rank else known_size if known_size > facts.dp_rank else None
    facts.dp_lockstep = parallel.data_parallel_size > 1 and bool(config.model_config.is_moe)
    facts.block_size = scheduler.block_size
    facts.gpu_blocks_total = scheduler.kv_cache_manager.block_pool.num_gpu_blocks - 1  # one is the null block
    facts.max_running = getattr(scheduler, "max_num_active_reqs", scheduler.max_num_running_reqs)
    facts.max_step_tokens = scheduler.max_num_scheduled_tokens
    for add_details in (_add_cache, _add_connector):
        with suppress(AttributeError):  # these move between versions, and the signals are worth having without them
            add_details(facts, scheduler)
    return facts


def _add_cache(facts: EngineState, scheduler: Any) -> None:
    config, groups = scheduler.vllm_config, scheduler.kv_cache_config.kv_cache_groups
    facts.kv_bytes_per_token = _worker_bytes_per_token(groups) * config.parallel_config.world_size or None
    facts.prefix_reuse = _prefix_reuse(config.cache_config, groups)


def _add_connector(facts: EngineState, scheduler: Any) -> None:
    if connectors := _connectors(scheduler.vllm_config.kv_transfer_config, scheduler.connector):
        chosen = next(filter(_lease_s, connectors), connectors[0])  # the point-to-point one, if any
        facts.kv_connector, facts.kv_lease_s = chosen.name, _lease_s(chosen)
        facts.tiers = tuple(tier for connector in connectors for tier in _tiers(connector)) or None


def _kinds(group: Any) -> set[str]:
    """Such as "Mamba". From 0.35 it is a group's manager that tells, and no longer its spec."""
    telling = getattr(group, "manager_cls", None) or type(group.kv_cache_spec)
    return {kind.__name__.removesuffix("Spec").removesuffix("Manager") for kind in telling.__mro__}


def _layer_specs(group: Any) -> list[Any]:
    if hasattr(group, "kv_cache_specs"):  # from 0.35
        return list(group.kv_cache_specs.values())
    return [group.kv_cache_spec] * len(group.layer_names)


def _worker_bytes_per_token(groups: list[Any]) -> float:
    growing = (spec for group in groups if "Mamba" not in _kinds(group) for spec in _layer_specs(group))
    return float(sum(spec.page_size_bytes / spec.block_size for spec in growing))


def _prefix_reuse(cache: Any, groups: list[Any]) -> str:
    if not cache.enable_prefix_caching:
        return "none"
    kinds = set().union(*map(_kinds, groups))
    snapshots = "Mamba" in kinds and getattr(cache, "mamba_cache_mode", None) != "all"
    if not snapshots and not kinds & _WINDOWED_KINDS:
        return "block"
    interval = getattr(cache, "prefix_cache_retention_interval", None)
    if interval:
        return f"interval:{interval}"
    return "prompt_end" if snapshots or interval == 0 else "block"


def _connectors(transfer: Any, instance: Any) -> list[_Connector]:
    if instance is None:
        return []
    options = transfer.kv_connector_extra_config
    if transfer.kv_connector != "MultiConnector":
        return [_Connector(transfer.kv_connector, options, instance)]
    return [
        _Connector(child["kv_connector"], child.get("kv_connector_extra_config") or {}, child_instance)
        for child, child_instance in zip(options["connectors"], instance._connectors, strict=False)
    ]


def _lease_s(connector: _Connector) -> float | None:
    """The renewable lease where this version has one, or else the time-out after which blocks are dropped."""
    from vllm import envs

    lease = getattr(getattr(connector.instance, "connector_scheduler", None), "_kv_lease_duration", None)
    variable = _LEASE_VARIABLES.get(connector.name.removesuffix("Connector"))
    lease = lease or (variable and getattr(envs, variable, None))
    return float(lease) if lease else None


def _tiers(connector: _Connector) -> Iterator[Tier]:
    if connector.name == "MooncakeStoreConnector":
        yield Tier("shared")
    elif connector.name in ("OffloadingConnector", "SimpleCPUOffloadConnector"):
        yield Tier("host", capacity_bytes=int(connector.options.get("cpu_bytes_to_use") or 0) or None)
        for secondary in connector.options.get("secondary_tiers") or ():
            if name := _SECONDARY_TIERS.get(secondary.get("type")):
                yield Tier(name)
