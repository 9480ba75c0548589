"""Whole runs that run out of memory."""

import pytest

from tests.support.models import load
from tests.support.roles import fault_switch, read_metrics
from tests.support.training import ENVIRONMENTS, SAMPLING, SMALL_STEPS


@pytest.fixture
def run_short_of_memory(start, model_folder, tmp_path):
    """grpo-run, in which a rank's passes of over so many tokens fail from step 3 on."""

    def run(most_tokens, rank=0, **flags):
        variables = fault_switch(tmp_path / "no other fault", rank) | {"GRPO_TEST_MEMORY_TOKENS": str(most_tokens)}
        flags |= {"model": model_folder("qwen2"), "engine": "transformers", "training_steps": 4, "max_staleness": 0}
        return start("grpo-run", "--env", f"{ENVIRONMENTS}:Noisy", env=variables, **flags | SAMPLING | SMALL_STEPS)

    return run


@pytest.mark.slow
def test_a_run_that_runs_out_of_memory_in_step_3_finishes(run_short_of_memory, tmp_path):
    (run := run_short_of_memory(45)).succeeds()
    steps, _ = read_metrics(tmp_path / "run")
    assert [each["weight_version"] for each in steps] == [1, 2, 3, 4]
    assert "out of memory; computing the step again" in run.output and "Restarting" not in run.output
    assert "memory plan: micro-batches of up to 4096 tokens" in run.output


@pytest.mark.parametrize(
    ("flags", "saved"),
    [
        ({}, ["step_2"]),
        pytest.param(
            {"weight_bridge_mode": "lora_only", "trainer_procs": 2, "rank": 1},
            ["adapter_step_2"],
            marks=pytest.mark.slow,
        ),
        pytest.param(
            {"weight_bridge_mode": "lora_only", "trainer_procs": 2}, ["adapter_step_2"], marks=pytest.mark.slow
        ),
        pytest.param({"trainer_procs": 2, "rank": 1}, [], marks=pytest.mark.slow),
    ],
)
def test_a_run_that_cannot_fit_saves_what_it_can_and_is_not_restarted(run_short_of_memory, tmp_path, flags, saved):
    run = run_short_of_memory(1, **flags)
    assert run.wait() == 2 and "Restarting" not in run.output
    assert "ran out of memory" in run.refusal() and "--gradient-checkpointing" in run.refusal()
    assert [each.name for each in (tmp_path / "run").glob("*step_*")] == saved
    assert len(read_metrics(tmp_path / "run")[0]) == 2
    assert all(load(tmp_path / "run" / each) for each in saved)
