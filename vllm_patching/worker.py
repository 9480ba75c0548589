"""The worker extension. vLLM imports it in each worker before the model loads, and mixes it into the worker's class."""

from vllm.utils.nccl import unpinned_nccl_env

from grpo_trainer.logs import log_to_stderr
from grpo_trainer.serving.worker import Worker
from vllm_patching.model import VllmModel
from vllm_patching.patches import apply_patches

apply_patches()


class WorkerExtension:
    """vLLM refuses a name that its worker already has, hence the prefix."""

    _grpo_worker: Worker | None = None

    def grpo_answer(self, method: str, arguments: str) -> str:
        if self._grpo_worker is None:
            log_to_stderr("grpo-serve")
            # Under VLLM_BATCH_INVARIANT, vLLM pins NCCL's protocol and channels, and a trainer without them would hang.
            self._grpo_worker = Worker(VllmModel(self), unpinned_nccl_env)
        return self._grpo_worker.answer(method, arguments)
