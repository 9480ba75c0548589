"""PPO's critic: a value head on the policy's last hidden state, with an optimizer of its own.

The head is no part of the model, so no bridge sends it and no saved model holds it. Its loss stops at the hidden
state: it cannot move the policy, needs no loss scale, and joins none of FSDP's collectives.
"""

from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import PreTrainedModel

from grpo_trainer.algorithms.algorithm import Tokens
from grpo_trainer.algorithms.ppo import clipped_value_loss
from grpo_trainer.config.training import OptimizerOptions, TrainingOptions
from grpo_trainer.distributed.ranks import Ranks
from grpo_trainer.trainer.optimizer import Optimizer
from grpo_trainer.wire.episodes import Sample

CRITIC_FILE = "critic/value_head.safetensors"
"""Inside a checkpoint's training state. The reader of the optimizer's shards would take a file beside them for one."""


class ValueHead(nn.Linear):
    """A linear map of the hidden state's direction, in float32. It begins at zero."""

    def __init__(self, width: int, device: torch.device) -> None:
        super().__init__(width, 1, device=device, dtype=torch.float32)

    def reset_parameters(self) -> None:
        """Without a random number, so every rank has the same head."""
        for parameter in self.parameters():
            nn.init.zeros_(parameter)

    def forward(self, hidden: Tensor) -> Tensor:
        """From [token, width] to [token]."""
        return super().forward(nn.functional.normalize(hidden.detach().float(), dim=-1)).squeeze(-1)


class Critic:
    """One rank's copy of the critic. A learner calls it on every rank."""

    def __init__(self, model: PreTrainedModel, options: TrainingOptions, ranks: Ranks) -> None:
        self.head = ValueHead(model.get_output_embeddings().in_features, ranks.device)
        self._options, self._ranks = options, ranks
        self._parameters: dict[str, Tensor] = dict(self.head.named_parameters(prefix="value_head"))
        self.optimizer = Optimizer(self._parameters, OptimizerOptions(), ranks)
        self._loss = self._clipped_share = 0.0

    def zero_grad(self) -> None:
        """Begin a gradient. It is zero and not None, since a rank without samples must join the sum over ranks."""
        self.optimizer.zero_grad()
        self._loss = self._clipped_share = 0.0
        with torch.enable_grad():
            (self.head.weight.sum() + self.head.bias.sum()).mul(0).backward()

    @torch.enable_grad()
    def backward(self, hidden: Tensor, tokens: Tokens) -> None:
        """Add a micro-batch's part of the gradient. Samples that PPO has not prepared add nothing."""
        if (weights := tokens.arrays.get("value_weights")) is not None:
            old, returns = tokens.arrays["old_values"], tokens.arrays["returns"]
            losses, clipped = clipped_value_loss(self.head(hidden), old, returns, self._options.learning.value_clip)
            (loss := (losses * weights).sum()).backward()
            self._loss += loss.item()
            self._clipped_share += float((clipped * weights).sum())

    def clip_gradient(self, samples: list[Sample]) -> tuple[float, dict[str, float | None]]:
        """Sum the gradient over the ranks, and clip it apart from the policy's. Returns its norm, and the metrics."""
        norm = self.optimizer.clip_gradient(self._options.optimization.max_grad_norm)
        loss, share = map(sum, zip(*self._ranks.all_gather((self._loss, self._clipped_share)), strict=True))
        return norm, {
            "value/loss": loss,
            "value/clipped_share": share,
            "value/grad_norm": norm,
            "value/explained_variance": explained_variance(samples),
        }

    def step(self) -> str | None:
        """Apply the gradient. Names a parameter that is then not finite."""
        self.optimizer.step(self._options.learning.critic_lr)
        return self.optimizer.fault_in_weights()

    def tensors(self) -> dict[str, Tensor]:
        """The head and its optimizer's state, by name."""
        states = self.optimizer.state()
        return self._parameters | {f"{name}/{key}": value for name, state in states for key, value in state.items()}

    def save(self, state_folder: Path) -> None:
        """Call it on one rank: each holds all of it."""
        (path := state_folder / CRITIC_FILE).parent.mkdir()
        save_file({name: tensor.detach() for name, tensor in self.tensors().items()}, path)

    @torch.no_grad()
    def load(self, state_folder: Path) -> None:
        stored = load_file(state_folder / CRITIC_FILE)
        for name, tensor in self.tensors().items():
            tensor.copy_(stored[name])


def explained_variance(samples: list[Sample]) -> float | None:
    """The share of the returns' variance that the values from before the update explain. None if there is none."""
    if not (valued := [each.arrays for each in samples if np.any(each.arrays.get("value_weights", 0))]):
        return None
    values, returns = (
        np.concatenate([each[name] for each in valued], dtype=float) for name in ("old_values", "returns")
    )
    if np.ptp(returns) <= 1e-6 * max(abs(returns).max(), abs(values).max()):  # Equal, but for float32's rounding.
        return None
    return float(1 - (returns - values).var() / returns.var())
