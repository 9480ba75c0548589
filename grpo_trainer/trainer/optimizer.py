"""Updates in float32, whatever the dtype of the weights: in 16 bits, most small steps would be rounded away."""

import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from grpo_trainer.config.training import OptimizerOptions, TrainingOptions
from grpo_trainer.distributed.fsdp import is_sharded, local
from grpo_trainer.distributed.offload import Staging
from grpo_trainer.distributed.ranks import Ranks
from grpo_trainer.errors import UserError

ROUNDED_AT_ONCE = 2**22
"""Rounding needs about 28 bytes an element for a moment."""


class Optimizer:
    """Sums gradients and updates in float32. It takes each gradient as it comes, so a parameter's `.grad` is None.

    Each parameter has a torch optimizer of its own, so that only one at a time need exist in float32.
    """

    def __init__(
        self,
        parameters: Mapping[str, Tensor],
        options: OptimizerOptions,
        ranks: Ranks,
        embeddings: Collection[torch.nn.Embedding] = (),
        sums_on_device: bool = False,
    ) -> None:
        """Its state is allocated now, so that a run that has no room for it fails before its first step."""
        self._ranks = ranks
        self.drops = 0
        """How often the gradients have been dropped, as they are when memory runs out."""
        staging = Staging(local(next(iter(parameters.values()))).device) if options.offload_optimizer else None
        self._slots = {
            name: _Slot(each, options, any(each is layer.weight for layer in embeddings), staging, sums_on_device)
            for name, each in parameters.items()
        }
        if ranks.size == 1 and not staging:
            for layer in embeddings:  # On a CPU, a dense gradient of nearly all zeros takes a tenth of a short pass.
                layer.sparse = layer.weight.is_cpu and layer.weight.dtype == torch.float32

    def clip_gradient(self, max_norm: float, loss_scale: float = 1.0) -> float:
        """Clip the gradient's norm, and undo the loss scale. Returns the norm before clipping."""
        slots = [each for each in self._slots.values() if each.gradient is not None]
        gradients = [each.summed_gradient(self._ranks) for each in slots]
        counted = [each for each, slot in zip(gradients, slots, strict=True) if slot.sharded or self._ranks.rank == 0]
        norm = math.hypot(*self._ranks.all_gather(float(torch.nn.utils.get_total_norm(counted)))) / loss_scale
        if math.isfinite(norm) and (factor := max_norm / max(norm, max_norm) / loss_scale) != 1:
            for gradient in gradients:
                gradient.mul_(factor)
        for slot in slots:  # Now, as a single-copy server is paused for the step.
            slot.offload_gradient()
        return norm

    @torch.no_grad()
    def step(self, lr: float) -> None:
        """Update every parameter that has a gradient, and drop the gradients."""
        for slot in self._slots.values():
            if slot.gradient is not None:
                slot.step(lr)

    def zero_grad(self) -> None:
        """Drop the gradients."""
        self.drops += 1
        for slot in self._slots.values():
            slot.gradient = None

    def state(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """For each parameter, its tensors and numbers: this rank's parts of them."""
        for name, slot in self._slots.items():
            yield name, slot.optimizer.state[slot.master] | ({"master": slot.master} if slot.keeps_copy else {})

    def fault_in_weights(self) -> str | None:
        """Names a trained parameter whose part on this rank is not finite."""
        bounds = _bounds({name: slot.parameter for name, slot in self._slots.items()})
        return next((f"{name} is not finite" for name, each in bounds.items() if not _are_finite(each)), None)

    def fault_in_state(self) -> str | None:
        """Names a tensor of this rank's state from which the next update would not be finite."""
        for name, state in self.state():
            floats = {key: each for key, each in state.items() if torch.is_tensor(each) and each.is_floating_point()}
            for key, bounds in _bounds(floats).items():
                if not _are_finite(bounds):
                    return f"the optimizer's {key} of {name} is not finite"
                if key.startswith("exp_avg_sq") and bounds[0] < 0:  # Its root is taken.
                    return f"the optimizer's {key} of {name} is negative"
        return None

    def parameter(self, name: str) -> Tensor:
        """The named parameter, which under FSDP is a DTensor."""
        return self._slots[name].whole_parameter

    @torch.no_grad()
    def load_state(self, name: str, state: dict[str, Any], stored: Tensor | None = None) -> None:
        """The parameter must hold its saved value already. `stored` is that value, if it was saved in more bits."""
        slot = self._slots[name]
        master = state.pop("master", slot.parameter if stored is None else stored)
        if slot.keeps_copy:
            slot.master.copy_(master)
        if state:  # Else the parameter has had no step, and keeps its fresh state.
            (own := slot.optimizer.state[slot.master]).clear()  # First, so that the device never holds both.
            for key, value in state.items():
                own[key] = value.to(slot.master.device, copy=True) if isinstance(value, Tensor) else value


class _Slot:
    def __init__(
        self,
        parameter: Tensor,
        options: OptimizerOptions,
        is_embedding: bool,
        staging: Staging | None,
        sums_on_device: bool,
    ) -> None:
        """With `staging`, the optimizer is offloaded."""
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
        self.optimizer = _new_optimizer(self.master, options, is_embedding)
        self._staging, self._sums_on_device = staging, sums_on_device or staging is None
        self._host_gradient = torch.empty_like(self.master) if staging else None
        parameter.register_post_accumulate_grad_hook(self._take_gradient)
        self._forget_master()

    def summed_gradient(self, ranks: Ranks) -> Tensor:
        """Call once a step. FSDP sums a shard's over the ranks, but not that of a tensor which each holds whole."""
        assert self.gradient is not None
        if (mesh := ranks.mesh) and not self.sharded:
            dist.all_reduce(total := self.gradient.to(self.parameter.device), group=mesh.get_group())
            self.gradient.copy_(total)
        return self.gradient

    def offload_gradient(self) -> None:
        """Move a gradient that was summed on the device to an offloaded optimizer."""
        if self.gradient is not None and self.gradient is not self._host_gradient:
            self._download(self.gradient, add=False)

    def step(self, lr: float) -> None:
        self.offload_gradient()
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
        elif self._staging:
            self._staging.upload(self.master, self.parameter)
        elif self.keeps_copy:
            self.parameter.copy_(self.master)
        self._forget_master()

    def _forget_master(self) -> None:
        if self._rounds:
            self.master.data = self.master.new_empty(0)

    def _take_gradient(self, parameter: Tensor) -> None:
        assert parameter.grad is not None
        gradient, parameter.grad = local(parameter.grad), None
        if self._sums_on_device:
            self.gradient = gradient.to_dense().float() if self.gradient is None else self.gradient.add_(gradient)
        else:
            self._download(gradient, add=self.gradient is not None)

    def _download(self, gradient: Tensor, add: bool) -> None:
        if self._staging and self._host_gradient is not None:
            self._staging.download(gradient, self._host_gradient, add)
            self.gradient = self._host_gradient


@torch.no_grad()
def _bounds(tensors: Mapping[str, Tensor]) -> dict[str, tuple[Tensor, Tensor]]:
    """Each one's least and greatest value, which are NaN if any is. Unlike `isfinite`, it allocates nothing."""
    return {name: torch.aminmax(each) for name, each in tensors.items() if each.numel()}


def _are_finite(bounds: tuple[Tensor, Tensor]) -> bool:
    return all(map(math.isfinite, bounds))


def not_finite(fault: str) -> UserError:
    """The error that ends a run whose numbers have overflowed. No launcher restarts it, as they would again."""
    return UserError(
        f"Training has diverged, as {fault}, so these weights are not saved",
        "the earlier checkpoints are kept: pass --resume with a lower --lr, a higher --adam-epsilon, or no float16",
        code="weights_not_finite",
    )


def _new_optimizer(master: Tensor, options: OptimizerOptions, is_embedding: bool) -> torch.optim.Optimizer:
    """An optimizer of one tensor, with its state in place. Adafactor's is too small to matter."""
    settings: dict[str, Any] = {"lr": options.peak_lr, "weight_decay": options.weight_decay}
    if options.optimizer == "adafactor":
        from transformers import Adafactor

        return Adafactor([master], relative_step=False, scale_parameter=options.adafactor_scale_parameter, **settings)
    settings |= {"betas": (options.adam_beta1, options.adam_beta2), "eps": options.adam_epsilon}
    if options.optimizer == "adamw_8bit":
        from bitsandbytes.optim import AdamW8bit, AdamW32bit

        # An embedding's rows are updated rarely and unevenly, which 8 bits for each block cannot follow.
        quantised = (AdamW32bit if is_embedding else AdamW8bit)([master], **settings)
        quantised.init_state(quantised.param_groups[0], master, 0, 0)
        return quantised
    adamw = torch.optim.AdamW([master], fused=True, **settings)
    moments = {name: torch.zeros_like(master) for name in ("exp_avg", "exp_avg_sq")}
    adamw.state[master] = {"step": master.new_zeros(()), **moments}
    return adamw


def round_stochastically(exact: Tensor, dtype: torch.dtype) -> Tensor:
    """Round to either neighbour in the dtype, with the odds that make the mean exact."""
    nearest = exact.to(dtype)
    error = exact - nearest
    other = nearest.nextafter(torch.full_like(nearest, math.inf).copysign(error.to(dtype)))
    return torch.where(torch.rand_like(exact) * (other.float() - nearest).abs() < error.abs(), other, nearest)


def learning_rate(options: OptimizerOptions, step: int, total_steps: int) -> float:
    """The schedule's rate. Steps count from 1, and neither the first nor the last has a rate of zero."""
    if step < 1 or (step > total_steps and options.lr_schedule != "constant"):
        cause = f"Step {step} is outside the schedule's {total_steps} steps"
        raise UserError(cause, "count from 1, and give training_steps the last step", code="step_out_of_range")
    if step <= options.warmup_steps:
        return options.peak_lr * step / options.warmup_steps
    if options.lr_schedule == "constant":
        return options.peak_lr
    done = (step - 1 - options.warmup_steps) / (total_steps - options.warmup_steps)
    shares = {"linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return options.peak_lr * shares[options.lr_schedule]


def policy_learning_rate(options: TrainingOptions, step: int) -> float:
    """The model's rate at a step of the run. Its schedule begins after a critic's warm-up."""
    waits = options.learning.critic_warmup_steps
    if 0 < step <= waits:
        return 0.0
    return learning_rate(options.optimization, step - waits, options.training_steps - waits)
