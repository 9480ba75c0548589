"""The public parts of a training loop of one's own. docs/own-loop.md is the manual, and examples/ has programs."""

import os
import secrets
from dataclasses import replace
from typing import Any

import torch

from grpo_trainer.algorithms.algorithm import Algorithm, Loss
from grpo_trainer.algorithms.choice import make_algorithm
from grpo_trainer.base.devices import default_device
from grpo_trainer.config.files import INPUTS
from grpo_trainer.distributed.ranks import Ranks
from grpo_trainer.errors import UserError
from grpo_trainer.model.model import Model
from grpo_trainer.model.spec import ModelSpec
from grpo_trainer.runs.prompting import with_images_settled
from grpo_trainer.scripting.call import read_keywords
from grpo_trainer.scripting.roles import start_roles
from grpo_trainer.trainer.learner import Learner
from grpo_trainer.trainer.training import open_training
from grpo_trainer.wire.episodes import Episode, Group, Sample

__all__ = ["Episode", "Group", "Loss", "Sample", "make_learner", "open_training", "start_roles"]


def make_learner(model: str | os.PathLike[str], **flags: Any) -> tuple[Learner, Algorithm]:
    """Load a model in this process, with no server, and return its learner and the algorithm that the flags ask for.

    The keywords are those of `grpo_trainer.train`. `weight_bridge_mode="lora_only"` trains an adapter.
    """
    config, _, inputs = read_keywords({"model_name": model} | flags)
    if (config.trainer_procs or 1) > 1:
        raise UserError("make_learner() has one rank", "leave out trainer_procs", code="flags_conflict")
    if config.records.resume:
        raise UserError("make_learner() cannot resume", "give it the checkpoint as its model", code="flags_conflict")
    inputs.write(config.records.save_path.absolute() / INPUTS)
    algorithm, ranks = make_algorithm(config.learning, config.seq_len), Ranks(default_device())
    lora, dtype = config.lora if config.uses_lora else None, config.serving.dtype_on(ranks.device.type)
    seed = secrets.randbits(48) if config.sampling.seed is None else config.sampling.seed
    torch.manual_seed(seed)
    spec = ModelSpec(
        config.model_name, dtype, lora, trust_remote_code=config.trust_remote_code, load_in_4bit=config.load_in_4bit
    ).with_start()
    config = with_images_settled(config, config.model_name)
    spec = replace(
        spec, images=bool(config.images), image_size=config.image_size, trains_tower=config.train_vision_tower
    )
    return Learner.create(Model.load(spec, ranks), config, seed), algorithm
