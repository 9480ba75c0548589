"""One vLLM worker's model, as the bridges need it, and the extension through which the front end reaches it.

vLLM imports this file in each worker before the model loads.
"""

from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from vllm.config import set_current_vllm_config
from vllm.model_executor.models.interfaces import supports_lora
from vllm.utils.nccl import unpinned_nccl_env

from grpo_trainer.base.devices import dtype_name
from grpo_trainer.base.logs import log_to_stderr
from grpo_trainer.bridge.server.worker import Worker
from grpo_trainer.errors import Unsupported, UserError, listed
from grpo_trainer.model.four_bit_loading import four_bit_meta_model
from grpo_trainer.model.loading import MetaModel, meta_model
from grpo_trainer.model.spec import ModelSpec
from vllm_patching import experts
from vllm_patching.adapters import lora_request
from vllm_patching.four_bit import scales_of, served_four_bit_kind
from vllm_patching.layout import Layout, without_lora_wrappers
from vllm_patching.patches import apply_patches
from vllm_patching.reload import deriving_layers, reload


class VllmModel:
    """One vLLM worker's model, as the bridges need it."""

    def __init__(self, worker: Any) -> None:
        self.device = torch.device(worker.device)
        self.rank: int = worker.rank
        self._worker = worker
        self._config = worker.vllm_config.model_config
        self._model, media = worker.get_model(), self._config.multimodal_config
        self._has_tower = media is not None and media.get_limit_per_prompt("image") > 0

    @property
    def takes_adapters(self) -> bool:
        return supports_lora(self._model)

    def shapes(self) -> dict[str, tuple[int, ...]]:
        self._require_unquantised("replaced")
        return self._meta.shapes

    def views(self) -> Mapping[str, Tensor]:
        if self._config.quantization and not served_four_bit_kind(self._config):
            return {}
        return self._layout.views()

    def shareable(self) -> Iterable[Tensor]:
        config = self._config
        self._require_unquantised("shared")
        if self._worker.vllm_config.parallel_config.pipeline_parallel_size > 1:
            raise Unsupported("Single-copy needs every layer in each worker", code="pipeline_parallel")
        if obstacle := self._obstacle_to_sharing():
            raise Unsupported(
                f"The weights of '{config.model}' cannot be shared, as vLLM {obstacle}", code="layout_rearranged"
            )
        if config.enable_sleep_mode or getattr(config, "enable_cumem_allocator", False):
            raise Unsupported(
                "Memory that can sleep cannot be shared",
                "use --colocate, or serve without sleep mode",
                code="sleep_while_shared",
            )
        viewed = {each.untyped_storage().data_ptr() for each in self.views().values()}
        tensors = *self._model.parameters(), *self._model.buffers()
        return [each for each in tensors if each.untyped_storage().data_ptr() in viewed]

    def load(self, tensors: Iterator[tuple[str, Tensor]]) -> None:
        weights = {without_lora_wrappers(name): id(each) for name, each in self._layout.language_weights().items()}
        with set_current_vllm_config(self._worker.vllm_config):
            loaded = reload(self._model, self._config, self._meta.as_stored(tensors))
        if loaded is not None:
            filled = {weights.get(name) for name in loaded}  # A parameter may have many names.
            if missed := sorted(name for name, identity in weights.items() if identity not in filled):
                raise UserError(f"vLLM's loader left out {listed(missed)}", code="weights_not_taken")

    def add_adapter(self, number: int, folder: Path) -> Mapping[str, Tensor]:
        self._worker.add_lora(lora_request(number, folder))
        manager, keys = self._worker.model_runner.lora_manager._adapter_manager, self._adapter_keys
        applied: dict[str, Tensor] = {}
        for layer, weights in manager.get_adapter(number).loras.items():
            if layer not in manager.modules:  # vLLM keeps what matches no layer, and says nothing.
                continue
            pairs = [(layer, weights.lora_a, weights.lora_b)]
            if parts := manager.packed_modules.get(layer):
                pairs = list(zip(parts, weights.lora_a, weights.lora_b, strict=True))
            for name, a, b in pairs:
                if a is not None and name in keys:
                    applied |= dict(zip(keys[name], (a, b), strict=True))
        return applied

    def remove_adapter(self, number: int) -> None:
        self._worker.remove_lora(number)

    @cached_property
    def _meta(self) -> MetaModel:
        with set_current_vllm_config(self._worker.vllm_config):  # vLLM may have wrapped transformers' own classes.
            return MetaModel(self._trainers_model())

    def _trainers_model(self) -> PreTrainedModel:
        return meta_model(self._config.model, self._config.dtype, self._config.trust_remote_code, self._has_tower)

    @cached_property
    def _layout(self) -> Layout:
        layout = Layout(self._model, self._meta, self._workers, self.rank)
        # vLLM keeps a few tensors in float32, such as A_log, which transformers rounds to the model's dtype.
        unlike_the_trainer = self._config.quantization and not served_four_bit_kind(self._config)
        for name, view in {} if unlike_the_trainer else layout.views().items():
            if view.dtype != self._meta.dtypes[name]:
                view.copy_(view.to(self._meta.dtypes[name]))
        return layout

    @cached_property
    def _adapter_keys(self) -> dict[str, tuple[str, str]]:
        return self._layout.adapter_keys()

    @property
    def _workers(self) -> int:
        return self._worker.vllm_config.parallel_config.tensor_parallel_size

    def _obstacle_to_sharing(self) -> str | None:
        """What vLLM does that a write through the trainer's tensors would miss."""
        if not experts.are_plain(self._model):
            return "rearranges the experts for its kernel"
        if layers := deriving_layers(self._model):
            return f"derives tensors from them in {listed(layers)}"
        if self._workers > 1 and (self._config.is_moe or self._layout.stacks_unevenly()):
            return "gives each worker several pieces of one tensor"
        if turned := self._layout.transposed():
            return f"transposes {listed(turned)}"
        if extra := self._layout.unmatched():
            return f"also holds {listed(extra)}, which transformers' model lacks"
        return None

    def _require_unquantised(self, action: str) -> None:
        if (method := self._config.quantization) and not served_four_bit_kind(self._config):
            raise Unsupported(
                f"The weights of '{self._config.model}' are quantised ({method}), so they cannot be {action}",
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
        return self._meta.shapes

    def shareable(self) -> Iterable[Tensor]:
        return [*super().shareable(), *scales_of(self._model)]

    def load(self, tensors: Iterator[tuple[str, Tensor]]) -> None:
        views = self.views()
        for name, tensor in tensors:
            if name in views:
                views[name].copy_(tensor)

    def _trainers_model(self) -> PreTrainedModel:
        dtype, trusted = dtype_name(self._config.dtype), self._config.trust_remote_code
        return four_bit_meta_model(ModelSpec(self._config.model, dtype, trust_remote_code=trusted, load_in_4bit=True))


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
