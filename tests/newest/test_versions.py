"""What every environment of scripts/test_newest.sh must show: it has its versions, and a whole run trains on them."""

import os
import re
from pathlib import Path

import pytest
import torch
import transformers

from tests.support.models import load
from tests.support.roles import read_metrics
from tests.support.training import ENVIRONMENTS, SAMPLING, SMALL_STEPS
from vllm_patching.versions import installed_version

PART = os.environ["GRPO_TEST_NEWEST"]
ENGINE = "vllm" if PART == "vllm" else "transformers"
OBJECTIVE_THAT_NOTES_EACH_PASS = """
def loss(logprobs, advantages):
    with open({path!r}, "a") as file:
        print(len(logprobs), file=file)
    return -logprobs * advantages
"""


def test_the_imported_libraries_are_the_pinned_ones():
    """An environment has two layers, and the wrong one could win."""
    files = (Path(__file__).parents[1] / "requirements/newest").glob(f"{PART}*.txt")
    pins = dict(pin for file in files for pin in re.findall(r"(?m)^([\w-]+)==(\S+)", file.read_text()))
    assert (torch.__version__.partition("+")[0], transformers.__version__) == (pins["torch"], pins["transformers"])
    if ENGINE == "vllm":
        import vllm

        assert (vllm.__version__, installed_version()) == (pins["vllm"], f"{pins['vllm']}+cpu")


@pytest.mark.parametrize("bridge", ["shared_vllm", "lora_only"], ids=lambda bridge: bridge.partition("_")[0])
def test_a_whole_run_trains_with_packing_on(start, model_folder, tmp_path, bridge):
    (tmp_path / "objective.py").write_text(OBJECTIVE_THAT_NOTES_EACH_PASS.format(path=str(tmp_path / "passes")))
    launcher = start(
        "grpo-run",
        *("--env", f"{ENVIRONMENTS}:Noisy"),
        model=model_folder("qwen2"),
        engine=ENGINE,
        objective=f"{tmp_path}/objective.py:loss",
        weight_bridge_mode=bridge,
        training_steps=3,
        max_staleness=0,
        **SMALL_STEPS | SAMPLING,
    )
    launcher.succeeds()

    assert "does not suit" not in launcher.output
    samples_of_passes = [int(each) for each in (tmp_path / "passes").read_text().split()]
    assert max(samples_of_passes) > 1, "No pass held more than one completion."

    steps, _ = read_metrics(tmp_path / "run")
    assert [step["weight_version"] for step in steps] == [1, 2, 3]
    assert all(step["train/grad_norm"] > 0 and step["policy/logprob_gap_mean"] < 1e-3 for step in steps)
    [checkpoint] = (tmp_path / "run").glob("*step_3")
    prompt = torch.arange(20)[None]
    assert (load(checkpoint)(prompt).logits - load(model_folder("qwen2"))(prompt).logits).abs().max() > 1e-2
