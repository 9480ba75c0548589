"""Saving and restoring a learner, and which resumes are refused."""

import json
import random
import resource
from dataclasses import replace
from itertools import islice
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from grpo_trainer.config.files import save_config
from grpo_trainer.config.flags import parse
from grpo_trainer.config.roles import RunConfig
from grpo_trainer.distributed.ranks import Ranks
from grpo_trainer.errors import UserError
from grpo_trainer.model.model import Model
from grpo_trainer.model.spec import ModelSpec
from grpo_trainer.runs.checkpoints import Checkpoint, Progress, read_checkpoint
from grpo_trainer.runs.directory import RunDirectory
from grpo_trainer.trainer.checkpoint import restore, restore_newest_usable, save_checkpoint
from grpo_trainer.trainer.learner import Learner
from grpo_trainer.wire.atropos import PostedGroup
from grpo_trainer.wire.problems import DataPosition
from tests.support.errors import raising
from tests.support.learning import config_of, learn, learner_of, step_groups, weights
from tests.support.models import load, save_random_model


def fixed_batch(step):
    draw = random.Random(step).choices
    answers = [[draw(range(250), k=6) for _ in range(4)] for _ in range(2)]
    return [
        PostedGroup([[1, 2, *each] for each in group], [[-100, -100, *each] for each in group], [0, 1, 1, 3])
        for group in answers
    ]


def tensors_of(folder):
    return {(path.name, key): each for path in folder.rglob("*.safetensors") for key, each in load_file(path).items()}


def save(learner, folder, step=1, **flags):
    progress = Progress.at_start(config_of(**flags))
    progress.step = step
    save_checkpoint(learner, progress, folder)


@pytest.mark.parametrize(
    ("dtype", "flags"),
    [
        (torch.bfloat16, {}),
        (torch.bfloat16, {"update_precision": "stochastic"}),
        (torch.bfloat16, {"optimizer": "adamw_8bit", "offload_optimizer": True}),
        (torch.float16, {"advantage_scale": "none"}),
        (torch.float32, {"optimizer": "adafactor", "train_layer_indices": "1"}),
    ],
)
def test_a_resume_changes_nothing_with_any_optimizer_or_precision(model_folder, tmp_path, monkeypatch, dtype, flags):
    monkeypatch.setattr("grpo_trainer.trainer.checkpoint.FILE_BYTES", 500_000)
    flags |= {"model_name": model_folder("llama"), "lr": 1e-4}
    whole, resumed = (learner_of(load(model_folder("llama")).to(dtype), **flags) for _ in range(2))
    for step in range(1, 7):
        learn(whole, step, fixed_batch(step))
        if step == 3:
            save(whole, tmp_path / "step_3", 3, **flags)
    restore(resumed, read_checkpoint(tmp_path / "step_3", config_of(**flags)))
    for step in range(4, 7):
        learn(resumed, step, fixed_batch(step))
    assert torch.equal(weights(resumed.model.module), weights(whole.model.module))


@pytest.fixture
def saved(model_folder, tmp_path):
    """A learner, and the flags of a run that has its step 1 on disk."""
    learner = learner_of(model := load(model_folder("llama")))
    learn(learner, 1, step_groups(model))
    flags = {"model_name": model_folder("llama"), "save_path": tmp_path, "resume": "newest", "keep_checkpoints": 1}
    save(learner, tmp_path / "step_1", **flags)
    return learner, flags


def starting_point(**flags):
    with RunDirectory(config_of(**flags)).claimed("train") as checkpoint:
        return checkpoint


@pytest.mark.parametrize("room_bytes", [100, 100_000, 2_000_000], ids=["config", "model", "optimizer"])
def test_a_write_that_fails_in_mid_save_leaves_the_last_checkpoint_whole(saved, tmp_path, room_bytes):
    learner, flags = saved
    before, limits = tensors_of(tmp_path / "step_1"), resource.getrlimit(resource.RLIMIT_FSIZE)
    learn(learner, 2, fixed_batch(2))
    resource.setrlimit(resource.RLIMIT_FSIZE, (room_bytes, limits[1]))
    try:
        with raising("write_failed", naming=r"Cannot write .*step_2 .*File too large"):
            save(learner, tmp_path / "step_2", 2, **flags)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [each.name for each in tmp_path.iterdir()] == ["step_1"]
    restore(learner, starting_point(**flags))
    torch.testing.assert_close(tensors_of(tmp_path / "step_1"), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"optimizer": "adafactor"}, "its --optimizer was adamw, not adafactor"),
        ({"weight_bridge_mode": "lora_only"}, "trained without LoRA"),
        ({"resume": None}, "holds an earlier run"),
        ({"resume": "no/such/folder"}, "grpo_trainer.json cannot be read"),
    ],
)
def test_a_resume_that_would_mean_something_else_is_refused(saved, tmp_path, change, named):
    with pytest.raises(UserError, match=named):
        starting_point(**saved[1] | change)
    assert (tmp_path / "step_1").exists()


