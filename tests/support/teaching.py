"""A student with a teacher, and the gradient of distillation written out in plain transformers."""

import random

import pytest
import torch

from grpo_trainer.distributed.ranks import Ranks
from grpo_trainer.model.model import Model
from grpo_trainer.model.spec import ModelSpec
from grpo_trainer.trainer.learner import Learner
from grpo_trainer.wire.atropos import MASKED
from tests.support.learning import VERSION, config_of, distance, gradient, sampled_group, samples_of, step_groups
from tests.support.models import plain_logprobs
from tests.support.ranks import gradient_of

UNKNOWN = 1.0


def student_of(folder, teacher, ranks=None, **flags):
    usual = {"model_name": folder, "algorithm": "distill", "teacher": str(teacher), "max_grad_norm": 1e9, "seq_len": 64}
    config = config_of(**usual | flags)
    spec = ModelSpec(folder, lora=config.lora if config.uses_lora else None).with_start()
    return Learner.create(Model.load(spec, ranks or Ranks()), config)


def advantages_of(learner, groups):
    return torch.cat(
        [torch.tensor(each.arrays["advantages"]) for each in samples_of(groups, learner._options, learner)[0]]
    )


def awkward_groups(model):
    """Two temperatures, a tie, a group of one, a tool's result between two turns, and unknown sampler log-probs."""
    groups = [*step_groups(model), sampled_group(model, random.Random(1), [1.0], noise=0.5)]
    masks, logprobs = groups[0].masks, groups[0].inference_logprobs
    longest = max(range(4), key=lambda row: len(masks[row]))
    masks[longest][-5:-2] = [MASKED] * 3
    logprobs[longest][-1] = UNKNOWN
    groups[1].inference_logprobs = None
    return groups


def token_logprobs(model, groups, temperature=None):
    """Of every trained token, each sequence alone."""
    return torch.cat(
        [
            plain_logprobs(model, tokens[:1], tokens[1:], temperature or group.generation_params["temperature"])[
                torch.tensor(mask[1:]) != MASKED
            ]
            for group in groups
            for tokens, mask in zip(group.tokens, group.masks, strict=True)
        ]
    )


def sampler_logprobs(groups):
    return torch.tensor(
        [
            group.inference_logprobs[row][at] if group.inference_logprobs else UNKNOWN
            for group in groups
            for row, mask in enumerate(group.masks)
            for at, label in enumerate(mask)
            if label != MASKED
        ]
    )


def assert_as_by_hand(learner, student, teacher):
    """The gradient and the KL estimate, in which the groups' rewards have no part."""
    groups = awkward_groups(student)
    ours, _, stats = gradient_of(learner, groups, VERSION)
    own, sampled = token_logprobs(student, groups), sampler_logprobs(groups)
    sampled = torch.where(sampled == UNKNOWN, own.detach(), sampled)
    advantages, ratio = token_logprobs(teacher, groups).detach() - sampled, (own - sampled).exp()
    (-torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages).mean()).backward()
    error = distance(ours, gradient(student))
    print(f"off by {error:.1e}")
    assert error < 1e-5 and stats.loss_metrics["distill/kl"] == pytest.approx(-float(advantages.mean()), abs=1e-5)
    assert stats.loss_metrics["policy/clipped_share"] > 0
