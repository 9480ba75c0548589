"""AdamW in float32, whatever the dtype of the weights."""

from collections.abc import Iterable
from functools import partial

import torch
from torch import Tensor


class Optimizer:
    """Narrower parameters get a float32 master, because bfloat16 would round most updates away."""

    def __init__(self, parameters: Iterable[Tensor], lr: float) -> None:
        self._masters: list[Tensor] = []
        self._narrow: list[tuple[Tensor, Tensor]] = []
        for parameter in parameters:
            master = parameter if parameter.dtype == torch.float32 else parameter.detach().float()
            if master is not parameter:
                parameter.register_post_accumulate_grad_hook(partial(_move_gradient, master))
                self._narrow.append((parameter, master))
            self._masters.append(master)
        self._adamw = torch.optim.AdamW(self._masters, lr=lr, weight_decay=0.0, fused=True)

    def clip_gradient(self, max_norm: float) -> float:
        """Returns the norm before clipping."""
        return float(torch.nn.utils.clip_grad_norm_(self._masters, max_norm))

    @torch.no_grad()
    def step(self) -> None:
        self._adamw.step()
        for parameter, master in self._narrow:
            parameter.copy_(master)

    def zero_grad(self) -> None:
        self._adamw.zero_grad()


def _move_gradient(master: Tensor, parameter: Tensor) -> None:
    assert parameter.grad is not None
    master.grad = parameter.grad.float() if master.grad is None else master.grad.add_(parameter.grad)
    parameter.grad = None
