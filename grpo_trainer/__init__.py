"""GRPO post-training with one shared copy of the weights. docs/architecture.md is the map."""

from typing import TYPE_CHECKING, Any

from grpo_trainer.errors import UserError

__all__ = ["Result", "UserError", "__version__", "train"]

if TYPE_CHECKING:
    from grpo_trainer.scripting.call import Result, train

    __version__: str
else:

    def __getattr__(name: str) -> Any:
        """Every role imports this package, and none of them needs these."""
        if name == "__version__":
            from importlib.metadata import version

            return version("grpo-trainer")
        if name in ("Result", "train"):
            from grpo_trainer.scripting import call

            return getattr(call, name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
