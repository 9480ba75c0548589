"""Environments: where prompts come from, and how answers are graded. Subclass `Environment` to write one."""

from grpo_trainer.envs.base import Environment, MultiTurnEnvironment, Step
from grpo_trainer.wire.problems import Problem

__all__ = ["Environment", "MultiTurnEnvironment", "Problem", "Step"]
