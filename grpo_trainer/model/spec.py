"""Which model to train, and in what form. It needs no torch."""

from dataclasses import dataclass

from grpo_trainer.config.training import LoraOptions


@dataclass(frozen=True)
class ModelSpec:
    """All that is needed to load a trainer's model."""

    name: str
    """A Hugging Face model name, or a folder."""
    dtype: str = "float32"
    lora: LoraOptions | None = None
    """With these, the base is frozen and an adapter is trained."""
    unadaptable: tuple[str, ...] = ()
    """Kinds of linear layer that get no adapter, since a server would sample without it."""
    trust_remote_code: bool = False
