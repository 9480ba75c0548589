"""Configs as YAML files. A file is turned into flags, so that both pass through one parser."""

import dataclasses
import os
import re
from pathlib import Path
from typing import Any

import yaml

from grpo_trainer.config.checks import flag
from grpo_trainer.config.fields import flags_of
from grpo_trainer.config.options import Options, flat_fields
from grpo_trainer.config.training import OpenSwitch
from grpo_trainer.errors import UserError

FORMAT_VERSION = 1
STORED_CONFIGS = {"grpo-run": "config.yaml", "grpo-train": "train_config.yaml"}
"""Where in the run directory each command saves its own."""
INPUTS = "inputs"
"""The folder of a run directory that holds what a script gave: its rows and its code."""

_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_NULLS = ("~", "null")


class _TextLoader(yaml.BaseLoader):
    """Leaves every value as text, since YAML's own guesses misread 1e-5 and 010, and refuses a repeated key."""

    def construct_scalar(self, node: Any) -> Any:
        return None if node.style is None and node.value.lower() in _NULLS else super().construct_scalar(node)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            name = _field_name(str(key.value))
            if name in seen:
                raise yaml.MarkedYAMLError(problem=f"'{key.value}' is set twice", problem_mark=key.start_mark)
            seen.add(name)
        return super().construct_mapping(node, deep)


def save_config(config: Any, path: Path) -> None:
    """Write every flag's value, in a file that --config reads."""
    text = yaml.safe_dump({"format_version": FORMAT_VERSION, **plain_values(config)}, sort_keys=False)
    try:  # A resume reads it, so a full disk must not leave half of it.
        (partial := path.with_name(f".{path.name}.partial")).write_text(text)
        partial.rename(path)
    except OSError as error:
        raise UserError(
            f"Cannot write {path} ({error.strerror})", "make room, or choose another --save-path", code="write_failed"
        ) from None


def plain_values(config: Options) -> dict[str, Any]:
    """The value of every flag that a user can give, as YAML and JSON hold it."""
    hidden = {flag.field for flag in flags_of(type(config)) if flag.hidden}
    return {name: _plain(value) for name, value in config.flag_values().items() if name not in hidden}


def is_resolved(path: Path) -> bool:
    """Whether a run saved it, with every flag."""
    return "format_version" in _read(path)


def stored_vllm_args(path: Path) -> tuple[str, ...]:
    return tuple(_read(path).get("vllm_args") or ())


def flags_from_file(path: Path, config_type: type[Options], left_out: tuple[str, ...] = ()) -> list[str]:
    """The command line that a config file stands for."""
    values = {name: value for name, value in _flattened(path, config_type).items() if name not in left_out}
    version = values.pop("format_version", str(FORMAT_VERSION))
    if version != str(FORMAT_VERSION):
        raise UserError(
            f"{path} has format_version {version}, and this release reads {FORMAT_VERSION}",
            "upgrade it",
            code="format_too_new",
        )
    field_types = {field.name: field.type for field, _ in flat_fields(config_type)} | {
        flag.field: flag.annotation for flag in flags_of(config_type)
    }
    return [word for name, value in values.items() for word in _flags(path, name, value, field_types.get(name))]


def _flattened(path: Path, config_type: type[Options]) -> dict[str, Any]:
    """A file's settings by flag. It may put some under the name of their group."""
    groups = {
        field.name: field.default for field in dataclasses.fields(config_type) if isinstance(field.default, Options)
    }
    values: dict[str, Any] = {}
    for key, value in _read(path).items():
        group = groups.get(key) if isinstance(value, dict) else None
        if isinstance(value, dict) and not group:
            remedy = f"write them at the top level, or under one of {', '.join(groups)}"
            raise UserError(f"In {path}, '{key}' holds nested settings", remedy, code="config_malformed")
        for inner, each in value.items() if group else [(key, value)]:
            if (name := _field_name(str(inner))) in values:
                raise UserError(f"In {path}, '{inner}' is set twice", "remove one", code="config_malformed")
            if group and name not in group.flag_values():
                raise UserError(
                    f"In {path}, '{key}' has no setting '{inner}'",
                    f"it has {', '.join(group.flag_values())}",
                    code="config_malformed",
                )
            values[name] = each
    return values


def _read(path: Path) -> dict[str, Any]:
    try:
        values = yaml.load(path.read_bytes(), _TextLoader)  # From bytes, YAML detects a BOM and UTF-16.
    except OSError as error:
        raise UserError(
            f"Cannot read {path} ({error.strerror})", "check the path given to --config", code="file_unreadable"
        ) from None
    except yaml.YAMLError as error:
        cause = str(error).splitlines()[0]
        if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
            cause = f"line {error.problem_mark.line + 1}: {error.problem}"
        raise UserError(
            f"{path} is not valid YAML ({cause})", "write one 'flag: value' a line, in UTF-8", code="config_malformed"
        ) from None
    if not isinstance(values, dict | None):
        raise UserError(f"{path} does not hold settings", "write one 'flag: value' a line", code="config_malformed")
    return values or {}


def _flags(path: Path, name: str, value: Any, field_type: Any) -> list[str]:
    if value is None:
        return []
    if value == "":
        raise UserError(
            f"In {path}, '{name}' has no value", "give it one, or write null for its default", code="flag_without_value"
        )
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return value if name == "vllm_args" else [flag(name), *map(os.path.expanduser, value)]
    if not isinstance(value, str):
        raise UserError(
            f"In {path}, '{name}' holds nested settings",
            "give it a plain value",
            code="config_malformed",
        )
    if name == "resume" and value.lower() in _BOOLEANS:
        return [flag(name)] if _BOOLEANS[value.lower()] else []
    if field_type in (bool, OpenSwitch, None) and value.lower() in _BOOLEANS:
        return [flag(name if _BOOLEANS[value.lower()] else f"no_{name}")]
    if field_type in (bool, OpenSwitch):
        raise UserError(f"In {path}, '{name}' is '{value}'", "write true or false", code="flag_invalid")
    return [f"{flag(name)}={os.path.expanduser(value)}"]  # As a shell would.


def with_moved_inputs(word: str, run_dir: Path) -> str:
    """If a stored flag names a script's inputs where the run once was, name them where the run is now."""
    if found := re.fullmatch(rf"(--[\w-]+=|)(/.*/{INPUTS})/(.+)", word):
        flag_name, earlier, name = found.groups()
        inputs = run_dir.absolute() / INPUTS
        if not Path(earlier).exists() and (inputs / name.partition(":")[0]).exists():
            return f"{flag_name}{inputs / name}"
    return word


def _field_name(key: str) -> str:
    return key.lstrip("-").replace("-", "_")


def _plain(value: Any) -> Any:
    if isinstance(value, tuple):
        return [_plain(each) for each in value]
    return str(value) if isinstance(value, Path) else value
