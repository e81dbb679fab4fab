import time

from engine_state.record import EngineState, encode


def state(**fields):
    signals = {"ts": 1.0, "num_running": 1, "num_waiting": 2, "gpu_kv_used_frac": 0.5, "max_prefill_remaining": 3}
    return EngineState(**signals | fields)


def record(**fields):
    return encode(state(**fields))


def until(condition):
    deadline = time.monotonic() + 30
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.002)
    return result
