"""A resume finds its run's own files from any folder, and says which of them have changed."""

import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from grpo_trainer.base import fingerprints
from grpo_trainer.config.flags import parse
from grpo_trainer.config.roles import RunConfig
from grpo_trainer.data.sources import HELD_OUT_SPLITS
from grpo_trainer.data.tables import SUFFIXES
from grpo_trainer.launcher.role_configs import env_configs, extra_sources
from grpo_trainer.runs.starts import record_start
from grpo_trainer.scripting.call import read_keywords
from tests.support.errors import raising

FILES = ["d.jsonl", "held/test.csv", "r.py", "helper.py", "e.py", "o.py", "a.py", "t.jinja", "more.jsonl", "more.py"]
FILES += ["m/model.safetensors", "judge/model.safetensors"]
FLAGS = "--model m --data d.jsonl --eval-data held --reward r.py:f exact model:judge --env e.py:E --objective o.py:f"
FLAGS += " --advantage a.py:f --chat-template t.jinja --extra-envs more.yaml --state-dir q --save-path runs/one"


def make_project(folder, mark):
    for name in FILES:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"import helper  # {mark} {name}\n" if name == "r.py" else f"{mark} {name}")
    (folder / "more.yaml").write_text(f"data: more.jsonl\nreward: [more.py:f]  # {mark}\n")
    (folder / "q").mkdir()
    return folder


def launch(words, step=0):
    """What grpo-run does before it starts any role. Returns every path that the roles would get."""
    config = parse(RunConfig, "grpo-run", words.split() if isinstance(words, str) else words)
    (run := config.records.save_path).mkdir(parents=True, exist_ok=True)
    (run / "metrics.jsonl").touch()
    checkpoint = SimpleNamespace(folder=run / f"step_{step}", progress=SimpleNamespace(step=step)) if step else None
    envs = env_configs(config, vllm_port=1, atropos_url="http://127.0.0.1:2")
    record_start("grpo-run", config, checkpoint, extra_sources(config, envs))
    flags, extra = config.flag_values(), [each for env in list(envs.values())[1:] for each in env.graders.reward]
    names = ["model_name", "data", "eval_data", "env", "objective", "advantage", "chat_template", "state_dir"]
    values = [*(flags[name] for name in names), *flags["reward"], *flags["extra_envs"], *extra]
    values += [env.dataset.data for env in list(envs.values())[1:]]
    paths = (str(each).removeprefix("model:").partition(":")[0] for each in values)
    return [Path(each).absolute() for each in paths if each not in ("None", "exact", "group", "token_grpo")]


def assert_all_in(paths, project):
    assert len(paths) == 13 and {each.parent for each in paths} == {project}


def warnings(caplog):
    found = [each.getMessage() for each in caplog.records if each.levelname == "WARNING"]
    caplog.clear()
    return found


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(make_project(tmp_path / "project", "ours"))
    launch(FLAGS)
    return tmp_path / "project"


@pytest.fixture
def other(tmp_path, project):
    """It has other files of the same names."""
    return make_project(tmp_path / "other", "theirs")


@pytest.mark.parametrize("how", ["--save-path {run}", "--config {run}/config.yaml"])
def test_a_resume_from_another_folder_takes_the_runs_own_files(project, other, how):
    os.chdir(other)
    for step in (1, 2):
        assert_all_in(launch(f"--resume {how.format(run=project / 'runs/one')}", step), project)
    assert not (other / "runs").exists()


def test_a_run_that_was_moved_alone_keeps_its_files_and_says_which_it_passes_over(project, other, caplog):
    shutil.move(project / "runs", other)
    os.chdir(other)
    assert_all_in(launch("--resume --save-path runs/one", 1), project)
    assert any(f"{project}/d.jsonl, and not {other}/d.jsonl" in each for each in warnings(caplog))


