"""Grades every GSM8K reference solution against its own answer and a changed one, and times the grader."""

import argparse
import asyncio
import time

from grpo_trainer.config.tasks import TaskOptions
from grpo_trainer.envs.task import load_task
from grpo_trainer.grading.graders import gsm8k
from grpo_trainer.grading.rubric import open_rubric
from grpo_trainer.wire.grading import Item, ScoreRequest


async def through_workers(items: list[Item], options: TaskOptions) -> tuple[list[float], float]:
    async with open_rubric({"gsm8k": 1.0}, options.graders) as rubric:
        started = time.monotonic()
        requests = [ScoreRequest(items[at : at + 8]) for at in range(0, len(items), 8)]
        grades = [grade for each in await asyncio.gather(*map(rubric.score, requests)) for grade in each.total.grades]
        assert len(rewards := [each for each in grades if isinstance(each, float)]) == len(items)
        return rewards, time.monotonic() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="a folder with train.jsonl and test.jsonl; by default the hub's")
    options = TaskOptions.from_flags(env="gsm8k", data=parser.parse_args().data)
    task = load_task(options)
    solutions = [each.columns["solution"] for each in task.train + task.held_out]
    golds = [int(each.rpartition("####")[2].replace(",", "")) for each in solutions]  # By no code of the grader's.

    for name, answers in (("its own answer", golds), ("that plus 1", [each + 1 for each in golds])):
        items: list[Item] = [
            {"completion": text, "answer": str(each)} for text, each in zip(solutions, answers, strict=True)
        ]
        started = time.monotonic()
        direct = [gsm8k(**item) for item in items]
        seconds = time.monotonic() - started
        isolated, isolated_seconds = asyncio.run(through_workers(items, options))
        assert isolated == direct
        print(
            f"against {name}: {sum(direct):.0f} of {len(items)} score 1; {len(items) / seconds:.0f} a second, "
            f"and {len(items) / isolated_seconds:.0f} through the worker processes"
        )


if __name__ == "__main__":
    main()
