"""Splits a config into one for each role that its command starts."""

import dataclasses
from typing import Any
from urllib.parse import urlsplit

from grpo_trainer.cli.flags import parse_words
from grpo_trainer.config.checks import flag
from grpo_trainer.config.engines import choose_engine
from grpo_trainer.config.files import flags_from_file
from grpo_trainer.config.options import EngineOptions
from grpo_trainer.config.roles import ApiConfig, EnvConfig, RunConfig, ServeConfig, TrainConfig
from grpo_trainer.config.tasks import SamplingOptions
from grpo_trainer.envs.task import load_task
from grpo_trainer.errors import UserError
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
    serve, owned = server_for(config, server_port), config.weight_bridge_mode == "none"
    return {
        **({} if owned else {"serve": serve}),
        "api": part(ApiConfig, config, port=api_port, state_dir=config.state_dir or config.save_path / "queue"),
        **(envs := env_configs(config, **peers)),
        "train": part(TrainConfig, config, **peers, min_envs=len(envs), **({} if owned else vars(EngineOptions()))),
    }


def env_configs(config: RunConfig, **peers: Any) -> dict[str, EnvConfig]:
    """An extra environment samples as the run does, unless its file says otherwise. Its task is all its own."""
    inherited = [field.name for field in dataclasses.fields(SamplingOptions)] + ["group_size"]
    usual = [f"{flag(name)}={value}" for name in inherited if (value := getattr(config, name)) is not None]
    envs = {"env": part(EnvConfig, config, **peers)}
    for number, path in enumerate(config.extra_envs, 2):
        words = usual + flags_from_file(path, EnvConfig)
        envs[f"env-{number}"] = dataclasses.replace(parse_words(EnvConfig, "grpo-env", words), **peers)
    return envs


def with_steps_for_epochs(config: RunConfig) -> RunConfig:
    if config.epochs is None:
        return config
    answers = config.epochs * len(load_task(config).train) * config.group_size
    return dataclasses.replace(config, training_steps=max(int(answers / config.sequences_per_step), 1))


def server_for(config: RunConfig | TrainConfig, port: int) -> ServeConfig:
    """A server that can do what the config's bridge asks of it."""
    more_adapters = config.uses_lora and config.max_staleness > 1 and choose_engine(config) == "vllm"
    return part(
        ServeConfig,
        config,
        port=port,
        engine=choose_engine(config),
        gpu_memory_utilization=config.gpu_memory_utilization or VLLM_SHARE_OF_GPU,
        enable_lora=config.enable_lora or config.uses_lora,
        max_lora_rank=config.max_lora_rank or (config.lora_r if config.uses_lora else None),
        vllm_args=(f"--max-loras={config.max_staleness + 2}",) * more_adapters + config.vllm_args,
        enable_sleep_mode=config.enable_sleep_mode or config.colocate,
        served_model_name=config.served_model_name or config.model_name,
    )


def owned_server(config: TrainConfig) -> ServeConfig:
    """The server that a trainer in legacy mode starts."""
    try:
        listen(LOOPBACK, config.vllm_port, "--vllm-port").close()
    except UserError as error:
        raise UserError(
            f"{error} With --weight-bridge-mode none, the default, the trainer starts a server of its own; "
            "to use one that is running, pass --weight-bridge-mode shared_vllm."
        ) from None
    return server_for(config, config.vllm_port)


def part(config_type: type, config: Any, **chosen: Any) -> Any:
    names = {field.name for field in dataclasses.fields(config_type)}
    return config_type(**{name: value for name, value in vars(config).items() if name in names} | chosen)
