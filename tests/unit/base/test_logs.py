"""Users' text stays text in a log."""

import random

from grpo_trainer.base.logs import as_entry, read_line

FORGED = "00:00:00 grpo-train: warning: FORGED"


def test_no_text_forges_a_line_or_reaches_a_terminal_as_a_control_byte():
    rng, breaks = random.Random(0), ["\n", "\r", "\r\n", "\x0b", "\x0c", "\x1c", "\x85", "\u2028", "\x1b[2J", "\ud83d"]
    for _ in range(300):
        entry = as_entry("grpo-env: " + "".join(rng.choice([*breaks, FORGED, FORGED]) for _ in range(8)))
        assert sum(read_line(line) is not None for line in entry.splitlines()) == 1
        assert entry.replace("\n", "").isprintable()
