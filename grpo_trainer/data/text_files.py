"""Reads JSON and CSV files. `datasets` would turn 007 into 7, and names no line in its errors."""

import csv
import json
import logging
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from grpo_trainer.data.tables import LazyList, Row, Table, column_key, placed
from grpo_trainer.data.values import DECODER, check_value, too_deep
from grpo_trainer.errors import UserError
from grpo_trainer.wire import limits

log = logging.getLogger(__name__)
HEADER_WITHIN_ROWS = 30
_LINE = re.compile(r".*\n|.+")
_NOT_SPACE = re.compile(r"[^ \t\n\r]")


class TextTable(Table):
    """The rows of a text file, each with the number of its line, or of its place in a list."""

    def __init__(self, prefix: str, names: list[str], rows: Sequence[Row], numbers: Sequence[int]) -> None:
        self.names, self._prefix, self._rows, self._numbers = names, prefix, rows, numbers

    def __len__(self) -> int:
        return len(self._rows)

    def row(self, at: int) -> Row:
        return self._rows[at]

    def place(self, at: int) -> str:
        return f"{self._prefix} {self._numbers[at]}"


def read_text_file(path: Path, encoding: str | None, known_columns: Collection[str]) -> TextTable:
    """A CSV file's header is found by the columns that it should have."""
    read = _read_csv if path.suffix.lower() in (".csv", ".tsv") else _read_json
    return read(path, _text(path, encoding), known_columns)


def _text(path: Path, encoding: str | None) -> str:
    try:
        if path.stat().st_size > limits.TEXT_FILE_BYTES:
            raise UserError(
                f"{path} is over {limits.TEXT_FILE_BYTES >> 30} GiB of text",
                "save it as Parquet",
                code="data_too_large",
            )
        content = path.read_bytes()
        text = content.decode(encoding or json.detect_encoding(content))
    except OSError as error:
        raise UserError(f"Cannot read {path} ({error.strerror})", "check the path", code="file_unreadable") from None
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise UserError(
            f"{path}, line {line}: it is not {encoding or 'UTF-8'}",
            "save the file as UTF-8, or name its encoding with --data-encoding, such as cp1252 for Excel on Windows",
            code="not_utf8",
        ) from None
    except (LookupError, ValueError):
        raise UserError(
            f"--data-encoding is {encoding!r:.40}, which is no encoding of text files that Python knows",
            "give one such as cp1252, latin-1, shift_jis or gbk",
            code="flag_invalid",
        ) from None
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def _read_json(path: Path, text: str, known_columns: Collection[str]) -> TextTable:
    """Objects one after another, a list of them, or an object that holds one such list."""
    first = list(islice(_json_values(path, text), 2))
    listed = _list_in(first[0][2], known_columns) if len(first) == 1 else None
    if listed is not None:
        numbers = range(1, len(listed) + 1)
        names = _check_rows(f"{path}, row", ((number, 0, row) for number, row in enumerate(listed, 1)))
        return TextTable(f"{path}, row", names, listed, numbers)
    lines, sources = [], []  # A row's text takes a fraction of the memory of its objects.

    def noting() -> Iterator[tuple[int, int, Any]]:
        for line, source, value in _json_values(path, text):
            lines.append(line)
            sources.append(source)
            yield line, len(source), value

    names = _check_rows(f"{path}, line", noting())
    return TextTable(f"{path}, line", names, LazyList(DECODER.decode, sources), lines)


def _json_values(path: Path, text: str) -> Iterator[tuple[int, str, Any]]:
    """Each value, after its line and its text."""
    end, line = 0, 1
    while found := _NOT_SPACE.search(text, end):
        start = found.start()
        line += text.count("\n", end, start)
        try:
            value, end = DECODER.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise UserError(
                f"{path}, line {line}: it is not valid JSON ({error})", "mend it", code="data_malformed"
            ) from None
        except (UserError, RecursionError) as error:
            line += text.count("\n", start, _failing_item(text, start))
            raise placed(f"{path}, line {line}", error if isinstance(error, UserError) else too_deep()) from None
        yield line, text[start:end], value
        line += text.count("\n", start, end)


def _failing_item(text: str, start: int) -> int:
    """Where the item begins that a list or an object cannot be read for, as one list may be the whole file."""
    for _ in range(2):
        at = start + 1
        if text[start] not in "[{":
            break
        try:
            while found := re.compile(r"[^\s,:]").search(text, at):
                _, at = DECODER.raw_decode(text, start := found.start())
        except (UserError, RecursionError, ValueError):
            continue
    return start


