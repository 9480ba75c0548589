"""Puts a run's start on record, and tells the user where a resume differs from the run that it goes on with."""

import logging
import os

from grpo_trainer.config.checks import flag
from grpo_trainer.config.files import STORED_CONFIGS, save_config
from grpo_trainer.config.paths import OUTPUT_FIELDS, Source, Start, read_starts, sources_of, write_starts
from grpo_trainer.config.roles import RunConfig, TrainConfig
from grpo_trainer.runs.checkpoints import Checkpoint

log = logging.getLogger(__name__)

_UNCOMPARED = tuple(map(flag, ("model_name", *OUTPUT_FIELDS)))
"""Other weights are refused by the checkpoint itself."""


def record_start(
    command: str,
    config: TrainConfig | RunConfig,
    checkpoint: Checkpoint | None,
    extra_sources: dict[str, list[Source]] | None = None,
) -> None:
    """Store the config and what its flags name, and warn of changes. Call it before anything is trained or pruned."""
    stored, step = config.records.save_path / STORED_CONFIGS[command], checkpoint.progress.step if checkpoint else 0
    sources = sources_of(config) | (extra_sources or {})
    # A start that wrote no checkpoint has left nothing in these weights, so its changes are told again.
    starts = read_starts(checkpoint.folder.parent / stored.name) if checkpoint else []
    earlier = [each for each in starts if each.step < step]
    if checkpoint and earlier:
        _tell_changes(earlier[-1].sources, sources, checkpoint)
    elif checkpoint and (files := [f"{label} {_shown(each)}" for label, each in _compared(sources) if _has_file(each)]):
        log.warning(
            "%s has no fingerprints of what it was trained with, so check that these are the run's own: %s",
            checkpoint.folder,
            "; ".join(files),
        )
    write_starts(stored, [*earlier, Start(step, os.path.abspath(stored.parent), sources)])
    save_config(config, stored)


def _tell_changes(before: dict[str, list[Source]], now: dict[str, list[Source]], checkpoint: Checkpoint) -> None:
    for label, _ in _compared(before | now):
        old, new = before.get(label, []), now.get(label, [])
        if list(map(_identity, old)) != list(map(_identity, new)):
            how = "holds something else now" if _shown(old) == _shown(new) else f"is {_shown(new)} now"
            log.warning(
                "%s has changed since %s was trained: it was %s, and %s. The run goes on with the new one",
                *(label, checkpoint.folder, _shown(old), how),
            )


def _compared(sources: dict[str, list[Source]]) -> list[tuple[str, list[Source]]]:
    return [(label, each) for label, each in sources.items() if label not in _UNCOMPARED]


def _has_file(sources: list[Source]) -> bool:
    return any(each.path for each in sources)


def _identity(source: Source) -> tuple[str, str]:
    """What stays the same when a file is moved."""
    return source.fingerprint or source.value, source.suffix


def _shown(sources: list[Source]) -> str:
    return " ".join(f"{each.prefix}{each.path or each.value[:200]}{each.suffix}" for each in sources) or "not given"
