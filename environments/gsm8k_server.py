"""GSM8K as an environment to copy: where the problems come from, how they are posed, and how they are graded.

    grpo-run --model MODEL --env environments/gsm8k_server.py:Gsm8k

As a script it is an environment server, which also takes the command line of Atropos's own:

    python environments/gsm8k_server.py --data FOLDER --eval-limit 200
    python environments/gsm8k_server.py serve --env.group_size 8 --openai.base_url http://127.0.0.1:9001/v1
"""

import os
import re
import sys
from decimal import Decimal

from grpo_trainer.base.logs import log_to_stderr
from grpo_trainer.cli.commands import env
from grpo_trainer.envs import Environment, Problem
from grpo_trainer.envs.atropos_flags import translate
from grpo_trainer.errors import UserError

SERVED = "gsm8k"
"""What the script serves: the built-in task, which takes --data. In your copy, write f"{__file__}:Gsm8k"."""
INSTRUCTION = 'Reason step by step, then give the final number on a line of its own, as "#### N".'
MARKED_NUMBER = re.compile(r"####\s*\$?(-?\d[\d,]*(?:\.\d+)?)")


def marked_number(text: str) -> Decimal | None:
    """The number after the last ####."""
    found = MARKED_NUMBER.findall(text)
    return Decimal(found[-1].replace(",", "")) if found else None


class Gsm8k(Environment):
    """Each grading process makes an instance of its own, so the data is loaded only where it is asked for."""

    def train_problems(self) -> list[Problem]:
        return self.problems("train")

    def eval_problems(self) -> list[Problem]:
        return self.problems("test")

    def problems(self, split: str) -> list[Problem]:
        """From the hub, or from the folder in GSM8K_DIR, which has train.jsonl and test.jsonl."""
        from datasets import load_dataset

        source = [folder] if (folder := os.environ.get("GSM8K_DIR")) else ["openai/gsm8k", "main"]
        rows = load_dataset(*source, split=split)
        return [Problem(f"{row['question']}\n{INSTRUCTION}", str(marked_number(row["answer"]))) for row in rows]

    def reward(self, problem: Problem, completion: str) -> float:
        """1 counts as correct. A little for the right format keeps a weak model's groups from all being tied."""
        if (number := marked_number(completion)) is None:
            return 0.0
        return 1.0 if number == Decimal(problem.answer) else 0.1


if __name__ == "__main__":
    log_to_stderr(env.name)
    try:
        flags = translate(sys.argv[1:])
    except UserError as error:
        print(f"{env.name}: error: {error}", file=sys.stderr)
        sys.exit(error.EXIT_CODE)
    env(["--env", SERVED, *flags])
