"""--agent and --agent-command: what they get and give, and what their faults cost."""

import asyncio
import json
import re
import shlex
import sys
from pathlib import Path

import psutil
import pytest

from grpo_trainer.config.flags import parse
from grpo_trainer.config.roles import EnvConfig
from grpo_trainer.errors import GraderBroken
from grpo_trainer.scripting.call import read_keywords
from grpo_trainer.trainer.loop import train_steps
from tests.support import plain_agents
from tests.support.errors import raising
from tests.support.in_process import InProcess, running_task
from tests.support.roles import read_metrics, running
from tests.support.training import start_env, training

AGENTS = plain_agents.__file__
COMMAND = {"agent_command": shlex.join([sys.executable, "-S", "-P", AGENTS])}


@pytest.fixture
def task_of(model_folder, tmp_path):
    """Runs the rows of a file, all of which are also held out."""

    def task_of(rows, **flags):
        for name in ("train", "held_out"):
            lines = [json.dumps({"prompt": f"{name} {at}"} | row) for at, row in enumerate(rows)]
            (tmp_path / f"{name}.jsonl").write_text("\n".join(lines))
        data = {"data": str(tmp_path / "train.jsonl"), "eval_data": str(tmp_path / "held_out.jsonl")}
        return running_task(InProcess(model_folder("llama")), **data | flags)

    return task_of


def noted_pids(folder):
    return [int(each) for path in Path(folder).glob("*.pids") for each in path.read_text().split()]


def alive(pids):
    return running([psutil.Process(each) for each in pids if psutil.pid_exists(each)])


@pytest.mark.anyio
async def test_a_function_gets_its_row_and_its_key_in_a_fresh_process_and_its_text_is_graded(task_of, monkeypatch):
    monkeypatch.setenv("GRPO_TOKEN", "x" * 16)
    flags = {"agent": f"{AGENTS}:echo", "reward": (f"{AGENTS}:text_length",), "max_agents": 1}
    async with task_of([{"answer": "4", "level": [7]}], **flags) as (task, runner):
        group = await runner.scored_group(task.train[0], 2, seed=0)
    expected = json.dumps(["train 0", "4", [7], True, 1, False])
    assert [(each.completion, each.reward_parts) for each in group.episodes] == [
        (expected, {"text_length": len(expected)})
    ] * 2


WITH_CLIENTS = """
from openai import OpenAI

client, other = OpenAI(), OpenAI(base_url="http://127.0.0.1:9/v1", api_key="its own")

def solve(prompt, model, tools):
    client.chat.completions.create(model=model, messages=[{"role": "user", "content": prompt}])
    return float((other.api_key, tools) == ("its own", [{"name": "look_up"}]))
"""


@pytest.mark.anyio
async def test_a_client_that_the_file_has_made_gets_each_episodes_key_and_a_rows_tools_are_only_a_column(
    task_of, tmp_path
):
    (tmp_path / "agent.py").write_text(WITH_CLIENTS)
    flags = {"agent": f"{tmp_path}/agent.py:solve", "chat_template": "add-tools"}
    async with task_of([{"tools": [{"name": "look_up"}]}], **flags) as (task, runner):
        group = await runner.scored_group(task.train[0], 2, seed=0)
    assert [(each.failure, each.reward, each.turns) for each in group.episodes] == [(None, 1, 1)] * 2
    assert "look_up" not in group.episodes[0].prompt_text


@pytest.mark.anyio
@pytest.mark.parametrize("agent", [{"agent": f"{AGENTS}:as_told"}, COMMAND], ids=["function", "command"])
async def test_an_agents_reward_takes_the_place_of_the_usual_grader_and_its_text_goes_to_it(task_of, agent):
    returned = [
        {"reward": 1},
        {"reward": 0.5},
        {"completion": "4"},
        {"completion": "5"},
        {"reward": 2, "completion": "4"},
    ]
    async with task_of([{"answer": "4", "returns": each} for each in returned], **agent) as (task, runner):
        played = [(await runner.scored_group(each, 1, seed=0)).episodes[0] for each in task.train]
        evaluation = await runner.evaluate()
    [grader] = task.graders
    parts = [{"agent": 1}, {"agent": 0.5}, {grader: 1}, {grader: 0}, {"agent": 2, grader: 1}]
    assert [(each.reward, each.reward_parts) for each in played] == [(sum(each.values()), each) for each in parts]
    assert evaluation.correct_counts == [1, 0, 1, 0, 1]


@pytest.mark.anyio
async def test_data_without_answers_needs_no_grader_unless_the_agent_returns_text(task_of):
    async with task_of([{"returns": {"reward": True}}, {"returns": {"completion": "4"}}], **COMMAND) as (task, runner):
        paid, ungraded = [(await runner.scored_group(each, 1, seed=0)).episodes[0] for each in task.train]
    assert (paid.reward, paid.failure) == (1, None) and "--reward" in ungraded.failure


CAUSES = {
    "raises": "ZeroDivisionError",
    "exits": "code 3",
    "is killed": "Killed",
    "sleeps": "--tool-timeout",
    "spins": "--tool-timeout",
    "pesters": "--tool-timeout",
    "forgets": "None|null",
    "nan": "nan|NaN",
    "never calls": "without a reply",
}


