"""Where a trainer keeps a copy of the model of its own."""

import logging

import torch
from accelerate import dispatch_model, infer_auto_device_map
from accelerate.utils import get_balanced_memory
from transformers import PreTrainedModel

from grpo_trainer.bridge.link import ServerLink
from grpo_trainer.bridge.memory import device_id
from grpo_trainer.config.roles import TrainConfig
from grpo_trainer.memory_estimate import announce_estimate, device_bytes, estimate_bytes
from grpo_trainer.models import weightless_model
from grpo_trainer.wire.weights import WorkerInfo

log = logging.getLogger(__name__)


def trainer_devices(workers: list[WorkerInfo], beside_server: bool = False) -> list[torch.device]:
    """The visible GPUs that the server does not use, or those that it does. Failing that, the first."""
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    taken = {each.device for each in workers}
    return [gpu for gpu in gpus if (device_id(gpu) in taken) == beside_server] or gpus[:1] or [torch.device("cpu")]


def announce_memory(link: ServerLink, config: TrainConfig, shared: bool) -> None:
    """Call before loading."""
    devices = trainer_devices(link.workers, beside_server=shared or config.colocate)
    if devices[0].type == "cpu" and link.workers[0].device != "cpu":
        log.warning("the server is on a GPU, but the trainer sees none, and would crawl; check CUDA_VISIBLE_DEVICES")
    outline = weightless_model(config.model_name, getattr(torch, link.served.dtype))
    announce_estimate(outline, config, shared, [each for each in devices if each.type == "cuda"])


def place(model: PreTrainedModel, devices: list[torch.device], config: TrainConfig) -> None:
    """On the first device, unless it is too small: then the layers are spread over them all, and run in turn."""
    first = devices[0]
    if first.type == "cuda":
        torch.cuda.set_device(first)
    needed = device_bytes(estimate_bytes(model, config, shared=False), config)
    if len(devices) == 1 or needed < torch.cuda.mem_get_info(first)[0]:
        model.to(first)
        return
    layers = {"no_split_module_classes": list(model._no_split_modules)}
    free = {each.index: torch.cuda.mem_get_info(each)[0] for each in devices}
    dispatch_model(model, infer_auto_device_map(model, get_balanced_memory(model, free, **layers), **layers))
    log.info(
        "the model does not fit %s with its training state, so its layers are spread over %d GPUs", first, len(free)
    )
