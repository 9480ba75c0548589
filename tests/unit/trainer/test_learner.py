"""A step from groups to weights: precision, the optimizers, the reference model, and what is said of it."""

import copy
import itertools
import random

import peft
import pytest
import torch
from transformers import get_scheduler

from grpo_trainer.distributed.ranks import Ranks
from grpo_trainer.trainer.optimizer import Optimizer, learning_rate, round_stochastically
from tests.support.learning import (
    VERSION,
    config_of,
    distance,
    gradient,
    learn,
    learner_of,
    our_pass,
    sampled_group,
    step_groups,
    weights,
)
from tests.support.models import load, plain_logprobs, random_model
from tests.support.training import nudge


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("value", [0.02003, -0.02003, 1.0 - 1e-4, 1e-9, 0.0, 0.5])
def test_stochastic_rounding_picks_a_neighbour_and_is_right_on_average(dtype, value):
    torch.manual_seed(0)
    rounded = round_stochastically(torch.full((200_000,), value), dtype).double()
    low, high = float(rounded.min()), float(rounded.max())
    assert len(rounded.unique()) <= 2 and low <= float(torch.tensor(value)) <= high
    assert abs(float(rounded.mean()) - value) <= 0.005 * (high - low)


@pytest.mark.parametrize(
    "flags",
    [
        {},
        {"offload_optimizer": True},
        {"gradient_checkpointing": True},
        {"adam_beta1": 0.5, "adam_beta2": 0.9, "adam_epsilon": 1e-4},
    ],
)
def test_steps_equal_plain_adamw_with_clipping_decay_and_a_schedule(flags):
    model = random_model("llama")
    plain, settings = copy.deepcopy(model), {"lr": 1e-3, "weight_decay": 0.1}
    learner = learner_of(
        model, **settings, max_grad_norm=0.1, warmup_steps=2, lr_schedule="linear", training_steps=4, **flags
    )
    if "adam_beta1" in flags:
        settings |= {"betas": (0.5, 0.9), "eps": 1e-4}
    optimizer, origin = torch.optim.AdamW(plain.parameters(), **settings), weights(model)
    for step, share in enumerate([0.5, 1.0, 1.0, 0.5], 1):
        groups = step_groups(plain, seed=step)
        our_pass(plain, groups)
        norm = torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.1)
        optimizer.param_groups[0]["lr"] = share * 1e-3
        optimizer.step()
        optimizer.zero_grad()
        assert learn(learner, step, groups)["train/grad_norm"] == pytest.approx(float(norm), rel=1e-3)
    assert norm > 0.1 and distance(weights(model) - origin, weights(plain) - origin) < 1e-3


@pytest.mark.parametrize("name", ["linear", "cosine"])
def test_the_decay_is_that_of_transformers(name):
    schedule = get_scheduler(name, torch.optim.SGD([torch.zeros(1)], lr=0.5), num_warmup_steps=3, num_training_steps=20)
    options = config_of(lr=0.5, lr_schedule=name, warmup_steps=3).optimization
    assert [learning_rate(options, step, 20) for step in range(4, 21)] == pytest.approx(
        [0.5 * schedule.lr_lambdas[0](done) for done in range(3, 20)]
    )


@pytest.mark.parametrize("precision", ["float32", "stochastic"])
@pytest.mark.parametrize(("name", "most_bytes"), [("adamw", 8.01), ("adamw_8bit", 2.3), ("adafactor", 0.1)])
def test_each_optimizer_descends_with_the_state_that_it_promises(name, most_bytes, precision):
    weight = torch.nn.Parameter(torch.randn(128, 128).bfloat16())
    optimizer = Optimizer({"w": weight}, config_of(optimizer=name, update_precision=precision).optimization, Ranks())
    for _ in range(60):
        weight.float().square().sum().backward()
        optimizer.step(lr=0.05)
        optimizer.zero_grad()
    [(_, state)] = optimizer.state()
    assert weight.std() < 0.3 and (state.pop("master", None) is None) == (precision == "stochastic")
    assert sum(each.nbytes for each in state.values() if torch.is_tensor(each)) < most_bytes * weight.numel()


def test_gradients_are_summed_in_float32():
    weight = torch.nn.Parameter(torch.zeros(1, dtype=torch.bfloat16))
    optimizer = Optimizer({"w": weight}, config_of().optimization, Ranks())
    for _ in range(1000):  # In bfloat16 the sum would stick at 256.
        weight.sum().backward()
    assert optimizer.clip_gradient(1.0) == 1000


@pytest.mark.parametrize("size", [1e-6, 1e3])
def test_in_float16_a_gradient_neither_underflows_nor_is_lost_to_an_overflow(size):
    half = random_model("llama").half()
    exact = copy.deepcopy(half).float()
    groups = step_groups(exact, noise=0)
    for group in groups:
        group.scores = [score * size for score in group.scores]
    ours, expected = (learn(learner_of(each, advantage_scale="none"), 1, groups) for each in (half, exact))
    assert (ours["train/skipped"], ours["train/loss_scale"] < 2**16) == (None, size > 1)
    assert ours["train/grad_norm"] == pytest.approx(expected["train/grad_norm"], rel=0.01)


def test_only_the_chosen_layers_change():
    model = random_model("qwen2", num_hidden_layers=12)
    before = copy.deepcopy(model.state_dict())
    learn(learner_of(model, train_layer_indices="1,10", gradient_checkpointing=True), 1, step_groups(model))
    changed = {name for name, each in model.state_dict().items() if not torch.equal(each, before[name])}
    assert changed == {name for name in before if ".layers.1." in name or ".layers.10." in name}