@pytest.mark.anyio
@pytest.mark.parametrize("agent", [{"agent": f"{AGENTS}:faulty"}, COMMAND], ids=["function", "command"])
async def test_an_agent_that_crashes_or_hangs_costs_its_episode_and_leaves_no_process(task_of, tmp_path, agent):
    before = set(psutil.Process().children(recursive=True))
    rows = [{"fault": name, "folder": str(tmp_path)} for name in ("none", *CAUSES)]
    async with task_of(rows, tool_timeout=3, **agent) as (task, runner):
        groups = await asyncio.gather(*(runner.scored_group(each, 1, seed=0) for each in task.train))
        assert len(pids := noted_pids(tmp_path)) == 3 * len(CAUSES) and not alive(pids)
    sound, *failed = [group.episodes[0] for group in groups]
    assert (sound.reward, sound.failure) == (1, None)
    for episode, (fault, cause) in zip(failed, CAUSES.items(), strict=True):
        assert re.search(cause, episode.failure), fault
        assert (episode.reward, episode.turns) == (0, {"never calls": 0, "pesters": 4}.get(fault, 1)), fault
    assert set(running(psutil.Process().children(recursive=True))) <= before


@pytest.mark.anyio
async def test_an_agent_that_cannot_run_is_refused_before_any_episode(task_of, tmp_path):
    (tmp_path / "broken.py").write_text("import no_such_module")
    for flags, expected in [
        ({"agent": f"{AGENTS}:needs_more"}, raising("agent_unloadable", naming="'database'.*level")),
        ({"agent": f"{tmp_path}/broken.py:run"}, pytest.raises(GraderBroken, match="no_such_module")),
        ({"agent_command": "no-such-program --flag"}, raising("file_missing", naming="no-such-program")),
        (COMMAND | {"env": "calculator", "data": None, "eval_data": None}, raising("flags_conflict")),
    ]:
        with expected:
            async with task_of([{"level": 1}], **flags):
                pass


def test_the_flags_of_an_agent():
    def parsed(*words):
        return parse(EnvConfig, "grpo-env", list(words))

    assert parsed("--agent", "a.py:f").max_turns == parsed("--agent-command", "a").max_turns == 64
    assert parsed("--agent", "a.py:f", "--max-turns", "4").max_turns == parsed().max_turns == 4
    config, *_ = read_keywords({"model_name": "m", "agent_command": ["python", Path("my agent.py"), "--fast"]})
    assert config.agents.command_words == ["python", "my agent.py", "--fast"]
    for words, code in [
        (["--agent", "a.py"], "flag_invalid"),
        (["--agent-command", "a 'b"], "flag_invalid"),
        (["--agent-command", " "], "flag_invalid"),
        (["--agent", "a.py:f", "--agent-command", "a"], "flags_conflict"),
        (["--agent", "a.py:f", "--system-prompt", "Be brief."], "flags_conflict"),
    ]:
        with raising(code):
            parsed(*words)


def test_a_killed_environment_leaves_no_agent_behind(start, embedded_server, tmp_path):
    (tmp_path / "rows.jsonl").write_text(json.dumps({"prompt": "Go.", "fault": "sleeps", "folder": str(tmp_path)}))
    flags = {"data": "rows.jsonl", "eval_fraction": 0, "group_size": 2, "max_new_tokens": 4, "dry_run": True}
    env = start("grpo-env", agent=f"{AGENTS}:faulty", vllm_port=embedded_server.port, **flags)
    env.until(lambda: len(noted_pids(tmp_path)) == 6)
    below = psutil.Process(env.process.pid).children(recursive=True)
    assert set(noted_pids(tmp_path)) < {each.pid for each in below}
    env.process.kill()
    psutil.wait_procs(below, timeout=20)
    assert not running(below)


def test_an_agent_is_trained_and_evaluated(start, server, api, tmp_path):
    start_env(start, server, api.url, agent=f"{AGENTS}:two_calls")
    with training(server, api.url, tmp_path / "run", training_steps=2, max_staleness=0) as trainer:
        train_steps(trainer)
    steps, evaluations = read_metrics(tmp_path / "run")
    assert [(each["episode/turns_mean"], each["episode/failed_share"]) for each in steps] == [(2, 0)] * 2
    for step in steps:  # A random model writes bytes that are no text, and so do not come back as they were.
        forks = sum(value for name, value in step.items() if name.startswith("episode/fork/"))
        assert step["episode/samples_mean"] == 1 + forks and step["episode/fork/retokenized"] > 0
        assert step["train/grad_norm"] > 0 and step["policy/logprob_gap_max"] < 1e-3
    assert evaluations[-1]["eval/prompts"] == 5 and 0 < evaluations[-1]["eval/part/agent"] < 1


@pytest.mark.slow
def test_256_episodes_at_once_finish_their_step_though_a_tenth_crash_or_hang(start, server, api, tmp_path):
    rows = [{"prompt": f"Say {number}.", "folder": str(tmp_path), "size": 256} for number in range(32)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    flags = {"data": "rows.jsonl", "eval_fraction": 0, "group_size": 8, "max_new_tokens": 8, "tool_timeout": 30}
    flags["max_agents"] = 256  # The default depends on the memory that is free.
    env = start("grpo-env", agent=f"{AGENTS}:in_a_crowd", vllm_port=server.port, atropos_url=api.url, **flags)
    sizes = {"batch_size": 32, "gradient_accumulation_steps": 8}
    with training(server, api.url, tmp_path / "run", training_steps=1, max_staleness=0, **sizes) as trainer:
        train_steps(trainer)
    [step], _ = read_metrics(tmp_path / "run")
    print({name: value for name, value in step.items() if name.startswith(("episode/", "time/", "policy/logprob"))})
    assert step["episode/failed_share"] == 25 / 256 and step["episode/turns_mean"] == 2
    assert step["train/grad_norm"] > 0 and step["policy/logprob_gap_max"] < 1e-3
    env.succeeds()
    assert len(pids := noted_pids(tmp_path)) == 256 and not alive(pids)
