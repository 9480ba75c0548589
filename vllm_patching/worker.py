"""The worker extension. vLLM imports it in each worker before the model loads, and mixes it into the worker's class."""

from collections.abc import Callable
from typing import Any

import msgspec
import torch
from vllm.model_executor.layers import utils as layer_utils

from grpo_trainer.bridge.export import export, read_sentinels
from grpo_trainer.errors import UserError
from grpo_trainer.wire.weights import Manifest
from vllm_patching.layout import checkpoint_views


def _keep_plain_weights(layer: Any, remove_weight: bool) -> None:
    layer.cpu_linear = torch.nn.functional.linear


# On a CPU, vLLM would repack each linear weight into a private copy that no update reaches. It has no switch for that.
layer_utils.dispatch_cpu_unquantized_gemm = _keep_plain_weights


class WorkerExtension:
    """vLLM refuses a name that its worker already has, hence the prefix. Replies are plain data, never pickle."""

    _grpo_manifest: Manifest | None = None

    def grpo_export(self: Any) -> dict[str, Any]:
        def once() -> Manifest:
            if self._grpo_manifest is None:
                _require_shareable(self.vllm_config)
                model = self.get_model()
                self._grpo_manifest = export(model.parameters(), lambda: checkpoint_views(model))
            return self._grpo_manifest

        return _reply(once)

    def grpo_sentinels(self: Any) -> dict[str, Any]:
        return _reply(lambda: read_sentinels(checkpoint_views(self.get_model())))


def _reply(work: Callable[[], Any]) -> dict[str, Any]:
    """An exception would reach the front end without its type."""
    try:
        return {"value": msgspec.to_builtins(work())}
    except UserError as error:
        return {"refusal": str(error)}


def _require_shareable(config: Any) -> None:
    model = config.model_config
    if config.parallel_config.world_size > 1:
        raise UserError("Single-copy needs the whole model in one worker; serve with --tensor-parallel-size 1.")
    if model.quantization:
        raise UserError(f"The server's weights are quantised ({model.quantization}); serve the unquantised model.")
    if model.is_moe:
        raise UserError("vLLM rearranges the experts of a mixture, so they cannot be shared; use a dense model.")
    if model.enable_sleep_mode or getattr(model, "enable_cumem_allocator", False):
        raise UserError("Memory that can sleep cannot be shared; serve without --enable-sleep-mode.")
