"""PPO's critic: a linear value head on the policy's last hidden state, and its update.

The head is no part of the model, so no bridge sends it and no saved model holds it. Its loss stops at the hidden
state: it cannot move the policy, needs no loss scale, and joins none of FSDP's collectives.

The loss is quadratic in the head, so an update is a damped Newton step. Hidden states point mostly one way, and Adam
spends tens of steps on undoing what the mean return has done to its weights: its values are worse than a constant.
"""

import math
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.nn.functional import normalize, pad
from transformers import PreTrainedModel

from grpo_trainer.algorithms.algorithm import Tokens
from grpo_trainer.algorithms.ppo import clipped_value_loss
from grpo_trainer.config.training import AlgorithmOptions
from grpo_trainer.distributed.ranks import Ranks
from grpo_trainer.wire.episodes import Sample

CRITIC_FILE = "critic/value_head.safetensors"
"""Inside a checkpoint's training state. The reader of the optimizer's shards would take a file beside them for one."""
DAMPING = 3e-3
"""Added to the curvature, so that the head learns slowly along directions in which a batch's states hardly vary."""


class Critic:
    """One rank's copy of the critic. A learner calls it on every rank."""

    def __init__(self, model: PreTrainedModel, options: AlgorithmOptions, ranks: Ranks) -> None:
        self._options, self._ranks = options, ranks
        self.head = torch.zeros(model.get_output_embeddings().in_features + 1, device=ranks.device, dtype=torch.float32)
        """A weight for each of the hidden state's dimensions, and then the bias."""
        self.gradient, self._update = torch.zeros_like(self.head), torch.zeros_like(self.head)
        self._curvature = self.head.new_empty(0)
        self._loss = self._clipped_share = 0.0

    def values(self, hidden: Tensor) -> Tensor:
        """From [token, width] to [token]."""
        return _features(hidden) @ self.head

    def begin_gradient(self) -> None:
        """Forget what earlier micro-batches have added."""
        self.gradient.zero_()
        self._curvature = self.head.new_zeros(len(self.head), len(self.head))
        self._loss = self._clipped_share = 0.0

    @torch.enable_grad()
    def backward(self, hidden: Tensor, tokens: Tokens) -> None:
        """Add a micro-batch's part of the gradient and the curvature. Samples that PPO has not prepared add nothing."""
        if (weights := tokens.arrays.get("value_weights")) is None:
            return
        features, head = _features(hidden), self.head.detach().requires_grad_()
        old, returns = tokens.arrays["old_values"], tokens.arrays["returns"]
        losses, clipped = clipped_value_loss(features @ head, old, returns, self._options.value_clip)
        self.gradient += torch.autograd.grad(loss := (losses * weights).sum(), head)[0]
        self._curvature.addmm_(features.T * weights, features)
        self._loss += loss.item()
        self._clipped_share += float((clipped * weights).sum())

    def finish_gradient(self, samples: list[Sample]) -> tuple[float, dict[str, float | None]]:
        """Sum over the ranks, and work out the update. Returns the gradient's norm, and the metrics."""
        curvature, self._curvature = self._curvature, self.head.new_empty(0)
        if mesh := self._ranks.mesh:
            for part in (self.gradient, curvature):
                dist.all_reduce(part, group=mesh.get_group())
        self._update.zero_()
        if 0 < (norm := float(self.gradient.norm())) < math.inf:  # Now, as a single-copy server is paused for the step.
            curvature.diagonal()[:-1] += DAMPING  # Not the bias's, so that the bias alone takes up the mean return.
            self._update -= self._options.critic_lr * torch.linalg.solve(curvature, self.gradient)
        loss, share = map(sum, zip(*self._ranks.all_gather((self._loss, self._clipped_share)), strict=True))
        return norm, {"value/loss": loss, "value/clipped_share": share, **_measure(samples)}

    def step(self) -> None:
        """Apply the update."""
        self.head += self._update

    def fault(self) -> str | None:
        """Says so if the head is not finite."""
        return None if self.head.isfinite().all() else "the value head is not finite"

    def save(self, state_folder: Path) -> None:
        """Call it on one rank: each holds the whole head, and an update keeps no state."""
        (path := state_folder / CRITIC_FILE).parent.mkdir()
        save_file({"value_head": self.head}, path)

    def load(self, state_folder: Path) -> None:
        """Call it on every rank."""
        self.head.copy_(load_file(state_folder / CRITIC_FILE)["value_head"])


def _features(hidden: Tensor) -> Tensor:
    """Each state's direction, so that one damping suits every model, and a 1 for the bias."""
    return pad(normalize(hidden.detach().float(), dim=-1), (0, 1), value=1.0)


def _measure(samples: list[Sample]) -> dict[str, float | None]:
    """The mean of the values from before any update on these samples, and the share of the returns' variance that
    they explain."""
    if not (valued := [each.arrays for each in samples if np.any(each.arrays.get("value_weights", 0))]):
        return {"value/mean": None, "value/explained_variance": None}
    values = np.concatenate([each["old_values"] for each in valued], dtype=float)
    returns = np.concatenate([each["returns"] for each in valued], dtype=float)
    varies = np.ptp(returns) > 1e-6 * max(abs(returns).max(), abs(values).max())  # By more than float32's rounding.
    explained = float(1 - (returns - values).var() / returns.var()) if varies else None
    return {"value/mean": float(values.mean()), "value/explained_variance": explained}
