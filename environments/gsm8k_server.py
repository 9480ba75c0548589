"""GSM8K as an environment server. It takes the flags of grpo-env, such as --data, and stands for --env gsm8k."""

import sys

from grpo_trainer.cli.commands import env

if __name__ == "__main__":
    flags = sys.argv[2:] if sys.argv[1:2] == ["serve"] else sys.argv[1:]  # Atropos's environments take that word.
    env(["--env", "gsm8k", *flags])
