"""Finds the rows that --data and --eval-data name: in a file, in a folder, or on the Hugging Face hub."""

import hashlib
from pathlib import Path

from grpo_trainer.config.tasks import DataOptions
from grpo_trainer.data.problems import known_columns, problems_of
from grpo_trainer.data.tables import SUFFIXES, Row, numbered, read_file
from grpo_trainer.envs.base import Problem
from grpo_trainer.errors import UserError

HELD_OUT_SPLITS = ("test", "validation", "valid", "val", "eval", "dev")
USUAL_SHARE, USUAL_MOST = 0.1, 500
Placed = list[tuple[Row, Problem]]


def load_problems(name: str, options: DataOptions) -> tuple[Placed, Placed]:
    """Those to train on, and those held out."""
    splits = _splits(name, options)
    if "train" not in splits:
        raise UserError(f"{name} has no train split, only {', '.join(splits)}; give --data a file.")
    held_out = _held_out(splits)
    if options.eval_data is not None:
        other = _splits(options.eval_data, options)
        held_out = _held_out(other) or next(iter(other.values()))
    train = problems_of(splits["train"], options)
    if held_out and (options.eval_data or options.eval_fraction is None):
        return train, problems_of(held_out, options)
    return _hold_out(train, options.eval_fraction)


def _held_out(splits: dict[str, list[Row]]) -> list[Row]:
    return next((splits[each] for each in HELD_OUT_SPLITS if each in splits), [])


def _splits(name: str, options: DataOptions) -> dict[str, list[Row]]:
    path = Path(name)
    if path.is_dir():
        files = {each.stem.lower(): each for each in sorted(path.iterdir()) if each.suffix.lower() in SUFFIXES}
        files = {split: files[split] for split in ("train", *HELD_OUT_SPLITS) if split in files}
    else:
        files = {"train": path} if path.exists() or path.suffix.lower() in SUFFIXES else {}
    splits = {split: read_file(file, known_columns(options)) for split, file in files.items()} or _from_hub(name)
    for split, rows in splits.items():
        if not rows:
            raise UserError(f"{files.get(split, name)} holds no problems; write a header, then one problem a row.")
    return splits


def _from_hub(name: str) -> dict[str, list[Row]]:
    """NAME or NAME:SUBSET. A folder in the hub's layout is read in the same way."""
    from datasets import disable_progress_bars, load_dataset

    disable_progress_bars()
    repository, _, subset = name.partition(":")
    try:
        loaded = load_dataset(repository, subset or None)
    except Exception as error:  # Its errors share no base class.
        cause = " ".join(str(error).split())[:300]
        raise UserError(f"'{name}' is no file, and does not load as a data set ({cause}); check the name.") from None
    wanted = [split for split in loaded if split in ("train", *HELD_OUT_SPLITS)] or list(loaded)
    return {split: numbered(f"{name} ({split})", loaded[split]) for split in wanted}


def _hold_out(problems: Placed, share: float | None) -> tuple[Placed, Placed]:
    """By a hash of the prompt, so that every run holds out the same, and no prompt is on both sides."""
    digests = [hashlib.sha256(repr(problem.prompt).encode()).digest() for _, problem in problems]
    distinct = sorted(set(digests))
    count = min(int(len(distinct) * USUAL_SHARE), USUAL_MOST) if share is None else int(len(distinct) * share)
    chosen = set(distinct[:count])
    pairs = list(zip(problems, digests, strict=True))
    return [each for each, key in pairs if key not in chosen], [each for each, key in pairs if key in chosen]
