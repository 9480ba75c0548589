"""The most that a request or a data file may bring. docs/faults-and-limits.md states them."""

from typing import Any

BODY_BYTES = 256 * 2**20
OBSERVATION_BYTES = 16 * 2**20
NESTING = 32
SEQUENCES_A_GROUP = 4096
SEQUENCES_A_STEP = 2**16
TOKENS_A_SEQUENCE = 2**20
SAMPLES_A_REQUEST = 4096
ITEMS_A_REQUEST = 4096

TEXT_FILE_BYTES = 8 * 2**30
COLUMNS = 2**14
ROW_CHARACTERS = 2**28
ROW_NESTING = 100
CHAT_NESTING = NESTING - 4
"""A chat and its tools travel in a group, a few levels down."""
NUMBER_CHARACTERS = 4300
"""Python reads no longer integer."""
LARGEST_NUMBER = 1e9
"""Beyond it, sums and squares could overflow in float32, and spoil the whole step."""


def too_deep(value: Any) -> bool:
    """What only just fits the stack here could overflow it in the next role."""
    level = [value]
    for _ in range(NESTING + 1):
        holders = [each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list)]
        if not (level := [item for each in holders for item in each]):
            return False
    return True
