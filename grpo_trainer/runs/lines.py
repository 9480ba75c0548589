"""Reads a few lines of a file that may be gigabytes long."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

BLOCK_BYTES = 2**16


def lines_from_end(path: Path) -> Iterator[tuple[bytes, int]]:
    """Each line, with the offset at which it ends. The last comes first."""
    with open(path, "rb") as file:
        end = file.seek(0, os.SEEK_END)
        while end:
            start = file.seek(line_start(file, end - 1))
            yield file.read(end - start), end
            end = start


def line_start(file: BinaryIO, offset: int) -> int:
    """Where the line begins that holds the byte at this offset."""
    while offset:
        block = file.seek(max(offset - BLOCK_BYTES, 0))
        if (newline := file.read(offset - block).rfind(b"\n")) >= 0:
            return block + newline + 1
        offset = block
    return 0
