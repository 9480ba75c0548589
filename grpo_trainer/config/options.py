"""The base of every config, and the groups of flags that several commands have.

A config holds its groups as fields, as in `config.optimization.lr`. Flags stay flat: that one is `--lr`.
"""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from tyro.conf import DisallowNone, arg

from grpo_trainer.config.checks import in_range


@dataclass(frozen=True, kw_only=True)
class Options:
    """A config, or one of its groups. Every `__post_init__` calls the next, so that all checks run."""

    def __post_init__(self) -> None:
        pass

    @classmethod
    def from_flags(cls, **flags: Any) -> Self:
        """Make it from flat flags, each of which goes to the group that has it."""
        if unknown := set(flags) - {field.name for field, _ in flat_fields(cls)}:
            raise TypeError(f"{cls.__name__} has no flag {min(unknown)}")
        return cls(**_nested(cls, flags))

    def flag_values(self) -> dict[str, Any]:
        """Every flag's value, those of the groups too."""
        values: dict[str, Any] = {}
        for name, value in vars(self).items():
            values |= value.flag_values() if isinstance(value, Options) else {name: value}
        return values

    def with_flags(self, **changes: Any) -> Self:
        """A copy with these flat flags changed."""
        return self.from_flags(**self.flag_values() | changes)


def flat_fields(kind: type[Options], defaults: Options | None = None) -> Iterator[tuple[dataclasses.Field, Any]]:
    """Each field that is no group, with its default. A config's default for a group overrides the group's own."""
    for field in dataclasses.fields(kind):
        default = getattr(defaults, field.name) if defaults else field.default
        if isinstance(default, Options):
            yield from flat_fields(type(default), default)
        else:
            yield field, default


def _nested(kind: type[Options], flags: dict[str, Any]) -> dict[str, Any]:
    values = {}
    for field in dataclasses.fields(kind):
        if isinstance(field.default, Options):
            values[field.name] = dataclasses.replace(field.default, **_nested(type(field.default), flags))
        elif field.name in flags:
            values[field.name] = flags[field.name]
    return values


@dataclass(frozen=True, kw_only=True)
class CodeOptions(Options):
    trust_remote_code: bool = False
    """Run the Python code that a model's files may hold."""


@dataclass(frozen=True, kw_only=True)
class ImageOptions(Options):
    images: DisallowNone[bool | None] = None
    """Show images to the model. A server needs this flag; grpo-run sets it if the model has a vision tower and the
    problems have images. With --no-images, a column of images is only a column."""


@dataclass(frozen=True, kw_only=True)
class TowerOptions(ImageOptions):
    image_size: int | None = None
    """Shrink each image to at most this many pixels a side. By default the model's processor alone decides."""

    def __post_init__(self) -> None:
        super().__post_init__()
        in_range(self, "image_size", low=8, high=16_384)


@dataclass(frozen=True, kw_only=True)
class ModelOptions(TowerOptions, CodeOptions):
    model_name: Annotated[str, arg(aliases=["--model"])]
    """A Hugging Face model name, or a folder. A peft adapter's folder is served, and trained further, on its base."""
    load_in_4bit: bool = False
    """Hold the linear layers in NF4, as the frozen base of an adapter (QLoRA). Server and trainer must both have it.
    It makes lora_only the default bridge."""


@dataclass(frozen=True, kw_only=True)
class QueueOptions(Options):
    """The rollout API's queue, and replay."""

    state_dir: Path | None = None
    """Where the queue is stored. By default grpo_api_state/PORT, and under grpo-run queue/ in the run directory."""
    max_queued_groups: int = 20_000
    """Past this many, a post is answered with 503."""
    replay_fraction: float = 0.0
    """The share of each batch that is taken from groups already trained on. 0 turns replay off."""
    replay_priority: Literal["advantage", "reward"] = "advantage"
    """What makes a group likely to be replayed."""
    replay_capacity: int = 1000
    """How many groups are kept for replay."""
    replay_max_age: int = 16
    """For how many steps after it was trained on a group may be replayed."""

    def __post_init__(self) -> None:
        super().__post_init__()
        in_range(self, "max_queued_groups", "replay_capacity", "replay_max_age", low=1)
        in_range(self, "replay_fraction", low=0, high=0.9)
