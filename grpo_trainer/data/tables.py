"""Reads a file as rows. Text formats are read here, as `datasets` turns 007 into 7, and names no line in its errors."""

import csv
import io
import json
import tempfile
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from decimal import Decimal
from itertools import islice
from pathlib import Path
from typing import Any

from grpo_trainer.errors import UserError

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
HEADER_WITHIN_ROWS = 30


@dataclass(frozen=True)
class Row:
    """One record of a user's data, with where it stands."""

    place: str
    """For a message, such as "sums.csv, line 7"."""
    cells: dict[str, Any]


def column_key(name: str) -> str:
    """A column's name without its letter case, spaces or hyphens."""
    return "_".join(name.strip().lower().replace("-", " ").split())


def read_file(path: Path, known_columns: Collection[str]) -> list[Row]:
    """A CSV file's header is found by the columns that it should have."""
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        raise UserError(
            f"Cannot tell the format of {path}",
            f"give a file that ends in {', '.join(SUFFIXES)}",
            code="format_unknown",
        )
    if suffix == ".parquet":
        return _parquet_rows(path)
    text = _text(path)
    return list(
        _csv_rows(path, text, known_columns) if suffix in (".csv", ".tsv") else _json_rows(path, text, known_columns)
    )


def numbered(name: object, records: Any) -> list[Row]:
    return [Row(f"{name}, row {number}", dict(each)) for number, each in enumerate(records, 1)]


def _text(path: Path) -> str:
    try:
        content = path.read_bytes()
        return io.StringIO(content.decode(json.detect_encoding(content)), newline=None).read()
    except OSError as error:
        raise UserError(f"Cannot read {path} ({error.strerror})", "check the path", code="file_unreadable") from None
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line}: it is not UTF-8", "save the file as UTF-8", code="not_utf8") from None


def _parquet_rows(path: Path) -> list[Row]:
    from datasets import Dataset, disable_progress_bars

    disable_progress_bars()
    try:
        with tempfile.TemporaryDirectory() as cache:
            return numbered(path, Dataset.from_parquet(str(path), cache_dir=cache, keep_in_memory=True))
    except Exception as error:  # It wraps pyarrow's errors in several of its own.
        raise UserError(
            f"Cannot read {path} as Parquet ({error.__cause__ or error})", "write it again", code="data_malformed"
        ) from None


def _json_rows(path: Path, text: str, known_columns: Collection[str]) -> Iterator[Row]:
    """Objects one after another, a list of them, or an object that holds one such list."""
    decoder, at, line, values = json.JSONDecoder(parse_float=Decimal), 0, 1, []  # 1.10 stays 1.10.
    while (start := json.decoder.WHITESPACE.match(text, at).end()) < len(text):  # type: ignore[attr-defined]
        line += text.count("\n", at, start)
        try:
            value, at = decoder.raw_decode(text, start)
        except (json.JSONDecodeError, RecursionError) as error:
            raise UserError(
                f"{path}, line {line}: it is not valid JSON ({error})", "mend it", code="data_malformed"
            ) from None
        values.append((f"{path}, line {line}", value))
        line += text.count("\n", start, at)
    if len(values) == 1:
        [(_, whole)] = values
        if isinstance(whole, dict) and not any(column_key(name) in known_columns for name in whole):
            lists = [each for each in whole.values() if isinstance(each, list)]
            whole = lists[0] if len(lists) == 1 else whole
        if isinstance(whole, list):
            values = [(f"{path}, row {number}", each) for number, each in enumerate(whole, 1)]
    for place, value in values:
        if not isinstance(value, dict):
            raise UserError(
                f"{place}: it is no object",
                'write each problem as {"prompt": ..., "answer": ...}',
                code="data_malformed",
            )
        yield Row(place, value)


def _csv_rows(path: Path, text: str, known_columns: Collection[str]) -> Iterator[Row]:
    csv.field_size_limit(2**31 - 1)
    delimiter, header_at = _find_header(text, "\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|", known_columns)
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, strict=True, skipinitialspace=True)
    header: list[str] = []
    line = 1
    try:
        for at, record in enumerate(reader):
            place, line, cells = f"{path}, line {line}", reader.line_num + 1, [each.strip() for each in record]
            if at == header_at:
                header = cells
                if repeated := [
                    each for each in cells if each and list(map(column_key, cells)).count(column_key(each)) > 1
                ]:
                    raise UserError(
                        f"{place}: two columns are called '{repeated[0]}'", "rename one", code="data_malformed"
                    )
            elif at > header_at and any(cells) and cells != header:
                if any(cells[len(header) :]):
                    raise UserError(
                        f"{place}: it has {len(cells)} cells, and the header {len(header)}",
                        f"put double quotes around a cell that holds {delimiter!r}",
                        code="data_malformed",
                    )
                padded = cells + [""] * len(header)
                yield Row(place, {name: cell for name, cell in zip(header, padded, strict=False) if name})
    except csv.Error as error:
        raise UserError(
            f"{path}, line {line}: its quotes do not pair up ({error})",
            "double a quote in a cell",
            code="data_malformed",
        ) from None


def _find_header(text: str, delimiters: str, known_columns: Collection[str]) -> tuple[str, int]:
    """Of the first rows, the one with the most known names; and of those, the first with the most cells."""
    best, found = (0, 0), (delimiters[0], 0)
    for delimiter in delimiters:
        rows = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        for at, cells in enumerate(islice(rows, HEADER_WITHIN_ROWS)):
            known = sum(column_key(each) in known_columns for each in cells)
            if (merit := (known, sum(map(bool, cells)))) > best:
                best, found = merit, (delimiter, at)
    return found
