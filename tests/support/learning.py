"""The trainer's parts without a server: groups that a model might have sampled, and its gradient."""

import random

import torch

from grpo_trainer.config.roles import TrainConfig
from grpo_trainer.trainer.gradients import Batch
from grpo_trainer.trainer.learner import Learner
from grpo_trainer.trainer.logprobs import Scorer
from grpo_trainer.trainer.loss import Loss
from grpo_trainer.trainer.samples import samples_of
from grpo_trainer.wire.rollouts import Group
from grpo_trainer.wire.weights import WeightVersion
from tests.support.models import plain_logprobs

VERSION = WeightVersion("attempt", 4)
SYSTEM_PROMPT = list(range(20, 45))
MAX_NEW_TOKENS = 20


def config_of(**flags):
    return TrainConfig(**{"model_name": "unused"} | flags)


def learner_of(model, **flags):
    config = config_of(**flags)
    return Learner(config, model, Loss(config), seed=0)


@torch.no_grad()
def sampled_group(model, rng, scores, temperature=1.0, noise=0.0):
    """With noise, the sampler's log-probs are far enough from the model's for some tokens to be clipped."""
    prompt = SYSTEM_PROMPT + rng.choices(range(250), k=rng.randint(1, 9))
    answers = [rng.choices(range(7, 10), k=rng.randint(1, MAX_NEW_TOKENS)) for _ in scores]
    logprobs = [plain_logprobs(model, prompt, answer, temperature).tolist() for answer in answers]
    return Group(
        tokens=[prompt + answer for answer in answers],
        masks=[[-100] * len(prompt) + answer for answer in answers],
        scores=scores,
        inference_logprobs=[
            [1.0] * len(prompt) + [min(each - rng.uniform(-noise, noise), 0) for each in row] for row in logprobs
        ],
        generation_params={"temperature": temperature, "max_tokens": MAX_NEW_TOKENS},
        weight_version=VERSION,
    )


def step_groups(model, noise=0.5, seed=0):
    rng = random.Random(seed)
    kinds = [([0.0, 1.0, 1.0, 0.3], 1.0), ([2.0, -1.0, 0.0, 0.0], 0.6), ([0.7] * 4, 1.0)]
    return [sampled_group(model, rng, scores, temperature, noise) for scores, temperature in kinds]


def batch_of(model, groups, max_tokens=10_000, version=VERSION, reference=None, **flags):
    config = config_of(**flags)
    loss = Loss(config)
    samples = [each for group in groups for each in samples_of(group, config, loss.objective.scaled_advantages)]
    return Batch(samples, Scorer(model), loss, max_tokens, version, reference)


def our_pass(*arguments, **flags):
    return batch_of(*arguments, **flags).accumulate_gradients()


def gradient(model):
    flat = torch.cat([each.grad.flatten() for each in model.parameters() if each.grad is not None])
    model.zero_grad()
    return flat


def distance(ours, expected):
    return float((ours - expected).norm() / expected.norm())


def weights(model):
    return torch.cat([each.detach().float().flatten() for each in model.parameters()])


def saved_bytes(scorer, pack):
    """What the forward pass keeps for the backward pass, the weights aside."""
    kept = {}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor), scorer.scoring(pack):
        own = {each.untyped_storage().data_ptr() for each in scorer.model.parameters()}
        return sum(storage.nbytes() for address, storage in kept.items() if address not in own)
