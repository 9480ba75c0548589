"""How much memory the trainer will need, from the model's shapes alone."""

import logging

import psutil
import torch
from transformers import PreTrainedModel

from grpo_trainer.config.training import TrainingOptions
from grpo_trainer.models.architectures import LOGITS_PER_CHUNK, layer_number
from grpo_trainer.models.loading import linear_layers
from grpo_trainer.models.trained import trained_parameters

log = logging.getLogger(__name__)

_STATE_BYTES = {"adamw": 8.0, "adamw_8bit": 2.04, "adafactor": 0.02}
_OFFLOADABLE = ("gradients", "master weights", "optimizer state")


def estimate_bytes(model: PreTrainedModel, options: TrainingOptions, shared: bool, ranks: int = 1) -> dict[str, int]:
    """For each rank, with a full micro-batch. `model` is a base without an adapter, and may be weightless."""
    config, width = model.config.get_text_config(), model.dtype.itemsize
    weights = sum(each.numel() for each in model.parameters()) * width
    if options.uses_lora:  # At most: it counts every linear layer.
        trained = sum(options.lora_r * sum(each.weight.shape) for each in linear_layers(model).values())
    else:
        trained = sum(each.numel() for each in trained_parameters(model, options).values())
    narrow = width < 4 and not options.uses_lora
    masters = options.update_precision == "float32" if narrow else options.offload_optimizer

    # Without masters, a step makes the largest tensor in float32; Adafactor adds two more like it.
    passing = 4 * (narrow and not masters) + 8 * (options.optimizer == "adafactor" and not options.uses_lora)
    largest = max(each.numel() for each in model.parameters() if each.requires_grad)

    hidden, layers, tokens = config.hidden_size, config.num_hidden_layers, options.micro_batch_tokens
    inner = getattr(config, "intermediate_size", None) or 4 * hidden
    layer = (8 * hidden + 4 * inner) * width + 8 * hidden  # The norms keep their inputs in float32.
    kept = layer + layers * hidden * width if options.gradient_checkpointing else layers * layer
    logits = 16 * min(LOGITS_PER_CHUNK, tokens * config.vocab_size)
    # FSDP gathers the embedding, the head and two layers, and in full training their gradients in float32 as well.
    in_layers = sum(each.numel() for name, each in model.named_parameters() if layer_number(name) is not None)
    gathered = (weights // width - in_layers + 2 * in_layers // layers) * (
        width if options.uses_lora else 2 * width + 4
    )
    weights, trained = weights // ranks, trained if options.uses_lora else trained // ranks
    return {
        "weights": (0 if shared else weights) + (4 * trained if options.uses_lora else 0),
        "gathered layers": gathered if ranks > 1 else 0,
        "reference model": weights if options.kl_coef and not options.uses_lora else 0,
        "gradients": 4 * trained,
        "master weights": 4 * trained if masters else 0,
        "optimizer state": int(_STATE_BYTES[options.optimizer] * trained) + passing * largest // ranks,
        "activations": tokens * kept + logits,
    }


def device_bytes(parts: dict[str, int], options: TrainingOptions) -> int:
    return sum(size for name, size in parts.items() if not (options.offload_optimizer and name in _OFFLOADABLE))


def announce_estimate(
    model: PreTrainedModel, options: TrainingOptions, shared: bool, device: torch.device, ranks: int = 1
) -> None:
    """Only a warning, since a micro-batch is seldom full."""
    parts, host = estimate_bytes(model, options, shared, ranks), psutil.virtual_memory().available
    on_gpu = device.type == "cuda"
    needed = device_bytes(parts, options) if on_gpu else sum(parts.values())
    # A colocated server gives its memory back for each step.
    free = torch.cuda.mem_get_info(device)[options.colocate] if on_gpu else host // ranks
    if (offloaded := sum(parts.values()) - needed) > host:
        log.warning("--offload-optimizer needs %.2f GB on the host, which has %.2f free", offloaded / 1e9, host / 1e9)
    listed = ", ".join(f"{name} {size / 1e9:.2f}" for name, size in parts.items() if size)
    each = " a rank" if ranks > 1 else ""
    summary = f"the trainer may need {needed / 1e9:.2f} GB{each} ({listed}), and {free / 1e9:.2f} GB are free"
    if needed <= free:
        log.info("%s", summary)
    else:
        log.warning("%s; try %s", summary, ", ".join(_advice(parts, options, on_gpu)))


def _advice(parts: dict[str, int], options: TrainingOptions, on_gpu: bool) -> list[str]:
    """What has yet to be tried, for the largest part first."""
    remedies = [
        ("activations", "--gradient-checkpointing", not options.gradient_checkpointing),
        ("activations", "a lower --batch-size or --seq-len", True),
        ("optimizer state", "--optimizer adamw_8bit or adafactor", options.optimizer == "adamw"),
        ("optimizer state", "--offload-optimizer", on_gpu and not options.offload_optimizer),
        ("master weights", "--update-precision stochastic", True),
        ("gradients", "--weight-bridge-mode lora_only --single-copy", not options.uses_lora),
        ("weights", "--single-copy", not options.single_copy),
        ("reference model", "--kl-coef 0", True),
    ]
    total = sum(parts.values())
    remedies.sort(key=lambda each: -parts[each[0]])
    return [remedy for part, remedy, untried in remedies if untried and parts[part] > total / 20] or ["a smaller model"]
