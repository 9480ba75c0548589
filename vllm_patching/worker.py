"""One vLLM worker's model, as the bridges need it, and the extension through which the front end reaches it.

vLLM imports this file in each worker before the model loads.
"""

from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.model_loader.reload import finalize_layerwise_reload, initialize_layerwise_reload
from vllm.utils.nccl import unpinned_nccl_env

from grpo_trainer.base.devices import dtype_name
from grpo_trainer.base.logs import log_to_stderr
from grpo_trainer.bridge.server.worker import Worker
from grpo_trainer.errors import Unsupported, UserError, listed
from grpo_trainer.model.four_bit_loading import four_bit_meta_model
from grpo_trainer.model.loading import MetaModel, distinct_tensors
from grpo_trainer.model.spec import ModelSpec
from grpo_trainer.wire.transfers import adapter_key
from vllm_patching.adapters import lora_request
from vllm_patching.experts import expert_views
from vllm_patching.four_bit import is_packed, packed_parts, scales_of, served_four_bit_kind
from vllm_patching.patches import apply_patches

_COPY_INSTEAD = "use --weight-bridge-mode shared_vllm --use-shared-memory"


class VllmModel:
    """One vLLM worker's model, as the bridges need it."""

    def __init__(self, worker: Any) -> None:
        self.device = torch.device(worker.device)
        self.rank: int = worker.rank
        self._worker = worker
        self._config = worker.vllm_config.model_config
        self._model = worker.get_model()

    def shapes(self) -> dict[str, tuple[int, ...]]:
        self._require_unquantised("replaced")
        if self._config.hf_config.model_type == "gpt_oss":
            raise Unsupported(
                f"vLLM's loader for gpt-oss would drop an update to the experts of '{self._config.model}'",
                "use --weight-bridge-mode none",
                code="model_unsupported",
            )
        return self._meta.shapes

    def views(self) -> Mapping[str, Tensor]:
        if self._config.quantization and not served_four_bit_kind(self._config):
            return {}
        views = {self._own_name(name): view for name, view in checkpoint_views(self._model).items()}
        if self._config.is_moe:
            workers = self._worker.vllm_config.parallel_config.tensor_parallel_size
            views |= expert_views(views, self._meta.shapes, workers)
        return views

    def shareable(self) -> Iterable[Tensor]:
        config = self._config
        self._require_unquantised("shared")
        if self._worker.vllm_config.parallel_config.pipeline_parallel_size > 1:
            raise Unsupported(
                "Single-copy needs every layer in each worker",
                f"serve it so, or {_COPY_INSTEAD}",
                code="pipeline_parallel",
            )
        if config.is_moe or config.use_mla:
            part = "experts" if config.is_moe else "attention"
            raise Unsupported(
                f"vLLM rearranges the {part} of '{config.model}', so they cannot be shared",
                _COPY_INSTEAD,
                code="layout_rearranged",
            )
        if config.enable_sleep_mode or getattr(config, "enable_cumem_allocator", False):
            raise Unsupported(
                "Memory that can sleep cannot be shared",
                "use --colocate, or serve without sleep mode",
                code="sleep_while_shared",
            )
        return self._model.parameters()

    def load(self, tensors: Iterator[tuple[str, Tensor]]) -> None:
        load = self._reload if self._config.is_moe or self._config.use_mla else self._model.load_weights
        expected = _unwrapped(name for name, _ in self._model.named_parameters())
        with set_current_vllm_config(self._worker.vllm_config):
            loaded = load(self._meta.as_stored(tensors))
        if loaded is not None and (missed := sorted(expected - _unwrapped(loaded))):
            raise UserError(f"vLLM's loader left out {listed(missed)}", code="weights_not_taken")

    def add_adapter(self, number: int, folder: Path) -> Mapping[str, Tensor]:
        self._worker.add_lora(lora_request(number, folder))
        manager = self._worker.model_runner.lora_manager._adapter_manager
        applied: dict[str, Tensor] = {}
        for layer, weights in manager.get_adapter(number).loras.items():
            if layer not in manager.modules:  # vLLM keeps what matches no layer, and says nothing.
                continue
            pairs = [(layer, weights.lora_a, weights.lora_b)]
            if parts := manager.packed_modules.get(layer):
                pairs = list(zip(parts, weights.lora_a, weights.lora_b, strict=True))
            for name, a, b in pairs:
                if a is not None:
                    applied |= {adapter_key(self._own_name(name), "A"): a, adapter_key(self._own_name(name), "B"): b}
        return applied

    def remove_adapter(self, number: int) -> None:
        self._worker.remove_lora(number)

    @cached_property
    def _meta(self) -> MetaModel:
        with set_current_vllm_config(self._worker.vllm_config):  # vLLM may have wrapped transformers' own classes.
            return MetaModel(self._config.model, self._config.dtype, self._config.trust_remote_code)

    def _own_name(self, name: str) -> str:
        """vLLM's transformers backend calls every model's trunk "model"."""
        trunk, _, rest = name.partition(".")
        renamed = trunk == "model" and self._config.using_transformers_backend()
        return f"{self._model.model.base_model_prefix}.{rest}" if renamed else name

    def _reload(self, tensors: Iterator[tuple[str, Tensor]]) -> set[str] | None:
        """For layers that vLLM rearranges after loading. It keeps a layer's tensors until it has them all."""
        for layer in self._model.modules() if self.device.type == "cpu" else ():
            if hasattr(getattr(layer, "quant_method", None), "moe_kernel"):
                layer.quant_method.moe_kernel = None  # vLLM packs experts for a CPU only when it makes their kernel.
        initialize_layerwise_reload(self._model)
        try:
            return self._model.load_weights((name, tensor.clone()) for name, tensor in tensors)
        finally:
            finalize_layerwise_reload(self._model, self._config)

    def _require_unquantised(self, action: str) -> None:
        if (method := self._config.quantization) and not served_four_bit_kind(self._config):
            raise Unsupported(
                f"The weights of '{self._config.model}' are quantised ({method}), so they cannot be {action}",
                "use --weight-bridge-mode lora_only with --no-single-copy",
                code="model_quantised",
            )


