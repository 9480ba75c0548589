"""grpo-eval: scores a model, an adapter or a running server on an environment's held-out problems."""

import asyncio
import json
import logging
import math
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import NormalDist, fmean
from typing import Any

from grpo_trainer.base.adapter_files import read_adapter, require_base, require_model_or_adapter
from grpo_trainer.base.model_files import is_adapter
from grpo_trainer.config.derived import part
from grpo_trainer.config.roles import EvalConfig, MergeConfig, ServeConfig
from grpo_trainer.envs.runner import Evaluation, open_runner
from grpo_trainer.envs.task import Task, load_task
from grpo_trainer.errors import UserError, first_error
from grpo_trainer.model.merge import merge
from grpo_trainer.model.plan.run import OWN_GPU_SHARE
from grpo_trainer.model.quantisation import four_bit_kind, stored_quantisation
from grpo_trainer.net.async_client import AsyncClient, open_session
from grpo_trainer.net.client import Client
from grpo_trainer.net.ports import LOOPBACK, free_ports
from grpo_trainer.runs.prompting import read_prompting
from grpo_trainer.runs.roles import serving
from grpo_trainer.wire.prompts import Prompting
from grpo_trainer.wire.weights import WEIGHTS_PATH, ServerInfo

log = logging.getLogger(__name__)

FORMAT_VERSION = 1


def main(config: EvalConfig) -> None:
    config = _as_trained(config)
    task = load_task(config)
    if not task.held_out:
        raise UserError(
            f"{task.name} has no held-out problems",
            "give it some, by --eval-data or eval_problems()",
            code="no_held_out",
        )
    with _server(config) as url, first_error():
        server = Client("grpo-serve", url)
        before = server.call("GET", WEIGHTS_PATH, reply_type=ServerInfo)
        found = asyncio.run(_evaluate(config, task, url))
        if server.call("GET", WEIGHTS_PATH, reply_type=ServerInfo).weight_version != before.weight_version:
            raise UserError(
                "A trainer changed the server's weights meanwhile",
                "evaluate a checkpoint, with --model",
                code="weights_changed",
            )
    scores = summarise(found.correct_counts, config.samples)
    scores |= {"parts": found.part_means, "grader_errors": found.grader_errors, "failed": found.failed}
    if config.json:
        print(json.dumps({"format_version": FORMAT_VERSION, "model": config.model_name or url} | scores))
        return
    low, high = scores["interval_95"]
    print(f"accuracy {scores['accuracy']:.3f} (95% interval {low:.3f} to {high:.3f}) on {scores['problems']} problems")
    for k, chance in scores["pass_at"].items() if config.samples > 1 else ():
        print(f"pass@{k} {chance:.3f}")
    for name, mean in found.part_means.items() if len(found.part_means) > 1 else ():
        print(f"{name} {mean:.3f}")
    if found.grader_errors:
        print(f"a grader failed on {found.grader_errors} answers, which got 0 from it")
    if found.failed:
        print(f"{found.failed} episodes were broken off, and count as wrong")


def _as_trained(config: EvalConfig) -> EvalConfig:
    """Pose the problems as a checkpoint's run did, where the flags leave it open. The server sees to the template."""
    saved, given = read_prompting(config.model_name) if config.model_name else Prompting(), config.prompts
    if saved.prompt_format or saved.stop:
        log.info(
            "the model was trained with the prompt format %s and the stop strings %s", saved.prompt_format, saved.stop
        )
    return config.with_flags(prompt_format=given.prompt_format or saved.prompt_format, stop=given.stop or saved.stop)


def summarise(correct_counts: list[int], samples: int) -> dict[str, Any]:
    """The accuracy with its interval, and pass@k, from each problem's number of correct samples."""
    accuracy = fmean(correct_counts) / samples
    tries = sorted({samples} | {2**power for power in range(samples.bit_length())})
    return {
        "problems": len(correct_counts),
        "samples": samples,
        "accuracy": accuracy,
        "interval_95": wilson_interval(accuracy, len(correct_counts)),
        "pass_at": {k: fmean(pass_at(k, samples, correct) for correct in correct_counts) for k in tries},
    }


def wilson_interval(share: float, count: int) -> tuple[float, float]:
    """`count` is of problems, not answers: the answers to one problem are no independent trials."""
    spread = NormalDist().inv_cdf(0.975) ** 2 / count
    centre, reach = share + spread / 2, math.sqrt(spread * (share * (1 - share) + spread / 4))
    return max((centre - reach) / (1 + spread), 0.0), min((centre + reach) / (1 + spread), 1.0)


def pass_at(k: int, samples: int, correct: int) -> float:
    """The chance that k of the answers, drawn without replacement, hold a correct one."""
    return 1 - math.comb(samples - correct, k) / math.comb(samples, k)


async def _evaluate(config: EvalConfig, task: Task, url: str) -> Evaluation:
    async with (
        open_session() as session,
        open_runner(config, task, AsyncClient(session, "grpo-serve", url)) as runner,
    ):
        return await runner.evaluate(config.samples)


def _stays_in_four_bits(adapter: str, load_in_4bit: bool) -> bool:
    """True if an engine can serve the adapter on a 4-bit base. A merged model may not fit the GPU that trained it."""
    if not four_bit_kind(stored_quantisation(require_base(adapter)), load_in_4bit):
        return False
    try:
        return bool(read_adapter(adapter))
    except UserError:  # The merge takes more kinds of adapter, and else says what is wrong.
        return False


@contextmanager
def _server(config: EvalConfig) -> Iterator[str]:
    if (model := config.model_name) is None:
        yield f"http://{LOOPBACK}:{config.vllm_port}"
        return
    with ExitStack() as held:
        folder = Path(held.enter_context(tempfile.TemporaryDirectory(prefix="grpo-eval-")))
        if is_adapter(model) and not _stays_in_four_bits(model, config.load_in_4bit):
            output = folder / "merged"
            merge(part(MergeConfig, config, adapter=Path(model), output=output, model_name=None, dtype="float32"))
            model, config = str(output), config.with_flags(load_in_4bit=False)
        require_model_or_adapter(model)
        [port] = free_ports(1)
        share = config.serving.gpu_memory_utilization or OWN_GPU_SHARE  # No trainer will come.
        server = part(ServeConfig, config, model_name=model, port=port, gpu_memory_utilization=share)
        held.enter_context(serving(server, folder))
        yield f"http://{LOOPBACK}:{port}"
