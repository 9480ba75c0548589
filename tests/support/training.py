"""Ways to drive a server: the trainer's command, and its bridge inside the test."""

from contextlib import contextmanager
from pathlib import Path

import torch

from grpo_trainer.bridge.trainer.factory import open_bridge
from grpo_trainer.config.roles import TrainConfig
from grpo_trainer.trainer.training import open_training
from tests.support.roles import Role

ENVIRONMENTS = Path(__file__).with_name("environments.py")
SMALL_STEPS = {"batch_size": 2, "gradient_accumulation_steps": 4, "lr": 1e-3, "save_path": "run"}
SAMPLING = {"group_size": 4, "max_new_tokens": 8}
SINGLE_COPY = {"weight_bridge_mode": "shared_vllm", "single_copy": True}
BRIDGES = {
    "single-copy": SINGLE_COPY,
    "broadcast": {"weight_bridge_mode": "shared_vllm", "use_shared_memory": True, "sync_bucket_mb": 0.1},
    "colocated": {"weight_bridge_mode": "shared_vllm", "colocate": True, "sync_bucket_mb": 0.1},
    "auto": {"weight_bridge_mode": "shared_vllm"},
    "lora": {"weight_bridge_mode": "lora_only", "single_copy": False},
    "lora-auto": {"weight_bridge_mode": "lora_only"},
    "lora-single-copy": {"weight_bridge_mode": "lora_only", "single_copy": True},
    "restart": {"weight_bridge_mode": "none"},
}


def bridge_to(server, kind="single-copy", resuming=False, **changes):
    config = TrainConfig.from_flags(model_name=server.model, vllm_port=server.port, **BRIDGES[kind] | changes)
    return open_bridge(config, resuming)


@contextmanager
def training(server, api_url, folder, kind="single-copy", **flags):
    """The trainer inside the test, which saves a start of torch, and keeps its bridge open after the run."""
    peers = {"model_name": server.model, "vllm_port": server.port, "atropos_url": api_url}
    config = TrainConfig.from_flags(**peers | BRIDGES[kind] | SMALL_STEPS | {"save_path": folder} | flags)
    role = Role.newest

    def unless_the_environment_has_failed():
        assert not role.process.poll(), role.output

    with open_training(config, unless_the_environment_has_failed) as parts:
        yield parts


def update(bridge, size=0.02):
    bridge.take_turn()
    with bridge.updating():
        for parameter in bridge.model.module.parameters():
            if parameter.requires_grad:
                nudge(parameter, size)
    return bridge.take_report()


@torch.no_grad()
def nudge(parameter, size=0.02):
    parameter.add_(torch.randn_like(parameter) * size)


def start_trainer(start, server, api_url, kind="single-copy", **flags):
    peers = {"model_name": server.model, "vllm_port": server.port, "atropos_url": api_url}
    return start("grpo-train", **peers | BRIDGES[kind] | SMALL_STEPS | flags)


def start_env(start, server, api_url, env="Noisy", **flags):
    arguments = ["--env", f"{ENVIRONMENTS}:{env}"]
    return start("grpo-env", *arguments, vllm_port=server.port, atropos_url=api_url, **SAMPLING | flags)


def begin_write(bridge):
    """An update that is not published, as when a trainer dies in it."""
    with bridge.updating(publish=False):
        pass
