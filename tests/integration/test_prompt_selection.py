"""--prompt-selection informative through the real roles."""

import json
from pathlib import Path

import pytest

from grpo_trainer.runs.progress import progress_line
from grpo_trainer.trainer.loop import train_steps
from tests.support.roles import read_metrics
from tests.support.training import ENVIRONMENTS, SAMPLING, start_env, training

GRADER = f"{ENVIRONMENTS}:noise_for_a_fifth"
FLAGS = {"prompt_selection": "informative", "reward": GRADER, "eval_limit": 0, "grader_workers": 1}


def train(server, api, folder, steps, **flags):
    """A step has 25 groups, so two are an epoch of 50 problems."""
    flags |= {"batch_size": 25, "training_steps": steps, "max_staleness": 0, "resume": "newest", "lr": 1e-5}
    with training(server, api.url, folder, **flags) as trainer:
        train_steps(trainer)
    return read_metrics(folder)[0]


def test_a_resumed_run_passes_over_what_tied_before_though_every_role_is_new(embedded_server, start, tmp_path):
    for steps in (3, 4):
        api = start("grpo-api", state_dir=f"queue-{steps}").ready()
        env = start_env(start, embedded_server, api.url, seed=1, **FLAGS)
        records = train(embedded_server, api, tmp_path / "run", steps)
        env.succeeds()

    assert [each["data/passed_over"] for each in records[:2]] == [0, 0]
    assert sum(each["reward/tied_share"] for each in records[:2]) / 2 == pytest.approx(0.8)
    assert records[3]["data/passed_over"] > 40 and records[3]["reward/tied_share"] < 0.4
    assert {(each["data/resampled"], each["reward/biased_share"]) for each in records} == {(0, 1)}
    assert "of selected prompts" in progress_line(records[3], 4)
    graded = Path(tmp_path, "graded.jsonl").read_text().splitlines()  # What is passed over is never sampled.
    assert len(graded) - 4 * 25 * SAMPLING["group_size"] in range(10)  # The grader's self-tests are the rest.
    [position] = json.loads((tmp_path / "run/step_4/grpo_trainer.json").read_text())["data_positions"]
    assert (position["next_index"], position["skipped"]) == (sum(25 + each["data/passed_over"] for each in records), [])


@pytest.mark.slow
def test_replicas_on_one_order_learn_from_each_others_groups(embedded_server, start, api, tmp_path):
    (tmp_path / "says.csv").write_text("question,answer\n" + "".join(f"Say {each}.,x\n" for each in range(50)))
    data = start("grpo-data", data="says.csv", eval_fraction=0, seed=1).ready()
    for _ in range(3):
        start("grpo-env", data=data.url, vllm_port=embedded_server.port, atropos_url=api.url, **SAMPLING | FLAGS)
    records = train(embedded_server, api, tmp_path / "run", 4, min_envs=3)
    assert len(records[3]["batch/sequences_by_env"]) == 3 and records[3]["reward/tied_share"] < 0.4
