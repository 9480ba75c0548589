"""--env verifiers:ID, with the package in an interpreter of its own, and its own harness."""

import json
import os
import shutil
from pathlib import Path

import psutil
import pytest

from grpo_trainer.config.tasks import TaskOptions
from grpo_trainer.envs.task import load_task
from grpo_trainer.errors import PeerFailure
from tests.adapters.training import train_two_steps
from tests.support.errors import raising
from tests.support.in_process import running_task
from tests.support.roles import running

pytestmark = [pytest.mark.slow, pytest.mark.anyio]


@pytest.fixture(autouse=True)
def taskset_in_working_folder(tmp_path, monkeypatch):
    shutil.copy(Path(__file__).with_name("noisy_taskset.py"), tmp_path)
    monkeypatch.chdir(tmp_path)


def flags(**arguments):
    arguments = {"python": os.environ["GRPO_TEST_VERIFIERS"], "size": 40} | arguments
    return {"env": "verifiers:noisy-taskset", "env_args": json.dumps(arguments)}


def workers():
    return [each for each in psutil.Process().children() if "verifiers_worker" in " ".join(each.cmdline())]


def test_a_verifiers_environment_trains_two_steps_with_the_rewards_of_its_traces(start, model_folder, tmp_path):
    episodes = train_two_steps(start, model_folder, tmp_path, **flags())
    traces = {
        (prompt, reply): reward
        for prompt, reply, reward in map(json.loads, Path("traces.jsonl").read_text().splitlines())
    }
    theirs = [traces[chat[0]["content"], chat[-1]["content"].strip()] for chat, _ in episodes]
    assert [reward for _, reward in episodes] == pytest.approx(theirs)


def test_a_task_that_comes_twice_is_on_one_side_only():
    task = load_task(TaskOptions.from_flags(**flags()))
    train, held_out = ({each.prompt for each in problems} for problems in (task.train, task.held_out))
    assert (len(train), len(held_out), len(train | held_out)) == (18, 2, 20)


async def test_a_reward_that_raises_or_hangs_fails_its_episode_and_no_process_is_left(server):
    given = flags(size=3, taskset={"faults": ["raises", "hangs"]})
    async with running_task(server, tool_timeout=40, **given) as (task, runner):
        raised, hung, sound = [(await runner.scored_group(each, 1, 0)).episodes[0] for each in task.train]
        assert (processes := workers())
    assert "no such answer" in raised.failure
    assert "--tool-timeout" in hung.failure
    assert sound.failure is None and sound.trained_tokens
    assert not running(processes)


async def test_the_end_of_its_process_ends_the_environment_so_that_it_is_restarted(server):
    earlier = workers()
    async with running_task(server, **flags()) as (task, runner):
        [worker] = set(workers()) - set(earlier)
        worker.kill()
        with raising("agent_lost", PeerFailure):
            await runner.scored_group(task.train[0], 1, 0)


@pytest.mark.parametrize(
    ("arguments", "code", "named"),
    [
        ({"taskset": {"task": {"judges": [{"id": "reference"}]}}}, "hosted_default", "judges.0.base_url"),
        ({"taskset": {"task": {"judges": [{"id": "decision"}]}}}, "hosted_default", "judges.0.base_url"),
        ({"player": {"harness": {"id": "bash"}}}, "env_args_invalid", "runs the model's commands"),
        ({"id": "user-sim"}, "env_args_invalid", "2 seats"),
        ({"taskset": {"fualts": []}}, "env_args_invalid", "fualts"),
    ],
)
def test_what_cannot_be_played_here_is_refused_before_anything_runs(arguments, code, named):
    with raising(code, naming=named):
        load_task(TaskOptions.from_flags(**flags(**arguments)))
