"""Makes a config from a command line, and from the YAML files that it names."""

import argparse
import dataclasses
import difflib
import inspect
import logging
from itertools import pairwise
from pathlib import Path
from typing import Any, TypeVar

import tyro

from grpo_trainer.config.checks import flag
from grpo_trainer.config.files import STORED_CONFIGS, flags_from_file, is_resolved, stored_vllm_args
from grpo_trainer.config.options import EngineOptions
from grpo_trainer.config.training import NEWEST, RecordOptions
from grpo_trainer.errors import UserError

log = logging.getLogger(__name__)
Config = TypeVar("Config")

_NOT_INHERITED = ("resume", "save_path", "epochs", "vllm_args")
_CONFIG_HELP = "Every flag also works in a YAML file given by --config FILE; the command line overrides the file."


def parse(config_type: type[Config], command: str, argv: list[str]) -> Config:
    files = argparse.ArgumentParser(command, add_help=False, allow_abbrev=False)
    files.add_argument("--config", type=Path, action="append", default=[])
    named, rest = files.parse_known_args(argv)
    for name in ("--reward", "--env", "--data"):  # The last would silently win.
        if sum(word.partition("=")[0] == name for word in rest) > 1:
            remedy = "list the graders after one --reward" if name == "--reward" else "see grpo-run's --extra-envs"
            raise UserError(f"{name} is given twice; {remedy}.")
    words = [word for path in named.config for word in flags_from_file(path, config_type)] + rest
    if any(map(is_resolved, named.config)) or not (earlier := _config_of_resumed_run(command, words)):
        return parse_words(config_type, command, words)
    # A flag that was left out must not go back to its default, which would train on another task, or prune checkpoints.
    config: Any = parse_words(config_type, command, flags_from_file(earlier, config_type, _NOT_INHERITED) + words)
    log.info("flags that are not given are as in %s", earlier)
    return config if config.vllm_args else dataclasses.replace(config, vllm_args=stored_vllm_args(earlier))


def parse_words(config_type: type[Config], command: str, words: list[str]) -> Config:
    description = f"{inspect.getdoc(config_type)}\n\n{_CONFIG_HELP}"
    config: Any
    config, others = tyro.cli(
        config_type, prog=command, description=description, args=_filled(words), return_unknown_args=True
    )
    _refuse_mistakes(config, command, others)
    return dataclasses.replace(config, vllm_args=tuple(others)) if others else config


def _config_of_resumed_run(command: str, words: list[str]) -> Path | None:
    flags = argparse.ArgumentParser(command, add_help=False, allow_abbrev=False)
    flags.add_argument("--resume")
    flags.add_argument("--save-path", "--save_path", type=Path, default=RecordOptions.save_path)
    given, _ = flags.parse_known_args(_filled(words))
    if given.resume is None or command not in STORED_CONFIGS:
        return None
    folders = [given.save_path] if given.resume == NEWEST else [given.save_path, Path(given.resume).resolve().parent]
    return next((path for each in folders if (path := each / STORED_CONFIGS[command]).is_file()), None)


def _filled(words: list[str]) -> list[str]:
    """--resume may stand alone, which tyro has no form for."""
    pairs = pairwise([*words, "--"])
    return [f"{word}={NEWEST}" if word == "--resume" and after.startswith("--") else word for word, after in pairs]


def _refuse_mistakes(config: Any, command: str, others: list[str]) -> None:
    """Flags that are not ours may be vLLM's, unless they look like ours, mistyped."""
    ours = [flag(field.name) for field in dataclasses.fields(config)]
    for word in others:
        name = word.partition("=")[0]
        if close := difflib.get_close_matches(name.lower().replace("_", "-"), ours, n=1, cutoff=0.87):
            raise UserError(f"{command} has no flag {name}; did you mean {close[0]}?")
    if others and not (isinstance(config, EngineOptions) and others[0].startswith("-")):
        raise UserError(f"{command} does not take '{others[0]}'; see {command} --help.")
