"""Splits a config into one for each role that its command starts."""

import dataclasses
import logging
import os
from typing import Any
from urllib.parse import urlsplit

from grpo_trainer.config.checks import flag
from grpo_trainer.config.derived import part, server_for
from grpo_trainer.config.engines import EngineOptions
from grpo_trainer.config.files import flags_from_file
from grpo_trainer.config.flags import parse_words
from grpo_trainer.config.network import PeerOptions
from grpo_trainer.config.paths import Source, resumed_config, sources_of, with_own_files
from grpo_trainer.config.prompts import TemplateOptions
from grpo_trainer.config.roles import ApiConfig, EnvConfig, RouterConfig, RunConfig, TrainConfig
from grpo_trainer.config.sft import DemonstrationOptions
from grpo_trainer.config.tasks import DataOptions, SamplingOptions
from grpo_trainer.config.training import BridgeOptions
from grpo_trainer.data.demonstrations import steps_for_epochs
from grpo_trainer.envs.task import load_task
from grpo_trainer.launcher.layout import Layout, cpu_ranks, cpu_threads, has_reward_model
from grpo_trainer.model.plan.run import OWN_GPU_SHARE, Plan
from grpo_trainer.net.ports import LOOPBACK, free_ports, listen

log = logging.getLogger(__name__)

KEEP_FREED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(2**30), "MALLOC_TRIM_THRESHOLD_": str(2**32)}
"""Else glibc hands gradients and activations back after each step, and faulting them in takes a tenth of the next."""


def role_configs(config: RunConfig, layout: Layout, plan: Plan | None = None) -> dict[str, Any]:
    """Without GPUs there is no `plan`, and the trainer makes its own."""
    given_share = config.serving.gpu_memory_utilization
    if plan:
        config = plan.applied_to(config)
    if not config.has_servers:
        return {"train": lone_trainer(config)}
    front_port, api_port, *server_ports = free_ports(2 + config.num_servers * (config.num_servers > 1))
    if config.vllm_port is not None:
        front_port = config.vllm_port
        listen(LOOPBACK, front_port, "--vllm-port").close()
    if config.atropos_url is not None:
        api_port = urlsplit(config.atropos_url).port or api_port
        listen(LOOPBACK, api_port, "--atropos-url").close()
    peers = {"vllm_port": front_port, "atropos_url": f"http://{LOOPBACK}:{api_port}"}
    servers = [server_for(config, port) for port in server_ports or [front_port]]
    for number, gpus in enumerate(layout.servers):
        # The plan is that of the fullest GPU. A server on a GPU of its own can take more.
        share = config.serving.gpu_memory_utilization
        if not (given_share or layout.is_shared(number)):
            share = max(share or 0, OWN_GPU_SHARE) if plan is None or plan.placement.together else share
        servers[number] = servers[number].with_flags(vllm_gpu=",".join(gpus) or None, gpu_memory_utilization=share)
    roles: dict[str, Any] = {
        f"serve-{number}" if number > 1 else "serve": each for number, each in enumerate(servers, 1)
    }
    trainer: dict[str, Any] = vars(EngineOptions()) | ({} if config.is_supervised else vars(TemplateOptions()))
    if config.bridge.weight_bridge_mode == "none":
        roles, trainer = (
            {},
            {name: getattr(servers[0].serving, name) for name in ("vllm_gpu", "gpu_memory_utilization")},
        )
    # Under SFT, --epochs has become a number of steps. Under the others, the data is the environments'.
    trainer |= {"epochs": None} if config.is_supervised else vars(DemonstrationOptions()) | vars(DataOptions())
    if urls := tuple(f"http://{LOOPBACK}:{port}" for port in server_ports):
        roles["router"], trainer["vllm_urls"] = part(RouterConfig, config, port=front_port, vllm_urls=urls), urls
    return roles | {
        "api": part(
            ApiConfig, config, port=api_port, state_dir=config.queue.state_dir or config.records.save_path / "queue"
        ),
        **(envs := env_configs(config, **peers)),
        "train": part(TrainConfig, config, **peers, min_envs=len(envs), **trainer),
    }


