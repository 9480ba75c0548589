"""Graders in their worker processes, and behind grpo-reward."""

import asyncio
import signal
from types import SimpleNamespace

import psutil
import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from grpo_trainer.base.processes import signal_running
from grpo_trainer.config.tasks import GraderOptions
from grpo_trainer.errors import GraderBroken, UserError
from grpo_trainer.grading.rubric import open_rubric
from grpo_trainer.grading.trial import try_graders
from grpo_trainer.wire.grading import Failure, ScoreRequest
from grpo_trainer.wire.problems import Problem
from tests.support.errors import raising
from tests.support.models import save_reward_model
from tests.support.roles import ROOT, running

pytestmark = pytest.mark.anyio
REWARDS = (ROOT / "tests/support") / "rewards.py"


def items(*completions, **columns):
    return [{"prompt": "Go.", "completion": each, "answer": "18", **columns} for each in completions]


async def score(rubric, listed, **context):
    scores = await rubric.score(ScoreRequest(listed, **context))
    failures = {at: each for at, each in enumerate(scores.total.grades) if isinstance(each, Failure)}
    totals = ["failed" if at in failures else each for at, each in enumerate(scores.total.grades)]
    parts = {name: [each.get(name) for each in scores.parts] for name in rubric.parts}
    return SimpleNamespace(totals=totals, failures=failures, parts=parts, notes=scores.total)


def rubric_of(*specs, weights=(), **flags):
    named = tuple(each if ":" in each or each in ("gsm8k", "format", "math") else f"{REWARDS}:{each}" for each in specs)
    options = GraderOptions(reward=named, reward_weights=weights, **flags)
    return open_rubric(options.weighted_rewards, options)


def workers():
    mine = running(psutil.Process().children())
    return [each for each in mine if "grpo_trainer.grading.worker" in each.cmdline()]


async def test_a_weighted_sum_keeps_its_parts_and_passes_on_the_rows_columns():
    async with rubric_of("math", "format", "columns", weights=(1, 0.5, -0.1), grader_workers=1) as rubric:
        scores = await score(rubric, items(r"\boxed{\frac{36}{2}}", "#### 7", "18", level=3, unused="x"))
    assert scores.parts == {"math": [1, 0, 0], "format": [1, 1, 0], "columns": [26, 12, 8]}
    assert scores.totals == pytest.approx([1.5 - 2.6, 0.5 - 1.2, -0.8])


async def test_math_does_not_apply_to_a_proof():
    async with rubric_of("math", grader_workers=1) as rubric:
        assert (await score(rubric, items(r"\boxed{2}", answer="It is twice 1."))).totals == [None]


async def test_an_async_function_grades_a_group_at_once():
    async with rubric_of("together", grader_workers=1) as rubric:
        scores = await score(rubric, items("a", "bb", "", "dddd"))
    assert (scores.totals, list(scores.failures)) == ([1, 0.5, "failed", 0.25], [2])


async def test_a_grader_may_finish_its_writes_at_the_end_but_not_hang(tmp_path):
    grader = f"LOG = open('{tmp_path}/log', 'w')\ndef reward(completion): return LOG.write(completion)\n"
    (tmp_path / "logs.py").write_text(grader)
    async with rubric_of(f"{tmp_path}/logs.py:reward", grader_workers=1) as rubric:
        await score(rubric, items("kept"))
    assert (tmp_path / "log").read_text() == "kept"

    (tmp_path / "hangs.py").write_text(grader + "import atexit, time\natexit.register(time.sleep, 1e6)")
    async with asyncio.timeout(60), rubric_of(f"{tmp_path}/hangs.py:reward"):
        assert workers()
    assert not workers()


async def test_functions_written_for_trl_work(tmp_path):
    (tmp_path / "mine.py").write_text("from trl.rewards import think_format_reward\n")
    chat = [{"role": "user", "content": "Go."}]
    async with rubric_of(f"{tmp_path}/mine.py:think_format_reward", grader_workers=1) as rubric:
        assert (await score(rubric, items("<think>Hm.</think> 3", "3", prompt=chat))).totals == [1, 0]
    async with rubric_of("some", "too_few", grader_workers=1) as rubric:
        scores = await score(rubric, items("abc", level=1) + items("abcd", level=0))
    assert scores.parts["some"] == [3, None] and "wrong number of rewards: 1 for 2" in scores.failures[0].cause


