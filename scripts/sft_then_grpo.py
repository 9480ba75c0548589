"""Teaches SmolLM2-135M-Instruct to multiply with a tool: a template that has tools, a short SFT, and then GRPO.

It needs no GPU. docs/sft.md has what it reaches.
"""

import random
from itertools import product
from pathlib import Path
from typing import Any

import tyro

import grpo_trainer

Row = dict[str, Any]


def multiply(a: int, b: int) -> int:
    """Multiply two numbers."""
    return a * b


def problem(a: int, b: int) -> Row:
    return {"prompt": f"What is {a} times {b}?", "answer": a * b}


def demonstration(a: int, b: int, uses_tool: bool) -> Row:
    call = {"type": "function", "function": {"name": "multiply", "arguments": {"a": a, "b": b}}}
    with_tool = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": str(a * b)}]
    question, reply = problem(a, b)["prompt"], f"It is {a * b}."
    turns = with_tool if uses_tool else []
    return {"messages": [{"role": "user", "content": question}, *turns, {"role": "assistant", "content": reply}]}


def main(
    save_path: Path = Path("runs/sft_then_grpo"),
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    engine: str = "transformers",
    sft_steps: int = 12,
    grpo_steps: int = 10,
    held_out: int = 100,
    seed: int = 0,
) -> None:
    numbers = random.Random(seed)
    # With a < b, no held-out product is trained on in the other order.
    pairs = numbers.sample([(a, b) for a, b in product(range(100, 1000), repeat=2) if a < b], held_out + 1000)
    problems = [problem(*numbers.sample(pair, 2)) for pair in pairs]
    demonstrations = [demonstration(a, b, True) for a, b in product(range(2, 13), repeat=2)]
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
    sft = grpo_trainer.train(
        model,
        demonstrations,
        algorithm="sft",
        chat_template="add-tools",
        training_steps=sft_steps,
        gradient_accumulation_steps=8,
        lr=1e-4,
        eval_interval=3,
        save_path=save_path / "sft",
        **common,
    )


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
