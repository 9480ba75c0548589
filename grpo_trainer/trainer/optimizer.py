"""Updates in float32, whatever the dtype of the weights: in 16 bits, most small steps would be rounded away."""

import math
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from grpo_trainer.config.training import OptimizerOptions
from grpo_trainer.ranks import team
from grpo_trainer.ranks.sharding import is_sharded, local

ROUNDED_AT_ONCE = 2**22
"""Rounding needs about 28 bytes an element for a moment."""


class Optimizer:
    """Each parameter has an optimizer of its own, so that only one at a time need exist in float32."""

    def __init__(self, parameters: Mapping[str, Tensor], options: OptimizerOptions) -> None:
        self._slots = {name: _Slot(parameter, options) for name, parameter in parameters.items()}

    def clip_gradient(self, max_norm: float, loss_scale: float = 1.0) -> float:
        """Also undoes the loss scale. Returns the norm before clipping."""
        slots = [each for each in self._slots.values() if each.gradient is not None]
        gradients = [each.summed_gradient() for each in slots]
        counted = [each for each, slot in zip(gradients, slots, strict=True) if slot.sharded or team.current.rank == 0]
        norm = math.hypot(*team.collect(float(torch.nn.utils.get_total_norm(counted)))) / loss_scale
        if math.isfinite(norm) and (factor := max_norm / max(norm, max_norm) / loss_scale) != 1:
            for gradient in gradients:
                gradient.mul_(factor)
        return norm

    @torch.no_grad()
    def step(self, lr: float) -> None:
        for slot in self._slots.values():
            if slot.gradient is not None:
                slot.step(lr)

    def zero_grad(self) -> None:
        for slot in self._slots.values():
            slot.gradient = None

    def state(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """For each parameter, its tensors and numbers: this rank's parts of them."""
        for name, slot in self._slots.items():
            yield name, slot.optimizer.state[slot.master] | ({"master": slot.master} if slot.keeps_copy else {})

    def parameter(self, name: str) -> Tensor:
        return self._slots[name].whole_parameter

    @torch.no_grad()
    def load_state(self, name: str, state: dict[str, Any]) -> None:
        """The parameter must hold its saved value already."""
        slot = self._slots[name]
        master = state.pop("master", slot.parameter)
        if slot.keeps_copy:
            slot.master.copy_(master)
        slot.optimizer.state[slot.master] = {
            key: value.to(slot.master.device, copy=True) if isinstance(value, Tensor) else value
            for key, value in state.items()
        }


class _Slot:
    def __init__(self, parameter: Tensor, options: OptimizerOptions) -> None:
        narrow = parameter.dtype != torch.float32
        device = torch.device("cpu") if options.offload_optimizer else parameter.device
        self.sharded = is_sharded(parameter)
        self.whole_parameter, self.parameter = parameter, local(parameter)
        self.gradient: Tensor | None = None
        self._rounds = narrow and options.update_precision == "stochastic"
        self.keeps_copy = (narrow or options.offload_optimizer) and not self._rounds
        self.master = self.parameter.detach()
        if self.keeps_copy or self._rounds:
            self.master = self.master.to(device, torch.float32, copy=True)
        self.optimizer = _new_optimizer(self.master, options)
        parameter.register_post_accumulate_grad_hook(self._take_gradient)
        self._forget_master()

    def summed_gradient(self) -> Tensor:
        """Call once a step. FSDP sums a shard's over the ranks, but not that of a tensor which each holds whole."""
        assert self.gradient is not None
        if (mesh := team.current.mesh) and not self.sharded:
            dist.all_reduce(total := self.gradient.to(self.parameter.device), group=mesh.get_group())
            self.gradient.copy_(total)
        return self.gradient

    def step(self, lr: float) -> None:
        if self._rounds:
            self.master.data = self.parameter.to(self.master.device, torch.float32)
        self.optimizer.param_groups[0]["lr"] = lr
        self.master.grad = self.gradient
        self.optimizer.step()
        self.master.grad = self.gradient = None
        if self._rounds:
            pieces = (each.view(-1).split(ROUNDED_AT_ONCE) for each in (self.parameter.detach(), self.master))
            for narrow, exact in zip(*pieces, strict=True):
                narrow.copy_(round_stochastically(exact, narrow.dtype))
        elif self.keeps_copy:
            self.parameter.copy_(self.master)
        self._forget_master()

    def _forget_master(self) -> None:
        if self._rounds:
            self.master.data = self.master.new_empty(0)

    def _take_gradient(self, parameter: Tensor) -> None:
        assert parameter.grad is not None
        gradient, parameter.grad = local(parameter.grad).to(self.master.device), None
        self.gradient = gradient.float() if self.gradient is None else self.gradient.add_(gradient)


def _new_optimizer(master: Tensor, options: OptimizerOptions) -> torch.optim.Optimizer:
    make: Any = partial(torch.optim.AdamW, fused=True)
    if options.optimizer == "adamw_8bit":
        from bitsandbytes.optim import AdamW8bit

        make = AdamW8bit
    elif options.optimizer == "adafactor":
        from transformers.optimization import Adafactor

        make = partial(Adafactor, relative_step=False, scale_parameter=options.adafactor_scale_parameter)
    return make([master], lr=options.lr, weight_decay=options.weight_decay)


def round_stochastically(exact: Tensor, dtype: torch.dtype) -> Tensor:
    """To either neighbour, with the odds that make the mean exact."""
    nearest = exact.to(dtype)
    error = exact - nearest
    other = nearest.nextafter(torch.full_like(nearest, math.inf).copysign(error.to(dtype)))
    return torch.where(torch.rand_like(exact) * (other.float() - nearest).abs() < error.abs(), other, nearest)


def learning_rate(options: OptimizerOptions, step: int, total_steps: int) -> float:
    """Steps count from 1, and neither the first nor the last has a rate of zero."""
    if step <= options.warmup_steps:
        return options.lr * step / options.warmup_steps
    done = (step - 1 - options.warmup_steps) / (total_steps - options.warmup_steps)
    shares = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return options.lr * shares[options.lr_schedule]
