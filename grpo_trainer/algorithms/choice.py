"""The algorithms that --algorithm names."""

from grpo_trainer.algorithms.algorithm import Algorithm
from grpo_trainer.algorithms.distill import Distillation
from grpo_trainer.algorithms.ppo import PPO
from grpo_trainer.algorithms.sft import Supervised
from grpo_trainer.config.training import AlgorithmOptions

ALGORITHMS: dict[str, type[Algorithm]] = {
    "grpo": Algorithm,
    "sft": Supervised,
    "ppo": PPO,
    "distill": Distillation,
}


def make_algorithm(options: AlgorithmOptions, seq_len: int) -> Algorithm:
    """The algorithm that the flags ask for."""
    return ALGORITHMS[options.algorithm](options, seq_len)
