"""Each objective, against its paper written out a token at a time, and against TRL."""

import math
from collections import defaultdict
from types import SimpleNamespace
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from grpo_trainer.algorithms.algorithm import Algorithm, Tokens
from grpo_trainer.algorithms.objectives import OBJECTIVES
from grpo_trainer.errors import UserError
from grpo_trainer.wire.episodes import Episode, Group, Sample
from tests.support.learning import config_of

BUDGET = 12
# For each sign of advantage: sequences whose ratios lie below, within and above every clip, and mixed ones.
RATIOS = [[0.5, 0.7], [1.0001, 0.9999, 1.0002], [1.25, 1.5, 7.0, 3.5], [0.3, 0.9, 1.1, 1.27, 2.5], [1.0]] * 2
ADVANTAGES = [1.3] * 5 + [-0.8] * 5
LENGTHS = [len(each) for each in RATIOS]


@pytest.fixture
def given():
    generator = torch.Generator().manual_seed(0)

    def noise(size):
        return size * torch.randn(sum(LENGTHS), generator=generator, dtype=torch.float64)

    old = noise(0.3) - 4
    now = (old + torch.tensor([math.log(each) for row in RATIOS for each in row], dtype=torch.float64)).requires_grad_()
    advantages = torch.tensor(ADVANTAGES, dtype=torch.float64).repeat_interleave(torch.tensor(LENGTHS))
    return SimpleNamespace(
        now=now, old=old, sampler=old, advantages=advantages, reference=old + noise(0.5), entropy=now.sin(), noise=noise
    )


def ours(given, lengths=LENGTHS, **flags):
    algorithm = Algorithm(config_of(**flags).learning, BUDGET)
    episodes = [Episode([Sample([0] * (each + 1), range(1, each + 1))]) for each in lengths]
    no_reference = SimpleNamespace(reference_logprobs=lambda _: [np.zeros(each) for each in lengths])
    weights = np.concatenate([each.arrays["weights"] for each in algorithm.prepare([Group(episodes)], no_reference)])
    arrays = {"advantages": given.advantages, "old_logprobs": given.old, "sampler_logprobs": given.sampler}
    arrays |= {"weights": given.old.new_tensor(weights), "reference_logprobs": getattr(given, "reference", None)}
    return algorithm.loss(Tokens(lengths, given.now, given.entropy, arrays))[0]


def assert_same_gradient(given, loss, expected):
    found, wanted = (torch.autograd.grad(each, given.now, retain_graph=True)[0] for each in (loss, expected))
    assert wanted.count_nonzero() > 5
    torch.testing.assert_close(found, wanted, rtol=1e-6, atol=1e-8)  # The samples' arrays are float32.


def clipped(ratio, advantage, low, high, dual=None):
    term = min(ratio * advantage, ratio.clamp(1 - low, 1 + high) * advantage)
    return max(term, dual * advantage) if dual and advantage < 0 else term


def from_the_paper(name, given):
    rows = list(zip(given.now.split(LENGTHS), given.old.split(LENGTHS), ADVANTAGES, strict=True))

    def terms(*clip):
        return [sum(clipped(each, advantage, *clip) for each in (now - old).exp()) for now, old, advantage in rows]

    if name == "grpo":
        return -sum(total / length for total, length in zip(terms(0.2, 0.2), LENGTHS, strict=True)) / len(rows)
    if name == "dr_grpo":
        return -sum(terms(0.2, 0.2)) / (len(rows) * BUDGET)
    if name == "gspo":
        ratios = [(now.sum() - old.sum()).exp() ** (1 / len(now)) for now, old, _ in rows]
        return -sum(clipped(*each, 3e-4, 4e-4) for each in zip(ratios, ADVANTAGES, strict=True)) / len(rows)
    if name == "dppo":  # These tokens are too rare for any to move by 0.2.
        return -((given.now - given.old).exp() * given.advantages).mean()
    if name == "cispo":
        pairs = zip(given.now, given.old, given.advantages, strict=True)
        return -sum(min(math.exp(now.item() - old), 5) * advantage * now for now, old, advantage in pairs) / sum(
            LENGTHS
        )
    return -sum(terms(*{"token_grpo": (0.2, 0.2), "dapo": (0.2, 0.28), "dual": (0.1, 0.3, 3)}[name])) / sum(LENGTHS)


