"""What a policy records. The engine's real routes answer, without HTTP between."""

import asyncio
from dataclasses import replace

import pytest

from grpo_trainer.config.tasks import TaskOptions
from grpo_trainer.envs.base import Step
from grpo_trainer.envs.conversation import Conversation
from grpo_trainer.envs.rollout import GroupRequests, OneQuestion, Policy
from grpo_trainer.envs.sampler import Sampler
from grpo_trainer.wire.problems import Problem
from tests.support.environments import Countdown
from tests.support.in_process import InProcess
from tests.support.models import load, plain_logprobs


def policies(server, count):
    sampler = Sampler(server, TaskOptions.from_flags(max_new_tokens=6))
    group = GroupRequests(sampler, Problem("Say."), count, 0, {"temperature": 1.0, "ignore_eos": True}, -1)
    return [Policy(group, number) for number in range(count)]


@pytest.mark.anyio
async def test_a_groups_episodes_of_one_question_take_one_request(model_folder):
    server = InProcess(model_folder("llama"))
    episodes = await asyncio.gather(*(OneQuestion()(Problem("Say."), each) for each in policies(server, 4)))
    assert server.paths == ["/v1/prompt", "/generate"]
    assert len({each.samples[0].tokens.tobytes() for each in episodes}) == 4


@pytest.mark.anyio
async def test_a_rewritten_history_begins_a_new_sample_with_the_logprobs_of_its_own_prefix(model_folder):
    [policy], model = policies(InProcess(model_folder("llama")), 1), load(model_folder("llama"))
    await policy.begin(Problem("First.").messages)
    await policy.respond()
    assert await policy.observe(Problem("More.").messages)
    await policy.respond()
    await policy.begin(Problem("A summary.").messages)
    await policy.respond()

    episode = policy.episode()
    assert [len(each.positions) for each in episode.samples] == [12, 6]
    for sample in episode.samples:
        expected = plain_logprobs(model, sample.tokens[:1].tolist(), sample.tokens[1:].tolist())[sample.positions - 1]
        assert sample.arrays["sampler_logprobs"].tolist() == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.anyio
async def test_a_steps_reward_is_recorded_at_the_last_token_of_its_turn(model_folder):
    class Uneven(Countdown):
        stop = ()

        async def step(self, completion):
            self.left -= 1
            return Step("More." if self.left else None, reward=[-2, 0, 0.5][self.left])

    [policy] = policies(InProcess(model_folder("llama")), 1)
    policy.record = lambda turn, message: Policy.record(policy, replace(turn, finish_reason="stop"), message)
    episode = await Conversation(Uneven(), TaskOptions())(Problem("Say."), policy)
    assert episode.reward == -1.5
    assert episode.samples[0].arrays["turn_rewards"].tolist() == [0] * 5 + [0.5] + [0] * 11 + [-2]
