"""Finds the rows that --data and --eval-data name: in a file, in a folder, or on the Hugging Face hub."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from grpo_trainer.config.tasks import DataOptions
from grpo_trainer.data.arrow import ArrowTable, read_parquet
from grpo_trainer.data.images import IMAGES_FOUND
from grpo_trainer.data.layout import known_columns
from grpo_trainer.data.problems import Split, check_table
from grpo_trainer.data.tables import SUFFIXES, Table
from grpo_trainer.data.text_files import read_text_file
from grpo_trainer.errors import UserError

HELD_OUT_SPLITS = ("test", "validation", "valid", "val", "eval", "dev")
SPREADSHEETS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods", ".numbers")
USUAL_SHARE, USUAL_MOST = 0.1, 500
Purpose = Literal["training", "evaluation"]


def load_splits(
    name: str, options: DataOptions, continues: bool, quietly: bool = False, images: bool | None = False
) -> tuple[Split, Split]:
    """The rows to train on, and those held out. With `continues`, a chat keeps its closing assistant message."""
    tables = _tables(name, options, "training")
    held_out = next((table for split, table in tables.items() if split != "train"), None)
    if options.eval_data is not None:
        [held_out] = _tables(options.eval_data, options, "evaluation").values()
    train = check_table(tables["train"], options, continues, quietly, images)
    if held_out and (options.eval_data or options.eval_fraction is None):
        return train, check_table(held_out, options, continues, quietly, images)
    return _hold_out(train, options.eval_fraction)


def has_images(options: DataOptions, continues: bool) -> bool:
    """True if the files of --data have images."""
    try:
        if options.data and not options.data_url:
            load_splits(options.data, options, continues, quietly=True, images=None)
    except UserError as error:
        if error.code == IMAGES_FOUND:
            return True
        raise
    return False


def _wanted(name: str, splits: Collection[str], purpose: Purpose) -> list[str]:
    """The splits to read, of those that there are: one to evaluate on, and for training also the train split."""
    held_out = [each for each in HELD_OUT_SPLITS if each in splits][:1]
    if purpose == "evaluation":
        return held_out or ["train" if "train" in splits else next(iter(splits))]
    if "train" not in splits:
        raise UserError(
            f"{name} has no train split, only {', '.join(splits)}", "give --data a file", code="split_missing"
        )
    return ["train", *held_out]


def _tables(name: str, options: DataOptions, purpose: Purpose) -> dict[str, Table]:
    path = Path(name)
    if path.is_dir():
        files = {each.stem.lower(): each for each in sorted(path.iterdir()) if each.suffix.lower() in SUFFIXES}
        files = {split: files[split] for split in ("train", *HELD_OUT_SPLITS) if split in files}
    else:
        files = {"train": path} if path.exists() or path.suffix.lower() in SUFFIXES + SPREADSHEETS else {}
    if files:
        tables = {split: _read(files[split], options) for split in _wanted(name, files, purpose)}
    else:
        tables = _from_hub(name, purpose)
    for split, table in tables.items():
        if not table:
            raise UserError(
                f"{files.get(split, name)} holds no problems",
                "write a header, then one problem a row",
                code="no_problems",
            )
    return tables


def _read(path: Path, options: DataOptions) -> Table:
    suffix = path.suffix.lower()
    if suffix in SPREADSHEETS:
        raise UserError(f"{path} is a spreadsheet", "save its sheet as CSV UTF-8, and give that", code="format_unknown")
    if suffix not in SUFFIXES:
        raise UserError(
            f"Cannot tell the format of {path}",
            f"give a file that ends in {', '.join(SUFFIXES)}",
            code="format_unknown",
        )
    table: Table
    if suffix == ".parquet":
        table = read_parquet(path)
    else:
        table = read_text_file(path, options.data_encoding, known_columns(options))
    table.folder = path.parent
    return table


def _from_hub(name: str, purpose: Purpose) -> dict[str, Table]:
    """NAME or NAME:SUBSET. A folder in the hub's layout is read in the same way."""
    try:
        loaded = _download(name, purpose)
    except UserError:
        raise
    except Exception as error:  # Its errors share no base class.
        cause = " ".join(str(error).split())[:300]
        raise UserError(
            f"'{name}' is no file, and does not load as a data set ({cause})",
            "check the name",
            code="dataset_unloadable",
        ) from None
    return {split: ArrowTable(f"{name} ({split})", loaded[split]) for split in _wanted(name, loaded, purpose)}


def _download(name: str, purpose: Purpose) -> dict[str, Any]:
    """The wanted splits, at least. `load_dataset` fetches and converts every split, even when it is asked for one."""
    from datasets import config, disable_progress_bars, load_dataset, load_dataset_builder

    disable_progress_bars()
    repository, _, subset = name.partition(":")
    own_cache = Path(config.HF_DATASETS_CACHE) / f"grpo-{purpose}"  # Other programs would take the part for the whole.
    try:
        builder = load_dataset_builder(repository, subset or None, cache_dir=str(own_cache))
    except Exception:  # Offline, the whole may be in the usual cache. If not, this fails in the same way.
        return load_dataset(repository, subset or None)
    if files := builder.config.data_files:  # Offline there are none, and the builder reads our cache.
        for split in set(files) - set(_wanted(name, [str(each) for each in files], purpose)):
            del files[split]
    builder.download_and_prepare(verification_mode="no_checks")  # The check is that no split is left out.
    return builder.as_dataset()


def _hold_out(whole: Split, share: float | None) -> tuple[Split, Split]:
    """By a hash of the prompt, so that every run holds out the same, and no prompt is on both sides."""
    ranked = np.sort(whole.digests)
    distinct = ranked[np.append(True, ranked[1:] != ranked[:-1])]  # np.unique takes many times as long.
    count = min(int(len(distinct) * USUAL_SHARE), USUAL_MOST) if share is None else int(len(distinct) * share)
    trained = whole.digests >= distinct[count]
    return replace(whole, chosen=trained), replace(whole, chosen=~trained)
