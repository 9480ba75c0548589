"""Whole runs that diverge, meet a damaged checkpoint, or are resumed from another folder."""

import math
import shutil
import tarfile

import pytest

from tests.e2e.test_faults import in_namespaces
from tests.release.conftest import RELEASE
from tests.support.chaos import assert_whole
from tests.support.checkpoints import as_first_release, flip_bit, set_number
from tests.support.roles import Role, read_metrics, words
from tests.support.training import BRIDGES, ENVIRONMENTS, SAMPLING, SMALL_STEPS, start_env, start_trainer

pytestmark = pytest.mark.slow
REWARD = "import zlib\n\ndef reward(completion):\n    return {} + zlib.crc32(completion.encode()) / 2**32\n"
UNDERFLOWING = 1e-50
"""As --adam-epsilon it is 0 in float32, so a weight that has had no gradient gets 0 / 0."""


@pytest.fixture
def usual(model_folder):
    flags = {"model": model_folder("qwen2"), "engine": "transformers", "grader_workers": 1, "eval_limit": 0}
    return flags | SAMPLING | SMALL_STEPS | {"env": f"{ENVIRONMENTS}:Noisy", "checkpoint_interval": 1}


def names(run):
    return sorted(each.name for each in run.glob("*step_*"))


def steps_of(run):
    return [each["step"] for each in read_metrics(run)[0]]


@pytest.mark.parametrize("flags", [BRIDGES["single-copy"], BRIDGES["broadcast"] | {"trainer_procs": 2}])
def test_an_update_that_is_not_finite_costs_no_checkpoint_and_no_restart(start, usual, tmp_path, flags):
    start("grpo-run", *words(**usual | flags), training_steps=1, keep_checkpoints=1).succeeds()
    diverging = start("grpo-run", "--resume", save_path="run", training_steps=3, adam_epsilon=UNDERFLOWING)
    assert "is not finite" in diverging.refusal() and diverging.wait() == 2 and "Restarting" not in diverging.output
    assert names(tmp_path / "run") == ["step_1"]
    start("grpo-run", "--resume", save_path="run", adam_epsilon=1e-8).succeeds()
    assert names(tmp_path / "run") == ["step_3"] and steps_of(tmp_path / "run") == [1, 2, 3]


def test_finite_weights_whose_logits_overflow_displace_no_checkpoint(start, usual, tmp_path):
    start("grpo-run", *words(**usual), dtype="float16", training_steps=1, keep_checkpoints=1).succeeds()
    diverging = start("grpo-run", "--resume", save_path="run", training_steps=30, lr=1, checkpoint_interval=99)
    assert "logits are not finite" in diverging.refusal() and "Restarting" not in diverging.output
    assert names(tmp_path / "run") == ["step_1"]


def test_a_full_disk_costs_no_checkpoint_where_only_one_is_kept(usual, tmp_path):
    script = """
        mkdir run && mount -t tmpfs -o size=99m,mode=700 none run
        grpo-run "$@" --training-steps 1 || exit 8
        mount -o remount,size=$(($(du -sk run | cut -f1) + 3000))k run
        grpo-run --resume --save-path run --training-steps 3 && exit 9
        (cd run/step_1 && sha256sum --quiet -c SHA256SUMS) && mount -o remount,size=99m run || exit 10
        grpo-run --resume --save-path run && cp -r run kept
    """
    result = in_namespaces(script, tmp_path, *words(**usual, keep_checkpoints=1))
    assert result.returncode == 0, result.stderr
    assert "Cannot write run/step_2" in result.stderr and "resumed from run/step_1" in result.stderr
    assert_whole(tmp_path / "kept", 3)


@pytest.mark.parametrize(
    ("flags", "prefix"), [(BRIDGES["lora-auto"], "adapter_step"), (BRIDGES["broadcast"] | {"trainer_procs": 2}, "step")]
)
def test_a_run_goes_back_past_a_flipped_bit_and_past_nan_without_checksums(start, usual, tmp_path, flags, prefix):
    run = tmp_path / "run"
    start("grpo-run", *words(**usual | flags), training_steps=3, keep_checkpoints=0).succeeds()
    flip_bit(run / f"{prefix}_3/tokenizer_config.json")
    as_first_release(run / f"{prefix}_2")
    set_number(run / f"{prefix}_2", "/exp_avg", math.nan)
    (resumed := start("grpo-run", resume=f"run/{prefix}_3", save_path="run", training_steps=4)).succeeds()
    assert all(f"{prefix}_{step} is damaged" in resumed.output for step in (2, 3))
    assert f"resumed from run/{prefix}_1" in resumed.output and "Restarting" not in resumed.output
    assert steps_of(run) == [1, 2, 3, 4] and len(list(run.glob("*.damaged"))) == 2
    assert all(f"step {step}/4" in resumed.output for step in (2, 3, 4))


def test_a_trainer_by_hand_goes_back_past_a_flipped_bit(start, embedded_server, api, tmp_path):
    for steps in (2, 3):
        env = start_env(start, embedded_server, api.url)
        trainer = start_trainer(
            start, embedded_server, api.url, training_steps=steps, checkpoint_interval=1, resume=True
        )
        if steps == 3:  # An environment leaves a run that is finished.
            trainer.until_it_says("resumed from run/step_1")
            env.stop()
            start_env(start, embedded_server, api.url)
        trainer.succeeds()
        flip_bit(tmp_path / "run/step_2/grpo_trainer.json")
    assert names(tmp_path / "run") == ["step_1", "step_2", "step_2.damaged", "step_3"]
    assert steps_of(tmp_path / "run") == [1, 2, 3]


def test_a_copied_run_trains_on_its_own_data_and_reward_and_tells_of_a_change(usual, tmp_path):
    for name, offset in (("ours", 0), ("theirs", -100)):
        (tmp_path / name).mkdir()
        (tmp_path / name / "d.csv").write_text("prompt\n" + "".join(f"Say {name} {each}.\n" for each in range(30)))
        (tmp_path / name / "r.py").write_text(REWARD.format(offset))
    flags = usual | {"env": "dataset", "data": "d.csv", "reward": "r.py:reward"}
    Role(tmp_path / "ours", "grpo-run", *words(**flags), training_steps=1).succeeds()
    run = shutil.copytree(tmp_path / "ours/run", tmp_path / "theirs/moved")
    (tmp_path / "ours/r.py").write_text(REWARD.format(10))
    (resumed := Role(tmp_path / "theirs", "grpo-run", "--resume", save_path="moved", training_steps=2)).succeeds()
    assert [math.floor(each["reward/mean"]) for each in read_metrics(run)[0]] == [0, 10]
    assert "theirs" not in (run / "samples.jsonl").read_text()
    assert "--reward has changed" in resumed.output.partition("resumed from")[0]
    assert "--data has changed" not in resumed.output


def test_a_run_of_the_first_release_resumes_from_another_folder(start, tmp_path):
    with tarfile.open(RELEASE / "samples.tar.xz") as archive:
        archive.extractall(tmp_path / "project", filter="tar")
    (tmp_path / "reward.py").write_text(REWARD.format(-100))
    (resumed := start("grpo-run", "--resume", save_path="project/full", training_steps=3)).succeeds()
    assert read_metrics(tmp_path / "project/full")[0][-1]["reward/mean"] > 0 and "no fingerprints" in resumed.output
