"""Every function of `trl.rewards`, called by TRL's own trainer and by ours on the same completions."""

import json
import runpy

import pytest
import trl.rewards
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from grpo_trainer.algorithms.algorithm import Algorithm
from grpo_trainer.config.training import AlgorithmOptions
from grpo_trainer.doctor.tiny import EOS, byte_tokenizer
from grpo_trainer.wire.atropos import to_group, to_posted
from grpo_trainer.wire.generation import GenerateReply
from tests.support.in_process import InProcess, running_task

pytestmark = pytest.mark.anyio

REWARDS = """
from trl import rewards
from trl.rewards import accuracy_reward, reasoning_accuracy_reward, think_format_reward

cosine_scaled_reward = rewards.get_cosine_scaled_reward(max_len=60)
repetition_penalty_reward = rewards.get_repetition_penalty_reward(ngram_size=2)
soft_overlong_punishment = rewards.get_soft_overlong_punishment(max_completion_len=40, soft_punish_cache=30)

def sometimes(completions, testCases, **kwargs):
    return [None if "ha" in chat[0]["content"] else len(chat[0]["content"]) * testCases[0] for chat in completions]
"""
OF_TRL = [name.removeprefix("get_") for name in trl.rewards.__all__ if not name.endswith("_rewards")]
TEXTS = [r"<think>Half.</think> \boxed{\frac{1}{2}}", r"\boxed{0.5}", "ha ha ha ha ha ha", r"<think>\boxed{3}"]
IDS = [[*byte_tokenizer().encode(text), EOS] for text in TEXTS]
ROWS = [
    {"prompt": [{"role": "user", "content": asked}], "solution": solution, "testCases": 2}
    for asked, solution in (("Halve 1.", r"$\frac{1}{2}$"), ("Prove it.", "by induction"))
]


class Scripted(InProcess):
    async def call(self, method, path, body, reply_type):
        if path != "/generate":
            return await super().call(method, path, body, reply_type)
        logprobs = [[[{token: -1.0}] for token in ids] for ids in IDS]
        return GenerateReply(TEXTS, "", [], IDS, logprobs, ["stop"] * 4, None, None)


def by_trl(model, functions, folder):
    """Each function's rewards, and the advantages."""
    flags = {"num_generations": 4, "per_device_train_batch_size": 8, "scale_rewards": "none", "report_to": "none"}
    trainer = GRPOTrainer(
        model,
        reward_funcs=functions,
        args=GRPOConfig(str(folder), use_cpu=True, bf16=False, **flags),
        train_dataset=Dataset.from_list(ROWS),
        rollout_func=lambda *_: {"prompt_ids": [[1]] * 8, "completion_ids": IDS * 2, "logprobs": None},
    )
    trainer.model.train()
    advantages = trainer._generate_and_score_completions([dict(row) for row in ROWS for _ in TEXTS])["advantages"]
    rewards = [[each if each == each else None for each in values] for values in trainer._logs["rewards"].values()]
    return rewards, advantages.tolist()


@pytest.mark.parametrize("names", [OF_TRL, ["accuracy_reward", "sometimes"]], ids=["all", "with None"])
async def test_rewards_and_advantages_equal_trls(names, model_folder, tmp_path):
    (code := tmp_path / "mine.py").write_text(REWARDS)
    (data := tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    defined = runpy.run_path(str(code))
    rewards, advantages = by_trl(model_folder("llama"), [defined[name] for name in names], tmp_path)

    flags = {"data": str(data), "reward": tuple(f"{code}:{name}" for name in names), "grader_timeout": 120}
    async with running_task(Scripted(model_folder("llama")), **flags) as (task, runner):
        groups = [to_group(to_posted(await runner.scored_group(each, 4, 0))) for each in task.train]
    episodes, algorithm = (
        [each for group in groups for each in group.episodes],
        Algorithm(AlgorithmOptions(advantage_scale="none"), 99),
    )
    for name, expected in zip(names, rewards, strict=True):
        assert [each.reward_parts.get(name) for each in episodes] == pytest.approx(expected, abs=1e-6), name
        assert len(set(expected)) > 1
    found = [values[0] for group in groups for values in algorithm.advantages(group, groups).values()]
    assert found == pytest.approx(advantages, abs=1e-5) and len(OF_TRL) == 6
    assert ("sometimes" in names) == (not episodes[6].scored) and episodes[0].logged["gold_parsed"]


@pytest.mark.parametrize("limit", [20, 50])
async def test_overlong_equals_trls_soft_punishment_at_the_runs_own_limit(limit, model_folder):
    flags = {"reward": ("last_number", "overlong"), "max_new_tokens": limit}
    async with running_task(Scripted(model_folder("llama")), **flags) as (task, runner):
        group = await runner.scored_group(task.train[0], 4, 0)
    expected = trl.rewards.get_soft_overlong_punishment(limit, limit // 5)(completion_ids=IDS)
    assert [each.reward_parts["overlong"] for each in group.episodes] == pytest.approx(expected)