@pytest.mark.parametrize("flags", [{}, {"importance_cap": 2}, {"objective": "gspo"}])
def test_later_updates_on_a_batch_are_clipped_against_the_first(flags):
    def clipped_share(updates):
        model, writes = random_model("llama"), itertools.count()
        learner = learner_of(model, lr=1e-3, updates_per_batch=updates, **flags)
        metrics = learn(learner, 1, step_groups(model, noise=0), VERSION, writes.__next__)
        assert next(writes) == updates and metrics["policy/logprob_gap_max"] < 1e-4
        return metrics["policy/clipped_share"]

    assert clipped_share(1) == 0 < clipped_share(3)


@pytest.mark.parametrize("lora", [False, True])
def test_the_reference_is_the_model_that_the_run_began_with(model_folder, lora):
    base, model = load(model_folder("qwen2")), load(model_folder("qwen2"))
    if lora:
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear"))
    for parameter in (each for each in model.parameters() if each.requires_grad):
        nudge(parameter)
    group = sampled_group(model, random.Random(0), [0.5] * 3, temperature=0.7)  # Tied, so only the KL term acts.
    terms = []
    for tokens, start in zip(group.tokens, (mask.count(-100) for mask in group.masks), strict=True):
        now, then = (plain_logprobs(each, tokens[:start], tokens[start:], 0.7) for each in (model, base))
        terms += (then.detach() - now).exp() - (then.detach() - now) - 1
    (expected := sum(terms) / len(terms)).backward()
    norm = gradient(model).norm().item()

    mode = {"weight_bridge_mode": "lora_only", "model_name": "not loaded again"} if lora else {}
    learner = learner_of(model, **{"model_name": model_folder("qwen2"), "kl_coef": 0.5, "lr": 1e-4} | mode)
    first, second = learn(learner, 1, [group]), learn(learner, 2, [group])
    assert (first["policy/kl"], first["train/grad_norm"]) == pytest.approx((expected.item(), 0.5 * norm), rel=1e-3)
    assert second["policy/kl"] < first["policy/kl"]


def test_a_tied_step_of_a_users_objective_is_skipped_too(tmp_path):
    (tmp_path / "mine.py").write_text("def f(logprobs, advantages): return -advantages * logprobs")
    learner = learner_of(model := random_model("llama"), objective=f"{tmp_path}/mine.py:f")
    assert learn(learner, 1, [sampled_group(model, random.Random(0), [1.0, 1.0])])["train/skipped"] == "tied"


def test_an_entropy_bonus_raises_the_entropy():
    learner = learner_of(model := random_model("llama"), entropy_coef=0.1, lr=1e-4)
    tied = [sampled_group(model, random.Random(0), [1.0, 1.0])]
    assert learn(learner, 1, tied)["policy/entropy"] < learn(learner, 2, tied)["policy/entropy"]


@pytest.mark.parametrize(
    ("change", "steps", "said"),
    [
        ({}, 6, None),
        ({"scores": [0, 0]}, 4, None),
        ({"scores": [0, 0]}, 6, "had equal rewards"),
        ({"finish_reasons": ["length"] * 2}, 6, "raise --max-new-tokens"),
        (
            {
                "tokens": [[1, 2]] * 4,
                "scores": [0, 1] * 2,
                "masks": [[-100, 2]] * 4,
                "inference_logprobs": [[1.0, -5.7]] * 4,
                "weight_version": None,
            },
            6,
            "copies",
        ),
        ({"generation_params": None}, 1, "give both the same --temperature"),
        ({"inference_logprobs": None}, 1, "without the sampler's log-probs"),
    ],
)
def test_a_run_that_cannot_learn_is_told_so_once(caplog, change, steps, said):
    learner = learner_of(model := random_model("qwen2"), lr=1e-9)
    group = sampled_group(model, random.Random(0), [0.0, 1.0], temperature=0.6)
    for name, value in change.items():
        setattr(group, name, value)
    for step in range(1, steps + 1):
        learn(learner, step, [group], VERSION)
    assert [said in each for each in caplog.messages] == ([True] if said else [])


@pytest.mark.parametrize("sums_on_device", [False, True])
@pytest.mark.parametrize("precision", ["float32", "stochastic"])
def test_an_offloaded_optimizer_makes_the_same_steps(monkeypatch, precision, sums_on_device):
    monkeypatch.setattr("grpo_trainer.distributed.offload.STAGED_VALUES", 1000)  # A tensor takes several pieces.
    models = (model := random_model("llama").bfloat16()), copy.deepcopy(model)
    groups, origin = step_groups(model), weights(model)
    for each, offloads in zip(models, (False, True), strict=True):
        learner = learner_of(
            each, sums_on_device, lr=1e-3, micro_batch_tokens=80, update_precision=precision, offload_optimizer=offloads
        )
        for step in (1, 2):
            learn(learner, step, groups)
    assert torch.equal(*map(weights, models)) and not torch.equal(weights(model), origin)


def test_an_8_bit_optimizer_keeps_the_embeddings_state_in_32_bits():
    learner = learner_of(model := random_model("qwen2"), optimizer="adamw_8bit")
    learn(learner, 1, step_groups(model))
    dtypes = {name: state["state1"].dtype for name, state in learner.optimizer.state()}
    assert (dtypes["model.embed_tokens.weight"], dtypes["lm_head.weight"]) == (torch.float32, torch.uint8)
