"""Records what vLLM's Scheduler does with the scripts. With a Python that has vLLM:

python -m tests.simulation.model.record_vllm
"""

import vllm
from vllm import SamplingParams
from vllm.utils.hashing import sha256
from vllm.v1.core.kv_cache_utils import get_request_block_hasher
from vllm.v1.request import Request, RequestStatus

from tests.instrumentation.real_vllm import Engine
from tests.simulation.model.scripts import BLOCK, RECORDING, SCRIPTS, Step, play

TRANSFER = {"prefill": {"do_remote_decode": True}, "decode": {"do_remote_prefill": True}}


class Vllm:
    def __init__(self, script):
        blocks = script.blocks + 1  # vLLM keeps one back
        self._engine = Engine(blocks=blocks, step_tokens=script.step_tokens, max_running=script.max_running)
        self._scheduler = self._engine.scheduler
        self._step = self._engine.schedule()
        self._receiving, self._received, self._sent, self._between_steps = set(), [], [], []

    def add(self, arrival):
        extra = {"kv_transfer_params": dict(TRANSFER[arrival.leg])} if arrival.leg in TRANSFER else None
        request = Request(
            request_id=arrival.id,
            prompt_token_ids=arrival.prompt,
            sampling_params=SamplingParams(max_tokens=arrival.max_tokens, ignore_eos=True, extra_args=extra),
            pooling_params=None,
            block_hasher=get_request_block_hasher(BLOCK, sha256),
        )
        self._between_steps.append(lambda: self._scheduler.add_request(request))

    def abort(self, name):
        def abort():
            if request := self._scheduler.requests.get(name):
                request.kv_transfer_params = None  # NIXL holds no blocks for a prefill that is cut short
            self._engine.abort(name)

        self._between_steps.append(abort)

    def deliver(self, name):
        self._received.append(name)
        self._receiving.remove(name)

    def release(self, name):
        self._sent.append(name)

    def step(self):
        scheduler = self._scheduler
        self._engine.finish(self._step, self._received, self._sent)
        for action in self._between_steps:
            action()
        self._received, self._sent, self._between_steps = [], [], []
        waited = self._with_status(RequestStatus.WAITING_FOR_REMOTE_KVS)
        self._step = self._engine.schedule()
        while self._step[0].preempted_req_ids and not self._step[0].num_scheduled_tokens:  # which takes no time
            self._engine.finish(self._step)
            self._step = self._engine.schedule()
        self._receiving |= self._with_status(RequestStatus.WAITING_FOR_REMOTE_KVS) - waited
        return Step(
            chunks=list(self._step[0].num_scheduled_tokens.items()),
            receiving=list(self._receiving),
            pinned=list(self._with_status(RequestStatus.FINISHED_LENGTH_CAPPED)),
            waiting=scheduler.get_request_counts()[1],
            free_blocks=scheduler.kv_cache_manager.block_pool.get_num_free_blocks(),
        )

    def _with_status(self, status):
        return {name for name, request in self._scheduler.requests.items() if request.status == status}


if __name__ == "__main__":
    sections = [f"Steps of vLLM {vllm.__version__}'s Scheduler, written by record_vllm.py"]
    sections += ["\n".join([name, *play(script, Vllm(script))]) for name, script in SCRIPTS.items()]
    RECORDING.write_text("\n\n".join(sections) + "\n")
