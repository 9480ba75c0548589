"""What a config's fields are called on the command line."""

import dataclasses
from dataclasses import dataclass
from typing import Annotated, Any, get_args, get_origin

from tyro.conf import Positional, Suppress

from grpo_trainer.config.checks import flag
from grpo_trainer.config.options import Options, flat_fields


@dataclass(frozen=True)
class Flag:
    """A field of a config, or of one of its groups."""

    field: str
    names: tuple[str, ...]
    """Its aliases first. A positional argument has none."""
    annotation: Any
    type: Any
    default: Any
    hidden: bool
    """True for a setting that one command passes to another, and no user does."""

    @property
    def required(self) -> bool:
        return self.default is dataclasses.MISSING


def flags_of(config_type: type[Options]) -> tuple[Flag, ...]:
    """A command's flags. The list of those for vLLM is none of them."""
    found: dict[str, Flag] = {}
    for field, default in flat_fields(config_type):
        plain, *marks = get_args(field.type) if get_origin(field.type) is Annotated else [field.type]
        aliases = [name for mark in marks for name in getattr(mark, "aliases", None) or ()]
        names = () if _is_marked(marks, Positional) else (*aliases, flag(field.name))
        hidden = _is_marked(marks, Suppress)
        if field.name != "vllm_args" and not (hidden and field.name in found):
            kind = bool if plain == bool | None else plain
            found[field.name] = Flag(field.name, names, plain if hidden else field.type, kind, default, hidden)
    return tuple(found.values())


def passes_flags_on(config_type: type[Options]) -> bool:
    """True for a command that gives vLLM the flags that are not ours."""
    return any(field.name == "vllm_args" for field, _ in flat_fields(config_type))


def _is_marked(marks: list[Any], marker: Any) -> bool:
    return get_args(marker[int])[1] in marks
