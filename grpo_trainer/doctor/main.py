"""Starts a server for each bridge, as grpo-run would, and tries the bridge on it."""

import logging
import shutil
import tempfile
import traceback
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from grpo_trainer.base.model_files import require_model
from grpo_trainer.config.derived import part, server_for
from grpo_trainer.config.engines import choose_engine
from grpo_trainer.config.roles import DoctorConfig, ServeConfig, TrainConfig
from grpo_trainer.doctor.report import Finding, print_report
from grpo_trainer.doctor.tiny import save_tiny_model
from grpo_trainer.doctor.trial import run_trial
from grpo_trainer.errors import Refused, UserError, is_unsupported
from grpo_trainer.net.ports import free_ports
from grpo_trainer.runs.roles import serving

log = logging.getLogger(__name__)

BRIDGES: dict[str, dict[str, Any]] = {
    "single-copy": {"weight_bridge_mode": "shared_vllm", "single_copy": True},
    "broadcast": {"weight_bridge_mode": "shared_vllm", "use_shared_memory": True},
    "colocated": {"weight_bridge_mode": "shared_vllm", "colocate": True},
    "lora": {"weight_bridge_mode": "lora_only", "single_copy": False},
    "lora-single-copy": {"weight_bridge_mode": "lora_only", "single_copy": True},
    "restart": {"weight_bridge_mode": "none"},
}


def main(config: DoctorConfig) -> None:
    engine = choose_engine(config.serving)
    if config.model_name:
        require_model(config.model_name)
    folder = Path(tempfile.mkdtemp(prefix="grpo-doctor-"))
    findings: list[Finding] = []
    try:
        model = config.model_name or save_tiny_model(folder / "tiny")
        legacy: TrainConfig = part(TrainConfig, config, model_name=model, save_path=folder, vllm_port=free_ports(1)[0])
        for serve, trials in _by_server(legacy, config.bridges or tuple(BRIDGES)).items():
            findings += _try_on(serve, trials, folder / "logs")
    finally:
        for each in set(folder.iterdir()) - {folder / "logs"}:
            shutil.rmtree(each)
        failed = any(each.result == "FAILED" for each in findings)
        if not failed:
            shutil.rmtree(folder)

    findings.sort(key=lambda each: list(BRIDGES).index(each.bridge))
    flags = (
        f"--engine {engine} --dtype {config.serving.dtype} --tensor-parallel-size {config.serving.tensor_parallel_size}"
    )
    print_report(
        findings, f"{config.model_name or 'a tiny random Qwen2'}; {' '.join([flags, *config.serving.vllm_args])}"
    )
    if failed:
        raise SystemExit(f"A bridge failed; the servers' log is in {folder / 'logs'}.")
    if not any(each.result == "passed" for each in findings):
        raise SystemExit("None of these bridges can run here.")


def _by_server(legacy: TrainConfig, names: tuple[str, ...]) -> dict[ServeConfig | None, dict[str, TrainConfig]]:
    """Bridges that need the same server share it. The restart bridge starts its own."""
    groups: dict[ServeConfig | None, dict[str, TrainConfig]] = {}
    for name in names:
        if name == "restart":
            groups[None] = {name: legacy}
            continue
        config = legacy.with_flags(vllm_args=(), **BRIDGES[name])
        serve = server_for(config if choose_engine(legacy.serving) != "transformers" else legacy, config.vllm_port)
        groups.setdefault(serve.with_flags(vllm_args=legacy.serving.vllm_args), {})[name] = config
    return groups


def _try_on(serve: ServeConfig | None, trials: dict[str, TrainConfig], logs: Path) -> list[Finding]:
    try:
        if serve and serve.serving.engine == "vllm":
            from vllm_patching.launch import check_flags

            check_flags(serve)
        with serving(serve, logs) if serve else nullcontext():
            return [_try(name, config) for name, config in trials.items()]
    except UserError as error:
        return [_ended_by(name, error) for name in trials]


def _try(name: str, config: TrainConfig) -> Finding:
    log.info("trying %s", name)
    try:
        figures = run_trial(config)
    except Exception as error:
        return _ended_by(name, error)
    return Finding(name, "FAILED" if figures.fault else "passed", figures, figures.fault)


def _ended_by(name: str, error: Exception) -> Finding:
    if is_unsupported(error):
        return Finding(name, "cannot run", reason=str(error))
    if not isinstance(error, UserError | Refused):
        traceback.print_exception(error)
    return Finding(name, "FAILED", reason=str(error) or repr(error))
