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
from tests.support.caller import save_caller
from tests.support.errors import raising
from tests.support.in_process import InProcess, running_task
from tests.support.roles import running

pytestmark = [pytest.mark.slow, pytest.mark.anyio]


@pytest.fixture(autouse=True)
def taskset_in_working_folder(tmp_path, monkeypatch):
    for taskset in Path(__file__).parent.glob("*_taskset.py"):
        shutil.copy(taskset, tmp_path)
    monkeypatch.chdir(tmp_path)


def flags(**arguments):
    arguments = {"python": os.environ["GRPO_TEST_VERIFIERS"], "size": 40} | arguments
    return {"env": "verifiers:noisy-taskset", "env_args": json.dumps(arguments)}


def workers():
    return [each for each in psutil.Process().children() if "verifiers_worker" in " ".join(each.cmdline())]


def test_a_verifiers_environment_trains_two_steps_with_the_rewards_of_its_traces(start, model, tmp_path):
    episodes = train_two_steps(start, model, tmp_path, **flags())
    traces = {
        (prompt, reply): reward
        for prompt, reply, reward in map(json.loads, Path("traces.jsonl").read_text().splitlines())
    }
    theirs = [traces[chat[0]["content"], chat[-1]["content"].strip()] for chat, _ in episodes]
    assert [reward for _, reward in episodes] == pytest.approx(theirs)


@pytest.mark.parametrize(("max_turns", "last_role", "is_cut_off"), [(2, "tool", False), (1, "user", True)])
async def test_a_harness_calls_its_tasksets_tools_until_the_last_turn(tmp_path, max_turns, last_role, is_cut_off):
    given = flags() | {"env": "verifiers:tool-taskset", "max_turns": max_turns}
    async with running_task(InProcess(save_caller(tmp_path / "caller")), **given) as (task, runner):
        episodes = (await runner.scored_group(task.train[0], 4, 0)).episodes
    assert [each.failure for each in episodes] == [None] * 4
    [calling] = [each for each in episodes if "tool_calls" in each.messages[1]]
    assert (calling.turns, calling.messages[-2]["role"], calling.is_cut_off) == (max_turns, last_role, is_cut_off)
    assert is_cut_off or (calling.messages[2]["content"], calling.reward) == ("It makes 15", 1)


def test_no_name_size_or_system_prompt_trains_on_a_held_out_task():
    Path("system.txt").write_text("Be brief.")
    large = load_task(TaskOptions.from_flags(**flags(size=8000, taskset={"numbers": 4000})))
    small = load_task(
        TaskOptions.from_flags(**flags(size=500, taskset={"numbers": 500, "system_prompt": "system.txt"}))
    )
    trained = {each.prompt for task in (large, small) for each in task.train}
    assert len({each.prompt for each in large.held_out}) == 200 and 30 < len(small.held_out) < 70
    assert trained.isdisjoint(each.prompt for task in (large, small) for each in task.held_out)


def test_the_clients_that_a_tasks_code_makes_lead_nowhere(monkeypatch):
    for name in ("PRIME_INFERENCE_URL", "PRIME_API_BASE_URL"):
        monkeypatch.delenv(name, raising=False)
    task = load_task(TaskOptions.from_flags(**flags(size=3, taskset={"shows_defaults": True})))
    assert [each.prompt.partition(":")[0] for each in task.train] == ["unset"] * 3


def test_a_hosted_default_stands_only_where_the_user_names_it():
    """The word may be in --env-args for another reason."""
    with raising("hosted_default", naming="player.runtime.type"):
        load_task(TaskOptions.from_flags(**flags(taskset={"topic": "prime"}, player={"runtime": {}})))
    judge = {"id": "reference", "base_url": "http://[::1]:1/v1"}
    assert load_task(TaskOptions.from_flags(**flags(taskset={"task": {"judges": [judge]}}))).train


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
