"""Teaches SmolLM2-135M-Instruct to multiply with a tool: a template that has tools, a short SFT, and then GRPO.

It needs no GPU. docs/sft.md has what it reaches.
"""

import random
from itertools import combinations, product
from pathlib import Path
from typing import Any

import tyro

import grpo_trainer

Row = dict[str, Any]
TRAINING_PROBLEMS = 1000


def multiply(a: int, b: int) -> int:
    """Multiply two numbers."""
    return a * b


def problem(a: int, b: int) -> Row:
    return {"prompt": f"What is {a} times {b}?", "answer": a * b}


def demonstration(a: int, b: int) -> Row:
    call = {"type": "function", "function": {"name": "multiply", "arguments": {"a": a, "b": b}}}
    return {
        "messages": [
            {"role": "user", "content": problem(a, b)["prompt"]},
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "content": str(a * b)},
            {"role": "assistant", "content": f"It is {a * b}."},
        ]
    }


def main(
    save_path: Path = Path("runs/sft_then_grpo"),
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    engine: str = "transformers",
    sft_steps: int = 12,
    grpo_steps: int = 6,
    held_out: int = 100,
    seed: int = 0,
) -> None:
    numbers = random.Random(seed)
    # With a < b, no held-out product is trained on in the other order.
    pairs = numbers.sample(list(combinations(range(100, 1000), 2)), held_out + TRAINING_PROBLEMS)
    problems = [problem(*numbers.sample(pair, 2)) for pair in pairs]
    common: dict[str, Any] = {
        "eval_data": problems[:held_out],
        "reward": "last_number",
        "tools": [multiply],
        "max_turns": 2,
        "max_new_tokens": 48,
        "engine": engine,
        "batch_size": 1,
        "seed": seed,
    }
    # The times table shows how a call is written. It has no number of the size that is asked for later.
    sft = grpo_trainer.train(
        model,
        [demonstration(a, b) for a, b in product(range(2, 13), repeat=2)],
        algorithm="sft",
        chat_template="add-tools",
        training_steps=sft_steps,
        gradient_accumulation_steps=8,
        lr=1e-4,
        save_path=save_path / "sft",
        **common,
    )
    # The checkpoint has the template.
    grpo = grpo_trainer.train(
        sft.checkpoint,
        problems[held_out:],
        training_steps=grpo_steps,
        group_size=4,
        gradient_accumulation_steps=16,
        max_staleness=0,
        lr=1e-5,
        save_path=save_path / "grpo",
        **common,
    )
    stages = {"with the template": sft.evaluations[0], "after SFT": sft.evaluations[-1]}
    for stage, evaluation in (stages | {"after GRPO": grpo.evaluations[-1]}).items():
        print(f"Held-out accuracy {stage}: {evaluation['eval/accuracy']:.3f} on {evaluation['eval/prompts']} products")


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
