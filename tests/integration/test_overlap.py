"""At staleness 0, a trainer works on the groups that the rollout API holds before their batch is complete."""

import random
from unittest.mock import patch

import msgspec
import pytest
import torch

from grpo_trainer.trainer.loop import train_steps
from grpo_trainer.trainer.overlap import work_while_sampling
from tests.support.learning import distance, sampled_group, step_groups
from tests.support.models import load
from tests.support.ranks import take_gradient
from tests.support.roles import read_metrics
from tests.support.training import training
from tests.unit.trainer.test_gradients import naive_gradient

THREE_GROUPS = {"batch_size": 3, "gradient_accumulation_steps": 4, "max_staleness": 0, "stall_timeout": 60}


@pytest.fixture(autouse=True)
def twice_the_cores():
    with patch("os.sched_getaffinity", return_value=range(2 * torch.get_num_threads())):
        yield


def post(api, group):
    api.post("/scored_data", msgspec.to_builtins(msgspec.structs.replace(group, weight_version=None)))


def post_one_in_each_pass(api, learner, groups):
    """The next group arrives while the learner is in the middle of a forward pass."""

    def arrive(*_):
        if groups and torch.is_grad_enabled():
            post(api, groups.pop(0))

    post(api, groups.pop(0))
    learner.model.module.model.layers[0].register_forward_hook(arrive)


def test_groups_that_arrive_one_by_one_give_the_naive_gradient(server, api, tmp_path):
    groups = step_groups(model := load(server.model))
    with training(server, api.url, tmp_path, max_grad_norm=1e9, **THREE_GROUPS) as trainer:
        post_one_in_each_pass(api, trainer.learner, list(groups))
        head_start = work_while_sampling(trainer, 1)
        assert len(head_start._parts) == 2 and head_start.complete(trainer.source.next_batch(1))
        assert distance(take_gradient(trainer.learner), naive_gradient(model, groups)) < 1e-5


def test_the_loop_overlaps_only_where_the_cores_are_divided(embedded_server, api, tmp_path):
    groups = step_groups(load(embedded_server.model))
    with training(embedded_server, api.url, tmp_path, training_steps=1, **THREE_GROUPS) as trainer:
        with patch("os.sched_getaffinity", return_value=range(torch.get_num_threads())):
            assert work_while_sampling(trainer, 1) is None
        post_one_in_each_pass(api, trainer.learner, groups)
        train_steps(trainer)
    [record], _ = read_metrics(tmp_path)
    assert 0 < record["time/overlapped"] < record["time/train"] < record["time/step"] - record["time/wait"]
    assert record["weight_version"] == 1 and record["policy/logprob_gap_max"] > 0


def test_after_a_batch_that_lacks_a_previewed_group_no_more_is_previewed(embedded_server, api, tmp_path, caplog):
    def sized(size):
        return sampled_group(model, random.Random(size), list(range(size)))

    model = load(embedded_server.model)
    with training(embedded_server, api.url, tmp_path, **THREE_GROUPS) as trainer:
        post_one_in_each_pass(api, trainer.learner, [sized(5), sized(12)])
        head_start = work_while_sampling(trainer, 1)
        assert not head_start.complete(trainer.source.next_batch(1)) and "lacks groups that came first" in caplog.text
        assert work_while_sampling(trainer, 2) is None
