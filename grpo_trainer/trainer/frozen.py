"""The models that a learner consults and never trains: the reference of the KL term, and a teacher."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import NamedTuple

from grpo_trainer.base.adapter_files import trained_in_4bit
from grpo_trainer.base.model_files import canonical_name
from grpo_trainer.config.training import AlgorithmOptions, LoraOptions
from grpo_trainer.model.base import load_base, processor_of
from grpo_trainer.model.logprobs import Scorer
from grpo_trainer.model.model import Model
from grpo_trainer.model.spec import ModelSpec


class Frozen(NamedTuple):
    """One rank's part of such a model. Under LoRA its scorer may be the policy's own, and then it takes no memory."""

    scorer: Scorer
    applied: Callable[[], AbstractContextManager[None]] = nullcontext
    """Within this block the scorer computes as the frozen model."""


def frozen_models(model: Model, policy: Scorer, options: AlgorithmOptions) -> dict[str, Frozen]:
    """On every rank: the `reference` and the `teacher`, where the run has them."""
    found = {}
    if model.spec.lora:
        found["reference"] = Frozen(policy, model.as_it_began)
    elif options.kl_coef:
        found["reference"] = Frozen(Scorer(load_base(model.spec, model.ranks).requires_grad_(False), model.processor))
    if options.teacher_model:
        found["teacher"] = _teacher(options.teacher_model, model, policy)
    return found


def _teacher(name: str, student: Model, policy: Scorer) -> Frozen:
    own, ranks = student.spec, student.ranks
    if own.lora and canonical_name(name) == canonical_name(own.name):
        return Frozen(policy, student.module.disable_adapter)
    if own.adapter and canonical_name(name) == canonical_name(own.adapter):
        return Frozen(policy, student.as_it_began)
    # It is loaded as an adapter's base is, since that is frozen too, and so may be quantised.
    spec = ModelSpec(name, own.dtype, LoraOptions(), (), own.trust_remote_code, trained_in_4bit(name)).with_start()
    spec = replace(spec, images=own.images, image_size=own.image_size)
    base = load_base(spec, ranks)
    module = Model(spec, ranks, base).module if spec.adapter else base
    return Frozen(Scorer(module.requires_grad_(False), processor_of(spec)))
