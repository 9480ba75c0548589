"""Parquet files and the hub's data sets, which stay in the memory map that `datasets` makes of them."""

import tempfile
from collections.abc import Collection, Iterator
from itertools import chain, pairwise, product
from pathlib import Path
from typing import Any

from grpo_trainer.data.tables import Row, Table
from grpo_trainer.errors import UserError

ROWS_A_BATCH = 128
"""Few, so that a batch is freed before the garbage collector has to look at it."""


class ArrowTable(Table):
    """A `datasets.Dataset`. A scan converts only the columns that it names."""

    def __init__(self, name: object, dataset: Any) -> None:
        self._name, self._data, self._features = name, dataset.data, dataset.features
        self.names = dataset.column_names
        types = {field.name: str(field.type) for field in self._data.schema}
        self.null_filled = {name for name, kind in types.items() if "struct<" in kind}
        _keep_media_encoded(self._features)
        self._holds_json = {name for name, feature in self._features.items() if "Json(" in repr(feature)}

    def __len__(self) -> int:
        return len(self._data)

    def row(self, at: int) -> Row:
        return self._rows(at, 1, self.names)[0]

    def place(self, at: int) -> str:
        return f"{self._name}, row {at + 1}"

    def scan(self, names: Collection[str]) -> Iterator[Row]:
        for start in range(0, len(self), ROWS_A_BATCH):
            yield from self._rows(start, ROWS_A_BATCH, list(names))

    def plain_chats(self, name: str) -> Iterator[str] | None:
        import pyarrow as pa
        import pyarrow.compute as pc

        column = self._data.column(name)
        fields = getattr(getattr(column.type, "value_type", None), "fields", ())
        if {each.name: each.type for each in fields} != {"role": pa.string(), "content": pa.string()}:
            return None
        messages = pc.list_flatten(column)
        checks = (
            pc.greater(pc.list_value_length(column), 0),
            pc.greater(pc.binary_length(pc.struct_field(messages, "content")), 0),
            pc.is_in(pc.struct_field(messages, "role"), pa.array(["system", "user"])),
        )
        is_plain = all(pc.all(each, skip_nulls=False).as_py() for each in checks)
        return chain.from_iterable(map(_chat_reprs, column.chunks)) if is_plain else None

    def _rows(self, start: int, count: int, names: list[str]) -> list[Row]:
        try:
            rows = self._data.fast_slice(start, count).select(names).to_pylist()
            for name, row in product(self._holds_json.intersection(names), rows):
                [row[name]] = self._features.decode_column([row[name]], name)
        except (ValueError, OverflowError) as error:
            where = f"row {start + 1}" if count == 1 else f"rows {start + 1} to {min(start + count, len(self))}"
            raise UserError(
                f"{self._name}, {where}: a cell cannot be read ({error})", "write it again", code="data_malformed"
            ) from None
        return rows


def read_parquet(path: Path) -> ArrowTable:
    from datasets import Dataset, disable_progress_bars

    disable_progress_bars()
    try:
        with tempfile.TemporaryDirectory() as cache:  # The map outlives its file, which thus never litters the disk.
            dataset = Dataset.from_parquet(str(path), cache_dir=cache, keep_in_memory=False)
        dataset.data.validate(full=True)
    except Exception as error:  # It wraps pyarrow's errors in several of its own.
        raise UserError(
            f"Cannot read {path} as Parquet ({error.__cause__ or error})",
            f"write it again, or if {tempfile.gettempdir()} has no room to unpack it, set TMPDIR",
            code="data_malformed",
        ) from None
    return ArrowTable(path, dataset)


def _chat_reprs(chats: Any) -> list[str]:
    roles, contents = (chats.flatten().field(name).to_pylist() for name in ("role", "content"))
    messages = [f"{{'role': '{role}', 'content': {text!r}}}" for role, text in zip(roles, contents, strict=True)]
    ends = chats.value_lengths().to_numpy().cumsum().tolist()
    return [f"[{', '.join(messages[start:end])}]" for start, end in pairwise([0, *ends])]


def _keep_media_encoded(feature: Any) -> None:
    """A picture or a sound stays bytes, since no grader could be sent it decoded."""
    if isinstance(feature, dict):
        for each in feature.values():
            _keep_media_encoded(each)
    elif hasattr(feature, "feature"):
        _keep_media_encoded(feature.feature)
    elif hasattr(feature, "decode") and type(feature).__name__ != "Json":
        feature.decode = False
