"""Runs in each of SGLang's scheduler processes, and puts our worker and our sampler there."""

import json
import time
from functools import cached_property
from typing import Any

from sglang.srt.distributed.communication_op import control_request_all_gather_object
from sglang.srt.layers.sampler import register_sampler_backend
from sglang.srt.managers import scheduler
from sglang.srt.managers.io_struct import RpcReqOutput

from grpo_trainer.base.logs import log_to_stderr
from grpo_trainer.bridge.server.worker import Worker
from grpo_trainer.engines.sglang.cpu import do_without_pinned_memory
from grpo_trainer.engines.sglang.model import SglangModel
from grpo_trainer.engines.sglang.sampler import TruncatingSampler

PAUSED_NAP_SECONDS = 0.001


def run_scheduler(server_args: Any, *arguments: Any, **options: Any) -> None:
    log_to_stderr("grpo-serve")
    if server_args.enable_lora and server_args.device == "cpu":
        do_without_pinned_memory()
    register_sampler_backend("pytorch", TruncatingSampler)
    scheduler.Scheduler = WorkingScheduler
    scheduler.run_scheduler_process(server_args, *arguments, **options)


class WorkingScheduler(scheduler.Scheduler):
    """SGLang's scheduler, which also answers our calls to its worker."""

    @cached_property
    def _grpo_worker(self) -> Worker:
        return Worker(SglangModel(self))

    def handle_rpc_request(self, request: Any) -> Any:
        """Only the first worker's reply reaches the front end, so it carries every worker's answer."""
        self.wait_for_launched_forward()
        answer = self._grpo_worker.answer(request.method, request.parameters["arguments"])
        return RpcReqOutput(success=True, message=json.dumps(control_request_all_gather_object(answer)))

    def _record_scheduler_state_for_paused_engine(self) -> None:
        """A paused scheduler calls this in a busy loop, which would keep the weight-updater thread from the GIL."""
        super()._record_scheduler_state_for_paused_engine()
        time.sleep(PAUSED_NAP_SECONDS)
