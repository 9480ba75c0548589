"""LoRA adapters in one of SGLang's workers."""

from pathlib import Path
from typing import Any

from safetensors import safe_open
from sglang.srt.lora.lora_registry import LoRARef
from torch import Tensor

from grpo_trainer.serving.adapters import ADAPTER_FILE
from grpo_trainer.serving.sglang.layout import FUSED
from grpo_trainer.wire.transfers import adapter_key


def lora_id(number: int) -> str:
    """It keys SGLang's prefix cache, so each adapter has its own."""
    return f"grpo-adapter-{number}"


class WorkerAdapters:
    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._runner = scheduler.tp_worker.model_runner
        self._unwanted: set[str] = set()

    def add(self, number: int, folder: Path) -> dict[str, Tensor]:
        """Returns the tensors that SGLang will apply, under peft's names."""
        manager, name = self._runner.lora_manager, lora_id(number)
        result = manager.load_lora_adapter(LoRARef(lora_id=name, lora_name=name, lora_path=str(folder), pinned=False))
        if not result.success:
            raise ValueError(result.error_message)
        with safe_open(folder / ADAPTER_FILE, "pt") as file:
            rows = {key: file.get_slice(key).get_shape()[0] for key in file.keys()}  # noqa: SIM118 - it is no dict.
        applied: dict[str, Tensor] = {}
        for modules, layer in zip(manager.lora_modules, manager.loras[name].layers, strict=True):
            for module in modules:  # SGLang also keeps what matches no module, and says nothing.
                for side in "AB":
                    if (held := layer.weights.get(adapter_key(module, side))) is not None:
                        applied |= _unstacked(held, module, side, rows)
        return applied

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


def _unstacked(held: Tensor, module: str, side: str, rows: dict[str, int]) -> dict[str, Tensor]:
    """SGLang stacks the parts of a fused layer, with zeros the size of a neighbour for a k or an up that is not sent."""
    if (whole := adapter_key(module, side)) in rows:
        return {whole: held[: rows[whole]]}  # Its A is repeated for each part.
    parent, _, kind = module.rpartition(".")
    keys = [adapter_key(f"{parent}.{part}", side) for part in FUSED.get(kind, ())]
    sent = [rows[key] for key in keys if key in rows]
    sizes = [rows.get(key, len(held) - sum(sent)) for key in keys]
    return {key: part for key, part in zip(keys, held.split(sizes), strict=True) if key in rows}
