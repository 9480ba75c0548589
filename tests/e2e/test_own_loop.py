"""examples/own_loop.py, as a user runs it."""

import psutil
import pytest
import torch
import yaml

from tests.support.learning import weights
from tests.support.models import load
from tests.support.roles import ROOT, read_metrics, running
from tests.support.training import ENVIRONMENTS


def own_loop(start, tmp_path, model, steps, *words, **flags):
    settings = {"env": f"{ENVIRONMENTS}:Letters", "max_new_tokens": 8, "gradient_accumulation_steps": 16, "lr": 2e-3}
    (tmp_path / "more.yaml").write_text(yaml.safe_dump(settings | {"seed": 0, "max_staleness": 0} | flags))
    script = ROOT / "examples/own_loop.py"
    return start("python", script, *words, model=model, steps=steps, save_path="run", config="more.yaml")


@pytest.mark.parametrize(
    ("words", "flags"),
    [
        pytest.param([], {"engine": "vllm"}, marks=pytest.mark.slow),
        (["--trainer-procs", "2"], {"engine": "transformers"}),
    ],
    ids=["single-copy-on-vllm", "two-ranks"],
)
def test_the_example_trains(start, tmp_path, model_folder, words, flags):
    loop = own_loop(start, tmp_path, model_folder("llama"), 3, *words, **flags)
    loop.until_it_says("step 1: reward")
    children = psutil.Process(loop.process.pid).children(recursive=True)
    loop.succeeds()
    steps, evaluations = read_metrics(tmp_path / "run")
    assert [each["weight_version"] for each in steps] == [1, 2, 3] and len(evaluations) == 2
    assert all(each["train/grad_norm"] > 0 and each["policy/logprob_gap_max"] < 1e-3 for each in steps)
    assert {each["sync/bytes"] > 0 for each in steps} == {bool(words)}
    assert (tmp_path / "run/logs/train-rank-1.log").exists() == bool(words)
    assert not torch.equal(weights(load(tmp_path / "run/step_3")), weights(load(model_folder("llama"))))
    psutil.wait_procs(children, timeout=15)
    assert not running(children)


def test_a_role_that_fails_ends_the_script_with_its_error(start, tmp_path, model_folder):
    loop = own_loop(start, tmp_path, model_folder("llama"), 3, engine="transformers", env="nowhere.py:Mine")
    assert loop.wait() != 0 and "There is no file nowhere.py" in loop.output
