"""Teaches a model to multiply with a tool. docs/tools.md explains it."""

import random

import grpo_trainer


def multiply(a: int, b: int) -> int:
    """Multiply two whole numbers.

    Args:
        a: The first number.
        b: The second number.
    """
    return a * b


def correct(completion: str, answer: str) -> float:
    """1 if the last turn has the product."""
    return float(answer in completion.replace(",", ""))


def few_calls(transcript: list[dict]) -> float:
    """A small price for each call."""
    return -0.05 * sum(len(message.get("tool_calls", [])) for message in transcript)


if __name__ == "__main__":
    numbers = random.Random(0)
    pairs = [(numbers.randrange(1000, 10_000), numbers.randrange(1000, 10_000)) for _ in range(400)]
    result = grpo_trainer.train(
        "Qwen/Qwen3-0.6B",
        data=[{"prompt": f"What is {a} times {b}?", "answer": str(a * b)} for a, b in pairs],
        reward=[correct, few_calls],
        tools=[multiply],
        chat_template_kwargs={"enable_thinking": False},
        training_steps=20,
        save_path="runs/tools",
    )
    print(result.checkpoint)
