"""Help, the version, and what a mistake on the command line is told."""

import re
import shlex
import subprocess
import sys
import tomllib

import pytest

from grpo_trainer.cli.commands import COMMANDS
from grpo_trainer.config.fields import flags_of
from grpo_trainer.config.flags import parse, print_help
from grpo_trainer.config.roles import RunConfig
from grpo_trainer.errors import UserError
from tests.support.roles import ROOT


def command(*words, **options):
    return subprocess.run([sys.executable, "-m", "grpo_trainer.cli", *words], capture_output=True, text=True, **options)


def help_of(role, capsys):
    with pytest.raises(SystemExit, match="0"):
        print_help(COMMANDS[role].config_type, f"grpo-{role}", COMMANDS[role].example)
    return capsys.readouterr().out


@pytest.mark.parametrize("role", COMMANDS)
def test_help_has_every_flag_and_an_example_that_parses(role, capsys):
    each, text = COMMANDS[role], help_of(role, capsys)
    listed = set(re.findall(r"--[\w-]+", text))
    for flag in flags_of(each.config_type):
        assert listed.isdisjoint(flag.names) if flag.hidden else listed.issuperset(flag.names), flag
    assert f"Example: grpo-{role} {each.example}" in " ".join(text.split())
    assert not parse(each.config_type, each.name, shlex.split(each.example)).flag_values().get("vllm_args")


def test_help_is_grouped_and_shows_the_commands_own_defaults():
    text = " ".join(re.sub("[│─╭╮╰╯]", " ", command("run", "--lr", "wrong", "--help", check=True).stdout).split())
    assert re.search(r"optimization options The optimizer\. .*--lr \S+ The highest learning rate", text)
    assert "lora_restart is lora_only. (default: shared_vllm)" in text
    assert "A Hugging Face model name, or a folder. (required)" in text


def test_the_version_is_the_packages():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert command("run", "--version", check=True).stdout == f"grpo-run {version}\n"


def test_help_imports_nothing_heavy():
    code = "from grpo_trainer.cli.commands import report; report(['-h'])"
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-c", code], capture_output=True, text=True, check=True
    )
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "tyro" in imported and not imported & {"torch", "matplotlib", "numpy", "aiohttp", "requests", "rich"}


@pytest.mark.parametrize(
    ("words", "told"),
    [
        ("--modle m", "no flag --modle; did you mean --model?"),
        ("--model m --batchsize=4", "did you mean --batch-size?"),
        ("--model m --LR 1", "did you mean --lr?"),
        ("--model m --learning_rate 1", "did you mean --lr?"),
        ("--model m --no-singel-copy", "did you mean --no-single-copy?"),
        ("--model m --engine transformers --groupsz 4", "did you mean --group-size?"),
        ("--lr 1", "grpo-run needs --model;"),
        ("--model m --lr fast", "Error parsing --lr: "),
        ("--model m --temperature hot", "--temperature: could not convert string to float: 'hot';"),
        ("--model m --engine vlm", "'vlm' for argument '--engine'"),
        ("--model m --save-path", "Missing value for argument '--save-path'"),
        ("--model m --config", "--config has no value"),
        ("--model m stray", "does not take 'stray'"),
    ],
)
def test_a_mistake_is_told_in_one_line(words, told, capsys):
    with pytest.raises(UserError, match=re.escape(told)) as raised:
        parse(RunConfig, "grpo-run", words.split())
    assert "\n" not in str(raised.value) and "│" not in str(raised.value)
    assert capsys.readouterr() == ("", "")


def test_vllms_flags_are_not_taken_for_mistakes():
    words = ("--max-loras", "4", "--max-num-seqs=8", "--no-enable-prefix-caching", "--ubatch-size", "1")
    assert parse(RunConfig, "grpo-run", ["--model", "m", *words]).serving.vllm_args == words


def test_a_mistyped_key_is_told_with_its_file_and_without_a_traceback(tmp_path):
    (tmp_path / "run.yaml").write_text("model: m\nmax_stalenes: 0\n")
    result = command("run", "--config", "run.yaml", cwd=tmp_path)
    told = "grpo-run: error: In run.yaml: grpo-run has no flag --max-stalenes; did you mean --max-staleness?\n"
    assert (result.returncode, result.stderr) == (2, told)


def test_a_signal_that_an_import_swallows_still_ends_the_role(tmp_path):
    swallows = "try: signal.raise_signal(signal.SIGTERM)\nexcept BaseException: pass"
    (tmp_path / "task.py").write_text(f"import signal, time\n{swallows}\ntime.sleep(30)")
    assert command("env", "--env", "task.py:Task", cwd=tmp_path).returncode == 143


def test_usual_slips_are_answered_with_the_way_forward(start, model_folder, tmp_path):
    (tmp_path / "mine/adapter_step_9").mkdir(parents=True)
    (tmp_path / "mine/adapter_step_10").mkdir()
    model = ["--model", model_folder("llama")]
    for words, named in (
        (["grpo-run", "--resume", "--save-path", "min"], "holds no run to resume"),
        (["grpo-run", *model, "--lora"], "--weight-bridge-mode lora_only"),
        (["grpo-run", *model, "--data", "absent.csv"], "no file absent.csv"),
        (["grpo-eval", "--model", "mine"], "such as mine/adapter_step_10"),
        (["grpo-merge", "--adapter", "mine", "--output", "merged"], "such as mine/adapter_step_10"),
    ):
        assert named in start(*words).refusal()
    assert not (tmp_path / "trained_model_checkpoints").exists()
