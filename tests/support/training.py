"""Ways to drive a server: the trainer's command, and its bridge inside the test."""

from pathlib import Path

import torch

from grpo_trainer.bridge.opening import open_bridge
from grpo_trainer.config.roles import TrainConfig

ENVIRONMENTS = Path(__file__).with_name("environments.py")
SMALL_STEPS = {"batch_size": 2, "gradient_accumulation_steps": 4, "lr": 1e-3, "save_path": "run"}
SAMPLING = {"group_size": 4, "max_new_tokens": 8}
SINGLE_COPY = {"weight_bridge_mode": "shared_vllm", "single_copy": True}


def bridge_to(server, **changes):
    return open_bridge(TrainConfig(model_name=server.model, vllm_port=server.port, **SINGLE_COPY | changes))


@torch.no_grad()
def nudge(parameter, size=0.02):
    parameter.add_(torch.randn_like(parameter) * size)


def start_trainer(start, server, api_url, **flags):
    peers = {"model_name": server.model, "vllm_port": server.port, "atropos_url": api_url}
    return start("grpo-train", **peers | SINGLE_COPY | SMALL_STEPS | flags)


def start_env(start, server, api_url, env="Noisy", **flags):
    arguments = ["--env", f"{ENVIRONMENTS}:{env}"]
    return start("grpo-env", *arguments, vllm_port=server.port, atropos_url=api_url, **SAMPLING | flags)