def test_the_base_is_known_by_its_weights_and_not_by_its_folder(saved, tmp_path):
    name = Path(saved[1]["model_name"]).name
    assert starting_point(**saved[1] | {"model_name": save_random_model(tmp_path / "moved", "llama")})
    with raising("cannot_resume", naming="its run began from other weights"):
        starting_point(**saved[1] | {"model_name": save_random_model(tmp_path / name, "llama", seed=1)})


def test_a_branch_takes_its_origins_first_evaluation_for_its_verdict(saved, tmp_path):
    records = [{"step": step, "flags": {}, "problems": [{"id": "a", "scores": [step]}]} for step in (0, 1)]
    (tmp_path / "evaluations.jsonl").write_text("".join(json.dumps(each) + "\n" for each in records))
    for _ in range(2):  # grpo-run looks, and then its trainer.
        starting_point(**saved[1] | {"resume": str(tmp_path / "step_1"), "save_path": tmp_path / "branch"})
    assert json.loads((tmp_path / "branch/evaluations.jsonl").read_text()) == records[0] | {"format_version": 1}


def test_a_branch_is_a_run_of_its_own_and_finds_its_origin_again(saved, tmp_path):
    parent = starting_point(**saved[1]).progress
    flags = saved[1] | {"resume": str(tmp_path / "step_1"), "save_path": tmp_path / "branch", "seed": 5}
    branch = starting_point(**flags).progress
    assert (branch.seed, branch.run_id != parent.run_id) == (5, True)
    (tmp_path / "branch/metrics.jsonl").write_text('{"step": 2}\n')  # And then it is preempted.
    assert (
        starting_point(**flags).folder == starting_point(**flags | {"resume": "newest"}).folder == tmp_path / "step_1"
    )
    save(saved[0], tmp_path / "branch/step_4", 4, **saved[1])
    assert starting_point(**flags).progress.step == 4
    with raising("cannot_resume", naming="raise --training-steps"):
        starting_point(**flags | {"save_path": tmp_path / "idle", "training_steps": 1})


def test_pruning_a_linked_checkpoint_leaves_what_it_points_to(saved, tmp_path):
    (tmp_path / "step_0").symlink_to(elsewhere := Path(saved[1]["model_name"]))
    RunDirectory(config_of(**saved[1])).prune_checkpoints()
    assert [each.name for each in tmp_path.iterdir()] == ["step_1"] and (elsewhere / "config.json").exists()


def test_flags_that_a_resume_leaves_out_are_those_of_its_run(tmp_path):
    given = [
        "--model",
        "m",
        "--objective",
        "dapo",
        "--keep-checkpoints",
        "0",
        "--max-num-seqs",
        "4",
        "--save-path",
        str(tmp_path),
    ]
    save_config(first := parse(RunConfig, "grpo-run", given), tmp_path / "config.yaml")
    again = parse(RunConfig, "grpo-run", ["--resume", "--save-path", str(tmp_path), "--lr", "0.5"])
    assert again == first.with_flags(resume="newest", lr=0.5)
    branch = parse(RunConfig, "grpo-run", ["--resume", str(tmp_path / "step_3"), "--save-path", str(tmp_path / "b")])
    assert (branch.learning.objective, branch.records.save_path) == ("dapo", tmp_path / "b")


def test_a_checkpoint_of_a_later_format_is_refused(saved, tmp_path):
    (tmp_path / "step_1/grpo_trainer.json").write_text('{"format_version": 3}')
    with raising("cannot_resume", naming="it has format 3"):
        starting_point(**saved[1])


@given(st.lists(st.integers(0, 60)))
def test_a_data_position_goes_on_with_exactly_what_was_not_trained_on(trained):
    position = DataPosition("env", 0)
    for index in trained:
        position.mark_trained(index)
    expected = [index for index in range(70) if index not in trained]
    assert list(islice(position.remaining(), len(expected))) == expected


def test_an_old_adapter_on_a_layer_that_the_engine_ignores_is_refused_and_stays(model_folder, tmp_path):
    flags = {"model_name": model_folder("llama"), "weight_bridge_mode": "lora_only", "save_path": tmp_path}
    config = config_of(**flags)
    spec = ModelSpec(model_folder("llama"), "float32", config.lora)
    old, new = (
        Learner.create(Model.load(each, Ranks()), config) for each in (spec, replace(spec, unadaptable=("k_proj",)))
    )
    save(old, folder := tmp_path / "adapter_step_1", **flags)
    (progress := Progress.at_start(config)).format_version = 1
    with raising("cannot_resume", naming="it adapts k_proj"):
        restore_newest_usable(new, Checkpoint(folder, progress), RunDirectory(config))
    assert folder.is_dir()


@pytest.mark.parametrize("mode", ["shared_vllm", "lora_only"])
def test_saved_weights_are_as_readable_as_the_files_beside_them(model_folder, tmp_path, mode):
    learner_of(load(model_folder("llama")), weight_bridge_mode=mode).save(tmp_path)
    assert any(tmp_path.glob("*.safetensors")) and len({each.stat().st_mode for each in tmp_path.iterdir()}) == 1
