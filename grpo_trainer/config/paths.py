"""The files that a run's flags name: what is stored of them, and how a resume finds them again.

A stored config has each path as it was given. The record beside it has, for each start of the run, where that path
led and what it held.
"""

import json
import logging
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from grpo_trainer.base import fingerprints, model_files
from grpo_trainer.config.checks import flag
from grpo_trainer.config.files import INPUTS, STORED_CONFIGS, stored_save_path, write_whole
from grpo_trainer.config.options import Options
from grpo_trainer.config.training import NEWEST
from grpo_trainer.errors import UserError

log = logging.getLogger(__name__)
Config = TypeVar("Config", bound=Options)

FORMAT_VERSION = 1
PATH_FIELDS = ("model_name", "teacher", "data", "eval_data", "chat_template")
"""Texts that may be a path. A field of the type Path needs no mention."""
CODE_FIELDS = ("reward", "env", "objective", "advantage", "agent", "tools")
"""Texts that may be FILE.py:NAME, model:FOLDER or judge:FILE."""
OUTPUT_FIELDS = ("save_path", "state_dir")
"""Paths that a run writes to, and that have no fingerprint."""
_MODEL, _JUDGE = "model:", "judge:"
_NO_FILE = "no file"
"""The fingerprint of a pipe, which can be read only once, and of a text that only looks like a path."""


class Source(msgspec.Struct, omit_defaults=True):
    """One value of a flag that may name a file."""

    value: str
    path: str | None = None
    """Absolute. None for a name that is no path: a built-in, a URL, or one on the hub."""
    prefix: str = ""
    suffix: str = ""
    """What the value has before its path, and after it."""
    fingerprint: str = ""

    @property
    def spelling(self) -> str:
        """The path as it was given."""
        return self.value.removeprefix(self.prefix).removesuffix(self.suffix)


class Start(msgspec.Struct):
    """What a run was started with."""

    step: int
    """That of the checkpoint which it went on from."""
    run_folder: str
    sources: dict[str, list[Source]]
    """By the flag's label."""


def sources_of(config: Options, role: str = "", written: Options | None = None) -> dict[str, list[Source]]:
    """What the config's flags name now. For an extra environment, give its `role`, and its config as `written`."""
    sources: dict[str, list[Source]] = {}
    spellings = _values(written or config)
    for field, values in _values(config).items():
        for value, spelt in zip(values, spellings[field], strict=True):
            sources.setdefault(_label(field, role), []).append(source := _source(field, value, Path()))
            source.value = str(spelt)
            if source.path and field not in OUTPUT_FIELDS:
                source.fingerprint = _fingerprint(field, source, Path(source.path))
    return sources


def read_starts(stored_config: Path) -> list[Start]:
    """The starts of the run that stored this config, the oldest first. Release 0.1.0 recorded none."""
    try:
        record = json.loads((path := _record_path(stored_config)).read_bytes())
        if record["format_version"] > FORMAT_VERSION:
            raise UserError(f"{path} is of a later release", "upgrade grpo-trainer", code="format_too_new")
        return msgspec.convert(record["starts"], list[Start])
    except FileNotFoundError:
        return []
    except (OSError, ValueError, KeyError, TypeError, RecursionError, msgspec.ValidationError) as error:
        log.warning("%s cannot be read (%s), so it is passed over", path, error)
        return []


def write_starts(stored_config: Path, starts: list[Start]) -> None:
    record = {"format_version": FORMAT_VERSION, "starts": msgspec.to_builtins(starts)}
    write_whole(_record_path(stored_config), json.dumps(record, indent=2) + "\n")


def resumed_config(command: str, resume: str | None, save_path: Path) -> Path | None:
    """The stored config of the run that --resume goes on with, or branches from."""
    if resume is None or command not in STORED_CONFIGS:
        return None
    folders = [save_path] if resume == NEWEST else [save_path, Path(os.path.realpath(resume)).parent]
    return next((path for each in folders if os.path.isfile(path := each / STORED_CONFIGS[command])), None)


def is_in_run_directory(config_file: Path, command: str) -> bool:
    """True for the config that a run of this command stored, and False for a copy of it elsewhere."""
    return config_file.name == STORED_CONFIGS.get(command) and config_file.with_name("metrics.jsonl").exists()


def with_own_files(config: Config, stored_config: Path, given: Collection[str] = (), role: str = "") -> Config:
    """Make the flags that a resume has inherited name the run's own files. The `given` fields stand as they are."""
    starts, run_dir = read_starts(stored_config), _absolute(stored_config.parent)
    changes: dict[str, Any] = {}
    for field, values in _values(config).items():
        if field in given:
            continue
        label, found = _label(field, role), []
        for value in values:
            if not starts:
                source = _unrecorded(field, value, run_dir, stored_save_path(stored_config))
                found.append(_respelt(value, source, source.path))
            elif known := [
                each for each in starts[-1].sources.get(label, ()) if each.path and each.value == str(value)
            ]:
                path = _find(field, label, known[0], Path(starts[-1].run_folder), run_dir)
                found.append(_respelt(value, known[0], path))
            else:
                found.append(value)
        changes[field] = tuple(found) if isinstance(config.flag_values()[field], tuple) else found[0]
    return config.with_flags(**changes)


