"""The few places where a worker's vLLM has no switch for what we need."""

from contextlib import suppress
from copy import copy
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor
from vllm.lora import model_manager
from vllm.lora.utils import is_supported_lora_module
from vllm.model_executor.layers import utils as layer_utils
from vllm.model_executor.layers import vocab_parallel_embedding
from vllm.model_executor.layers.fused_moe import MoERunner, unquantized_fused_moe_method
from vllm.platforms import current_platform

from grpo_trainer.model.cpu_linear import cpu_linear
from vllm_patching.cpu_lora import use_plain_products
from vllm_patching.four_bit import patch_plugin

_adapted_layers: WeakSet[Any] = WeakSet()


def apply_patches() -> None:
    """Call before the model loads."""
    model_manager.is_supported_lora_module = _takes_adapters
    patch_plugin()
    if current_platform.is_cpu():
        for module in (layer_utils, vocab_parallel_embedding):  # From 0.35, the second binds it at import.
            module.dispatch_cpu_unquantized_gemm = _keep_plain_weights
        _pack_convolutions_at_each_call()
        _choose_experts_kernel_without_lora()
        use_plain_products()
        with suppress(ImportError):  # 0.35 has neither this runner nor its fault.
            _never_rewind_generators()


def _takes_adapters(name: str, module: Any, supported: Any) -> bool:
    """Ours never change the head or the experts.

    vLLM's wrapper for the head crashes when a prompt is scored in a mixed batch, and that for the experts reserves
    gigabytes.
    """
    left_alone = isinstance(module, vocab_parallel_embedding.VocabParallelEmbedding | MoERunner)
    if not left_alone and is_supported_lora_module(name, module, supported):
        _adapted_layers.add(module)
    # Under a second name too, or 0.32 would call the bare layer there, as it does Qwen's shared_expert_gate.
    return module in _adapted_layers and not name.endswith(".base_layer")


def _keep_plain_weights(layer: Any, remove_weight: bool) -> None:
    """vLLM would repack each linear weight into a private copy that no update reaches."""
    layer.cpu_linear = cpu_linear


def _pack_convolutions_at_each_call() -> None:
    """Linear attention's kernels expect the weight that `_keep_plain_weights` has left unpacked. It is small."""
    from vllm.model_executor.layers.mamba.ops.cpu import gdn_attention

    def packing(convolve: Any) -> Any:
        def call(*, weight: Tensor, **options: Any) -> Tensor:
            return convolve(weight=torch.ops._C.causal_conv1d_weight_pack(weight.flatten(1)), **options)

        return call

    gdn_attention._causal_conv1d_fwd_cpu = packing(gdn_attention._causal_conv1d_fwd_cpu)
    gdn_attention._causal_conv1d_update_cpu = packing(gdn_attention._causal_conv1d_update_cpu)


def _choose_experts_kernel_without_lora() -> None:
    """With LoRA enabled, vLLM would take a GPU's kernel, since only that can adapt the experts."""
    select = unquantized_fused_moe_method.select_unquantized_moe_backend

    def without_lora(moe_config: Any) -> Any:
        plain = copy(moe_config)
        plain.is_lora_enabled = False
        return select(plain)

    unquantized_fused_moe_method.select_unquantized_moe_backend = without_lora


def _never_rewind_generators() -> None:
    """After a part of a long prompt, vLLM rewinds the request's seeded generator. A CPU's cannot, and it crashes."""
    from vllm.v1.worker.cpu_model_runner import CPUModelRunner

    keep_books = CPUModelRunner._bookkeeping_sync

    def without_generators(runner: Any, *arguments: Any, **options: Any) -> Any:
        generators, runner.input_batch.generators = runner.input_batch.generators, {}
        try:
            return keep_books(runner, *arguments, **options)
        finally:
            runner.input_batch.generators = generators

    CPUModelRunner._bookkeeping_sync = without_generators
