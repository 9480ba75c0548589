"""Ways to drive a server: the trainer's command, and its bridge inside the test."""

from contextlib import contextmanager
from pathlib import Path

import torch

from grpo_trainer.bridge.opening import open_bridge
from grpo_trainer.config.roles import TrainConfig
from grpo_trainer.trainer.main import open_trainer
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
    config = TrainConfig(model_name=server.model, vllm_port=server.port, **BRIDGES[kind] | changes)
    return open_bridge(config, resuming)


@contextmanager
def training(server, api_url, folder, kind="single-copy", **flags):
    """The trainer inside the test, which saves a start of torch, and keeps its bridge open after the run."""
    peers = {"model_name": server.model, "vllm_port": server.port, "atropos_url": api_url}
    config = TrainConfig(**peers | BRIDGES[kind] | SMALL_STEPS | {"save_path": folder} | flags)
    with open_trainer(config) as trainer:
        check, role = trainer._bridge.check, Role.newest

        def unless_the_environment_has_failed():
            assert not role.process.poll(), role.output
            check()

        trainer._bridge.check = unless_the_environment_has_failed
        yield trainer


def update(bridge, size=0.02):
    bridge.before_step()
    bridge.before_write()
    for parameter in bridge.model.parameters():
        if parameter.requires_grad:
            nudge(parameter, size)
    return bridge.publish()


@torch.no_grad()
def nudge(parameter, size=0.02):
    parameter.add_(torch.randn_like(parameter) * size)


def start_trainer(start, server, api_url, kind="single-copy", **flags):
    peers = {"model_name": server.model, "vllm_port": server.port, "atropos_url": api_url}
    return start("grpo-train", **peers | BRIDGES[kind] | SMALL_STEPS | flags)


def start_env(start, server, api_url, env="Noisy", **flags):
    arguments = ["--env", f"{ENVIRONMENTS}:{env}"]
    return start("grpo-env", *arguments, vllm_port=server.port, atropos_url=api_url, **SAMPLING | flags)
