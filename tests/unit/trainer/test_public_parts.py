"""grpo_trainer.loop without a server, and the examples' use of it."""

import ast
import os
from importlib import import_module

import pytest

from grpo_trainer.loop import Episode, Group, Loss, Sample, make_learner
from tests.support.errors import raising
from tests.support.models import load, plain_logprobs
from tests.support.roles import ROOT

GOOD, BAD = [1, 2, 3, 10, 11], [1, 2, 3, 20, 21]


@pytest.mark.parametrize("flags", [{}, {"weight_bridge_mode": "lora_only"}])
def test_a_learner_is_made_stepped_and_saved_with_no_server(model_folder, tmp_path, monkeypatch, flags):
    monkeypatch.chdir(tmp_path)
    learner, algorithm = make_learner(model_folder("llama"), lr=1e-4, **flags)
    group = Group([Episode([Sample(GOOD, [3, 4])], reward=1.0), Episode([Sample(BAD, [3, 4])], reward=0.0)])
    learner.forward_backward(algorithm.prepare([group], learner), algorithm.loss, 1)
    learner.optimizer_step()
    learner.save("saved")

    before, after = load(model_folder("llama")), load(tmp_path / "saved")
    good, bad = (
        (plain_logprobs(after, ids[:3], ids[3:]) - plain_logprobs(before, ids[:3], ids[3:])).sum()
        for ids in (GOOD, BAD)
    )
    assert bad < 0 < good and os.listdir() == ["saved"]


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.py")), ids=lambda each: each.name)
def test_an_example_is_short_and_uses_public_names_only(path):
    nodes = list(ast.walk(ast.parse(path.read_text())))
    ours = [each for each in nodes if isinstance(each, ast.ImportFrom) and each.module.startswith("grpo_trainer")]
    used = [(each.module, name.name) for each in ours for name in each.names]
    attributes = [each for each in nodes if isinstance(each, ast.Attribute)]
    used += [("grpo_trainer", each.attr) for each in attributes if ast.unparse(each.value) == "grpo_trainer"]
    assert bool(used) == (path.name != "agent.py")  # An agent has nothing of ours in it.
    for module, name in used:
        assert module in ("grpo_trainer", "grpo_trainer.loop") and name in import_module(module).__all__
    assert not [each.attr for each in attributes if each.attr.startswith("_")]
    assert len(path.read_text().splitlines()) <= 60


def test_the_manuals_own_loss_falls(model_folder, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    code = (ROOT / "docs/own-loop.md").read_text().split("```python\n")[-1].partition("```")[0]
    exec(code.replace("HuggingFaceTB/SmolLM2-135M-Instruct", model_folder("llama")), names := {})
    printed = [float(line.split()[0]) for line in capsys.readouterr().out.splitlines()]
    ids = names["ids"]
    before, after = (-plain_logprobs(load(at), ids[:1], ids[1:]).mean() for at in (model_folder("llama"), "taught"))
    assert printed[0] == pytest.approx(before.item(), rel=1e-5) and after < printed[-1] < printed[0]


@pytest.mark.parametrize("positions", [[0, 1, 2], [], [3, 2], [2, 2], [4, 5], [-1]])
def test_positions_that_would_train_on_the_wrong_tokens_are_refused(model_folder, positions):
    learner, algorithm = make_learner(model_folder("llama"))
    with raising("sample_invalid"):
        learner.forward_backward([Sample(GOOD, positions).with_arrays(advantages=1, weights=1)], algorithm.loss, 1)


def loss_of(function):
    return type("Own", (Loss,), {"__call__": lambda _, tokens: function(tokens)})()


def test_a_metric_that_is_one_number_counts_for_each_token_and_entropy_has_a_gradient(model_folder):
    learner, _ = make_learner(model_folder("llama"), micro_batch_tokens=4)
    loss = loss_of(lambda tokens: (tokens.entropy.sum(), {"mean": tokens.logprobs.mean()}))
    stats = learner.forward_backward(iter([Sample(GOOD, [2, 3, 4]), Sample(BAD, [4])]), loss, 1)
    model = load(model_folder("llama"))
    total = plain_logprobs(model, GOOD[:2], GOOD[2:]).sum() + plain_logprobs(model, BAD[:4], BAD[4:]).sum()
    assert stats.loss_metrics == pytest.approx({"mean": total.item() / 4}, rel=1e-5) and stats.grad_norm > 0


@pytest.mark.parametrize(
    "loss",
    [
        lambda tokens: (tokens.logprobs.sum(), {}),
        loss_of(lambda tokens: tokens.logprobs.sum()),
        loss_of(lambda tokens: (tokens.logprobs, {})),
        loss_of(lambda tokens: (tokens.logprobs.sum(), {"by_sample": tokens.logprobs[:1]})),
    ],
)
def test_a_loss_of_the_wrong_form_is_refused(model_folder, loss):
    with raising("loss_invalid"):
        make_learner(model_folder("llama"))[0].forward_backward([Sample(GOOD, [3, 4])], loss, 1)


@pytest.mark.parametrize(("schedule", "step"), [("constant", 0), ("linear", 11), ("cosine", 11)])
def test_a_step_outside_the_schedule_is_refused(model_folder, schedule, step):
    learner, algorithm = make_learner(model_folder("llama"), lr_schedule=schedule, training_steps=10)
    with raising("step_out_of_range"):
        learner.forward_backward([], algorithm.loss, step)


def test_a_reward_that_is_not_finite_and_a_resume_are_refused(model_folder):
    learner, algorithm = make_learner(model_folder("llama"))
    with raising("reward_invalid"):
        algorithm.prepare([Group([Episode([Sample(GOOD, [4])], each) for each in (0, float("nan"))])], learner)
    with raising("flags_conflict"):
        make_learner(model_folder("llama"), resume="somewhere")
