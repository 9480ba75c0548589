"""The loop inside the test, where a fault can be put into the model."""

import copy
import random
import signal

import numpy as np
import pytest
import torch

from grpo_trainer.trainer.loop import train_steps
from tests.support.errors import raising
from tests.support.learning import (
    learn,
    learner_of,
    sampled_group,
    weights,
)
from tests.support.models import load, plain_logprobs, save_random_model
from tests.support.roles import read_metrics
from tests.support.training import bridge_to, start_env, training

PROMPT, GOOD, BAD = [1, 2, 3], [10, 11], [20, 21]


@pytest.fixture
def one_step(embedded_server, api, tmp_path):
    masks = [[-100] * 3 + GOOD, [-100] * 3 + BAD]
    api.post("/scored_data", {"tokens": [PROMPT + GOOD, PROMPT + BAD], "masks": masks, "scores": [1, 0]})
    sizes = {"gradient_accumulation_steps": 1, "training_steps": 1, "lr": 1e-5}
    with training(embedded_server, api.url, tmp_path / "run", **sizes) as trainer:
        yield trainer


def test_a_step_makes_the_better_answer_likelier_and_the_worse_less_so(embedded_server, one_step, tmp_path):
    train_steps(one_step)
    before, after = load(embedded_server.model), load(tmp_path / "run/step_1")
    good, bad = (
        plain_logprobs(after, PROMPT, ids).sum() - plain_logprobs(before, PROMPT, ids).sum() for ids in (GOOD, BAD)
    )
    assert bad < 0 < good


def test_without_an_interval_checkpoints_are_saved_by_the_clock(embedded_server, start, api, tmp_path, monkeypatch):
    monkeypatch.setattr("grpo_trainer.trainer.run.SECONDS_BETWEEN_CHECKPOINTS", 0)
    start_env(start, embedded_server, api.url)
    with training(embedded_server, api.url, tmp_path / "run", training_steps=2) as trainer:
        train_steps(trainer)
    assert len(list(tmp_path.glob("run/step_*"))) == 2


def test_a_gradient_that_is_not_finite_changes_neither_weights_nor_version(one_step, tmp_path):
    model = one_step.bridge.model.module
    before = copy.deepcopy(model.state_dict())
    model.model.norm.weight.register_hook(lambda gradient: gradient * torch.nan)
    train_steps(one_step)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    [metrics], _ = read_metrics(tmp_path / "run")
    assert (metrics["train/skipped"], metrics["weight_version"]) == ("not_finite", 0)


@pytest.mark.slow
def test_in_bfloat16_shared_weights_move_as_far_as_float32_ones(start, tmp_path):
    folder = save_random_model(tmp_path / "model", "qwen2", noise=0)  # Its weights are N(0, 0.02).
    server = start("grpo-serve", model=folder, engine="transformers", dtype="bfloat16").ready()
    exact = load(server.model).bfloat16().float()
    origin, groups = weights(exact), [sampled_group(exact, random.Random(0), [0.0, 1.0])]
    groups[0].inference_logprobs = None  # So that the clip does not stop the run.

    def moved(model, **flags):
        learner = learner_of(model, lr=1e-6, **flags)
        for step in range(1, 201):
            learn(learner, step, groups)
        return weights(model) - origin

    expected = moved(exact)
    for precision in ("float32", "stochastic"):
        with bridge_to(server) as bridge, bridge.updating():
            change = moved(bridge.model.module, update_precision=precision)
        share = float(change @ expected.sign() / expected.abs().sum())  # The mean displacement, the right way.
        print(f"{precision}: {share:.3f} of the float32 run")
        assert share == pytest.approx(1, abs=0.1)


def test_a_stop_inside_an_own_loops_update_saves_that_step(embedded_server, start, api, tmp_path):
    start_env(start, embedded_server, api.url)
    with training(embedded_server, api.url, tmp_path / "run") as (_, source, algorithm, learner, bridge, run):
        with pytest.raises(KeyboardInterrupt), run.saving_at_a_stop():
            samples = algorithm.prepare(source.next_batch(1), learner)
            learner.forward_backward(samples, algorithm.loss, 1)
            with bridge.updating():
                signal.raise_signal(signal.SIGINT)
                learner.optimizer_step()
        assert torch.equal(weights(load(tmp_path / "run/step_1")), weights(learner.model.module))
    assert not torch.equal(weights(load(tmp_path / "run/step_1")), weights(load(embedded_server.model)))
    assert [each["step"] for each in read_metrics(tmp_path / "run")[0]] == [1]


def test_an_own_loop_cannot_update_behind_the_bridge_and_may_record_numpy(embedded_server, start, api, tmp_path):
    start_env(start, embedded_server, api.url)
    with training(embedded_server, api.url, tmp_path / "run") as (_, source, algorithm, learner, _, run):
        stats = learner.forward_backward(algorithm.prepare(groups := source.next_batch(1), learner), algorithm.loss, 1)
        with raising("update_outside_bridge"):
            learner.optimizer_step()
        assert torch.equal(weights(learner.model.module), weights(load(embedded_server.model)))
        run.record(1, groups, stats, metrics={"own/numpy": np.float32(0.5), "own/torch": torch.tensor(2)})
    [record], _ = read_metrics(tmp_path / "run")
    assert (record["own/numpy"], record["own/torch"]) == (0.5, 2)