def _find(field: str, label: str, source: Source, old_run_dir: Path, run_dir: Path) -> Path:
    """Where a recorded file is now. One in another place than before counts only if it has the same fingerprint."""
    old = Path(str(source.path))
    moved = _absolute(run_dir / os.path.relpath(old, old_run_dir))
    if source.fingerprint == _NO_FILE:
        return old
    if old.is_relative_to(old_run_dir):
        return moved
    if field in OUTPUT_FIELDS:
        return old if old.exists() else moved
    others = [each for each in dict.fromkeys((moved, _absolute(source.spelling))) if each != old and each.exists()]
    same = [each for each in others if _fingerprint(field, source, each) == source.fingerprint]
    if moved in same or (same and not old.exists()):  # So a copied project needs its original no more.
        return same[0]
    if not old.exists():
        differing = f", and {others[0]} is not the same" if others else ""
        raise UserError(
            f"The run's {label} was {old}, which is gone{differing}",
            f"put it back, or give {label} the full path of what the run is to go on with",
            code="file_missing",
        )
    for each in (each for each in others if each not in same):
        log.warning("%s is the run's own %s, and not %s, which differs; to use that, give its path", label, old, each)
    return old


def _unrecorded(field: str, value: str | Path, run_dir: Path, save_path: Path) -> Source:
    """Migrates a run of release 0.1.0, of whose folders only its --save-path tells anything."""
    depth = len(save_path.parts)
    kept_its_name = not save_path.is_absolute() and run_dir.parts[len(run_dir.parts) - depth :] == save_path.parts
    source = _source(field, value, (run_dir, *run_dir.parents)[depth] if kept_its_name else Path())
    path = Path(source.path or "")
    for old in path.parents:  # A script's inputs have moved with the run.
        moved = run_dir / path.relative_to(old)
        if path.is_relative_to(old / INPUTS) and moved.exists() and (old.name == save_path.name or not old.exists()):
            return msgspec.structs.replace(source, path=str(moved))
    return source if path.exists() else Source(str(value))


def _values(config: Options) -> dict[str, tuple[Any, ...]]:
    """The values of each field that may hold a path."""
    listed = {name: each if isinstance(each, tuple) else (each,) for name, each in config.flag_values().items()}
    return {
        name: values
        for name, values in listed.items()
        if values and (isinstance(values[0], Path) or (name in PATH_FIELDS + CODE_FIELDS and values[0]))
    }


def _source(field: str, value: str | Path, working_folder: Path) -> Source:
    """Take a value apart, as the role that gets it does."""
    text = str(value)
    before, colon, after = text.rpartition(":")
    if isinstance(value, Path):
        return Source(text, str(_absolute(working_folder / value)))
    if field not in CODE_FIELDS:
        forms = [("", text, ""), ("", before, colon + after)]  # A folder of data may have a :SUBSET.
    elif field == "tools" and not before.endswith(".py"):
        forms = [("", text, "")]
    elif text.startswith((_MODEL, _JUDGE)):
        kind, _, rest = text.partition(":")
        forms = [(f"{kind}:", rest, "")]
    else:
        forms = [("", before, colon + after)] if before.endswith(".py") else []
    for prefix, spelling, suffix in forms:
        # What is relative and not there is a name on the hub.
        if spelling and (os.path.exists(path := _absolute(working_folder / spelling)) or os.path.isabs(spelling)):
            return Source(text, str(path), prefix, suffix)
    return Source(text)


def _fingerprint(field: str, source: Source, path: Path) -> str:
    try:
        if field in ("model_name", "teacher") or source.prefix == _MODEL:
            return model_files.fingerprint(str(path))
        return fingerprints.fingerprint(path) if path.is_file() or path.is_dir() else _NO_FILE
    except (OSError, ValueError, UserError):  # The role that reads it says why.
        return "unreadable"


def _respelt(value: str | Path, source: Source, path: str | Path | None) -> str | Path:
    """A spelling that leads to the path stays, as requests name a model by it."""
    if path is None or Path(path) == _absolute(source.spelling):
        return value
    return Path(path) if isinstance(value, Path) else f"{source.prefix}{path}{source.suffix}"


def _label(field: str, role: str) -> str:
    return f"{flag(field)} of {role}" if role else flag(field)


def _record_path(stored_config: Path) -> Path:
    return stored_config.with_suffix(".sources.json")


def _absolute(path: str | Path) -> Path:
    """Links stay, since a data set goes by its file's name."""
    return Path(os.path.abspath(path))