@pytest.mark.parametrize("move", [shutil.move, shutil.copytree])
def test_a_run_goes_with_its_project(project, tmp_path, caplog, move):
    move(project, tmp_path / "new")
    os.chdir(tmp_path)
    assert {each.parent for each in launch("--resume --save-path new/runs/one", 1) if each.name != "q"} == {
        tmp_path / "new"
    }
    assert warnings(caplog) == []


def test_another_folders_file_never_stands_in_for_one_that_is_gone(project, other, caplog):
    shutil.move(project / "runs", other)
    (project / "d.jsonl").unlink()
    os.chdir(other)
    with raising("file_missing", naming=f"{project}/d.jsonl, which is gone, and {other}/d.jsonl is not the same"):
        launch("--resume --save-path runs/one", 1)
    assert other / "d.jsonl" in launch("--resume --save-path runs/one --data d.jsonl", 1)
    assert any(each.startswith("--data has changed") and f"is {other}/d.jsonl now" in each for each in warnings(caplog))


@pytest.mark.parametrize(
    ("name", "label"),
    [
        ("d.jsonl", "--data"),
        ("held/test.csv", "--eval-data"),
        ("helper.py", "--reward"),
        ("judge/model.safetensors", "--reward"),
        ("t.jinja", "--chat-template"),
        ("more.jsonl", "--data of env-2"),
    ],
)
def test_a_change_is_told_until_a_checkpoint_has_been_trained_with_it(project, caplog, name, label):
    (project / name).write_text("mended")
    for step, told in ((1, [label]), (1, [label]), (2, []), (1, [label])):
        launch("--resume --save-path runs/one", step)
        assert [each.partition(" has changed")[0] for each in warnings(caplog)] == told


def test_a_run_of_the_first_release_finds_its_folder_and_says_what_it_cannot_check(project, other, caplog):
    (project / "runs/one/config.sources.json").unlink()
    os.chdir(other)
    assert_all_in(launch("--resume --save-path ../project/runs/one", 1), project)
    assert any("no fingerprints" in each and f"--data {project}/d.jsonl" in each for each in warnings(caplog))


def test_a_scripts_inputs_go_with_its_run_and_are_compared_by_their_code(tmp_path, monkeypatch, caplog):
    def scripted(step, offset):
        class Grader:  # Its pickle differs from call to call.
            def __call__(self, completion):
                return offset

        flags = {"model_name": "m", "data": [{"prompt": "a"}], "reward": Grader(), "resume": True, "save_path": "run"}
        _, words, inputs = read_keywords(flags)
        inputs.write(tmp_path / "run/inputs")
        launch(words, step)
        return [each.partition(" has changed")[0] for each in warnings(caplog)]

    monkeypatch.chdir(tmp_path)
    assert [scripted(0, 0), scripted(1, 0), scripted(2, 1)] == [[], [], ["--reward"]]
    shutil.copytree("run", "copy")
    assert {each.parent for each in launch("--resume --save-path copy", 3)[1:]} == {tmp_path / "copy/inputs"}
    assert warnings(caplog) == []


@pytest.mark.parametrize("split", [f"{each}.csv" for each in HELD_OUT_SPLITS] + [f"train{each}" for each in SUFFIXES])
def test_a_folder_of_data_is_known_by_its_splits_alone(tmp_path, split):
    found = []
    for name, text in ((split, "a"), ("train.log", "a"), (split, "b")):
        (tmp_path / name).write_text(text)
        found.append(fingerprints.fingerprint(tmp_path))
    assert found[0] == found[1] != found[2]


def test_large_data_is_known_by_samples(tmp_path, monkeypatch):
    monkeypatch.setattr(fingerprints, "BUDGET_BYTES", 2**22)
    with open(path := tmp_path / "large.parquet", "wb") as file:
        file.truncate(2**33)
    before, first = psutil.Process().io_counters().read_chars, fingerprints.fingerprint(path)
    assert psutil.Process().io_counters().read_chars - before < 2**23
    with open(path, "r+b") as file:
        file.seek(-1, os.SEEK_END)
        file.write(b"1")
    assert fingerprints.fingerprint(path) != first
