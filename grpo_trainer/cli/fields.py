"""What a config's fields are called on the command line."""

import dataclasses
from dataclasses import dataclass
from typing import Annotated, Any, get_args, get_origin

from tyro.conf import Positional, Suppress

from grpo_trainer.config.checks import flag


@dataclass(frozen=True)
class Flag:
    field: str
    names: tuple[str, ...]
    """Its aliases first. A positional argument has none."""
    type: Any
    default: Any

    @property
    def required(self) -> bool:
        return self.default is dataclasses.MISSING


def flags_of(config_type: type) -> list[Flag]:
    found = []
    for field in dataclasses.fields(config_type):
        plain, *marks = get_args(field.type) if get_origin(field.type) is Annotated else [field.type]
        if not _is_marked(marks, Suppress):
            aliases = [name for mark in marks for name in getattr(mark, "aliases", None) or ()]
            names = () if _is_marked(marks, Positional) else (*aliases, flag(field.name))
            default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
            found.append(Flag(field.name, names, bool if plain == bool | None else plain, default))
    return found


def _is_marked(marks: list[Any], marker: Any) -> bool:
    return get_args(marker[int])[1] in marks
