"""grpo-run's memory plan: made for this machine's GPUs or for one of a given size, and printed."""

import dataclasses
import json
import logging
from collections import Counter
from dataclasses import dataclass

import psutil

from grpo_trainer.base.gpus import visible_gpus
from grpo_trainer.config.engines import choose_engine
from grpo_trainer.config.roles import RunConfig
from grpo_trainer.errors import UserError
from grpo_trainer.launcher.layout import Layout, cpu_ranks, lay_out
from grpo_trainer.model.plan.advice import smallest_change, with_lora
from grpo_trainer.model.plan.facts import GB, Gpu, ModelShape, survey
from grpo_trainer.model.plan.run import Placement, Plan, plan_run
from grpo_trainer.model.plan.trainer import disk_warning, host_warning

log = logging.getLogger(__name__)

LARGEST_GPU_GB = 2000


@dataclass(frozen=True)
class Planned:
    """A run's memory plan, and the words that explain it."""

    config: RunConfig
    shape: ModelShape
    plan: Plan
    gpu_count: int = 1

    def lines(self) -> list[str]:
        plan, gpu, trainer = self.plan, self.plan.placement.gpu, self.plan.trainer
        gpus = f"each of {self.gpu_count} GPUs" if self.gpu_count > 1 else "a GPU"
        where = f"{gpus} of {gpu.total / GB:.1f} GB, with {gpu.free / GB:.1f} free" if gpu else "the CPU"
        turns = ", which the server and the trainer have in turns (--colocate)" if plan.colocate else ""
        share = f", a share of {plan.share:g}" if plan.share else ""
        shared = ", shared with the trainer," if plan.shares_weights else ""
        batch = f", for {plan.max_num_seqs} sequences at a time" if plan.max_num_seqs else ""
        ranks = f" on each of {plan.placement.ranks} ranks" if plan.placement.ranks > 1 else ""
        server = (
            f"  server   {plan.server_bytes / GB:5.1f} GB{share}: weights {plan.weight_bytes / GB:.2f}{shared} "
            f"and a cache of {plan.cache_tokens:,} tokens{batch}"
        )
        return [
            f"memory plan for {where}{turns}: {'it fits' if plan.fits else 'it does not fit'}",
            *([server] if self.config.has_servers else []),
            f"  trainer  {trainer.needed / GB:5.1f} GB{ranks}: {trainer.describe_parts()}",
            f"  passes   {trainer.describe_choices()}",
            f"  host     {plan.host_bytes / GB:5.1f} GB of memory, and {plan.disk_bytes / GB:.1f} GB of disk",
        ]

    def as_json(self) -> str:
        plan = self.plan
        sizes = {
            "server": plan.server_bytes,
            "trainer": plan.trainer.needed,
            "host": plan.host_bytes,
            "disk": plan.disk_bytes,
        }
        figures = {f"{name}_gb": round(size / GB, 3) for name, size in sizes.items()}
        return json.dumps({"fits": plan.fits, **figures, "flags": plan.flags})

    def warnings(self) -> list[str]:
        host = host_warning(self.plan.host_bytes, psutil.virtual_memory().available)
        return list(filter(None, (host, disk_warning(self.plan.disk_bytes, self.config.records.save_path))))

    def remedy(self) -> str:
        """For a run that does not fit: the smallest change of flags that would, or else the GPU that it takes."""
        if change := smallest_change(self.config, lambda changed: self._fits(changed, self.plan.placement.gpu)):
            return f"it would fit {change}"
        sizes = [f"a GPU of {self._smallest_gpu_gb(self.config)} GB"]
        if not self.config.uses_lora:
            sizes.append(
                f"one of {self._smallest_gpu_gb(with_lora(self.config))} GB with --weight-bridge-mode lora_only"
            )
        could_have_4_bits = self.shape.four_bit_values and self.plan.placement.engine != "sglang"
        if could_have_4_bits and not self.shape.loaded(self.config.load_in_4bit).in_four_bits:
            smallest = self._smallest_gpu_gb(with_lora(self.config).with_flags(load_in_4bit=True))
            sizes.append(f"one of {smallest} GB with --load-in-4bit{'' if self.config.uses_lora else ' as well'}")
        return f"no flag makes it fit, so it takes {', '.join(sizes)}, several GPUs, or a smaller model"

    def _fits(self, config: RunConfig, gpu: Gpu | None) -> bool:
        return plan_run(config, self.shape, dataclasses.replace(self.plan.placement, gpu=gpu)).fits

    def _smallest_gpu_gb(self, config: RunConfig) -> str:
        sizes = range(1, LARGEST_GPU_GB)
        return next((str(each) for each in sizes if self._fits(config, Gpu(each * GB, each * GB))), "thousands of")


def plan_for(config: RunConfig, layout: Layout) -> Planned:
    """For the GPUs of the layout, or for GPUs of the size that --gpu-memory-gb gives."""
    used = [] if config.gpu_memory_gb else layout.gpus
    loading = config.trust_remote_code, bool(config.images)
    found = survey(config.model_name, used, *loading)
    gpu = None
    if config.gpu_memory_gb:
        gpu = Gpu(size := int(config.gpu_memory_gb * GB), size)
    elif found.gpus:
        gpu = min(found.gpus, key=lambda each: each.free)
    shape = found.shape.taught_by(
        config.learning.teacher_model, config.model_name, lambda name: survey(name, [], *loading).shape
    )
    plan = plan_run(config, shape, placement_of(config, layout, gpu))
    return Planned(config, shape, plan, len(layout.gpus))


def placement_of(config: RunConfig, layout: Layout, gpu: Gpu | None) -> Placement:
    served = Counter(each for server in layout.servers for each in server)
    return Placement(
        gpu=gpu,
        engine=config.serving.engine
        if config.gpu_memory_gb and config.serving.engine != "auto"
        else choose_engine(config.serving),
        ranks=config.trainer_procs or len(layout.trainer) or cpu_ranks(config),
        together=not layout.trainer or any(each in served for each in layout.trainer),
        workers_a_gpu=max(served.values(), default=1),
    )


def print_plan(config: RunConfig) -> None:
    """--plan. With a size, the machine is taken to have as many such GPUs as the flags ask for."""
    gpus = visible_gpus()
    if config.gpu_memory_gb:
        count = config.num_servers * config.serving.tensor_parallel_size
        if not config.has_servers:
            count = config.trainer_procs or 1
        elif (ranks := config.trainer_procs or 1) > 1:
            count = max(count, ranks) if config.bridge.single_copy or config.bridge.colocate else count + ranks
        gpus = list(map(str, range(count)))
    planned = plan_for(config, lay_out(config, gpus))
    print(planned.as_json() if config.json else "\n".join(planned.lines()), flush=True)
    for warning in planned.warnings():
        log.warning("%s", warning)
    if not planned.plan.fits:
        raise UserError("The run does not fit the GPU", planned.remedy(), code="does_not_fit")


def announce(planned: Planned) -> None:
    """A run that may not fit still starts, since the plan is for sequences of the full --seq-len."""
    for line in planned.lines():
        log.info("%s", line)
    for warning in planned.warnings():
        log.warning("%s", warning)
    if not planned.plan.fits:
        log.warning("the run may run out of the GPU's memory; %s", planned.remedy())
