"""A user's data as a table, whatever its format, and the columns of one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from grpo_trainer.data.values import object_in
from grpo_trainer.errors import UserError

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
Row = dict[str, Any]
Item = TypeVar("Item")


class Table(ABC):
    """Rows that are made only when they are asked for."""

    names: list[str]
    """Of its columns, as the file spells them."""
    delimiter = ""
    """Of a CSV file, all of whose cells are text."""
    folder = Path()
    """Where the paths in its cells begin."""
    null_filled: Collection[str] = ()
    """The columns in which every object has been given every other object's keys, as null."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def row(self, at: int) -> Row: ...

    @abstractmethod
    def place(self, at: int) -> str:
        """Where a row stands, for a message: "sums.csv, line 7"."""

    def scan(self, names: Collection[str]) -> Iterator[Row]:
        """Every row, with at least these columns."""
        return map(self.row, range(len(self)))

    def plain_chats(self, name: str) -> Iterator[str] | None:
        """The `repr` of each cell, if the whole column is seen at once to hold only users' and system's texts."""
        return None


def placed(place: str, error: UserError) -> UserError:
    """An error about a value, with where the value stands."""
    return UserError(f"{place}: {error.cause}", error.remedy, code=error.code)


def column_key(name: str) -> str:
    """A column's name without its letter case, spaces or hyphens."""
    return "_".join(name.strip().lower().replace("-", " ").split())


@dataclass(frozen=True)
class Column:
    """A column, or a member of the objects in one, in any spelling."""

    name: str
    spellings: tuple[str, ...]
    """Rows of JSON need not agree on one."""
    members: tuple[str, ...] = ()

    @classmethod
    def find(cls, table: Table, head: list[Row], name: str) -> "Column | None":
        """The column, if any of the rows in `head` has it. A dot in the name reaches into an object."""
        for outer, *members in ([name], name.split(".")):
            spellings = tuple(each for each in table.names if column_key(each) == column_key(outer))
            column = cls(name, spellings, tuple(map(column_key, members)))
            if any(column.of(row, absent=...) is not ... for row in head):
                return column
        return None

    def of(self, row: Row, absent: Any = None) -> Any:
        """The row's cell."""
        value = absent
        for spelling in self.spellings:
            value = row.get(spelling, value)
        for member in self.members:
            holder = value if isinstance(value, dict) else object_in(value)
            if not isinstance(holder, dict):
                return absent
            if member not in holder:
                holder = {column_key(name): each for name, each in holder.items()}
            value = holder.get(member, absent)
        return value


class LazyList(Sequence[Item]):
    """A read-only list whose item i is `make(keys[i])`, made each time that it is asked for."""

    def __init__(self, make: Callable[[Any], Item], keys: Any) -> None:
        self._make, self._keys = make, keys

    def __len__(self) -> int:
        return len(self._keys)

    def __getitem__(self, at: Any) -> Any:
        return list(map(self._make, self._keys[at])) if isinstance(at, slice) else self._make(self._keys[at])

    def __iter__(self) -> Iterator[Item]:
        return map(self._make, self._keys)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

    def __add__(self, other: Sequence[Item]) -> list[Item]:
        return [*self, *other]
