"""Environments: where prompts come from, and how answers are graded. Subclass `Environment` to write one."""

from grpo_trainer.envs.base import Environment, MultiTurnEnvironment, Problem, Step

__all__ = ["Environment", "MultiTurnEnvironment", "Problem", "Step"]
