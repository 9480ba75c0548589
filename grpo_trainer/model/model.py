"""The trainer's model. It exists without a server: it is loaded from a spec, and may then be given to a bridge."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol

from torch import Tensor
from transformers import PreTrainedModel

from grpo_trainer.base.adapter_files import record_base
from grpo_trainer.base.model_files import canonical_name
from grpo_trainer.config.checks import layer_indices
from grpo_trainer.distributed.fsdp import base_of
from grpo_trainer.distributed.ranks import Ranks
from grpo_trainer.errors import UserError
from grpo_trainer.model.base import load_base, processor_of
from grpo_trainer.model.capabilities import capabilities_of
from grpo_trainer.model.four_bit import four_bit_layers
from grpo_trainer.model.internals import has_frozen_quantised_layers
from grpo_trainer.model.loading import distinct_tensors, layer_number
from grpo_trainer.model.spec import ModelSpec
from grpo_trainer.model.storage import save_model
from grpo_trainer.model.wrappers import tower_parameters
from grpo_trainer.wire.weights import WeightVersion


class Storage(Protocol):
    """Memory that holds a base model's weights already, such as a server's. Each rank has created its own."""

    module: PreTrainedModel


class Model:
    """One rank's part of the model: its shards of the base, and under LoRA the whole adapter."""

    def __init__(self, spec: ModelSpec, ranks: Ranks, base: PreTrainedModel) -> None:
        self.spec, self.ranks = spec, ranks
        self.capabilities = capabilities_of(base)
        self.base_tensors = distinct_tensors(base)
        """Under their names in transformers, which an adapter would change."""
        self.module = base
        self.version: WeightVersion | None = None
        """On the leader: the published version that these weights are. None once they have been changed."""
        self.writable = True
        """On the leader: False while a bridge has the model, except inside `bridge.updating()`."""
        self.processor = processor_of(spec)
        if spec.lora:
            from grpo_trainer.model.start import adapted  # peft takes a second to import.

            self.module, self.as_it_began = adapted(spec, base, ranks)
            self.module.active_peft_config.base_model_name_or_path = canonical_name(spec.name)

    @staticmethod
    def load(spec: ModelSpec, ranks: Ranks, storage: Storage | None = None) -> "Model":
        """Load the model on every rank: from its files, or without a copy from `storage`."""
        model = ranks.create(_load, spec, ranks, storage)
        ranks.create(getattr, model, "module")  # So that an order may name the module too.
        return model

    def save(self, folder: Path) -> None:
        """Write a plain model, or under LoRA an adapter, with the tokenizer."""
        save_model(self.module, self.spec, self.ranks, folder)
        record_base(folder, self.spec.load_in_4bit)

    def trained_parameters(self, layers: str | None = None) -> dict[str, Tensor]:
        """The parameters to optimise, by name. With `layers`, such as 0-3,28, all others are frozen."""
        if (has_frozen_quantised_layers(self.module) or four_bit_layers(self.module)) and not self.spec.lora:
            raise UserError(
                f"'{self.module.name_or_path}' is quantised, so its linear layers would never change",
                "use --weight-bridge-mode lora_only, or train its bfloat16 checkpoint",
                code="model_quantised",
            )
        if layers is not None:
            wanted = layer_indices(
                "train_layer_indices", layers, self.module.config.get_text_config().num_hidden_layers
            )
            for name, parameter in self.module.named_parameters():
                parameter.requires_grad_(layer_number(name) in wanted)
        for parameter in tower_parameters(base_of(self.module)).values():
            parameter.requires_grad_(self.spec.trains_tower)
        return {name: parameter for name, parameter in self.module.named_parameters() if parameter.requires_grad}

    @contextmanager
    def dropping_out(self) -> Iterator[None]:
        """Apply the adapter's dropout within the block. Outside it the model is deterministic, as the probe needs."""
        if not (self.spec.lora and self.spec.lora.lora_dropout):
            yield
            return
        from grpo_trainer.model.lora import set_dropout

        set_dropout(self.module, True)
        try:
            yield
        finally:
            set_dropout(self.module, False)


def _load(spec: ModelSpec, ranks: Ranks, storage: Storage | None) -> Model:
    return Model(spec, ranks, storage.module if storage else load_base(spec, ranks))
