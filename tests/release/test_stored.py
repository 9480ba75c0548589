"""What the first release stored opens whole. The files are read here with plain libraries, and none of our code."""

import json
import sys
from collections import Counter

import pytest
import torch
import yaml
from safetensors.torch import load_file

from tests.support.groups import assert_conserved
from tests.support.roles import read_metrics

LR = 1e-3


def tensors_in(folder):
    return {name: each.float() for path in folder.glob("*.safetensors") for name, each in load_file(path).items()}


def assert_resumes(start, run, checkpoint):
    """Step 3 goes on from the stored weights, optimizer state, records and place in the data."""
    records = {name: (run / name).read_bytes() for name in ("metrics.jsonl", "samples.jsonl")}
    start("grpo-run", "--resume", save_path=run.name, training_steps=3).succeeds()
    assert all((run / name).read_bytes().startswith(stored) for name, stored in records.items())
    steps, _ = read_metrics(run)
    assert [(each["step"], each["weight_version"]) for each in steps] == [(1, 1), (2, 2), (3, 3)]
    assert set(steps[0]) <= set(steps[2]) and steps[2]["policy/logprob_gap_mean"] < 0.02

    folders = [run / f"{checkpoint}_{step}" for step in (2, 3)]
    before, after = map(tensors_in, folders)
    moved = max(float((after[name] - each).abs().max()) for name, each in before.items())
    assert 0 < moved < 1.5 * LR  # From the base's weights, one step could not come this near.
    before, after = (tensors_in(each / "training_state") for each in folders)
    squares = [name for name in before if name.endswith("/exp_avg_sq")]
    assert squares and all(torch.all(after[name] >= 0.998 * before[name]) for name in squares)
    lines = (run / "samples.jsonl").read_text().splitlines()
    assert set(Counter(json.loads(each)["messages"][0][0]["content"] for each in lines).values()) == {1}


@pytest.mark.parametrize("name", ["full", "lora", "lora_bfloat16"])
def test_a_run_resumes(start, samples, name):
    assert_resumes(start, samples / name, "step" if name == "full" else "adapter_step")


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="a pickle of code is for the Python that made it")
def test_a_scripts_run_resumes_without_the_script(start, samples):
    (samples / "script.py").unlink()
    assert_resumes(start, samples / "scripted", "step")


@pytest.mark.slow
def test_the_script_and_the_config_file_still_train(start, samples):
    script = start("python", "script.py", "again")
    script.succeeds()
    assert "trained [1, 2] again/step_2 again 2" in script.output
    start("grpo-run", config="run.yaml", save_path="configured").succeeds()
    assert read_metrics(samples / "configured")[0][-1]["weight_version"] == 2


def test_every_config_gives_the_values_that_it_gave(samples, settings_of):
    stored = {"config.yaml": "grpo-run", "train_config.yaml": "grpo-train"}
    paths = [*samples.glob("*/*config.yaml"), *samples.glob("full/logs/*.yaml")]
    assert len(paths) == 12
    for path in paths:
        expected = yaml.safe_load(path.read_text())
        found = settings_of(stored.get(path.name, f"grpo-{path.stem}"), ["--config", str(path)])
        assert found | expected == found | {"format_version": 1}, path
    found = settings_of("grpo-run", ["--config", str(samples / "run.yaml")])
    assert (found["lr"], found["group_size"], found["reward"], found["seed"]) == (LR, 4, ["reward.py:reward"], 7)


def test_an_adapter_merges_and_scores_and_the_runs_are_drawn(start, samples):
    drawing = start("grpo-report", "full", "lora", "scripted", output="all.html")
    start("grpo-merge", adapter="lora/adapter_step_2", model="model", output="merged").succeeds()
    base, adapter, merged = (tensors_in(samples / each) for each in ("model", "lora/adapter_step_2", "merged"))
    layer = "model.layers.1.mlp.up_proj"
    a, b = (adapter[f"base_model.model.{layer}.lora_{each}.weight"] for each in "AB")
    assert b.any() and torch.allclose(merged[f"{layer}.weight"], base[f"{layer}.weight"] + 32 / 2 * b @ a, atol=1e-6)
    drawing.succeeds()
    assert "<svg" in (samples / "all.html").read_text()


@pytest.mark.slow
def test_a_checkpoint_gets_the_scores_that_it_got(start, samples):
    task = {"data": "questions.csv", "reward": "reward.py:reward", "max_new_tokens": 8, "engine": "transformers"}
    (scoring := start("grpo-eval", model="full/step_2", json=True, **task)).succeeds()
    found = json.loads(scoring.output.splitlines()[-1])
    assert found | json.loads((samples / "eval.json").read_text()) == found | {"format_version": 1}


def test_a_queue_gives_its_unacknowledged_and_waiting_groups(start, samples):
    api = start("grpo-api", state_dir="queue").ready()
    groups = [each for step in (2, 3, 4) for each in api.get("/batch", {"step": step})["batch"]]
    assert [(each["tokens"], each["masks"], each["scores"], each["inference_logprobs"]) for each in groups] == [
        ([[1, mark]] * 2, [[-100, mark]] * 2, [0, 1], [[1.0, -mark / 100]] * 2) for mark in range(12, 18)
    ]
    assert (api.get("/status")["accepted"], api.get("/status")["trained"]) == (8, 2)
    assert_conserved(api)


def test_a_data_cursor_keeps_its_place(start, samples):
    data = start("grpo-data", data="questions.csv", state_dir="cursor").ready()
    drawn = json.loads((samples / "drawn.json").read_text())
    assert [data.post("/draw", {"request_id": str(each)}) for each in range(3)] == drawn
    assert data.post("/draw", {"request_id": "new"})["index"] == 3
