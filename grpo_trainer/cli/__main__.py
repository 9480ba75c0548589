"""`python -m grpo_trainer.cli ROLE FLAGS`: how the launcher starts a role without relying on PATH."""

import sys

from grpo_trainer.cli.commands import run_command
from grpo_trainer.launcher.processes import follow_parent

if __name__ == "__main__":
    follow_parent()
    run_command(sys.argv[1], sys.argv[2:])
