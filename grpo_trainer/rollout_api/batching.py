"""Chooses the waiting groups that fill a batch exactly."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple


class Entry(NamedTuple):
    """A waiting group. Entries sort oldest first: by version, then by arrival."""

    version: int
    id: int
    env_id: int
    size: int


def choose_batch(entries: list[Entry], total: int, minimums: Mapping[int, int]) -> list[Entry] | None:
    """The oldest groups that fill the batch, with at least `minimums[env_id]` episodes from those environments."""
    owed = Counter(minimums)
    required: list[Entry] = []
    rest: list[Entry] = []
    for entry in entries:
        (required if owed[entry.env_id] > 0 else rest).append(entry)
        owed[entry.env_id] -= entry.size
    if +owed:
        return None
    # If the sizes leave no way to keep the minimums, they give way.
    for taken, pool in ((required, rest), ([], entries)):
        chosen = oldest_exact_fill((entry.size for entry in pool), total - sum(entry.size for entry in taken))
        if chosen is not None:
            return sorted(taken + [pool[index] for index in chosen])
    return None


def oldest_exact_fill(sizes: Iterable[int], total: int) -> list[int] | None:
    """The indices of sizes that add up to `total`, reaching no further into the queue than they must."""
    if total <= 0:
        return [] if total == 0 else None
    seen: list[tuple[int, int]] = []  # Each size, and the sums that were reachable before it, as a set of bits.
    reachable = 1
    for size in sizes:
        seen.append((size, reachable))
        reachable = (reachable | reachable << size) & ((2 << total) - 1)
        if reachable >> total:
            chosen = []
            for index, (size, without) in reversed(list(enumerate(seen))):
                if not without >> total & 1:
                    chosen.append(index)
                    total -= size
            return chosen[::-1]
    return None
