"""Finds what would make a learner useless to go on from: numbers that are not finite."""

import math

import torch
from torch import Tensor
from transformers import AutoTokenizer

from grpo_trainer.bridge.trainer.probe import PROBE_TEXT
from grpo_trainer.distributed.fsdp import gathering
from grpo_trainer.distributed.out_of_memory import is_out_of_memory
from grpo_trainer.model.model import Model
from grpo_trainer.trainer.learner import Learner


def find_fault(learner: Learner, runs_model: bool = True) -> str | None:
    """What is wrong with the trained weights, the optimizer's state or the logits, in words; None if nothing is."""
    model = learner.model
    fault = next(filter(None, model.ranks.run_and_gather(_fault_in_tensors, learner)), None)
    if fault or not runs_model:
        return fault
    tokenizer = AutoTokenizer.from_pretrained(model.spec.tokenizer, trust_remote_code=model.spec.trust_remote_code)
    try:
        return model.ranks.run(_fault_in_logits, model, tokenizer.encode(PROBE_TEXT))
    except (RuntimeError, MemoryError) as error:
        if is_out_of_memory(error) and not model.ranks.broken:  # A trainer that has run out must still save.
            return None
        raise


def _fault_in_tensors(learner: Learner) -> str | None:
    in_critic = learner.critic.fault() if learner.critic else None
    return learner.optimizer.fault_in_weights() or learner.optimizer.fault_in_state() or in_critic


@torch.no_grad()
def _fault_in_logits(model: Model, ids: list[int]) -> str | None:
    """Finite weights can overflow, above all in float16. A model may rule a token out by a logit of -inf."""
    with gathering(model.module):
        logits: Tensor = model.module(torch.tensor([ids], device=model.module.device), use_cache=False).logits
    return None if math.isfinite(logits.max()) else "the model's logits are not finite"
