"""Only sound weights become a checkpoint, and a resume goes on from the newest one that is whole."""

import errno
import math
import os
import random
import shutil
import subprocess

import pytest
import torch

from grpo_trainer.errors import UserError
from grpo_trainer.runs.checkpoints import Damaged, read_checkpoint
from grpo_trainer.runs.directory import RunDirectory
from grpo_trainer.trainer.checkpoint import restore_newest_usable
from tests.support.checkpoints import as_first_release, flip_bit, set_number
from tests.support.errors import raising
from tests.support.learning import config_of, learn, learner_of, weights
from tests.support.models import load
from tests.unit.trainer.test_checkpoint import fixed_batch, save, starting_point

KINDS = {"step": {}, "adapter_step": {"weight_bridge_mode": "lora_only"}}
both_kinds = pytest.mark.parametrize("run", KINDS, indirect=True)


class Trained:
    """A run directory with the checkpoints of steps 1 and 2."""

    def __init__(self, folder, kind, model):
        self.folder, self.older, self.newest = folder, folder / f"{kind}_1", folder / f"{kind}_2"
        self.flags = KINDS[kind] | {"model_name": model, "save_path": folder, "resume": "newest", "keep_checkpoints": 1}

    def learner(self):
        return learner_of(load(self.flags["model_name"]), **self.flags)

    def resume(self, **flags):
        return starting_point(**self.flags | flags)

    def restore(self, learner):
        return restore_newest_usable(learner, self.resume(), RunDirectory(config_of(**self.flags)))

    def names(self):
        return sorted(each.name for each in self.folder.glob("*step_*"))


@pytest.fixture(scope="module")
def originals(tmp_path_factory, model_folder):
    runs = {kind: Trained(tmp_path_factory.mktemp(kind), kind, model_folder("llama")) for kind in KINDS}
    for run in runs.values():
        learner, run.weights = run.learner(), []
        for step, folder in enumerate((run.older, run.newest), 1):
            learn(learner, step, fixed_batch(step))
            save(learner, folder, step, **run.flags)
            run.weights.append(weights(learner.model.module))
    return runs


@pytest.fixture
def run(request, originals, tmp_path, model_folder):
    kind = getattr(request, "param", "step")
    run = Trained(shutil.copytree(originals[kind].folder, tmp_path / "run"), kind, model_folder("llama"))
    run.weights = originals[kind].weights
    return run


@both_kinds
def test_after_a_flipped_bit_in_any_file_the_checkpoint_before_is_taken(run, caplog):
    subprocess.run(["sha256sum", "--quiet", "-c", "SHA256SUMS"], cwd=run.newest, check=True)
    assert run.resume().folder == run.newest
    files, rng = sorted(filter(os.path.isfile, run.newest.rglob("*"))), random.Random(0)
    assert {"tokenizer.json", "grpo_trainer.json", "SHA256SUMS"} < {each.name for each in files}
    for path in files:
        at, bit = rng.randrange(path.stat().st_size), rng.randrange(8)
        flip_bit(path, at, bit)
        assert run.resume().folder == run.older, path
        (run.folder / f"{run.newest.name}.damaged").rename(run.newest)
        flip_bit(path, at, bit)
    assert caplog.text.count(f"{run.newest} is damaged") == len(files)


@pytest.mark.parametrize(("name", "count"), [("grpo_trainer.json", 26), ("SHA256SUMS", 90)])
def test_no_bit_of_the_format_number_or_of_a_checksums_line_goes_unnoticed(originals, tmp_path, name, count):
    run = originals["adapter_step"]
    folder, config = shutil.copytree(run.newest, tmp_path / run.newest.name), config_of(**run.flags)
    for at in range(count)[-30:]:
        for bit in range(8):
            flip_bit(folder / name, at, bit)
            with pytest.raises(Damaged):
                read_checkpoint(folder, config)
            flip_bit(folder / name, at, bit)


@pytest.mark.parametrize("name", ["model.safetensors", "training_state/optimizer.json", "SHA256SUMS", "config.json"])
@pytest.mark.parametrize("spoil", [os.unlink, lambda path: os.truncate(path, 0)], ids=["missing", "empty"])
def test_a_lost_file_is_named(run, caplog, name, spoil):
    spoil(run.newest / name)
    assert run.resume().folder == run.older and os.path.basename(name) in caplog.text


def test_damaged_checkpoints_are_all_kept_and_count_towards_no_pruning(run):
    for _ in range(2):
        shutil.copytree(run.older, run.newest, dirs_exist_ok=True)
        flip_bit(run.newest / "model.safetensors")
        run.resume()
    RunDirectory(config_of(**run.flags)).prune_checkpoints()
    assert run.names() == ["step_1", "step_2.2.damaged", "step_2.damaged"]


