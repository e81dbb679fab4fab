"""What the vLLM plugin costs, on vLLM's own scheduler with no model. Run it with a Python that has vLLM:

    python -m benchmarks.plugin_cost

Each step decodes every running request, ends one and admits a new one. The model is a sleep. A step costs vLLM
itself milliseconds, whose noise would hide the plugin, so its share is timed directly: the time inside the plugin's
wrappers (waiting for its lock included) less the time inside the vLLM methods that they wrap. Runs with no plugin
show what the timers themselves add to that. On a busy machine use --cpu-time, which leaves out every wait.
"""

import argparse
import os
import statistics
import tempfile
import threading
import time
from collections.abc import Callable
from importlib import import_module
from typing import Any

from instrumentation.vllm_plugin import register

WRAPPED = ("add_request", "schedule", "update_from_output", "_free_request", "_preempt_request", "finish_requests")
TARGET_US = 50


class Stopwatch:
    def __init__(self, clock: Callable[[], int]) -> None:
        self.clock = clock
        self.total_ns = 0

    def time_methods(self, owner: Any) -> None:
        for name in WRAPPED:
            setattr(owner, name, self._timed(getattr(owner, name)))

    def _timed(self, method: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(*arguments: Any, **keywords: Any) -> Any:
            started = self.clock()
            result = method(*arguments, **keywords)
            self.total_ns += self.clock() - started
            return result

        return wrapper


def publisher_cpu_s() -> float:
    threads = [thread for thread in threading.enumerate() if thread.name == "engine state publisher"]
    return sum(time.clock_gettime(time.pthread_getcpuclockid(thread.ident or 0)) for thread in threads)


def run(engine: Any, inner: Stopwatch, options: argparse.Namespace) -> tuple[float, float, float]:
    """Microseconds a step in the plugin and in vLLM, and the publisher thread's share of a core."""
    for n in range(options.running):
        engine.add(f"chatcmpl-{n:032x}", 200, max_tokens=n + 1)
    for n in range(options.waiting):
        engine.add(f"chatcmpl-w{n:031x}", 200, max_tokens=options.running)
    engine.finish(engine.schedule())
    outer = Stopwatch(inner.clock)
    outer.time_methods(engine.scheduler)
    inner.total_ns, started, cpu_started = 0, time.monotonic(), publisher_cpu_s()
    for n in range(options.steps):
        engine.add(f"chatcmpl-n{n:031x}", 200, max_tokens=options.running)
        step = engine.schedule()
        assert len(engine.scheduler.running) == options.running
        time.sleep(options.model_ms / 1000)
        engine.finish(step)
    share = (publisher_cpu_s() - cpu_started) / (time.monotonic() - started)
    engine.scheduler.shutdown()
    return (outer.total_ns - inner.total_ns) / options.steps / 1000, inner.total_ns / options.steps / 1000, share


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for flag, default in (("running", 256), ("waiting", 0), ("steps", 400), ("runs", 5), ("model-ms", 10)):
        parser.add_argument(f"--{flag}", type=int, default=default)
    parser.add_argument("--cpu-time", action="store_true")
    options = parser.parse_args()
    rig = import_module("tests.instrumentation.real_vllm")
    inner = Stopwatch(time.thread_time_ns if options.cpu_time else time.perf_counter_ns)
    inner.time_methods(rig.Scheduler)
    limits = {"blocks": 50 * options.running, "step_tokens": 200 * options.running, "max_running": options.running}
    timers_us = statistics.median(run(rig.Engine(**limits), inner, options)[0] for _ in range(options.runs))
    with tempfile.TemporaryDirectory(dir="/dev/shm" if os.path.isdir("/dev/shm") else None) as store:
        os.environ["ENGINE_STATE_URI"] = store
        register()
        runs = [run(rig.Engine(**limits), inner, options) for _ in range(options.runs)]
    timed_us, vllm_us, share = zip(*runs, strict=True)
    assert min(share) > 0, "the plugin did not attach"
    plugin_us = [each - timers_us for each in timed_us]
    print(f"{options.running} running, {options.waiting} waiting; median of {options.runs} runs' means")
    print(f"plugin, scheduler thread: {statistics.median(plugin_us):.1f} us a step", end=" ")
    print(f"({min(plugin_us):.1f} to {max(plugin_us):.1f}; target under {TARGET_US})")
    print(f"timers, taken off that:   {timers_us:.1f} us a step")
    print(f"vLLM's own scheduling:    {statistics.median(vllm_us):.0f} us a step")
    print(f"publisher thread:         {statistics.median(share):.1%} of a core")
    raise SystemExit(statistics.median(plugin_us) >= TARGET_US)


if __name__ == "__main__":
    main()
