"""A linear layer for decoding on a CPU, from the plain weights that a trainer may share."""

import torch
from torch import Tensor
from torch.nn.functional import linear

FEW_ROWS = range(8, 49)


def cpu_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """With few rows of float32, BLAS is faster when the weights are the left factor."""
    if weight.dtype != torch.float32 or inputs.numel() // weight.shape[1] not in FEW_ROWS:
        return linear(inputs, weight, bias)
    outputs = torch.mm(weight, inputs.reshape(-1, weight.shape[1]).T).T.contiguous()
    return (outputs if bias is None else outputs.add_(bias)).view(*inputs.shape[:-1], -1)
