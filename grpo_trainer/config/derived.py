"""The configs of the roles that another command starts, derived from its own."""

from typing import Any, TypeVar

from grpo_trainer.config.engines import choose_engine
from grpo_trainer.config.options import Options, flat_fields
from grpo_trainer.config.roles import RunConfig, ServeConfig, TrainConfig
from grpo_trainer.errors import UserError
from grpo_trainer.net.ports import LOOPBACK, listen

Config = TypeVar("Config", bound=Options)


def part(config_type: type[Config], config: Options, **chosen: Any) -> Config:
    """A role's config, with the flags that it has in common with `config`, and the `chosen` ones."""
    names = {field.name for field, _ in flat_fields(config_type)}
    return config_type.from_flags(
        **{name: value for name, value in config.flag_values().items() if name in names} | chosen
    )


def server_for(config: RunConfig | TrainConfig, port: int) -> ServeConfig:
    """A server that can do what the config's bridge asks of it."""
    more_adapters = config.uses_lora and config.max_staleness > 1 and choose_engine(config.serving) == "vllm"
    return part(
        ServeConfig,
        config,
        port=port,
        engine=choose_engine(config.serving),
        enable_lora=config.serving.enable_lora or config.uses_lora,
        max_lora_rank=config.serving.max_lora_rank or (config.lora.lora_r if config.uses_lora else None),
        vllm_args=(f"--max-loras={config.max_staleness + 2}",) * more_adapters + config.serving.vllm_args,
        enable_sleep_mode=config.serving.enable_sleep_mode or bool(config.bridge.colocate),
        served_model_name=config.serving.served_model_name or config.model_name,
    )


def owned_server(config: TrainConfig) -> ServeConfig:
    """The server that a trainer in legacy mode starts."""
    try:
        listen(LOOPBACK, config.vllm_port, "--vllm-port").close()
    except UserError as error:
        raise UserError(
            f"{error} With --weight-bridge-mode none, the default, the trainer starts a server of its own",
            "to use one that is running, pass --weight-bridge-mode shared_vllm",
            code="port_in_use",
        ) from None
    return server_for(config, config.vllm_port)