def lone_trainer(config: RunConfig) -> TrainConfig:
    """The trainer of an SFT that has no server."""
    unused = {**vars(EngineOptions()), **vars(PeerOptions()), **vars(BridgeOptions())}
    kept = {"dtype": config.serving.dtype, "weight_bridge_mode": config.bridge.weight_bridge_mode}
    return part(TrainConfig, config, **unused | kept, min_envs=0, epochs=None)


def role_variables(config: RunConfig, layout: Layout) -> dict[str, dict[str, str]]:
    """For each kind of role. What the user has set stands, apart from the GPUs."""
    if layout.trainer:
        gpus = {"train": layout.trainer}
        if has_reward_model(
            config.graders
        ):  # Left to itself it would take the first server's GPU, which the plan has filled.
            gpus["env"] = layout.graders
            if not layout.graders:
                log.warning(
                    "no GPU is left for the reward model, so it runs on the CPU; for a large one, start grpo-reward "
                    "under a CUDA_VISIBLE_DEVICES of its own, and give its URL to --reward"
                )
        return {role: {"CUDA_VISIBLE_DEVICES": ",".join(each)} for role, each in gpus.items()}
    serving, training = ({"OMP_NUM_THREADS": str(count)} for count in cpu_threads(config))
    chosen = {"serve": serving, "train": training | (KEEP_FREED_MEMORY if cpu_ranks(config) == 1 else {})}
    return {role: {name: os.environ.get(name, value) for name, value in each.items()} for role, each in chosen.items()}


def env_configs(config: RunConfig, **peers: Any) -> dict[str, EnvConfig]:
    """The run's own environment, and the extra ones."""
    envs = {"env": part(EnvConfig, config, **peers)}
    if config.is_supervised and os.path.isfile(held_out := config.dataset.eval_data or ""):
        envs["env"] = envs["env"].with_flags(data=held_out)  # It only evaluates, and demonstrations need no reference.
    earlier = resumed_config("grpo-run", config.records.resume, config.records.save_path)
    for role, env in _extra_envs(config).items():
        envs[role] = (with_own_files(env, earlier, role=role) if earlier else env).with_flags(**peers)
    return envs


def extra_sources(config: RunConfig, roles: dict[str, Any]) -> dict[str, list[Source]]:
    """What the files of --extra-envs name, for the record of the run's start."""
    by_role = (sources_of(roles[role], role, written) for role, written in _extra_envs(config).items())
    return {label: sources for each in by_role for label, sources in each.items()}


def _extra_envs(config: RunConfig) -> dict[str, EnvConfig]:
    """An extra environment samples as the run does, unless its file says otherwise. Its task is all its own."""
    inherited = [field.name for field in dataclasses.fields(SamplingOptions)] + ["group_size"]
    usual = [f"{flag(name)}={value}" for name in inherited if (value := config.flag_values()[name]) is not None]
    usual += [f"--algorithm={config.learning.algorithm}"] + ["--trust-remote-code"] * config.trust_remote_code
    return {
        f"env-{number}": parse_words(EnvConfig, "grpo-env", usual + flags_from_file(path, EnvConfig))
        for number, path in enumerate(config.extra_envs, 2)
    }


def with_steps_for_epochs(config: RunConfig) -> RunConfig:
    """Turn --epochs into a number of steps."""
    if config.epochs is None:
        return config
    if config.is_supervised:
        continues = config.prompts.prompt_format == "continue"
        steps = steps_for_epochs(
            config.dataset, continues, config.epochs, config.episodes_per_step, bool(config.images)
        )
        return config.with_flags(training_steps=steps)
    answers = config.epochs * load_task(config).train_count * config.group_size
    return config.with_flags(training_steps=max(int(answers / config.episodes_per_step), 1))