def test_a_run_with_only_damaged_checkpoints_never_starts_afresh_by_itself(run):
    for folder in (run.older, run.newest):
        flip_bit(folder / "model.safetensors")
    for _ in range(2):
        with raising("cannot_resume", naming=r"step_1\.damaged, step_2\.damaged"):
            run.resume()
    with raising("earlier_run"):
        run.resume(resume=None)


def test_a_named_checkpoint_gives_way_in_its_own_run_and_is_only_refused_to_a_branch(run, tmp_path):
    assert run.resume(resume=str(run.older), save_path=tmp_path / "early").folder == run.older
    shutil.copytree(run.newest, tmp_path / "early/step_2")
    for folder in (run.newest, tmp_path / "early/step_2"):
        flip_bit(folder / "model.safetensors")
    assert run.resume(save_path=tmp_path / "early").folder == run.older  # A branch goes back to its origin.

    with raising("cannot_resume", naming=r"step_2 is damaged .*model\.safetensors"):
        run.resume(resume=str(run.newest), save_path=tmp_path / "branch")
    assert run.names() == ["step_1", "step_2"]
    assert [run.resume(resume=str(run.newest)).folder for _ in range(2)] == [run.older] * 2


def misname(folder):
    [path] = folder.glob("*.safetensors")
    path.write_bytes(path.read_bytes().replace(b"up_proj", b"up_prok", 1))


@both_kinds
@pytest.mark.parametrize(
    "spoil",
    [
        lambda folder: set_number(folder, ".weight", math.nan),
        lambda folder: set_number(folder, "/exp_avg", math.inf),
        lambda folder: set_number(folder, "/exp_avg_sq", -1e-9),
        lambda folder: flip_bit(next(folder.glob("training_state/*.safetensors")), at=8),
        lambda folder: flip_bit(folder / "tokenizer.json", at=0),
        misname,
    ],
    ids=["weight", "moment", "negative", "header", "tokenizer", "name"],
)
def test_an_unusable_checkpoint_without_checksums_gives_way_too(run, spoil):
    for folder in (run.older, run.newest):
        as_first_release(folder)
    spoil(run.newest)
    (run.folder / "metrics.jsonl").write_text('{"step": 1}\n{"step": 2}\n')
    RunDirectory(config_of(**run.flags)).rewind(run.resume().progress.step)
    assert run.restore(learner := run.learner()).folder == run.older
    assert torch.equal(weights(learner.model.module), run.weights[0])
    assert run.names() == [run.older.name, f"{run.newest.name}.damaged"]
    assert (run.folder / "metrics.jsonl").read_text() == '{"step": 1}\n'


@pytest.mark.parametrize(
    ("where", "error", "raised"),
    [
        ("trainer.checkpoint.load_into", torch.OutOfMemoryError(), torch.OutOfMemoryError),
        ("trainer.checkpoint.load_into", OSError(errno.ENOMEM, os.strerror(errno.ENOMEM)), MemoryError),
        ("trainer.checkpoint.dcp.HuggingFaceStorageReader.read_data", MemoryError(), MemoryError),
        ("runs.checkpoints._check_format_1", PermissionError(errno.EACCES, "Permission denied", "x"), UserError),
    ],
)
def test_a_fault_of_the_machine_is_no_damage(run, monkeypatch, where, error, raised):
    def fail(*_):
        raise error

    as_first_release(run.newest)
    monkeypatch.setattr(f"grpo_trainer.{where}", fail)
    with pytest.raises(raised):
        run.restore(run.learner())
    assert run.names() == ["step_1", "step_2"]


def test_a_whole_checkpoint_that_does_not_load_here_is_refused_and_left(run, monkeypatch):
    monkeypatch.delattr("grpo_trainer.trainer.checkpoint.dcp.HuggingFaceStorageReader")  # As in another torch.
    with raising("cannot_resume", naming="HuggingFaceStorageReader"):
        run.restore(run.learner())
    assert run.names() == ["step_1", "step_2"]


def first_state(learner):
    return next(learner.optimizer.state())


@both_kinds
@pytest.mark.parametrize(
    ("spoil", "named"),
    [
        (lambda learner: learner.optimizer.parameter(first_state(learner)[0]).data[0].fill_(math.nan), "weight is not"),
        (lambda learner: first_state(learner)[1]["exp_avg_sq"][0].fill_(math.inf), "exp_avg_sq of"),
        (lambda learner: learner.model.base_tensors["model.norm.weight"].fill_(3e38), "logits"),
    ],
    ids=["weight", "state", "logits"],
)
def test_numbers_that_are_not_finite_are_never_saved(run, spoil, named):
    spoil(learner := run.learner())
    with raising("weights_not_finite", naming=named):
        save(learner, run.folder / "step_3", 3, **run.flags)
    assert run.names() == [run.older.name, run.newest.name]


def test_an_update_that_is_not_finite_ends_the_run_at_once(run):
    learner = run.learner()
    first_state(learner)[1]["exp_avg_sq"][0].fill_(-1)
    with raising("weights_not_finite", naming="embed_tokens"):
        learn(learner, 1, fixed_batch(1))