async def test_more_hanging_graders_than_workers_delay_nothing_for_long_and_leak_nothing():
    seen = set()

    async def watch():
        while True:
            seen.update(each for worker in workers() for each in (worker, *worker.children()))
            await asyncio.sleep(0.1)

    async with rubric_of("moody", grader_workers=2, grader_timeout=1.5) as rubric:
        watching = asyncio.create_task(watch())
        hanging = asyncio.create_task(score(rubric, items("hang", "spin", "hang", "spin", "hang")))
        await asyncio.sleep(0.1)
        async with asyncio.timeout(60):  # Only a pool that never frees a worker reaches this.
            later = await score(rubric, items("1", "2"))
        assert (later.totals, later.failures) == ([1, 2], {})
        assert [each.cause for each in (await hanging).failures.values()] == [
            "it took over --grader-timeout, 1.5 s"
        ] * 5
        watching.cancel()
        assert len(running(seen)) <= 4  # Two workers, each with its undertaker.
    await asyncio.sleep(0.1)
    assert len(seen) >= 9 and not running(seen)


@pytest.mark.parametrize("function", ["moody", "moody_async", "moody_batch"])
async def test_invariant_10_a_fault_fails_its_item_alone_and_each_kind_is_logged_once(function, caplog):
    faults = {
        "crash": "code 3",
        "nan": ": nan",
        "text": ": '1'",
        "other": "KeyError",
        "exit": "SystemExit",
        "1e10": "1e+09",
    }
    async with rubric_of(function, grader_workers=1) as rubric:
        scores = await score(rubric, items("-2", *faults, "other", "-1"))
    assert scores.totals == [-2, *["failed"] * 7, -1]
    assert all(cause in scores.failures[at].cause for at, cause in enumerate(faults.values(), 1))
    assert len(caplog.records) == 4  # What is no number is one kind.


async def test_a_child_that_is_killed_as_it_ends_keeps_its_exit_code():
    for _ in range(100):
        child = await asyncio.create_subprocess_exec("sh", "-c", "exit 3", stdout=asyncio.subprocess.PIPE)
        await child.stdout.read()
        signal_running(child, signal.SIGKILL)
        assert await child.wait() == 3


async def test_an_async_call_that_hangs_takes_no_other_with_it():
    async with rubric_of("moody_async", grader_workers=1, grader_timeout=0.5) as rubric:
        assert (await score(rubric, items("1", "wait", "2"))).totals == [1, "failed", 2]


async def test_a_sum_that_is_too_large_to_train_on_fails_its_item():
    async with rubric_of("moody", weights=(100,), grader_workers=1) as rubric:
        assert (await score(rubric, items("1e8", "1"))).totals == ["failed", 100]


async def test_an_answer_or_a_column_that_is_missing_fails_the_self_test():
    async with rubric_of("columns", grader_workers=1) as rubric:
        with pytest.raises(GraderBroken, match="'NoneType' has no len"):
            await try_graders(rubric, [Problem("Go.", "", {"level": 1})])
        with pytest.raises(GraderBroken, match="'level'; it can have prompt, answer, completion"):
            await try_graders(rubric, [Problem("Go.", "18")])


async def test_what_a_crashed_grader_started_ends_with_it(tmp_path):
    async with rubric_of("orphaning") as rubric:
        assert (await score(rubric, items(str(tmp_path / "pid")))).failures
        await asyncio.sleep(0.1)
        assert int((tmp_path / "pid").read_text()) not in {each.pid for each in running(psutil.process_iter())}


async def test_a_caller_that_goes_leaves_no_reply_for_the_next():
    async with rubric_of("moody", grader_workers=1) as rubric:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(score(rubric, items("slow")), 0.1)
        assert (await score(rubric, items("5"))).totals == [5]