@pytest.mark.parametrize("name", OBJECTIVES)
def test_the_gradient_is_the_papers(name, given):
    assert_same_gradient(given, ours(given, objective=name), from_the_paper(name, given))


def test_the_gradient_of_an_asymmetric_dual_clip_is_the_papers(given):
    assert_same_gradient(
        given, ours(given, clip_eps=0.1, clip_eps_high=0.3, dual_clip=3), from_the_paper("dual", given)
    )


@pytest.mark.parametrize(
    ("flags", "masked"),
    [({}, [1, 9]), ({"clip_eps": 0.1, "clip_eps_high": 0.4}, [9, 10]), ({"dual_clip": 3}, [1, 6, 9])],
)
def test_dppo_masks_a_token_whose_probability_has_moved_too_far_its_way(flags, masked):
    moves = [(0.001, 0.1), (0.7, 0.95), (0.3, 0.49), (0.9, 0.6), (0.9, 0.75), (0.1, 0.001)] * 2
    old, now = torch.tensor(moves, dtype=torch.float64).log().T
    advantages = old.new_tensor([2.0] * 6 + [-0.5] * 6)
    given = SimpleNamespace(now=now.clone().requires_grad_(), old=old, sampler=old, advantages=advantages, entropy=now)
    counted = [at for at in range(12) if at not in masked]
    expected = -sum(given.now[at].exp() / moves[at][0] * advantages[at] for at in counted) / 12
    assert_same_gradient(given, ours(given, [5, 7], objective="dppo", **flags), expected)


def by_trl(given, loss_type, epsilon=(0.2, 0.2), level="token", delta=None, beta=0.0, cap=None, entropy_coef=0.0):
    """TRL's own loss, on a stand-in for its trainer that holds the settings, and returns our tensors."""
    from trl import GRPOTrainer

    def padded(flat):
        return pad_sequence(list(flat.split(LENGTHS)), batch_first=True)

    trainer = MagicMock(
        loss_type=loss_type,
        epsilon_low=epsilon[0],
        epsilon_high=epsilon[1],
        importance_sampling_level=level,
        beta=beta,
        args=SimpleNamespace(delta=delta, use_bias_correction_kl=False, steps_per_generation=1),
        use_vllm=cap is not None,
        vllm_importance_sampling_mode="token_truncate",
        vllm_importance_sampling_clip_min=None,
        vllm_importance_sampling_clip_max=cap,
        _entropy_bonus_enabled=bool(entropy_coef),
        entropy_coef=entropy_coef,
        use_adaptive_entropy=False,
        aux_loss_enabled=False,
        top_entropy_quantile=1.0,
        off_policy_mask_threshold=None,
        max_completion_length=BUDGET,
        current_gradient_accumulation_steps=1,
        accelerator=SimpleNamespace(
            device="cpu", num_processes=1, gather=lambda x: x, reduce=lambda x, **_: x, sync_gradients=False
        ),
        _metrics=defaultdict(lambda: defaultdict(list)),
    )
    trainer._get_per_token_logps_and_entropies.return_value = padded(given.now), padded(given.entropy), None
    mask = padded(torch.ones(sum(LENGTHS), dtype=torch.long))
    inputs = dict.fromkeys(("prompt_ids", "prompt_mask", "completion_ids", "completion_mask"), mask) | {
        "advantages": given.old.new_tensor(ADVANTAGES),
        "old_per_token_logps": padded(given.old),
        "sampling_per_token_logps": padded(given.sampler),
        "ref_per_token_logps": padded(given.reference),
        "num_items_in_batch": mask.sum(),
    }
    return GRPOTrainer._compute_loss(trainer, None, inputs)


