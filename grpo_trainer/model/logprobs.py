"""The trainer's log-probs. Each shortcut is tried against the model's own forward pass, and dropped if it differs."""

import logging
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import GradientCheckpointingLayer, PreTrainedModel

from grpo_trainer.base.devices import avoid_cudnn_attention
from grpo_trainer.distributed.fsdp import base_of, gathering
from grpo_trainer.errors import UserError
from grpo_trainer.model.cpu_linear import use_cpu_linear
from grpo_trainer.model.fusion import Fused, fuse_layers
from grpo_trainer.model.head import Head, Scores, compilable_log_softmax, log_softmax, score_tokens
from grpo_trainer.model.packers import Packer, PaddedPacker, TreePacker
from grpo_trainer.model.packing import Pack
from grpo_trainer.model.plan.needs import LOGITS_PER_CHUNK
from grpo_trainer.wire.episodes import Sample

if TYPE_CHECKING:
    from grpo_trainer.model.pack_images import PackImages
    from grpo_trainer.model.processor import ImageProcessor

log = logging.getLogger(__name__)

_PLAIN = "trains on the slower, plain path"


class Scorer:
    """Computes a model's log-probs of packed samples, with the shortcuts that agree with its own forward pass."""

    def __init__(self, model: PreTrainedModel, processor: "ImageProcessor | None" = None) -> None:
        self.model = base_of(model)
        use_cpu_linear(self.model)
        avoid_cudnn_attention()
        self._images: PackImages | None = None
        samples = _trial_samples(self.model.config.get_text_config().vocab_size)
        self.chunks = self._agrees("computing logits in chunks", partial(self._head_error, samples[0]))
        self._padded = PaddedPacker(self.model)
        self.packer: Packer = TreePacker(self.model)
        self.packs = self._agrees(self.packer.name, partial(self._packing_error, samples), "tries a padded batch")
        if not self.packs:
            self.packer = self._padded
            self.packs = self._agrees(self.packer.name, partial(self._packing_error, samples))
        if processor:
            from grpo_trainer.model import pack_images

            images = pack_images.PackImages(self.model, processor)
            images.is_plain = not self._agrees("encoding each image once", images.error)
            self._images = images
        self._log_softmax: Callable[..., Scores] = log_softmax
        self.fused: list[Fused] = []
        if self.model.device.type == "cuda":  # On a CPU, compiling takes longer than most runs would gain.
            self.fuse()

    def fuse(self) -> None:
        """Have torch.compile fuse the element-wise work of each part where a trial favours it."""
        self._log_softmax = head = Fused("The head's log-softmax", log_softmax, compilable_log_softmax)
        self.fused = [head, *fuse_layers(self.model)]

    def split(self, samples: list[Sample], max_tokens: int) -> list[Pack]:
        """Cut samples into micro-batches: packs, or for a model that cannot be packed, one sample each."""
        budget = max_tokens if self.packs else 0
        if not self._images or self._images.suit_a_tree:
            return self.packer.split(samples, budget)
        seeing = self._padded.split([each for each in samples if each.images], 0 if self._images.is_plain else budget)
        return seeing + self.packer.split([each for each in samples if not each.images], budget)

    @contextmanager
    def scoring(self, pack: Pack, entropy_gradient: bool = False) -> Iterator[tuple[Tensor, Tensor]]:
        """Each trained token's log-prob and entropy, at its sample's temperature. Call backward inside.

        The log-prob is that of the distribution as the sample's `truncation` cuts it. The entropy is the whole one's.
        """
        with self._packer_of(pack).applied(pack), gathering(self.model) as call:
            yield call(lambda: self._score(pack, self._states(pack), entropy_gradient))

    @contextmanager
    def scoring_with_hidden(self, pack: Pack, entropy_gradient: bool = False) -> Iterator[tuple[Tensor, ...]]:
        """As `scoring`, and then the hidden state that predicts each trained token, without its gradient."""

        def score() -> tuple[Tensor, ...]:
            states, hidden = self._states_and_hidden(pack)
            return *self._score(pack, states, entropy_gradient), hidden.detach()

        with self._packer_of(pack).applied(pack), gathering(self.model) as call:
            yield call(score)

    @torch.no_grad()
    def hidden(self, pack: Pack) -> Tensor:
        """The hidden state that predicts each trained token: the input of the output head."""
        with self._packer_of(pack).applied(pack), gathering(self.model) as call:
            return call(lambda: self._states_and_hidden(pack)[1])

    def _score(self, pack: Pack, states: Tensor, entropy_gradient: bool) -> Scores:
        rows = max(LOGITS_PER_CHUNK // self.model.config.get_text_config().vocab_size, 1)
        is_frozen = self.chunks and not any(
            each.requires_grad for each in self.model.get_output_embeddings().parameters()
        )
        head = Head(
            partial(final_logits, self.model) if self.chunks else nn.Identity(), rows, is_frozen, self._log_softmax
        )
        return score_tokens(head, pack, states, self._packer_of(pack).lay_out(pack)[1], entropy_gradient)

    def _packer_of(self, pack: Pack) -> Packer:
        """A batch of one sample is the model's own forward pass."""
        is_apart = self._images and not self._images.suit_a_tree and pack.samples[0].images
        return self.packer if len(pack.samples) > 1 and not is_apart else self._padded

    def _states(self, pack: Pack) -> Tensor:
        """What predicts each trained token: a hidden state, or without chunks, the logits."""
        tensor = partial(torch.tensor, device=self.model.device)
        arrays, predictors = self._packer_of(pack).lay_out(pack)
        inputs = {name: tensor(array) for name, array in arrays.items()} | {"use_cache": False}

        def forward(**more: Tensor) -> Tensor:
            return self.model.base_model(**inputs | more)[0] if self.chunks else self.model(**inputs | more).logits

        if self._images:
            states = self._images.run(forward, pack, self._packer_of(pack).places(pack), arrays["input_ids"].shape)
        elif any(sample.images for sample in pack.samples):
            raise UserError("A sample has images, and this model sees none", "pass --images", code="images_unsupported")
        else:
            states = forward()
        return states.flatten(0, 1).index_select(0, tensor(predictors))

    def _states_and_hidden(self, pack: Pack) -> tuple[Tensor, Tensor]:
        if self.chunks:
            return (states := self._states(pack)), states
        given: list[Tensor] = []  # The model's own forward pass returns only the logits.
        with self.model.get_output_embeddings().register_forward_pre_hook(lambda _, inputs: given.append(inputs[0])):
            states = self._states(pack)
        _, predictors = self._packer_of(pack).lay_out(pack)
        return states, given[-1].flatten(0, 1)[torch.tensor(predictors, device=states.device)]

    @torch.no_grad()
    def _agrees(self, shortcut: str, relative_error: Callable[[], float], instead: str = _PLAIN) -> bool:
        try:
            with gathering(self.model) as call:
                error = call(relative_error)
            if error <= (1e-3 if self.model.dtype == torch.float32 else 0.1):
                return True
            cause = f"it is off by {error:.1g}"
        except Exception as failure:  # A model's code may fail in any way on what it does not expect.
            cause = str(failure).partition("\n")[0][:100] or repr(failure)
        log.warning("%s does not suit this model (%s), so it %s", shortcut, cause, instead)
        return False

    def _head_error(self, sample: Sample) -> float:
        """Both run the same kernels, so any difference at all is a mistake."""
        ids = torch.tensor(sample.tokens[None], device=self.model.device)
        ours = final_logits(self.model, self.model.base_model(input_ids=ids, use_cache=False)[0])
        torch.testing.assert_close(ours.float(), self.model(ids, use_cache=False).logits.float())
        return 0.0

    def _packing_error(self, samples: list[Sample]) -> float:
        if objection := self.packer.objection():
            raise NotImplementedError(objection)
        [pack] = self.packer.split(samples, 10**6)
        states = []
        for each in (pack, *(Pack([sample], [0]) for sample in pack.samples)):
            with self._packer_of(each).applied(each):
                states.append(self._states(each).float())
        alone = torch.cat(states[1:])
        return float(((states[0] - alone).norm(dim=1) / alone.norm(dim=1)).mean())


def recompute_layers(model: PreTrainedModel) -> int:
    """Gradient checkpointing. transformers' own needs training mode, and with it dropout. Returns the layers' count."""
    layers = [each for each in model.modules() if isinstance(each, GradientCheckpointingLayer)]
    for layer in layers:
        layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
    return len(layers)


def _trial_samples(vocab_size: int) -> list[Sample]:
    draw = partial(random.Random(0).choices, range(vocab_size), k=6)
    shared = draw()
    starts_and_ends = (shared, 12), (shared, 10), (draw(), 11)
    return [Sample(np.array(start + draw()), np.arange(7, end)) for start, end in starts_and_ends]


def final_logits(model: PreTrainedModel, hidden: Tensor) -> Tensor:
    """The output head, and what Granite, Cohere and Gemma do after it."""
    config, logits = model.config.get_text_config(), model.get_output_embeddings()(hidden)
    if divisor := getattr(config, "logits_scaling", None):
        logits = logits / divisor
    if factor := getattr(config, "logit_scale", None):
        logits = logits * factor
    if cap := getattr(config, "final_logit_softcapping", None):
        logits = (logits / cap).tanh() * cap
    return logits
