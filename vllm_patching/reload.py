"""Gives new weights to a loaded vLLM model, in the memory that its kernels and CUDA graphs already use."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from vllm.lora.layers import BaseLayerWithLoRA
from vllm.model_executor.layers.attention import Attention, MMEncoderAttention, is_deferred_attention_layer
from vllm.model_executor.layers.fused_moe import MoERunner
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.model_loader import weight_utils
from vllm.model_executor.model_loader.reload import finalize_layerwise_reload, initialize_layerwise_reload

from vllm_patching.experts import expert_layers, one_expert_at_a_time


def reload(model: Any, config: Any, tensors: Iterator[tuple[str, Tensor]]) -> set[str] | None:
    """Load a checkpoint's tensors, each of which is valid until the next. Returns what vLLM says that it has filled.

    Only experts go through vLLM's layerwise reload, which packs them for their kernel again. It makes a layer
    weightless meanwhile, so a loader that writes straight into a parameter would write nowhere.
    """
    experts: list[Any] = expert_layers(model)
    if any(hasattr(each, "_load_unquantized_expert") for each in experts):  # gpt-oss's writes so for a whole stack.
        tensors = one_expert_at_a_time(tensors)
    for layer in experts:
        if layer.w2_weight.is_cpu:
            layer.quant_method.moe_kernel = None  # vLLM packs experts for a CPU only when it makes their kernel.
        initialize_layerwise_reload(layer)
    try:
        with _unwrapped(model):
            # The reload keeps a layer's tensors until it has them all.
            loaded = model.load_weights((name, each.clone() if experts else each) for name, each in tensors)
    finally:
        for layer in experts:
            finalize_layerwise_reload(layer, config)
    _derive_again(model, config)
    return loaded


def deriving_layers(model: nn.Module) -> list[str]:
    """The modules that compute tensors of their own from the weights after a load, as latent attention does."""
    return [name or type(model).__name__ for name, module in model.named_modules() if _derives(module)]


def _derives(module: nn.Module) -> bool:
    """Plain attention's hook only resets scales, and an embedding's only chooses a CPU's kernel, as patches.py does."""
    if isinstance(module, Attention | MMEncoderAttention | QuantizeMethodBase | VocabParallelEmbedding):
        return False
    if isinstance(module, MoERunner):  # It may join the router to the shared expert's gate.
        return bool(module._fse_fuse_gate)
    return callable(getattr(module, "process_weights_after_loading", None))


@contextmanager
def _unwrapped(model: nn.Module) -> Iterator[None]:
    """Take LoRA's wrappers out of a paused model. Some loaders look a parameter up by the name that it had before."""
    places = [
        (name, each)
        for name, each in model.named_modules(remove_duplicate=False)
        if isinstance(each, BaseLayerWithLoRA)
    ]
    try:
        for name, wrapper in places:
            model.set_submodule(name, wrapper.base_layer)
        yield
    finally:
        for name, wrapper in places:
            model.set_submodule(name, wrapper)


def _derive_again(model: nn.Module, config: Any) -> None:
    if hasattr(weight_utils, "finalize_model_weights"):  # 0.35, where any module may derive tensors.
        weight_utils.finalize_model_weights(model)
        return
    for module in filter(is_deferred_attention_layer, model.modules()):
        module.process_weights_after_loading(config.dtype)
