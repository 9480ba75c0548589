"""`python -m grpo_trainer.cli ROLE FLAGS`: how the launcher starts a role without relying on PATH."""

import sys

from grpo_trainer.cli.commands import COMMANDS
from grpo_trainer.launcher.processes import follow_parent

if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1] not in COMMANDS:
        sys.exit(f"Name a command first: {', '.join(COMMANDS)}.")
    follow_parent()
    COMMANDS[sys.argv[1]](sys.argv[2:])