@pytest.mark.parametrize(
    ("flags", "theirs"),
    [
        ({"objective": "grpo"}, {"loss_type": "grpo"}),
        ({"objective": "token_grpo"}, {"loss_type": "bnpo"}),
        ({"objective": "dr_grpo"}, {"loss_type": "dr_grpo"}),
        ({"objective": "dapo"}, {"loss_type": "dapo", "epsilon": (0.2, 0.28)}),
        ({"objective": "gspo"}, {"loss_type": "grpo", "epsilon": (3e-4, 4e-4), "level": "sequence"}),
        ({"objective": "cispo"}, {"loss_type": "cispo", "epsilon": (0.2, 5.0)}),
        ({"dual_clip": 3}, {"loss_type": "bnpo", "delta": 3}),
        ({"objective": "grpo", "kl_coef": 0.3}, {"loss_type": "grpo", "beta": 0.3}),
        ({"entropy_coef": 0.1}, {"loss_type": "bnpo", "entropy_coef": 0.1}),
        ({"importance_cap": 2}, {"loss_type": "bnpo", "cap": 2}),
    ],
    ids=lambda each: "-".join(map(str, each.values())),
)
def test_each_objective_agrees_with_trl(given, flags, theirs):
    if "cap" in theirs:
        given.sampler = given.old + given.noise(1.0)
    loss, expected = ours(given, **flags), by_trl(given, **theirs)
    assert loss.item() == pytest.approx(expected.item(), rel=1e-6)
    assert_same_gradient(given, loss, expected)


@pytest.mark.parametrize("flags", [{}, {"importance_cap": 2}, {"objective": "gspo"}])
def test_a_small_bias_of_the_sampler_costs_a_long_answer_nothing(flags):
    now = torch.full((2050,), -1.0, requires_grad=True)
    given = SimpleNamespace(
        now=now, old=now.detach(), sampler=now.detach() - 0.01, advantages=torch.ones(2050), entropy=now
    )
    ours(given, [50, 2000], **flags).backward()
    assert (now.grad < 0).all()


@pytest.mark.parametrize("name", OBJECTIVES)
@pytest.mark.parametrize("gap", [-200.0, 200.0])
def test_an_extreme_ratio_leaves_the_gradient_finite(name, gap):
    now = torch.full((4,), -201.0, requires_grad=True)
    far = now.detach() + gap
    given = SimpleNamespace(
        now=now, old=far, sampler=far, reference=far, entropy=now, advantages=torch.tensor([1.0, 0, -1, 0])
    )
    ours(given, [1, 3], objective=name, kl_coef=0.1).backward()
    assert now.grad.isfinite().all()


def test_the_manuals_own_objective_is_reinforce(given, pytestconfig, tmp_path):
    code = (pytestconfig.rootpath / "docs/objectives.md").read_text().split("```python")[1].split("```")[0]
    (tmp_path / "mine.py").write_text(code)
    expected = -(given.now * given.advantages).mean()
    assert_same_gradient(given, ours(given, objective=f"{tmp_path}/mine.py:reinforce"), expected)


@pytest.mark.parametrize(
    ("code", "named"),
    [
        ("def f(logprobs): return logprobs.sum()", "must return each token's loss"),
        ("def f(**given): return given['advantages']", "must return each token's loss"),
        ("def f(log_probs): pass", "asks for 'log_probs'; it can have logprobs, old_logprobs"),
        ("def g(): pass", "defines no 'f'"),
    ],
)
def test_a_wrong_objective_is_explained(given, tmp_path, code, named):
    (tmp_path / "mine.py").write_text(code)
    with pytest.raises(UserError, match=named):
        ours(given, objective=f"{tmp_path}/mine.py:f")
