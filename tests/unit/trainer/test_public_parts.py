"""grpo_trainer.loop without a server, and the examples' use of it."""

import ast
import os
from importlib import import_module

import pytest

from grpo_trainer.loop import Episode, Group, Sample, make_learner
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
    assert ours and {each.module for each in ours} == {"grpo_trainer.loop"}
    assert {name.name for each in ours for name in each.names} <= set(import_module("grpo_trainer.loop").__all__)
    assert not [each.attr for each in nodes if isinstance(each, ast.Attribute) and each.attr.startswith("_")]
    assert len(path.read_text().splitlines()) <= 60
