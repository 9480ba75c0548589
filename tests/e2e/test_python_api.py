"""grpo_trainer.train, from scripts of their own and from inside the test."""

import json
import re
import signal
import subprocess
import sys
import threading
import time

import datasets
import numpy
import psutil
import pytest

import grpo_trainer
from grpo_trainer import UserError
from grpo_trainer.base.user_code import load_name
from grpo_trainer.config.flags import parse
from grpo_trainer.config.roles import RunConfig
from grpo_trainer.envs import Environment, Problem
from grpo_trainer.envs.task import load_task
from grpo_trainer.scripting.inputs import Inputs
from tests.support.errors import raising
from tests.support.models import load
from tests.support.roles import ROOT, read_metrics, running

ROWS = [{"prompt": "Say 007.", "answer": "007"}]


@pytest.fixture
def script(start, tmp_path, model_folder):
    def script(text):
        (tmp_path / "script.py").write_text(f"import grpo_trainer\nMODEL = {model_folder('llama')!r}\n{text}")
        return start("python", "script.py")

    return script


def test_the_example_in_the_docs_trains_and_leaves_nothing_behind(script, tmp_path):
    [example] = re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.S)
    small = 'training_steps=2, engine="transformers", gradient_accumulation_steps=4, eval_limit=3'
    example = re.sub(r'"HuggingFaceTB/.*"', "MODEL", example).replace("training_steps=20", small)
    state = (
        "(list(map(signal.getsignal, range(1, 32))), logging.getLogger('grpo_trainer').handlers[:], dict(os.environ))"
    )
    role = script(
        f"import logging, os, psutil, signal, sys\nprint('the script runs')\nbefore = {state}\n{example}"
        f"assert before == {state} and not psutil.Process().children() and 'torch' not in sys.modules\n"
        "assert result.verdict['problems'] == 3\n"
        "assert result.verdict['after'] == result.evaluations[-1]['eval/accuracy']\n"
        "print([each['step'] for each in result.steps + result.evaluations])"
    )
    role.succeeds()
    assert role.output.count("the script runs") == 1 and "step 2/2  reward" in role.output
    assert re.search(r"runs/sums/step_2 [\d.]+\n\[1, 2, 0, 2\]\n$", role.output)
    assert "reward/part/correct" in read_metrics(tmp_path / "runs/sums")[0][0]
    load(tmp_path / "runs/sums/step_2")
    # The run directory alone is enough to go on.
    task = load_task(parse(RunConfig, "grpo-run", ["--resume", "--save-path", str(tmp_path / "runs/sums")]))
    [grader] = task.graders
    assert (len(task.train), load_name(grader, "", ())("It is 12.", "12")) == (360, 1.0)


def test_a_closure_runs_in_the_worker_and_its_error_is_raised_here(model_folder, tmp_path, capsys):
    table, before = {}, set(psutil.Process().children(recursive=True))
    with raising("role_failed", naming="grpo-env exited with code 2"):
        grpo_trainer.train(
            model_folder("llama"),
            datasets.Dataset.from_list(ROWS),
            ["length", lambda answer: table[answer]],
            engine="transformers",
            reward_weights=[-1, 1],
            single_copy=False,
            seed=None,
            save_path=tmp_path,
        )
    assert "reward_2 failed its self-test, on answers such as '007': KeyError: '007'" in capsys.readouterr().out
    assert set(psutil.Process().children(recursive=True)) <= before


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_the_run_ends_with_its_caller(script, number):
    role = script("grpo_trainer.train(MODEL, engine='transformers', training_steps=100_000)")
    role.until_it_says("graded by")
    processes = psutil.Process(role.process.pid).children(recursive=True)
    role.process.send_signal(number)
    assert role.wait() == -number and len(processes) > 4
    deadline = time.monotonic() + (0 if number == signal.SIGINT else 60)
    while running(processes) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not running(processes)


def test_a_module_that_trains_whenever_it_is_imported_is_told_to_guard_the_call(script, tmp_path, model_folder):
    call = f"grpo_trainer.train({model_folder('llama')!r}, {ROWS}, reward, engine='transformers')"
    (tmp_path / "experiment.py").write_text(f"import grpo_trainer\ndef reward(): return 1\n{call}")
    role = script("import experiment")
    assert role.wait() == 1 and "put that call under if __name__" in role.output.splitlines()[-1]


def test_a_cached_function_of_the_script_is_explained(tmp_path):
    code = (
        "import functools, pathlib\nfrom grpo_trainer.scripting.inputs import Inputs\n"
        "@functools.cache\ndef reward(): return 1\n"
        "inputs = Inputs(); inputs.add_code('reward', reward); inputs.write(pathlib.Path.cwd())"
    )
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    with raising("code_not_portable"):
        load_name(f"{tmp_path}/reward.py:reward", "", ())


def test_splits_and_classes_reach_a_role(tmp_path):
    class Own(Environment):
        graders = ("exact",)

        def train_problems(self):
            return [Problem(**ROWS[0])]

    inputs, held_out = Inputs(), [{"prompt": "Say 8.", "answer": numpy.int64(8)}]
    data, env = inputs.add_rows("data", {"train": iter(ROWS), "test": held_out}), inputs.add_code("env", Own)
    inputs.write(tmp_path)
    task = load_task(RunConfig.from_flags(model_name="m", data=str(tmp_path / data)))
    assert [each.answer for each in task.train + task.held_out] == ["007", "8"]
    assert load_task(RunConfig.from_flags(model_name="m", env=str(tmp_path / env))).train == [Problem(**ROWS[0])]


LOCK = threading.Lock()


@pytest.mark.parametrize(
    ("arguments", "told"),
    [
        ({"trainig_steps": 2}, "no keyword trainig_steps; did you mean training_steps?"),
        ({"peft_config": object()}, 'did you mean weight_bridge_mode="lora_only"'),
        ({"beta": 0.04}, "did you mean kl_coef?"),
        ({"callbacks": []}, "docs/own-loop.md"),
        ({"enforce_eager": True}, "vLLM's flags go in the list vllm_args"),
        ({"lr": "fast"}, "--lr"),
        ({"dry_run": True}, "always trains"),
        ({"data": []}, "data has no rows"),
        ({"data": ["Say 1."]}, "data[0] is 'Say 1.', and no dict"),
        ({"data": [{"prompt": LOCK}]}, "data[0] is no JSON"),
        ({"reward": lambda: LOCK.locked()}, "reward cannot be sent to another process"),
        ({"data": ROWS}, "holds an earlier run"),
    ],
)
def test_a_mistake_is_raised_before_anything_is_written(model_folder, tmp_path, arguments, told):
    (tmp_path / "metrics.jsonl").write_text(json.dumps({"step": 1}))
    with pytest.raises(UserError, match=re.escape(told)):
        grpo_trainer.train(model_folder("llama"), save_path=tmp_path, **arguments)
    assert not (tmp_path / "inputs").exists()


def test_the_import_is_light():
    code = "import sys, grpo_trainer; print(*(each for each in sys.modules if each.startswith('grpo_trainer')))"
    imported = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert sorted(imported) == ["grpo_trainer", "grpo_trainer.errors"]
