"""Splits grpo-run's config into one for each role."""

import dataclasses
from typing import Any
from urllib.parse import urlsplit

from grpo_trainer.config.engines import choose_engine
from grpo_trainer.config.roles import ApiConfig, EnvConfig, RunConfig, ServeConfig, TrainConfig
from grpo_trainer.net.ports import LOOPBACK, free_ports, listen

VLLM_SHARE_OF_GPU = 0.35
"""The trainer needs the rest, for gradients, optimizer state and activations."""


def role_configs(config: RunConfig) -> dict[str, Any]:
    server_port, api_port = free_ports(2)
    if config.vllm_port is not None:
        server_port = config.vllm_port
        listen(LOOPBACK, server_port, "--vllm-port").close()
    if config.atropos_url is not None:
        api_port = urlsplit(config.atropos_url).port or api_port
        listen(LOOPBACK, api_port, "--atropos-url").close()

    peers = {"vllm_port": server_port, "atropos_url": f"http://{LOOPBACK}:{api_port}"}
    share = config.gpu_memory_utilization or VLLM_SHARE_OF_GPU
    return {
        "serve": _part(
            ServeConfig, config, port=server_port, engine=choose_engine(config), gpu_memory_utilization=share
        ),
        "api": _part(ApiConfig, config, port=api_port, state_dir=config.state_dir or config.save_path / "queue"),
        "env": _part(EnvConfig, config, **peers),
        "train": _part(TrainConfig, config, **peers),
    }


def _part(config_type: type, config: RunConfig, **chosen: Any) -> Any:
    names = {field.name for field in dataclasses.fields(config_type)}
    return config_type(**{name: value for name, value in vars(config).items() if name in names} | chosen)
