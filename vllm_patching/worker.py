"""The worker extension. vLLM imports it in each worker before the model loads, and mixes it into the worker's class."""

from typing import Any

import torch
from vllm.lora import model_manager
from vllm.lora.utils import is_supported_lora_module
from vllm.model_executor.layers import utils as layer_utils
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from grpo_trainer.logs import log_to_stderr
from grpo_trainer.serving.worker import Worker
from vllm_patching.model import VllmModel


def _keep_plain_weights(layer: Any, remove_weight: bool) -> None:
    layer.cpu_linear = torch.nn.functional.linear


def _takes_adapters(name: str, module: Any, supported: Any) -> bool:
    return not isinstance(module, VocabParallelEmbedding) and is_supported_lora_module(name, module, supported)


# On a CPU, vLLM would repack each linear weight into a private copy that no update reaches. It has no switch for that.
layer_utils.dispatch_cpu_unquantized_gemm = _keep_plain_weights
# Our adapters never change the head, and vLLM's wrapper for it crashes when a prompt is scored in a mixed batch.
model_manager.is_supported_lora_module = _takes_adapters


class WorkerExtension:
    """vLLM refuses a name that its worker already has, hence the prefix."""

    _grpo_worker: Worker | None = None

    def grpo_answer(self, method: str, arguments: str) -> str:
        if self._grpo_worker is None:
            log_to_stderr("grpo-serve")
            self._grpo_worker = Worker(VllmModel(self))
        return self._grpo_worker.answer(method, arguments)