def _list_in(whole: Any, known_columns: Collection[str]) -> list[Any] | None:
    """The rows that a file's only value lists. None if that value is itself a row."""

    def is_row(value: Any) -> bool:
        return isinstance(value, dict) and any(column_key(name) in known_columns for name in value)

    if not isinstance(whole, dict):
        return whole if isinstance(whole, list) else None
    lists = [each for each in whole.values() if isinstance(each, list)]
    holds_rows = not is_row(whole) or (lists == [whole.get("conversations")] and any(map(is_row, lists[0])))
    return lists[0] if len(lists) == 1 and holds_rows else None


def _check_rows(prefix: str, rows: Iterator[tuple[int, int, Any]]) -> list[str]:
    """Each row comes after its number and the length of its own text, if it has one. Returns the columns' names."""
    names: dict[str, Any] = {}
    not_finite = []
    for number, characters, row in rows:
        try:
            _check_size(characters)
            if not isinstance(row, dict):
                raise UserError(
                    "it is no object", 'write each problem as {"prompt": ..., "answer": ...}', code="data_malformed"
                )
            if not check_value(row):
                not_finite.append(number)
            names.update(row)
            _check_width(len(names))
        except UserError as error:
            raise placed(f"{prefix} {number}", error) from None
    if not_finite:
        log.warning(
            "%s %d: it holds NaN or Infinity, which JSON lacks, so graders get null (%d such rows)",
            *(prefix, not_finite[0], len(not_finite)),
        )
    return list(names)


def _read_csv(path: Path, text: str, known_columns: Collection[str]) -> TextTable:
    """Cells keep the white space at their end, and in quotes at their start, which a raw prompt may need."""
    csv.field_size_limit(2**31 - 1)
    delimiter, header_at = _find_header(text, "\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|", known_columns)
    reader = csv.reader(_lines(text), delimiter=delimiter, strict=True, skipinitialspace=True)
    header: list[str] = []
    lines, records, line = [], [], 1
    try:
        for at, record in enumerate(reader):
            cells = [each.strip() for each in record]
            if at == header_at:
                _check_header(header := cells)
            elif at > header_at and any(cells) and cells not in (header, ["```"]):
                _check_record(cells, header, delimiter)
                lines.append(line)
                records.append(record)
            line = reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"{path}, line {line}: its quotes do not pair up ({error})",
            "double a quote in a cell",
            code="data_malformed",
        ) from None
    except UserError as error:
        raise placed(f"{path}, line {line}", error) from None

    def row(record: list[str]) -> Row:
        return {name: cell for name, cell in zip(header, record + [""] * len(header), strict=False) if name}

    table = TextTable(f"{path}, line", list(filter(None, header)), LazyList(row, records), lines)
    table.delimiter = delimiter
    return table


def _lines(text: str) -> Iterator[str]:
    """A StringIO would copy the text, at four bytes a character."""
    return (found[0] for found in _LINE.finditer(text))


def _find_header(text: str, delimiters: str, known_columns: Collection[str]) -> tuple[str, int]:
    """Of the first rows, the one with the most known names; and of those, the first with the most cells."""
    best, found = (0, 0), (delimiters[0], 0)
    for delimiter in delimiters:
        rows = csv.reader(_lines(text), delimiter=delimiter, skipinitialspace=True)
        for at, cells in enumerate(islice(rows, HEADER_WITHIN_ROWS)):
            known = sum(column_key(each) in known_columns for each in cells)
            if (merit := (known, sum(map(bool, cells)))) > best:
                best, found = merit, (delimiter, at)
    return found


def _check_header(header: list[str]) -> None:
    _check_width(len(header))
    check_value(header)
    counts = Counter(map(column_key, header))
    if repeated := [each for each in header if each and counts[column_key(each)] > 1]:
        raise UserError(f"two columns are called {repeated[0]!r:.60}", "rename one", code="data_malformed")


def _check_record(cells: list[str], header: list[str], delimiter: str) -> None:
    _check_size(sum(map(len, cells)))
    check_value(cells)
    if any(cells[len(header) :]):
        raise UserError(
            f"it has {len(cells)} cells, and the header {len(header)}",
            f"put double quotes around a cell that holds {delimiter!r}",
            code="data_malformed",
        )


def _check_width(columns: int) -> None:
    if columns > limits.COLUMNS:
        raise UserError(f"there are over {limits.COLUMNS} columns", "keep those that you need", code="data_too_large")


def _check_size(characters: int) -> None:
    if characters > limits.ROW_CHARACTERS:
        raise UserError(
            f"it has over {limits.ROW_CHARACTERS} characters",
            "keep large contents in files that your reward opens",
            code="data_too_large",
        )
