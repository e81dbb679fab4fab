"""Traffic to replay: read from a trace or generated, then shaped. Only `files` does I/O."""

from router.simulation.workloads.options import WorkloadSpec, add_workload_options, build_workload, workload_spec
from router.simulation.workloads.traffic import Conversation, OutsideRequest, Turn, Workload

__all__ = [
    "Conversation",
    "OutsideRequest",
    "Turn",
    "Workload",
    "WorkloadSpec",
    "add_workload_options",
    "build_workload",
    "workload_spec",
]
