"""One step of learning: from groups to new weights. It runs on every rank, and knows no server or queue."""

import gc
import logging
import math
import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext

import torch
from torch import Tensor
from transformers import PreTrainedModel

from grpo_trainer.config.roles import TrainConfig
from grpo_trainer.errors import UserError
from grpo_trainer.models.trained import trained_parameters
from grpo_trainer.monitoring.run_dir import Metrics
from grpo_trainer.ranks import team
from grpo_trainer.ranks.exhaustion import is_out_of_memory, out_of_memory
from grpo_trainer.ranks.stored import own_model
from grpo_trainer.trainer.gradients import Batch, PassStats, Reference
from grpo_trainer.trainer.logprobs import Scorer, recompute_layers
from grpo_trainer.trainer.loss import Loss
from grpo_trainer.trainer.metrics import pass_metrics
from grpo_trainer.trainer.optimizer import Optimizer, learning_rate
from grpo_trainer.trainer.packing import Pack
from grpo_trainer.trainer.samples import Sample, samples_of
from grpo_trainer.trainer.symptoms import Symptoms
from grpo_trainer.wire.rollouts import Group
from grpo_trainer.wire.weights import WeightVersion

log = logging.getLogger(__name__)

LARGEST_LOSS_SCALE = 2.0**16
STEPS_BETWEEN_DOUBLINGS = 100


class Learner:
    def __init__(
        self, config: TrainConfig, model: PreTrainedModel, loss: Loss, seed: int, sums_on_device: bool = False
    ) -> None:
        """`sums_on_device` lets an offloaded optimizer move the gradient once a step."""
        self.model, self._config, self._loss, self._seed = model, config, loss, seed
        embeddings = [each.weight for each in model.modules() if isinstance(each, torch.nn.Embedding)]
        self.optimizer = Optimizer(trained_parameters(model, config), config, embeddings, sums_on_device)
        self._token_budget = config.token_budget
        self._scales_loss = model.dtype == torch.float16
        self.loss_scale = LARGEST_LOSS_SCALE if self._scales_loss else 1.0
        self._policy = Scorer(model)
        self._frozen_models: list[PreTrainedModel] = []
        self._reference = self._open_reference() if config.kl_coef else None
        self._symptoms = Symptoms(config)
        if config.gradient_checkpointing and not recompute_layers(model):
            raise UserError(
                "This model has no layers that can be recomputed",
                "leave out --gradient-checkpointing",
                code="cannot_recompute",
            )

    def learn(
        self,
        step: int,
        groups: list[Group],
        version: WeightVersion | None = None,
        before_write: Callable[[], None] = lambda: None,
    ) -> Metrics:
        """`version` names the model's weights, if they are published."""
        config, started = self._config, time.monotonic()
        # So a seed and a step are the whole random state.
        torch.manual_seed(hash((self._seed, step)) + team.current.rank)
        scaled = self._loss.objective.scaled_advantages
        samples = [sample for group in groups for sample in samples_of(group, config, scaled)]
        batch = Batch(samples, self._policy, self._loss, self._token_budget, version, self._reference)
        lr = learning_rate(config, step, config.training_steps)
        if self._scales_loss and step % STEPS_BETWEEN_DOUBLINGS == 0:
            self.loss_scale = min(2 * self.loss_scale, LARGEST_LOSS_SCALE)

        passes, applied, writing_seconds = [], 0, 0.0
        for _ in range(config.updates_per_batch):
            stats, norm = self._gradient(batch)
            passes.append((stats, norm))
            if skipped := _reason_to_skip(samples, stats, norm):
                break
            before_write()
            began = time.monotonic()
            self.optimizer.step(lr)
            applied, writing_seconds = applied + 1, writing_seconds + time.monotonic() - began
        self.optimizer.zero_grad()

        metrics = pass_metrics(passes, time.monotonic() - started)
        metrics |= {"train/lr": lr, "train/skipped": None if applied else skipped, "time/optimizer": writing_seconds}
        if self._scales_loss:
            metrics["train/loss_scale"] = self.loss_scale
        if team.current.rank == 0:
            self._symptoms.examine(groups, passes[0][0], metrics)
        return metrics

    def tensors(self) -> Iterator[Tensor]:
        """All that it holds between steps."""
        for model in (self.model, *self._frozen_models):
            yield from model.parameters()
        for _, state in self.optimizer.state():
            yield from (each for each in state.values() if isinstance(each, Tensor))

    def _gradient(self, batch: Batch) -> tuple[PassStats, float]:
        """After an overflow in float16 the batch is computed again at a smaller scale, and so is not lost."""
        scale = self.loss_scale
        while True:
            stats = self._passes_that_fit(batch, scale)
            if math.isfinite(norm := self.optimizer.clip_gradient(self._config.max_grad_norm, scale)):
                self.loss_scale = scale
            if math.isfinite(norm) or scale <= 1:
                return stats, norm
            scale /= 4

    def _passes_that_fit(self, batch: Batch, loss_scale: float) -> PassStats:
        """Compute the batch's gradient. Out of memory, start again with micro-batches of half the size.

        The weights are untouched until the optimizer steps, and the cuts do not change the gradient.
        """
        while True:
            self.optimizer.zero_grad()
            try:
                return batch.accumulate_gradients(loss_scale)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
            # Only outside the handler are the failed pass's tensors free, as its traceback holds them.
            self.optimizer.zero_grad()
            gc.collect()
            torch.cuda.empty_cache()
            if team.current.size > 1:  # The other ranks are inside a collective, and cannot start again.
                raise out_of_memory(
                    f"on rank {team.current.rank}, with --micro-batch-tokens {self._token_budget}", self._config
                )
            if self._token_budget == 0:
                raise out_of_memory("on a single sequence", self._config)
            self._token_budget = batch.widest_pack // 2
            size = f"up to {self._token_budget} tokens" if self._token_budget else "one sequence"
            log.warning("out of memory; computing the step again, and going on with micro-batches of %s", size)
            batch.cut(self._token_budget)

    def _open_reference(self) -> Reference:
        """Always the model that the run began with. Under LoRA that is the base, without its adapter."""
        lora, model = self._config.uses_lora, self.model
        if not lora:
            dtype = str(model.dtype).removeprefix("torch.")
            self._frozen_models.append(own_model(self._config.model_name, dtype).requires_grad_(False))
        scorer = self._policy if lora else Scorer(*self._frozen_models)

        @torch.no_grad()
        def score(pack: Pack) -> Tensor:
            with model.disable_adapter() if lora else nullcontext(), scorer.scoring(pack) as (logprobs, _):
                return logprobs

        return score


def _reason_to_skip(samples: list[Sample], stats: PassStats, norm: float) -> str | None:
    if norm == 0 and not any(sample.advantages.any() for sample in samples):
        return "tied" if samples else "empty"
    return None if math.isfinite(norm + stats.loss) else "not_finite"
