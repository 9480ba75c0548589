"""`python -m grpo_trainer.cli ROLE FLAGS`: how the launcher starts a role without relying on PATH."""

import sys

from grpo_trainer.cli.commands import run_command
from grpo_trainer.launcher.processes import GRACE_SECONDS, SAVING_SECONDS, follow_parent

if __name__ == "__main__":
    follow_parent(SAVING_SECONDS if sys.argv[1] == "train" else GRACE_SECONDS)
    run_command(sys.argv[1], sys.argv[2:])
