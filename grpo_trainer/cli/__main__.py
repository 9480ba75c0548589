"""`python -m grpo_trainer.cli ROLE FLAGS`: how the launcher starts a role without relying on PATH."""

import sys

from grpo_trainer.base.processes import Parent
from grpo_trainer.cli.commands import COMMANDS

if __name__ == "__main__":
    if parent := Parent.taken_from(sys.argv):
        parent.follow()
    if len(sys.argv) < 2 or sys.argv[1] not in COMMANDS:
        sys.exit(f"Name a command first: {', '.join(COMMANDS)}.")
    COMMANDS[sys.argv[1]](sys.argv[2:], parent)
