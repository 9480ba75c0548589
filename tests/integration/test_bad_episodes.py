"""Invariant 10: a bad episode costs that episode. Also steps of a real size, with few descriptors or a slow judge."""

import asyncio
import time

import pytest

from grpo_trainer.algorithms.algorithm import Algorithm
from grpo_trainer.config.training import AlgorithmOptions
from grpo_trainer.errors import GraderBroken
from grpo_trainer.trainer.metrics import rollout_metrics
from grpo_trainer.wire.atropos import to_group, to_posted
from grpo_trainer.wire.posted_checks import malformed
from grpo_trainer.wire.weights import WeightVersion
from tests.support.environments import FAULTS
from tests.support.in_process import InProcess, running_task
from tests.support.judge import Judge
from tests.support.roles import BIN, read_metrics, words
from tests.support.training import ENVIRONMENTS, SMALL_STEPS

pytestmark = pytest.mark.anyio


@pytest.fixture
def server(model_folder):
    return InProcess(model_folder("llama"))


def as_trained(group):
    """The group as the trainer gets it, and each episode's advantage, or None if it has no token."""
    posted = to_posted(group)
    assert malformed(posted) is None
    by_episode = Algorithm(AlgorithmOptions(), 512).advantages(received := to_group(posted), [received])
    return received, [float(each[0]) if len(each) else None for each in by_episode.values()]


async def test_each_fault_of_a_tool_fails_its_episode_alone(server, caplog):
    """The others earn -3, so an episode that breaks off early would beat them."""
    flags = {"env": f"{ENVIRONMENTS}:Faulty", "max_new_tokens": 60, "tool_timeout": 2}
    async with running_task(server, **flags) as (task, runner):
        for problem in task.train:
            group, _ = as_trained(await runner.scored_group(problem, 4, 1))
            assert [each.failure is not None for each in group.episodes] == [False, True, False, False], problem
            assert group.rewards == [-3] * 4
        logged = len(caplog.records)
        await runner.scored_group(task.train[0], 4, 1)
    assert rollout_metrics([group], WeightVersion("a", 0))["episode/failed_share"] == 0.25
    assert len(FAULTS) / 2 < logged == len(caplog.records)


ENVIRONMENT = """
import asyncio, itertools, sys
from grpo_trainer.envs import MultiTurnEnvironment, Problem, Step

class Game(MultiTurnEnvironment):
    numbers = itertools.count()
    def train_problems(self): return [Problem("Go.")]
    async def reset(self, problem):
        self.number = next(self.numbers)
        return [1 / self.number] and problem.messages
    async def step(self, completion):
        if self.number == 1: sys.exit()
        if self.number == 2: raise asyncio.CancelledError
        if self.number == 3: await asyncio.sleep(600)
        return Step(None, self.number)
"""


async def test_async_faults_get_the_worst_reward_and_one_before_any_token_stays_out_of_the_baseline(server, tmp_path):
    (tmp_path / "game.py").write_text(ENVIRONMENT)
    async with running_task(server, env=f"{tmp_path}/game.py:Game", tool_timeout=0.5) as (task, runner):
        group, advantages = as_trained(await runner.scored_group(task.train[0], 6, 1))
    assert [each.reward if each.scored else None for each in group.episodes] == [None, 0, 0, 0, 4, 5]
    assert advantages[0] is None and sum(advantages[1:]) == pytest.approx(0, abs=1e-9)


UNRULY = """
import asyncio, itertools, sys, threading
from grpo_trainer.envs import MultiTurnEnvironment, Problem, Step

async def fail(error): raise error

class Game(MultiTurnEnvironment):
    numbers = itertools.count()
    def train_problems(self): return [Problem("Go.")]
    async def reset(self, problem):
        self.number, self.task = next(self.numbers), asyncio.current_task()
        return problem.messages
    async def step(self, completion):
        assert asyncio.current_task() is self.task
        if self.number == 0:
            async with asyncio.TaskGroup() as tasks: tasks.create_task(fail(ValueError()))
        if self.number == 1: await asyncio.gather(fail(SystemExit(3)))
        if self.number == 2: await asyncio.wait_for(fail(KeyboardInterrupt()), 9)
        if self.number == 3:
            try: await asyncio.sleep(600)
            except asyncio.CancelledError: await asyncio.sleep(0.1)
        return Step(None, 1)

class Stuck(Game):
    together = threading.Barrier(3)
    def reset(self, problem):
        threading.Event().wait() if next(self.numbers) == 0 else self.together.wait()
        return problem.messages
    def step(self, completion): return Step(None, 1)

class Fined(Game):
    stop = tuple("abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ")
    def step(self, completion):
        self.turn = getattr(self, "turn", 0) + 1
        return Step("Go on.", -10 * (self.number == 0)) if self.turn == 1 else Step(None, 0 / (self.number > 1))

class Sorted(Game):
    bad = 20
    def eval_problems(self): return [Problem("Go.", str(at)) for at in range(50)]
    def reset(self, problem): return [1 / (int(problem.answer or 99) >= self.bad)] and problem.messages
    def step(self, completion): return Step(None, 1)

class Hopeless(Sorted):
    bad = 45
"""


