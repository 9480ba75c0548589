"""PPO written out one sequence at a time in plain transformers, and what the ranks run to be compared with it."""

import random

import pytest
import torch

from tests.support.learning import gradient, sampled_group, samples_of
from tests.support.ranks import _take_gradient

GAMMA, LAMBDA, CLIP = 0.97, 0.9, 0.2
FLAGS = {"algorithm": "ppo", "gae_gamma": GAMMA, "gae_lambda": LAMBDA, "max_grad_norm": 1e9}


def ppo_groups(model, seed=0):
    """Groups of one and of two, then an episode of two samples, whose first has a tool's result between two turns."""
    rng = random.Random(seed)
    groups = [sampled_group(model, rng, scores, noise=0.5) for scores in ([1.0], [0.0], [0.3, -1.0])]
    while (
        len((last := sampled_group(model, rng, [2.0, 2.0], 0.6, noise=0.5)).tokens[0]) < last.masks[0].count(-100) + 8
    ):
        pass
    start = last.masks[0].count(-100)
    last.masks[0][start + 3 : start + 6] = [-100] * 3
    last.episode_ids, last.turn_rewards = [0, 0], [{start + 2: 0.5, len(last.tokens[0]) - 1: -0.25}]
    return [*groups, last]


def random_head(width, seed):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(width + 1, generator=generator) * 0.4


def set_head(learner, numbers):
    learner.critic.head.copy_(numbers)


def head_of(learner):
    return learner.critic.head.clone()


def our_gradients(learner, groups, old_head, head):
    """The policy's and the head's, and the stats. The head moves after the samples are prepared, as by an update."""
    ranks = learner.model.ranks
    ranks.run(set_head, learner, old_head)
    samples, loss = samples_of(groups, learner._options, learner)
    ranks.run(set_head, learner, head)
    stats = learner.forward_backward(samples, loss, 1)
    return ranks.run(_take_gradient, learner), learner.critic.gradient, stats


def by_hand(model, groups, old_head, head):
    """The two gradients, and the figures of the step."""
    head = head.clone().requires_grad_()
    ratios, advantages, returns, old_values, values = [], [], [], [], []
    for group in groups:
        for rows in [range(len(group.tokens))] if group.episode_ids else [[row] for row in range(len(group.tokens))]:
            rewards, old = [], []
            for row in rows:
                output = model(torch.tensor([group.tokens[row]]), output_hidden_states=True)
                logprobs = (output.logits[0] / group.generation_params["temperature"]).log_softmax(-1)
                early = group.turn_rewards[row] if row < len(group.turn_rewards or []) else {}
                for at in (at for at, mask in enumerate(group.masks[row]) if mask != -100):
                    ratios.append((logprobs[at - 1, group.tokens[row][at]] - group.inference_logprobs[row][at]).exp())
                    hidden = output.hidden_states[-1][0, at - 1].detach()
                    old.append(float(old_head[:-1] @ hidden / hidden.norm() + old_head[-1]))
                    values.append(head[:-1] @ hidden / hidden.norm() + head[-1])
                    rewards.append(early.get(at, 0.0))
            rewards[-1] += group.scores[rows[0]] - sum(rewards)
            errors = [
                reward + GAMMA * after - now for reward, now, after in zip(rewards, old, [*old[1:], 0], strict=True)
            ]
            for at, value in enumerate(old):
                advantages.append(sum((GAMMA * LAMBDA) ** lag * error for lag, error in enumerate(errors[at:])))
                returns.append(advantages[-1] + value)
            old_values += old

    ratios, values = torch.stack(ratios), torch.stack(values)
    advantages, returns, old_values = map(torch.tensor, (advantages, returns, old_values))
    advantages = (advantages - advantages.mean()) / (advantages.std(correction=0) + 1e-6)
    policy_loss = -torch.minimum(ratios * advantages, ratios.clamp(0.8, 1.2) * advantages).mean()
    plain, held = (values - returns) ** 2, (old_values + (values - old_values).clamp(-CLIP, CLIP) - returns) ** 2
    value_loss = torch.maximum(plain, held).mean() / 2
    (policy_loss + value_loss).backward()
    figures = {
        "policy/loss": policy_loss.item(),
        "value/loss": value_loss.item(),
        "value/clipped_share": float((held > plain + 1e-5).float().mean()),
        "value/mean": float(old_values.mean()),
        "value/explained_variance": float(1 - (returns - old_values).var() / returns.var()),
    }
    return gradient(model), head.grad, figures


def assert_as_by_hand(learner, model, groups):
    """`model` is a plain copy of the learner's."""
    old_head = random_head(model.config.hidden_size, 0)
    head = old_head + random_head(model.config.hidden_size, 1) / 2
    *ours, stats = our_gradients(learner, groups, old_head, head)
    *expected, figures = by_hand(model, groups, old_head, head)
    errors = [float((one - other).norm() / other.norm()) for one, other in zip(ours, expected, strict=True)]
    print(f"the policy's gradient is off by {errors[0]:.1e}, and the head's by {errors[1]:.1e}")
    assert max(errors) < 1e-5
    assert stats.critic_metrics | {"policy/loss": stats.loss} == pytest.approx(figures, abs=1e-5)
    return stats
