"""Which engine a config means on this machine."""

from importlib.util import find_spec
from typing import Literal

from grpo_trainer.config.checks import require
from grpo_trainer.config.options import EngineOptions


def choose_engine(config: EngineOptions) -> Literal["vllm", "transformers"]:
    installed = find_spec("vllm") is not None
    if config.engine == "vllm" or (config.engine == "auto" and installed):
        require(installed, "vLLM is not installed; install this package's 'vllm' extra, or pass --engine transformers.")
        return "vllm"
    require(
        not config.vllm_args,
        f"'{' '.join(config.vllm_args)}' is no flag of ours, and the transformers engine takes none of vLLM's; "
        "remove it, or pass --engine vllm.",
    )
    require(
        config.tensor_parallel_size == 1,
        "The transformers engine runs on one device; use --tensor-parallel-size 1, or --engine vllm.",
    )
    return "transformers"
