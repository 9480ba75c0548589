"""The inference engines, and which of them a config means on this machine."""

from importlib.util import find_spec
from typing import TYPE_CHECKING, Literal, NamedTuple

from grpo_trainer.config.checks import require

if TYPE_CHECKING:
    from grpo_trainer.config.options import EngineOptions


class EngineEntry(NamedTuple):
    module: str
    """It has a `serve(config)`, and is imported only to serve."""
    title: str
    to_install: str


ENGINES = {  # Each goes by the name of the package that it needs.
    "vllm": EngineEntry("vllm_patching.launch", "vLLM", "this package's 'vllm' extra"),
    "transformers": EngineEntry("grpo_trainer.serving.embedded.server", "transformers", "it"),
    "sglang": EngineEntry("grpo_trainer.serving.sglang.launch", "SGLang", "it as docs/sglang.md says"),
}

if TYPE_CHECKING:
    EngineName = str
else:
    EngineName = Literal["auto", *ENGINES]


def choose_engine(config: "EngineOptions") -> str:
    name = config.engine
    if name == "auto":
        name = "vllm" if find_spec("vllm") else "transformers"
    if name != "transformers":
        entry = ENGINES[name]
        require(
            find_spec(name) is not None,
            f"{entry.title} is not installed",
            f"install {entry.to_install}, or pass --engine transformers",
            code="not_installed",
        )
        return name
    require(
        not config.vllm_args,
        f"'{' '.join(config.vllm_args)}' is no flag of ours, and the transformers engine takes none of vLLM's",
        "remove it, or pass --engine vllm",
        code="flag_unknown",
    )
    require(
        config.tensor_parallel_size == 1,
        "The transformers engine runs on one device",
        "use --tensor-parallel-size 1, or --engine vllm",
        code="flags_conflict",
    )
    return name