class FourBitModel(VllmModel):
    """A model with 4-bit layers. vLLM's loader takes no scales, so a base that is sent is written into the views."""

    def shapes(self) -> dict[str, tuple[int, ...]]:
        if self._worker.vllm_config.parallel_config.world_size > 1:
            raise Unsupported(
                f"The 4-bit weights of '{self._config.model}' cannot be replaced in several workers",
                "start the server again",
                code="model_quantised",
            )
        spec = ModelSpec(
            self._config.model,
            dtype_name(self._config.dtype),
            trust_remote_code=self._config.trust_remote_code,
            load_in_4bit=True,
        )
        with set_current_vllm_config(self._worker.vllm_config):
            return {name: tuple(each.shape) for name, each in distinct_tensors(four_bit_meta_model(spec)).items()}

    def shareable(self) -> Iterable[Tensor]:
        return [*super().shareable(), *scales_of(self._model)]

    def load(self, tensors: Iterator[tuple[str, Tensor]]) -> None:
        views = self.views()
        for name, tensor in tensors:
            if name in views:  # vLLM has no use for some, such as a tower's. The checksums show any other.
                views[name].copy_(tensor)


def _unwrapped(names: Iterable[str]) -> set[str]:
    """With LoRA enabled, vLLM puts a wrapper around each layer."""
    return {name.replace(".base_layer.", ".") for name in names}


def checkpoint_views(model: nn.Module) -> dict[str, Tensor]:
    """This worker's part of every parameter. The cuts come from the live layers, so no head size is guessed."""
    packed: dict[str, list[str]] = getattr(model, "packed_modules_mapping", {})
    views = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        path, _, kind = name.rpartition(".")
        layer = model.get_submodule(path)
        parent, _, layer_name = path.removesuffix(".base_layer").rpartition(".")
        tensor = parameter.data
        if isinstance(layer, VocabParallelEmbedding):
            tensor = tensor[: layer.shard_indices.num_org_elements]

        parts = packed.get(layer_name, [layer_name])
        if is_packed(parameter):
            layers = list(packed_parts(parameter))
            for part, tensors in zip(parts if len(layers) > 1 else [layer_name], layers, strict=False):
                views |= {f"{parent}.{part}.{kind}": each for kind, each in tensors.items()}
            continue
        sizes = getattr(layer, "output_partition_sizes", []) if len(parts) > 1 else []
        if len(parts) > 1 and (len(sizes) != len(parts) or sum(sizes) != len(tensor)):
            parts, sizes = [layer_name], []  # No plain stack, so it keeps a name that no checkpoint has.
        for part, view in zip(parts, tensor.split(sizes) if sizes else [tensor], strict=True):
            views[".".join(filter(None, (parent, part, kind)))] = view
    return views


apply_patches()


class WorkerExtension:
    """vLLM refuses a name that its worker already has, hence the prefix."""

    vllm_config: Any
    _grpo_worker: Worker | None = None

    def grpo_answer(self, method: str, arguments: str) -> str:
        if self._grpo_worker is None:
            log_to_stderr("grpo-serve")
            # Under VLLM_BATCH_INVARIANT, vLLM pins NCCL's protocol and channels, and a trainer without them would hang.
            kind = FourBitModel if served_four_bit_kind(self.vllm_config.model_config) else VllmModel
            self._grpo_worker = Worker(kind(self), unpinned_nccl_env)
        return self._grpo_worker.answer(method, arguments)
