"""Faster float32 linear layers on a CPU, from the plain weights that a trainer and a server may share."""

import os
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

FEW_ROWS = range(8, 49)
SMALL_WEIGHT = 2**16
"""Below it, making a kernel for each new number of rows costs oneDNN more than it gains."""
KEPT_KERNELS = 64
"""oneDNN and torch would each keep 1,024, which come to gigabytes."""


def use_cpu_linear(model: nn.Module) -> None:
    """Give the model's float32 linear layers on a CPU the faster kernel."""
    for layer in model.modules():
        if type(layer) is nn.Linear and layer.weight.is_cpu and layer.weight.dtype == torch.float32:
            layer.forward = partial(_forward, layer)  # type: ignore[method-assign]


def cpu_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    rows = inputs.numel() // weight.shape[1]
    if weight.dtype != torch.float32 or rows < FEW_ROWS.start:
        return linear(inputs, weight, bias)
    flat = inputs.reshape(rows, -1)
    if weight.numel() >= SMALL_WEIGHT and prefers_onednn():
        outputs = _OneDnnProduct.apply(flat, weight)
    elif rows in FEW_ROWS and not torch.is_grad_enabled():  # BLAS is then faster with the weights on the left.
        outputs = torch.mm(weight, flat.T).T.contiguous()
    else:
        return linear(inputs, weight, bias)
    return (outputs if bias is None else outputs + bias).view(*inputs.shape[:-1], -1)


@cache
def prefers_onednn() -> bool:
    """torch's BLAS leaves AVX-512 unused on AMD's processors, and so runs at half of oneDNN's speed."""
    wide = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
    if not (wide and "AuthenticAMD" in Path("/proc/cpuinfo").read_text()):
        return False
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):  # Each is read at its first use.
        os.environ.setdefault(name, str(KEPT_KERNELS))
    return True


def _forward(layer: nn.Linear, inputs: Tensor) -> Tensor:
    return cpu_linear(inputs, layer.weight, layer.bias)


def _times_transposed(left: Tensor, right: Tensor) -> Tensor:
    if not right.T.is_contiguous():  # With gaps in it, oneDNN is hundreds of times slower.
        right = right.contiguous()
    return torch.ops.mkldnn._linear_pointwise(left, right, None, "none", [], "")


class _OneDnnProduct(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor) -> Tensor:
        context.save_for_backward(inputs, weight)
        return _times_transposed(inputs, weight)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = context.saved_tensors
        factors = (gradient, weight.T), (gradient.T, inputs.T)
        return tuple(
            _times_transposed(*pair) if needed else None
            for pair, needed in zip(factors, context.needs_input_grad, strict=True)
        )
