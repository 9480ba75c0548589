"""Fuses the element-wise work of norms, RoPE, MLPs and the log-softmax, by torch.compile of the model's own code.

It has not run on a GPU. So each part is tried on its first real inputs, and kept only if it is right and faster.
"""

import logging
import time
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.fx.experimental import _config as shape_config
from transformers import PreTrainedModel

from grpo_trainer.base.devices import synchronize
from grpo_trainer.model.internals import wrap_rotary_function

log = logging.getLogger(__name__)

FEWEST_VALUES = 2**18
"""On a smaller input, a compiled function's checks cost more than its kernels gain."""
ROUNDS = 3
LEAST_SPEED_UP = 1.03


class Fused:
    """A function of tensors that is compiled once for each kind of input, whatever its length, if a trial favours it.

    A module's `forward` takes the module first. `compilable` may give the same results in a form that fuses better.
    """

    def __init__(self, name: str, plain: Callable[..., Any], compilable: Callable[..., Any] | None = None) -> None:
        self._name, self.plain, self._compiled = name, plain, torch.compile(compilable or plain, dynamic=True)
        self.verdicts: dict[Hashable, bool] = {}

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        tensors = [each for each in arguments if isinstance(each, Tensor)]
        if not tensors or tensors[0].numel() < FEWEST_VALUES:
            return self.plain(*arguments, **options)
        kind = torch.is_grad_enabled(), tensors[0].shape[-1], *((each.ndim, each.requires_grad) for each in tensors)
        if kind not in self.verdicts:
            self.verdicts[kind] = self._passes_trial(arguments, options)
        if not self.verdicts[kind]:
            return self.plain(*arguments, **options)
        with torch.compiler.set_stance("eager_on_recompile"):  # Whatever the trial did not meet is not compiled.
            return self._compiled(*arguments, **options)

    def _passes_trial(self, arguments: Sequence[Any], options: dict[str, Any]) -> bool:
        """It leaves no trace: a layer that is computed again must save the same tensors, and draw the same numbers."""
        device = next(each.device for each in arguments if isinstance(each, Tensor))
        plain, fused = (partial(_with_gradients, each, arguments, options) for each in (self.plain, self._compiled))
        try:
            with (
                saved_tensors_hooks(Tensor.detach, lambda tensor: tensor),
                torch.random.fork_rng([device] if device.type == "cuda" else []),
                # Else a length that happens to equal a width would be compiled in as equal to it.
                shape_config.patch(use_duck_shape=False),  # type: ignore[attr-defined]
            ):
                if not all(map(_agree, fused(), plain())):
                    raise ArithmeticError("its results differ")
                speed_up = least_seconds(plain, device) / least_seconds(fused, device)
        except Exception as failure:  # It needs a compiler, and a model's code may fail in any way under it.
            cause = str(failure).strip().partition("\n")[0][:100] or repr(failure)
            log.warning("%s is left unfused (%s)", self._name, cause)
            return False
        pays = speed_up >= LEAST_SPEED_UP
        log.info("%s is %s, at %.2f times the speed", self._name, "fused" if pays else "not worth fusing", speed_up)
        return pays


def fuse_layers(model: PreTrainedModel) -> list[Fused]:
    """Fuse the model's norms, its gated MLPs and its RoPE. All layers of a class share one compiled function."""
    by_class: dict[type[nn.Module], Fused] = {}
    for module in model.modules():
        kind = type(module)
        is_gated_mlp = all(isinstance(getattr(module, name, None), nn.Module) for name in ("gate_proj", "down_proj"))
        if (is_gated_mlp or kind.__name__.endswith("RMSNorm")) and "forward" not in vars(module):
            if kind not in by_class:
                by_class[kind] = Fused(kind.__name__, kind.forward)
            module.forward = partial(by_class[kind], module)
    rotary = wrap_rotary_function(model, lambda plain: plain if isinstance(plain, Fused) else Fused("RoPE", plain))
    return [*by_class.values(), *rotary]


def least_seconds(work: Callable[[], Any], device: torch.device) -> float:
    """The shortest of a few runs."""
    seconds = []
    for _ in range(ROUNDS):
        synchronize(device)
        began = time.perf_counter()
        work()
        synchronize(device)
        seconds.append(time.perf_counter() - began)
    return min(seconds)


def _with_gradients(function: Callable[..., Any], arguments: Sequence[Any], options: dict[str, Any]) -> list[Tensor]:
    """The function's results on detached inputs; then their gradients, and those of a module's parameters."""
    inputs = [
        each.detach().requires_grad_(each.requires_grad) if isinstance(each, Tensor) else each for each in arguments
    ]
    result = function(*inputs, **options)
    outputs = [result] if isinstance(result, Tensor) else list(result)
    if not (learning := [each for each in outputs if each.requires_grad]):
        return outputs
    leaves = [each for given in inputs for each in (given.parameters() if isinstance(given, nn.Module) else [given])]
    leaves = [each for each in leaves if isinstance(each, Tensor) and each.requires_grad]
    # The outputs themselves would make a norm's gradient vanish.
    return outputs + list(torch.autograd.grad(learning, leaves, [each.detach().cos() for each in learning]))


def _agree(ours: Tensor, plain: Tensor) -> bool:
    tolerance = 1e-4 if plain.dtype == torch.float32 else 0.03
    return bool((ours.detach() - plain.detach()).float().norm() <= tolerance * plain.detach().float().norm())
