"""The loop inside the test, where a fault can be put into the model."""

import copy

import pytest
import torch

from grpo_trainer.config.roles import TrainConfig
from grpo_trainer.monitoring.run_dir import RunDirectory
from grpo_trainer.trainer.loop import Trainer
from grpo_trainer.trainer.rollouts import connect
from tests.support.models import load, plain_logprobs
from tests.support.roles import read_metrics
from tests.support.training import SINGLE_COPY, bridge_to

PROMPT, GOOD, BAD = [1, 2, 3], [10, 11], [20, 21]


@pytest.fixture
def train_one_step(embedded_server, api, tmp_path):
    def train(bridge):
        masks = [[-100] * 3 + GOOD, [-100] * 3 + BAD]
        api.post("/scored_data", {"tokens": [PROMPT + GOOD, PROMPT + BAD], "masks": masks, "scores": [1, 0]})
        sizes = {"batch_size": 2, "gradient_accumulation_steps": 1, "training_steps": 1}
        config = TrainConfig(model_name=embedded_server.model, atropos_url=api.url, **sizes | SINGLE_COPY)
        Trainer(config, bridge, connect(config), RunDirectory(tmp_path, 1)).run()
        return read_metrics(tmp_path)[0][0]

    return train


def test_a_step_makes_the_better_answer_likelier_and_the_worse_less_so(embedded_server, train_one_step, tmp_path):
    with bridge_to(embedded_server) as bridge:
        train_one_step(bridge)
    before, after = load(embedded_server.model), load(tmp_path / "step_1")
    good, bad = (
        plain_logprobs(after, PROMPT, ids).sum() - plain_logprobs(before, PROMPT, ids).sum() for ids in (GOOD, BAD)
    )
    assert bad < 0 < good


def test_a_gradient_that_is_not_finite_changes_neither_weights_nor_version(embedded_server, train_one_step):
    with bridge_to(embedded_server) as bridge:
        before = copy.deepcopy(bridge.model.state_dict())
        bridge.model.model.norm.weight.register_hook(lambda gradient: gradient * torch.nan)
        metrics = train_one_step(bridge)
        torch.testing.assert_close(bridge.model.state_dict(), before, rtol=0, atol=0)
    assert (metrics["train/skipped"], metrics["weight_version"]) == ("not_finite", 0)