@pytest.mark.parametrize(
    ("spec", "named"),
    [("absent", "defines no 'absent'"), ("no/file.py:f", "There is no file"), ("gsm8K:", "give gsm8k, last_number")],
)
async def test_a_wrong_name_is_explained(spec, named):
    with pytest.raises(UserError, match=named):
        async with rubric_of(spec):
            pass
    assert not workers()


async def test_a_reward_model_gives_in_batches_what_it_gives_alone(tmp_path):
    from grpo_trainer.grading.reward_model import RewardModel

    folder, texts = save_reward_model(tmp_path), ["a" * (7 * count % 40) for count in range(20)]
    model, tokenizer = AutoModelForSequenceClassification.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    with torch.no_grad():
        alone = [model(**tokenizer(f"<s>Go.</s><s>{each}</s>", return_tensors="pt")).logits.item() for each in texts]
    *grades, too_long = RewardModel(folder).grade(ScoreRequest(items(*texts, "a" * 600)), None).grades
    assert grades == pytest.approx(alone, abs=1e-5) and len(set(alone)) == 20
    assert "over the reward model's 512" in too_long.cause


async def test_a_language_model_is_not_taken_for_a_reward_model(model_folder):
    from grpo_trainer.grading.reward_model import RewardModel

    with raising("not_a_reward_model"):
        RewardModel(model_folder("qwen2"))


async def test_the_service_scores_reports_errors_and_may_restart(start):
    def serve(**flags):
        return start(
            "grpo-reward", "--reward", "gsm8k", f"{REWARDS}:moody", "--reward-weights", "1", "0.5", **flags
        ).ready()

    service = serve()
    assert service.post("/score", {"items": items("4", "-1")}) == {"rewards": [2.0, -0.5]}
    assert service.request("POST", "/score", {"items": [{"prompt": "Go."}]}).status_code == 422
    processes = psutil.Process(service.process.pid).children()
    service.process.kill()
    service.wait()
    async with rubric_of(service.url) as rubric:
        asked = asyncio.create_task(score(rubric, items("4", "other")))
        await asyncio.sleep(0.3)
        serve(port=service.port)
        scores = await asked
    assert (scores.totals, "in moody" in scores.failures[1].traceback) == ([2, "failed"], True)
    assert processes and not running(processes)


FORKING = """
import os, subprocess, sys, time
if os.path.exists(__file__ + ".broken"): raise ImportError("the disk is away")

def reward(completion):
    if completion == "prints":
        return subprocess.call(["printf", "\\033[2J\\ngrpo-train: warning: FORGED\\n"])
    if completion == "hangs":
        if os.fork() == 0:
            os.setsid()
            while os.path.exists(__file__): time.sleep(0.05)
            os._exit(0)
        time.sleep(600)
    if (child := os.fork()) == 0:
        return eval(completion)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
"""


async def test_a_graders_children_neither_answer_for_it_nor_hold_it_up_nor_forge_a_line(tmp_path, capfd):
    (file := tmp_path / "forking.py").write_text(FORKING)
    try:
        async with asyncio.timeout(60), rubric_of(f"{file}:reward", grader_workers=1, grader_timeout=2) as rubric:
            scores = await score(rubric, items("sys.exit(3)", "1/0", "7", "hangs", "sys.exit()", "prints"))
    finally:
        file.unlink()
    assert scores.totals == [3, 1, 0, "failed", 0, 0]
    assert "  | \\x1b[2J\n  | grpo-train: warning: FORGED\n" in capfd.readouterr().err


async def test_a_replacement_worker_that_cannot_load_costs_only_its_item(tmp_path):
    (file := tmp_path / "forking.py").write_text(FORKING)
    async with rubric_of(f"{file}:reward", grader_workers=1) as rubric:
        (marker := tmp_path / "forking.py.broken").touch()
        scores = await score(rubric, items("os.kill(os.getppid(), 9)", "7"))
        marker.unlink()
        assert "the disk is away" in scores.failures[1].cause
        assert (await score(rubric, items("sys.exit(3)"))).totals == [3]