@pytest.fixture
def unruly(server, tmp_path):
    (tmp_path / "unruly.py").write_text(UNRULY)
    return lambda name, **flags: running_task(server, env=f"{tmp_path}/unruly.py:{name}", **flags)


@pytest.mark.parametrize(
    ("name", "rewards"),
    [("Game", [0, 0, 0, 0, 1]), ("Stuck", [None, 1, 1, 1]), ("Fined", [-10, -10, 0])],
    ids=["faults in a step's own tasks", "resets after one has hung", "a failure keeps its penalty"],
)
async def test_an_unruly_episode_costs_itself_and_gains_nothing(unruly, name, rewards):
    async with unruly(name, tool_timeout=1, max_new_tokens=60) as (task, runner):
        group = await runner.scored_group(task.train[0], len(rewards), 1)
    assert [each.reward if each.scored else None for each in group.episodes] == rewards


async def test_an_evaluation_ends_a_run_only_if_most_of_it_fails(unruly):
    async with unruly("Sorted") as (_, runner):
        assert (await runner.evaluate()).failed == 20
    async with unruly("Hopeless") as (_, runner):
        with pytest.raises(GraderBroken, match="45 of"):
            await runner.evaluate()


REWARDS = """
def mixed(completions, task, **_):
    return [None] * len(completions) if task[0] == "poem" else [None, -1.0, -3.0, None][: len(completions)][::-1]

def bonus(completions, **_):
    return [100.0] + [0.0] * (len(completions) - 1)

def first_fails(completions, **_):
    return [float("nan" if at == 0 and len(completions) == 4 else at) for at in range(len(completions))]

def sums(completions, task, **_):
    return [1.0 if each == "sum" else None for each in task]
"""


@pytest.fixture
def task_flags(tmp_path):
    (tmp_path / "rewards.py").write_text(REWARDS)
    (data := tmp_path / "data.jsonl").write_text(
        '{"prompt": "3 + 4?", "task": "sum", "answer": "7"}\n{"prompt": "A haiku.", "task": "poem", "answer": null}'
    )
    both = {"data": str(data), "eval_data": str(data)}
    return lambda *names: both | {"reward": tuple(f"{tmp_path}/rewards.py:{name}" for name in names)}


async def test_none_has_no_advantage_and_no_part_in_the_baseline_or_a_mean(server, task_flags):
    async with running_task(server, **task_flags("mixed")) as (task, runner):
        (some, advantages), (none, zeros) = [as_trained(await runner.scored_group(each, 4, 1)) for each in task.train]
    assert advantages == pytest.approx([0, -1, 1, 0], abs=1e-5) and zeros == [0] * 4 and none.tied
    metrics = rollout_metrics([some, none], WeightVersion("a", 0))
    assert (metrics["reward/mean"], metrics["reward/part/mixed"], metrics["episode/failed_share"]) == (-2, -2, 0)


async def test_none_is_left_out_of_accuracy(server, task_flags):
    async with running_task(server, **task_flags("sums")) as (_, runner):
        found = await runner.evaluate()
    assert (found.correct_counts, found.part_means) == ([1], {"sums": 1})


@pytest.mark.parametrize(
    ("weights", "rewards"), [((1, 1), [0, 1, 2, 3]), ((1, -1), [-100, 1, 2, 3]), ((0, 1), [100, 0, 0, 0])]
)
async def test_a_graders_failure_forfeits_anothers_bonus_but_no_penalty(server, task_flags, weights, rewards):
    """A grader without a weight only watches, so its failure changes nothing."""
    async with running_task(server, **task_flags("first_fails", "bonus"), reward_weights=weights) as (task, runner):
        assert (await runner.scored_group(task.train[0], 4, 1)).rewards == rewards


