"""Whole runs with a critic, and with groups of one."""

from itertools import groupby
from statistics import mean

import pytest
import torch
from safetensors.torch import load_file

from grpo_trainer.config.training import NEWEST
from grpo_trainer.trainer.loop import train_steps
from tests.e2e.test_learning import BASE, FLAGS, HELD_OUT, solved_by, trained_on
from tests.support.chaos import assert_whole, role_of, steps_done
from tests.support.models import gap, load
from tests.support.roles import read_metrics
from tests.support.training import BRIDGES, ENVIRONMENTS, SAMPLING, SMALL_STEPS, start_env, start_trainer, training


def assert_one_critic_throughout(steps):
    """A new critic values every token at 0, and these runs' rewards are positive."""
    first, *later = (each["value/mean"] for each in steps)
    assert first == 0 and min(later) > 0


def test_a_killed_trainer_resumes_with_its_critic(embedded_server, start, api, tmp_path):
    """Each of an episode's three turns earns 1."""
    flags, run = {"algorithm": "ppo", "critic_warmup_steps": 1, "checkpoint_interval": 2}, tmp_path / "run"
    trainer = start_trainer(start, embedded_server, api.url, training_steps=10_000, **flags)
    start_env(start, embedded_server, api.url, "Countdown", group_size=1, grader_workers=1)
    trainer.until(lambda: steps_done(run) >= 3)
    trainer.process.kill()
    trainer.wait()

    saved = max(int(each.name.removeprefix("step_")) for each in run.glob("step_*"))
    stored = load_file(run / f"step_{saved}/training_state/critic/value_head.safetensors")["value_head"]
    with training(embedded_server, api.url, run, resume=NEWEST, training_steps=saved + 2, **flags) as parts:
        assert torch.equal(parts.learner.critic.head, stored)
        prepare, samples = parts.algorithm.prepare, []
        parts.algorithm.prepare = lambda *arguments: samples.extend(prepared := prepare(*arguments)) or prepared
        train_steps(parts)
        [(ids, logprobs)], _ = embedded_server.generate([1, 2, 3], max_tokens=8, ignore_eos=True)

    last, steps = run / f"step_{saved + 2}", read_metrics(run)[0]
    assert_one_critic_throughout(steps)
    assert [each["train/lr"] for each in steps] == [0] + [1e-3] * (saved + 1)
    returns = [[value for value, _ in groupby(each.arrays["returns"].round(3))] for each in samples]
    assert [3, 2, 1] in returns and all(each in ([3, 2, 1], [2, 1], [1]) for each in returns)
    assert gap(load(last), [1, 2, 3], ids, logprobs) < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize(("bridge", "ranks"), [("lora", 1), ("broadcast", 2)])
def test_a_launcher_restarts_a_killed_trainer_with_its_critic(start, model_folder, tmp_path, bridge, ranks):
    flags = {"model": model_folder("llama"), "engine": "transformers", "algorithm": "ppo", "critic_warmup_steps": 2}
    flags |= SAMPLING | SMALL_STEPS | BRIDGES[bridge] | {"group_size": 1, "trainer_procs": ranks, "max_staleness": 0}
    launcher = start("grpo-run", "--env", f"{ENVIRONMENTS}:Noisy", training_steps=30, checkpoint_interval=4, **flags)
    launcher.until(lambda: steps_done(tmp_path / "run") >= 5)
    role_of(launcher, "train").kill()
    launcher.succeeds()

    assert "resumed from" in launcher.output
    assert_whole(tmp_path / "run", 30)
    assert_one_critic_throughout(steps := read_metrics(tmp_path / "run")[0])
    assert max(each["policy/logprob_gap_max"] for each in steps) < 1e-3


@pytest.mark.slow
def test_groups_of_one_learn_without_a_critic_from_the_steps_mean(start, model_folder, tmp_path):
    flags = {"model": model_folder("llama"), "engine": "transformers", "advantage": "batch", "seed": 0}
    flags |= SAMPLING | SMALL_STEPS | BRIDGES["single-copy"] | {"group_size": 1, "batch_size": 8, "max_staleness": 0}
    start("grpo-run", "--env", f"{ENVIRONMENTS}:Letters", training_steps=20, **flags).succeeds()
    rewards = [each["reward/mean"] for each in read_metrics(tmp_path / "run")[0]]
    print(f"reward {mean(rewards[:3]):.2f} -> {mean(rewards[-3:]):.2f}")
    assert mean(rewards[-3:]) > mean(rewards[:3]) + 0.2


@pytest.mark.slow
def test_ppo_with_groups_of_one_raises_held_out_accuracy_by_a_fifth(start, tmp_path):
    """The critic's defaults were chosen on the hidden states of seed 0."""
    flags = {"engine": "transformers", "algorithm": "ppo", "group_size": 1, "training_steps": 40, "seed": 1}
    start("grpo-run", *FLAGS.split(), model_name=BASE, save_path="run", **flags).succeeds(seconds=3600)
    (steps, _), checkpoint = read_metrics(tmp_path / "run"), tmp_path / "run/step_40"
    assert trained_on(checkpoint).isdisjoint(HELD_OUT)
    before, after = (len(solved_by(each)) / len(HELD_OUT) for each in (BASE, checkpoint))
    explained = [each["value/explained_variance"] for each in steps]
    tens = [mean(each for each in explained[at : at + 10] if each is not None) for at in range(0, 40, 10)]
    print(f"accuracy {before:.2f} -> {after:.2f}; explained variance, ten steps at a time: {tens}")
    assert after - before >= 0.2 and mean(tens) > 0
    assert max(each["policy/logprob_gap_max"] for each in steps) < 1e-3
