"""What the tests have every rank run. The followers import it."""

from contextlib import contextmanager

import torch

from grpo_trainer.ranks import team
from grpo_trainer.ranks.sharding import local, placed_like, whole
from grpo_trainer.trainer.gradients import Batch
from grpo_trainer.trainer.learner import Learner
from grpo_trainer.trainer.loss import Loss
from grpo_trainer.trainer.samples import samples_of


def learner_on(model, config):
    return team.keep(Learner, config, model, team.keep(Loss, config), 0)


def gradient_of(learner, groups, version):
    """The whole gradient, its norm, and the pass's figures."""
    config = learner._config
    samples = [each for group in groups for each in samples_of(group, config)]
    batch = Batch(samples, learner._policy, learner._loss, config.token_budget, version, learner._reference)
    stats, norm = learner._gradient(batch)
    slots = learner.optimizer._slots.values()
    flat = torch.cat([whole(placed_like(each.whole_parameter, each.gradient)).flatten() for each in slots])
    learner.optimizer.zero_grad()
    return flat, norm, stats


def weights_of(model):
    return torch.cat([whole(each).flatten() for each in model.parameters()])


def addresses_of(model):
    return {name: local(each).data_ptr() for name, each in model.named_parameters()}


def bytes_held(learner):
    return sum(local(each).untyped_storage().nbytes() for each in learner.tensors())


@contextmanager
def alone():
    """The leader as a trainer of one process."""
    kept = vars(team.current).copy()
    vars(team.current).update(vars(team.Team()))
    try:
        yield
    finally:
        vars(team.current).update(kept)


@torch.no_grad()
def fill_adapter(model):
    """A new one's B is zero, which would leave its A without a gradient."""
    generator = torch.Generator().manual_seed(0)
    for parameter in filter(lambda each: each.requires_grad, model.parameters()):
        parameter.copy_(torch.randn(parameter.shape, generator=generator) * 0.02)


def change_a_few(model):
    for part in map(local, model.parameters()):
        part += (torch.rand_like(part) < 0.01) * 0.1


def take_no_shortcuts(learner):
    learner._policy.chunks = learner._policy.packs = False
