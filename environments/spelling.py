"""An environment to copy from. Train on it with `grpo-run --env environments/spelling.py:Spelling`."""

from grpo_trainer.envs import Environment, Problem

TRAIN_WORDS = ["apple", "bread", "chair", "dance", "eagle", "field", "grape", "house", "lemon", "mouse", "night"]
HELD_OUT_WORDS = ["ocean", "piano", "river", "stone", "tiger"]


def capitals(word: str) -> Problem:
    return Problem(prompt=f"Write the word '{word}' in capital letters.", answer=word.upper())


class Spelling(Environment):
    def train_problems(self) -> list[Problem]:
        return [capitals(word) for word in TRAIN_WORDS]

    def eval_problems(self) -> list[Problem]:
        return [capitals(word) for word in HELD_OUT_WORDS]

    def reward(self, problem: Problem, completion: str) -> float:
        # Partial credit keeps early groups from being tied, and a tied group teaches nothing.
        if problem.answer in completion:
            return 1.0
        return 0.2 if problem.answer.lower() in completion.lower() else 0.0
