"""Tells when a device or the host has run out of memory, which torch reports in several ways."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from grpo_trainer.config.training import TrainingOptions
from grpo_trainer.errors import OutOfMemory

_SIGNS = ("out of memory", "CUBLAS_STATUS_ALLOC_FAILED", "DefaultCPUAllocator: can't allocate memory")
"""The driver, cuBLAS and the CPU's allocator raise a plain RuntimeError."""


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError) and any(sign in str(error) for sign in _SIGNS)


def out_of_memory(where: str, options: TrainingOptions | None) -> OutOfMemory:
    """The error that ends a run, with the remedies that its flags have not tried."""
    remedies = []
    if options:
        full = not options.uses_lora
        untried = {
            "--gradient-checkpointing": not options.gradient_checkpointing,
            "a lower --seq-len": True,
            "--offload-optimizer": full and not options.optimization.offload_optimizer,
            "--update-precision stochastic": full and options.optimization.update_precision != "stochastic",
            "--kl-coef 0": full and options.learning.kl_coef > 0,
            "a --teacher that is served elsewhere": bool(options.learning.teacher_model),
            "a lower --gpu-memory-utilization for a server on the same GPU": True,
        }
        remedies = [remedy for remedy, applies in untried.items() if applies]
    advice = f"pass --resume with {', or '.join(remedies)}. " if remedies else ""
    return OutOfMemory(
        f"The trainer ran out of memory {where}", f"{advice}grpo-run --plan shows what fits", code="out_of_memory"
    )


@contextmanager
def explaining_out_of_memory(options: TrainingOptions | None) -> Iterator[None]:
    """Turn running out of memory into an error that the user can act on, and that no launcher restarts."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise out_of_memory("outside its passes", options) from None