async def test_the_service_does_no_work_for_a_caller_that_has_gone(start, tmp_path):
    code = "import time\ndef judge(completion):\n    open('calls', 'a').write('.')\n    time.sleep(0.1)\n    return 1"
    (tmp_path / "judge.py").write_text(code)
    service = start("grpo-reward", reward="judge.py:judge", grader_workers=1).ready()
    _, connection = await asyncio.open_connection("127.0.0.1", service.port)
    body = b'{"items": [' + b",".join([b'{"completion": "a"}'] * 100) + b"]}"
    connection.write(b"POST /score HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))
    await asyncio.to_thread(service.until, (tmp_path / "calls").exists)
    connection.close()
    await connection.wait_closed()
    assert service.post("/score", {"items": [{"completion": "b"}]}) == {
        "rewards": [1]
    }  # It would queue behind the rest.
    assert len((tmp_path / "calls").read_text()) < 50


@pytest.mark.slow
async def test_thirty_steps_with_flaky_tools_and_a_flaky_service_need_no_restart(start, model_folder, tmp_path):
    outage = []

    def fault(number, items):
        if number == 25:
            outage.append(time.monotonic() + 10)
        if outage and time.monotonic() < outage[0]:
            return "hang up" if number % 2 else 502
        return {3: 429, 6: 502, 9: [float("nan")] + [0.5] * (len(items) - 1)}.get(number % 10)

    flags = {"model": model_folder("llama"), "engine": "transformers", "training_steps": 30, "tool_timeout": 2}
    async with (judge := Judge(fault)).serving() as url:
        flags |= {"reward": url, "max_new_tokens": 30} | SMALL_STEPS | {"batch_size": 4}
        run = start("grpo-run", "--env", f"{ENVIRONMENTS}:Flaky", **flags)
        await asyncio.to_thread(run.succeeds, 900)
    steps, _ = read_metrics(tmp_path / "run")
    shares, log = [each["episode/failed_share"] for each in steps], (tmp_path / "run/logs/env.log").read_text()
    print(f"{run.output}\nfailed share {sum(shares) / 30:.3f}; {len(judge.times)} requests")
    assert [each["weight_version"] for each in steps] == list(range(1, 31)) and "again" not in run.output
    assert 0.2 < sum(shares) / 30 < 0.5 and judge.times[-1] > outage[0]
    assert "\x1b" not in log + run.output and "\n00:00:00" not in log + run.output


@pytest.mark.slow
@pytest.mark.parametrize("servers", [1, 2])
def test_a_multi_turn_step_of_256_by_16_runs_with_1024_descriptors(servers, start, model_folder, tmp_path):
    flags = {"model": model_folder("llama"), "engine": "transformers", "env": f"{ENVIRONMENTS}:Countdown"}
    flags |= {"batch_size": 256, "gradient_accumulation_steps": 16, "group_size": 16, "training_steps": 1}
    flags |= {"reward": f"{ENVIRONMENTS}:noise", "max_new_tokens": 20, "num_servers": servers, "save_path": "run"}
    run = start("/bin/bash", "-c", 'ulimit -n 1024 && exec "$@"', "-", BIN / "grpo-run", *words(**flags))
    run.succeeds(1800)
    [step], _ = read_metrics(tmp_path / "run")
    assert (step["batch/sequences_by_env"], step["episode/failed_share"], step["weight_version"]) == ({"0": 4096}, 0, 1)
    assert not any("Too many open files" in each.read_text() for each in (tmp_path / "run/logs").glob("*.log"))


@pytest.mark.slow
def test_a_judge_of_four_slow_workers_grades_256_groups_a_step_without_a_timeout(start, model_folder, tmp_path):
    """The step takes 50 times the deadline of a request."""
    (tmp_path / "judge.py").write_text(
        "import time\ndef judge(completion):\n    open('calls', 'a').write('.')\n"
        "    time.sleep(0.3)\n    return len(completion)"
    )
    service = start("grpo-reward", reward="judge.py:judge").ready()
    flags = {"model": model_folder("llama"), "engine": "transformers", "reward": service.url, "grader_timeout": 0.6}
    flags |= {
        "batch_size": 256,
        "gradient_accumulation_steps": 16,
        "group_size": 16,
        "training_steps": 1,
        "eval_limit": 0,
    }
    start("grpo-run", **flags, max_new_tokens=8, save_path="run").succeeds(900)
    [step], _ = read_metrics(tmp_path / "run")
    assert (step["batch/sequences_by_env"], step["episode/failed_share"], step["weight_version"]) == ({"0": 4096}, 0, 1)
    assert len((tmp_path / "calls").read_text()) == 4096 + 2  # A request that timed out would have been sent again.
