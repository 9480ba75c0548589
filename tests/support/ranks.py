"""What the tests have every rank run. The followers import it."""

import torch

from grpo_trainer.algorithms.choice import make_algorithm
from grpo_trainer.distributed.fsdp import full_tensor, local, placed_like
from grpo_trainer.trainer.overlap import HeadStart
from grpo_trainer.wire.atropos import to_group
from tests.support.learning import samples_of


def gradient_of(learner, groups, version):
    """The whole gradient, its norm, and the pass's figures."""
    published, learner.model.version = learner.model.version, version
    stats = learner.forward_backward(*samples_of(groups, learner._options, learner), 1)
    learner.model.version = published
    return take_gradient(learner), stats.grad_norm, stats


def gradient_of_samples(learner, samples, loss):
    """The whole gradient, and the pass's figures."""
    stats = learner.forward_backward(samples, loss, 1)
    return take_gradient(learner), stats


def gradient_of_parts(learner, groups, parts, version):
    """The same, where the groups at these indices have come ahead of their batch, in parts."""
    published, learner.model.version = learner.model.version, version
    head_start = HeadStart(make_algorithm(learner._options.learning, learner._options.seq_len), learner, 1)
    batch = [to_group(each) for each in groups]
    for part in parts:
        head_start.add([batch[index] for index in part])
    assert head_start.complete(batch)
    learner.model.version = published
    return take_gradient(learner), head_start.stats


def take_gradient(learner):
    return learner.model.ranks.run(_take_gradient, learner)


def _take_gradient(learner):
    slots = learner.optimizer._slots.values()
    flat = torch.cat([full_tensor(placed_like(each.whole_parameter, each.gradient)).flatten() for each in slots])
    learner.optimizer.zero_grad()
    return flat


def weights_of(model):
    return torch.cat([full_tensor(each).flatten() for each in model.parameters()])


def addresses_of(model):
    return {name: local(each).data_ptr() for name, each in model.named_parameters()}


def bytes_held(learner):
    return sum(local(each).untyped_storage().nbytes() for each in learner.tensors())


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
