"""From samples to new weights: forward and backward passes, and the optimizer. It knows no server or queue."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from grpo_trainer.algorithms.algorithm import Loss
from grpo_trainer.config.training import TrainingOptions
from grpo_trainer.errors import UserError
from grpo_trainer.model.logprobs import Scorer, recompute_layers
from grpo_trainer.model.model import Model
from grpo_trainer.trainer.batcher import FILLER, Batcher, in_order
from grpo_trainer.trainer.critic import Critic
from grpo_trainer.trainer.frozen import frozen_models
from grpo_trainer.trainer.micro_batch import apply_loss, common_arrays, logprobs_of, measure, split_by_sample, tokens_of
from grpo_trainer.trainer.optimizer import Optimizer, not_finite, policy_learning_rate
from grpo_trainer.trainer.stats import PassStats
from grpo_trainer.trainer.teacher import Teacher, open_teacher
from grpo_trainer.wire.episodes import Floats, Sample
from grpo_trainer.wire.weights import WeightVersion

LARGEST_LOSS_SCALE = 2.0**16
STEPS_BETWEEN_DOUBLINGS = 100
SPARED_FOR_EACH_MEASURED = 8
Passed = tuple[PassStats, dict[int, Floats]]
"""All ranks' sums, and each scored sample's log-probs by its index."""


class Learner:
    """Trains a model. Make it with `create`; its public methods are called on the leader, and run on every rank."""

    def __init__(self, model: Model, options: TrainingOptions, seed: int, sums_on_device: bool) -> None:
        self.model, self._ranks, self._options, self._seed = model, model.ranks, options, seed
        module, parameters = model.module, model.trained_parameters(options.train_layer_indices)
        embeddings = [layer for layer in module.modules() if isinstance(layer, torch.nn.Embedding)]
        self.optimizer = Optimizer(parameters, options.optimization, model.ranks, embeddings, sums_on_device)
        self.updates = 0
        """How many optimizer steps have been begun."""
        self.last_update: tuple[int | None, PassStats] | None = None
        """The step and the stats of the last optimizer step, if it was finished."""
        self._scales_loss = module.dtype == torch.float16
        self.loss_scale = LARGEST_LOSS_SCALE if self._scales_loss else 1.0
        self._policy = Scorer(module, model.processor)
        self._frozen = frozen_models(model, self._policy, options.learning)
        self._teacher: Teacher | None = None
        self.critic = Critic(module, options.learning, model.ranks) if options.learning.has_critic else None
        self._batcher = Batcher(model.ranks, options, self.optimizer.zero_grad)
        self._step: int | None = None
        self._pending: PassStats | None = None
        """Of the gradient that waits for the optimizer."""
        self._annotating_seconds = 0.0
        if options.gradient_checkpointing and not recompute_layers(module):
            raise UserError(
                "This model has no layers that can be recomputed",
                "leave out --gradient-checkpointing",
                code="cannot_recompute",
            )

    @staticmethod
    def create(model: Model, options: TrainingOptions, seed: int = 0, sums_on_device: bool = False) -> "Learner":
        """Make a learner on every rank. `sums_on_device` lets an offloaded optimizer move the gradient once a step."""
        # A teacher is checked before the ranks load it, since a refusal there would end them.
        teacher = open_teacher(options, model.spec, lambda each: learner._frozen_logprobs("teacher", each))
        learner = model.ranks.create(Learner, model, options, seed, sums_on_device)
        learner._teacher = teacher
        return learner

    def reference_logprobs(self, samples: list[Sample]) -> list[Floats]:
        """Each sample's log-probs under the model that the run began with. Under LoRA it takes no copy."""
        if "reference" not in self._frozen:
            raise UserError("This learner keeps no reference model", "give it a --kl-coef", code="flag_missing")
        with self._annotating():
            return self._frozen_logprobs("reference", samples)

    def teacher_logprobs(self, samples: list[Sample]) -> list[Floats]:
        """Each sample's log-probs under --teacher, at the sample's temperature. NaN where the teacher has none."""
        if self._teacher is None:
            raise UserError("This learner has no teacher", "give it a --teacher", code="flag_missing")
        with self._annotating():
            return self._teacher.logprobs(samples)

    def logprobs(self, samples: list[Sample]) -> list[Floats]:
        """Each sample's log-probs under the model as it is now, with no gradient and no dropout."""
        return in_order(self._ranks.run_and_gather(self._score_policy, samples))  # Its time counts towards no step.

    def values(self, samples: list[Sample]) -> list[Floats]:
        """For each sample, the critic's value before each trained token."""
        if not self.critic:
            raise UserError("This learner has no critic", "give it --algorithm ppo", code="flag_missing")
        with self._annotating():
            return in_order(self._ranks.run_and_gather(self._score_values, samples))

    def forward_backward(self, samples: list[Sample], loss: Loss, step: int) -> PassStats:
        """Compute the gradient of the loss over all samples, and clip it. `step` sets the rate and the random numbers.

        It writes this pass's log-probs into each sample that has no `old_logprobs`, for any further update on it.
        """
        return self._run_passes(self._gradient, list(samples), loss, step)

    def add_gradient(self, samples: list[Sample], loss: Loss, step: int, scale: float) -> PassStats:
        """For a batch that comes in parts: add `scale` times a part's gradient to the step's. See overlap.py."""
        return self._run_passes(self._add_gradient, samples, loss, step, scale)

    def finish_gradient(self, stats: PassStats, scale: float) -> None:
        """Divide the sum of the parts by `scale`, and clip it. `stats` are those of all parts."""
        self._ranks.run(self._finish_gradient, stats, scale)

    def optimizer_step(self) -> None:
        """Apply the last gradient, unless its stats say `skipped`. Call it inside `bridge.updating()`."""
        if not self.model.writable:
            cause = "optimizer_step() would change the weights without the servers' knowledge"
            raise UserError(cause, "call it inside 'with bridge.updating():'", code="update_outside_bridge")
        if stats := self._pending:
            self.updates, self.last_update = self.updates + 1, None
            began = time.monotonic()
            if fault := next(filter(None, self._ranks.run_and_gather(self._apply, stats.lr)), None):
                raise not_finite(fault)  # Now, before a server samples from them.
            stats.optimizer_seconds = time.monotonic() - began
            self.last_update = self._step, stats

    def save(self, folder: str | Path) -> None:
        """Write the model, or under LoRA the adapter, with its tokenizer."""
        self.model.save(Path(folder))

    def tensors(self) -> Iterator[Tensor]:
        """All that this rank holds between steps."""
        copies = [each.scorer.model for each in self._frozen.values() if each.scorer is not self._policy]
        for module in (self.model.module, *copies):
            yield from module.parameters()
        for _, state in self.optimizer.state():
            yield from (value for value in state.values() if isinstance(value, Tensor))

    @contextmanager
    def _annotating(self) -> Iterator[None]:
        """Count the block's time towards the next pass."""
        began = time.monotonic()
        yield
        self._annotating_seconds += time.monotonic() - began

    def _run_passes(
        self, passes: Callable[..., Passed], samples: list[Sample], loss: Loss, step: int, *more: float
    ) -> PassStats:
        began = time.monotonic()
        if not isinstance(loss, Loss):
            raise UserError(f"{loss!r:.60} is no Loss", "subclass grpo_trainer.loop.Loss", code="loss_invalid")
        lr = policy_learning_rate(self._options, step)
        for sample in samples:
            sample.require_trainable()
        stats, logprobs = self._ranks.run(passes, samples, self._ranks.share(loss), step, self.model.version, *more)
        stats.lr = lr
        for index, values in logprobs.items():
            samples[index].arrays.setdefault("old_logprobs", values)
        stats.seconds, self._annotating_seconds = time.monotonic() - began + self._annotating_seconds, 0.0
        return stats

    def _frozen_logprobs(self, name: str, samples: list[Sample]) -> list[Floats]:
        return in_order(self._ranks.run_and_gather(self._score_frozen, name, samples))

    # On every rank

    def _apply(self, lr: float) -> str | None:
        self._pending = None
        self.optimizer.step(lr)
        if self.critic:
            self.critic.step()
        return (self.critic and self.critic.fault()) or self.optimizer.fault_in_weights()

    def _gradient(self, samples: list[Sample], loss: Loss, step: int, version: WeightVersion | None) -> Passed:
        """After an overflow in float16 the samples are computed again at a smaller scale, and so are not lost."""
        self._enter_step(step)
        scale, self._pending = self.loss_scale, None
        while True:
            self.optimizer.zero_grad()
            stats, logprobs = self._add_gradient(samples, loss, step, version, scale)
            stats.grad_norm = self.optimizer.clip_gradient(self._options.optimization.max_grad_norm, scale)
            if math.isfinite(stats.grad_norm):
                self.loss_scale = scale
            if math.isfinite(stats.grad_norm) or scale <= 1:
                break
            scale /= 4

        stats.idle = loss.why_idle(samples)
        stats.loss_scale = self.loss_scale if self._scales_loss else None
        critic_norm, stats.critic_metrics = self.critic.finish_gradient(samples) if self.critic else (0.0, {})
        self._keep_or_skip(stats, critic_norm)
        return stats, logprobs

    def _add_gradient(
        self, samples: list[Sample], loss: Loss, step: int, version: WeightVersion | None, scale: float
    ) -> Passed:
        self._enter_step(step)
        with self.model.dropping_out():
            passes = partial(self._passes, samples, loss, version, scale)
            return self._batcher.within_memory(passes, samples, self._policy)

    def _finish_gradient(self, stats: PassStats, scale: float) -> None:
        stats.grad_norm = self.optimizer.clip_gradient(self._options.optimization.max_grad_norm, scale)
        self._keep_or_skip(stats)

    def _enter_step(self, step: int) -> None:
        if step != self._step:
            self._step = step
            torch.manual_seed(hash((self._seed, step)) + self._ranks.rank)  # A resume needs no other random state.
            if self._scales_loss and step % STEPS_BETWEEN_DOUBLINGS == 0:
                self.loss_scale = min(2 * self.loss_scale, LARGEST_LOSS_SCALE)

    def _keep_or_skip(self, stats: PassStats, critic_norm: float = 0.0) -> None:
        """Decide whether the optimizer gets the gradient."""
        policy_rests = stats.grad_norm == 0 and stats.idle
        if policy_rests and critic_norm == 0:
            stats.skipped = stats.idle
        elif not math.isfinite(stats.grad_norm + stats.loss + critic_norm):
            stats.skipped = "not_finite"
        if stats.skipped or policy_rests:  # Momentum would move the weights, even at a gradient of zero.
            self.optimizer.zero_grad()
        if not stats.skipped:
            self._pending = stats

    def _passes(self, samples: list[Sample], loss: Loss, version: WeightVersion | None, scale: float) -> Passed:
        """One pass for each micro-batch."""
        if critic := self.critic:
            critic.begin_gradient()
        indices = {sample: index for index, sample in enumerate(samples)}
        waits = (self._step or 0) <= self._options.learning.critic_warmup_steps
        learned = [] if waits else [sample for sample in samples if loss.needs_gradient(sample)]
        # A sample that needs no gradient still gets a forward pass for a critic, or if on-policy, to measure the gap.
        spared = set(samples).difference(learned)
        measured = [each for each in samples if each in spared and (critic or (version and each.version == version))]
        stands_for = 1.0
        if not critic and measured:  # A few of them tell as much.
            everyone, measured = measured, measured[::SPARED_FOR_EACH_MEASURED]
            stands_for = sum(len(each.positions) for each in everyone) / sum(len(each.positions) for each in measured)
        scoring = self._policy.scoring_with_hidden if critic else self._policy.scoring
        names = common_arrays(samples)
        own = PassStats()
        scored: dict[int, Floats] = {}
        for some, needs_gradient in ((learned, True), (measured, False)):
            for pack in self._batcher.own_packs(some, self._policy):
                passing = scoring(pack, loss.needs_entropy_gradient)
                with torch.set_grad_enabled(needs_gradient), passing as (logprobs, entropy, *hidden):
                    if pack.samples == [FILLER]:
                        if needs_gradient:
                            (logprobs.sum() * 0).backward()
                        continue
                    by_sample = split_by_sample(pack, logprobs)
                    tokens = tokens_of(pack, logprobs, entropy, by_sample, names)
                    own.add(measure(pack, tokens, version, 1.0 if needs_gradient else stands_for))
                    if critic:
                        critic.backward(hidden[0], tokens)
                    if needs_gradient:
                        value, sums = apply_loss(loss, tokens)
                        (value * scale).backward()
                        own.add(PassStats(loss=value.item(), loss_tokens=len(logprobs), metric_sums=sums))
                scored |= {indices[sample]: values for sample, values in by_sample.items()}

        stats = PassStats(tokens=sum(len(sample.positions) for sample in samples))
        for theirs, their_logprobs in self._ranks.all_gather((own, scored)):
            stats.add(theirs)
            scored = scored | their_logprobs
        return stats, scored

    def _score_frozen(self, name: str, samples: list[Sample]) -> dict[int, Floats]:
        scorer, applied = self._frozen[name]
        with applied():
            return self._batcher.score(partial(logprobs_of, scorer), samples, scorer)

    def _score_policy(self, samples: list[Sample]) -> dict[int, Floats]:
        return self._batcher.score(partial(logprobs_of, self._policy), samples, self._policy)

    def _score_values(self, samples: list[Sample]) -> dict[int, Floats]:
        critic = self.critic
        assert critic
        return self._batcher.score(lambda pack: critic.values(self._policy.hidden(pack)), samples, self._policy)
