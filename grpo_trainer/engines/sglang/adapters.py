"""LoRA adapters in one of SGLang's workers."""

import json
from pathlib import Path
from typing import Any, Literal

from safetensors.torch import load_file
from sglang.srt.lora.lora_registry import LoRARef
from torch import Tensor

from grpo_trainer.base.model_files import ADAPTER_FILE
from grpo_trainer.engines.sglang.layout import FUSED
from grpo_trainer.wire.transfers import adapter_key

Shapes = dict[str, tuple[int, ...]]
Side = Literal["A", "B"]
SIDES: tuple[Side, Side] = ("A", "B")


def lora_id(number: int) -> str:
    """It keys SGLang's prefix cache, so each adapter has its own."""
    return f"grpo-adapter-{number}"


class WorkerAdapters:
    """Loads and removes adapters in one SGLang worker."""

    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._runner = scheduler.tp_worker.model_runner
        self._unwanted: set[str] = set()

    def add(self, number: int, folder: Path, shapes: Shapes) -> dict[str, Tensor]:
        """Returns the tensors that SGLang will apply, under peft's names."""
        manager, name = self._runner.lora_manager, lora_id(number)
        sent = load_file(folder / ADAPTER_FILE)
        given = _zeros_for_gaps(sent, shapes) | sent
        config = json.loads((folder / "adapter_config.json").read_text()) | {"peft_type": "LORA"}
        reference = LoRARef(lora_id=name, lora_name=name, lora_path=str(folder), pinned=False)
        if not (result := manager.load_lora_adapter_from_tensors(reference, dict(given), config)).success:
            raise ValueError(result.error_message)
        applied: dict[str, Tensor] = {}
        for modules, layer in zip(manager.lora_modules, manager.loras[name].layers, strict=True):
            for module in modules:  # SGLang also keeps what matches no module, and says nothing.
                for side in SIDES:
                    if (held := layer.weights.get(adapter_key(module, side))) is not None:
                        applied |= _unstacked(held, module, side, given)
        return {key: tensor for key, tensor in applied.items() if key in sent}

    def remove(self, number: int) -> None:
        """An aborted request runs for one more step, and would crash the scheduler without its adapter.

        So one that is still in use goes with the next.
        """
        manager = self._runner.lora_manager
        self._unwanted.add(lora_id(number))
        in_use = {request.lora_id for requests in self._scheduler.request_lists().values() for request in requests}
        for name in (self._unwanted - in_use) & manager.lora_refs.keys():
            manager.unload_lora_adapter(manager.lora_refs[name])
        self._unwanted &= in_use


def _zeros_for_gaps(sent: dict[str, Tensor], shapes: Shapes) -> dict[str, Tensor]:
    """SGLang adapts a fused layer as a whole, so the parts that the trainer leaves alone get zeros."""
    zeros = {}
    for name in shapes:
        module = name.removesuffix(".weight")
        parent, _, kind = module.rpartition(".")
        siblings = (f"{parent}.{part}" for parts in FUSED.values() if kind in parts for part in parts)
        for a in (sent[key] for each in siblings if module != name and (key := adapter_key(each, "A")) in sent):
            zeros[adapter_key(module, "A")] = a.new_zeros(a.shape)
            zeros[adapter_key(module, "B")] = a.new_zeros(shapes[name][0], len(a))
    return zeros


def _unstacked(held: Tensor, module: str, side: Side, given: dict[str, Tensor]) -> dict[str, Tensor]:
    if (whole := adapter_key(module, side)) in given:
        return {whole: held[: len(given[whole])]}  # If the checkpoint fuses it too, its A is repeated for each part.
    parent, _, kind = module.rpartition(".")
    keys = [adapter_key(f"{parent}.{part}", side) for part in FUSED[kind]]
    return dict(zip(keys, held.split([len(given[key]) for key in keys]), strict=True))
