"""--help: a config's flags, in one section for each class of options that it inherits."""

import argparse
import ast
import functools
import inspect
import re
import shutil
import sys
import textwrap
from itertools import pairwise
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

from grpo_trainer.cli.fields import Flag, flags_of

_OWN = "This command"
_TITLES = {
    "Model": "Model",
    "Code": "Model",
    _OWN: _OWN,
    "Task": "Task",
    "Data": "Data",
    "Grader": "Rewards",
    "Training": "Training",
    "Record": "Checkpoints, evaluation and logging",
    "Sampling": "Sampling",
    "Group": "Groups of answers",
    "Optimizer": "Optimizer",
    "Objective": "Objective",
    "Bridge": "Weight updates and LoRA",
    "Listen": "Address",
    "Peer": "Other roles",
    "Server": "Other roles",
    "Routing": "Other roles",
    "Engine": "Inference engine",
}
"""In the order shown. Any other class follows, under its own name."""
_PLACEHOLDERS = {int: "N", float: "X", Path: "PATH"}
_MOST_COLUMNS = 120


def help_text(config_type: type, command: str, example: str = "") -> str:
    flags, width = flags_of(config_type), min(shutil.get_terminal_size().columns, _MOST_COLUMNS) - 1
    about = [textwrap.fill(each, width) for each in (inspect.getdoc(config_type) or "").split("\n\n")]
    if example:
        words = re.split(r" (?=--)", example)
        about.append(f"Example:\n  {command} " + _shell_lines(words, width - len(command) - 6))
    parser = argparse.ArgumentParser(
        command,
        usage=" ".join([command, *(_usage(each) for each in flags if each.required or not each.names), "[FLAGS]"]),
        description="\n\n".join(about),
        add_help=False,
        formatter_class=functools.partial(_Formatter, max_help_position=32, width=width),
    )
    titles = {each.field: section_of(config_type, each.field) for each in flags}
    for title in dict.fromkeys([*_TITLES.values(), *titles.values()]):
        section = parser.add_argument_group(title)  # An empty one is not shown.
        for each in sorted((each for each in flags if titles[each.field] == title), key=lambda each: not each.required):
            _describe(section, each, description_of(config_type, each))
    general = parser.add_argument_group("General")
    if all(each.names for each in flags):
        in_file = "A YAML file with one 'flag: value' a line. The command line overrides it; --no-FLAG undoes a switch."
        general.add_argument("--config", metavar="FILE", help=in_file)
    general.add_argument("--version", action="store_true", help="Print the version.")
    general.add_argument("-h", "--help", action="store_true", help="Print this help.")
    return parser.format_help()


class _Formatter(argparse.RawDescriptionHelpFormatter):
    def _split_lines(self, text: str, width: int) -> list[str]:
        """argparse would break a flag's name at its hyphens."""
        return textwrap.wrap(" ".join(text.split()), width, break_on_hyphens=False)


def description_of(config_type: type, flag: Flag) -> str:
    text = _docstring(config_type, flag.field)
    if flag.required:
        text += " (required)"
    elif flag.default is not None and flag.default is not False and flag.default != ():
        text += f" (default: {' '.join(map(str, flag.default)) if isinstance(flag.default, tuple) else flag.default})"
    return text


def _describe(section: Any, flag: Flag, text: str) -> None:
    form = {"action": "store_true"} if flag.type is bool else {"metavar": _placeholder(flag)}
    section.add_argument(*flag.names or [flag.field], help=text.replace("%", "%%"), **form)


def _usage(flag: Flag) -> str:
    return " ".join([*flag.names[:1], _placeholder(flag)])


def _placeholder(flag: Flag) -> str:
    kind = flag.type
    if get_origin(kind) in (Union, UnionType):
        kind = next(each for each in get_args(kind) if each is not NoneType)
    if several := get_origin(kind) is tuple:
        kind = get_args(kind)[0]
    if get_origin(kind) is Literal:
        word = "{" + ",".join(map(str, get_args(kind))) + "}"
    else:
        word = (flag.names and _PLACEHOLDERS.get(kind)) or flag.field.rpartition("_")[2].upper()
    return word + "..." * several


def _shell_lines(flags: list[str], width: int) -> str:
    lines = flags[:1]
    for each in flags[1:]:
        lines[-1:] = [f"{lines[-1]} {each}"] if len(lines[-1]) + len(each) < width else [lines[-1], each]
    return " \\\n      ".join(lines)


def section_of(config_type: type, field: str) -> str:
    """That of the class which brought the field in, even if a command gives it another default."""
    owner = next(each for each in reversed(config_type.__mro__) if field in inspect.get_annotations(each))
    name = _OWN if owner is config_type else owner.__name__.removesuffix("Options").removesuffix("Config")
    return _TITLES.get(name) or re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).capitalize()


def _docstring(config_type: type, field: str) -> str:
    found = (_docstrings(each.__module__).get((each.__name__, field)) for each in config_type.__mro__[:-1])
    return next(filter(None, found), "")


@functools.cache
def _docstrings(module: str) -> dict[tuple[str, str], str]:
    """By class and field. Python keeps no docstring of a field, so they are read from the source."""
    found = {}
    for owner in ast.parse(inspect.getsource(sys.modules[module])).body:
        if isinstance(owner, ast.ClassDef):
            for pair in pairwise(owner.body):
                match pair:
                    case ast.AnnAssign(target=ast.Name(id=field)), ast.Expr(value=ast.Constant(value=str(text))):
                        found[owner.name, field] = text
    return found
