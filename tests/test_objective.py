import math

import numpy as np
import pytest
import torch

from grpo_trainer.trainer.objective import clipped_loss, group_advantages
from grpo_trainer.trainer.optimizer import Optimizer


def test_advantages_are_standardised_within_the_group():
    rewards = np.array([0.0, 1.0, 1.0, 0.25, -2.0])
    assert group_advantages(rewards.tolist()) == pytest.approx((rewards - rewards.mean()) / rewards.std(), rel=1e-5)


@pytest.mark.parametrize("reward", [0.35, 0.7, 0.95])
@pytest.mark.parametrize("size", [1, 3, 7])
def test_a_tied_group_gets_exact_zeros(reward, size):
    assert group_advantages([reward] * size) == [0.0] * size


def test_rounding_residue_is_no_advantage():
    assert max(map(abs, group_advantages([0.1 + 0.2, 0.3, 0.3]))) < 1e-9


@pytest.mark.parametrize(
    ("ratio", "advantage", "loss", "gradient"),
    [
        (1.1, 2.0, -2.2, -2.2),
        (1.5, 2.0, -2.4, 0.0),
        (0.5, 2.0, -1.0, -1.0),
        (0.9, -2.0, 1.8, 1.8),
        (0.5, -2.0, 1.6, 0.0),
        (1.5, -2.0, 3.0, 3.0),
    ],
)
def test_the_clip_stops_only_moves_that_have_gone_far_enough(ratio, advantage, loss, gradient):
    logprob = torch.tensor([math.log(ratio) - 1], requires_grad=True)
    losses, clipped = clipped_loss(logprob, torch.tensor([-1.0]), torch.tensor([advantage]), clip_eps=0.2)
    losses.backward()
    assert (losses.item(), logprob.grad.item()) == pytest.approx((loss, gradient))
    assert clipped.item() == (gradient == 0)


def test_an_extreme_ratio_leaves_the_gradient_finite():
    logprobs = torch.zeros(3, requires_grad=True)
    losses, _ = clipped_loss(logprobs, torch.full((3,), -200.0), torch.tensor([1.0, -1.0, 0.0]), clip_eps=0.2)
    losses.sum().backward()
    assert logprobs.grad.isfinite().all()


def test_bfloat16_weights_move_as_far_as_float32_ones():
    def distance(dtype):
        start = (torch.randn(20_000, generator=torch.Generator().manual_seed(0)) * 0.02).bfloat16().float()
        weight = torch.nn.Parameter(start.to(dtype, copy=True))
        optimizer = Optimizer([weight], lr=1e-6)
        for _ in range(200):
            weight.sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        return (start - weight.float()).mean().item()

    assert distance(torch.bfloat16) == pytest.approx(distance(torch.float32), rel=0.1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_gradient_is_summed_over_backward_passes_and_clipped(dtype):
    weight = torch.nn.Parameter(torch.zeros(4, dtype=dtype))
    optimizer = Optimizer([weight], lr=1e-3)
    for _ in range(3):
        weight.sum().backward()
    assert optimizer.clip_gradient(0.5) == pytest.approx(6.0)
    assert optimizer.clip_gradient(0.5) == pytest.approx(0.5)
