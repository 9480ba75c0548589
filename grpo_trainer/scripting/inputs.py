"""Hands a script's own objects to the roles, as the files that flags can name.

Code travels by value, so no process imports the script again, and a lambda or a notebook's function works too.
"""

import hashlib
import inspect
import os
import re
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import cloudpickle
import msgspec

from grpo_trainer.base.pictures import is_picture
from grpo_trainer.errors import UserError
from grpo_trainer.wire.images import as_url

_LOADER = """\
# Written by grpo_trainer.train, for the code that the script gave it.
# That code's fingerprint, by which a resume tells a change: {fingerprint}
from grpo_trainer.scripting.inputs import load_code as _load_code

globals()[{name!r}] = _load_code(__file__, {search_path!r})
"""


class Inputs:
    """It names the files at once, and writes them when the run directory is known to be ours."""

    def __init__(self) -> None:
        self._files: dict[str, bytes] = {}

    def add_rows(self, keyword: str, rows: Any) -> str:
        """Returns what the flag takes, within the folder."""
        if not isinstance(rows, Mapping):
            self._files[f"{keyword}.jsonl"] = _json_lines(keyword, rows)
            return f"{keyword}.jsonl"
        for split, each in rows.items():
            self._files[f"{keyword}/{split}.jsonl"] = _json_lines(f"{keyword}[{split!r}]", each)
        return keyword

    def add_code(self, stem: str, code: Any) -> str:
        name = getattr(getattr(code, "func", code), "__name__", type(code).__name__)
        name = name if name.isidentifier() and not isinstance(code, list) else stem
        try:
            self._files[f"{stem}.pickle"] = cloudpickle.dumps(code)
        except Exception as error:  # Any object may refuse in a way of its own.
            raise UserError(
                f"{name} cannot be sent to another process ({error})",
                "make clients, locks and open files inside it, or import it from a file of its own",
                code="code_not_portable",
            ) from None
        search_path = [os.path.abspath(each) for each in sys.path]
        fingerprint = _fingerprint(code, self._files[f"{stem}.pickle"])
        self._files[f"{stem}.py"] = _LOADER.format(name=name, search_path=search_path, fingerprint=fingerprint).encode()
        return f"{stem}.py:{name}"

    def write(self, folder: Path) -> None:
        try:
            for name, content in self._files.items():
                (folder / name).parent.mkdir(0o700, parents=True, exist_ok=True)
                (folder / name).write_bytes(content)
        except OSError as error:
            raise UserError(
                f"Cannot write to {folder} ({error.strerror})", "choose another save_path", code="write_failed"
            ) from None


def load_code(loader_file: str, search_path: list[str]) -> Any:
    """In a role. The pickle is trusted as the Python file beside it is."""
    sys.path += [each for each in search_path if each not in sys.path]
    try:
        return cloudpickle.loads(Path(loader_file).with_suffix(".pickle").read_bytes())
    except (AttributeError, ImportError) as error:
        raise UserError(
            f"The script's {Path(loader_file).stem} does not load in another process ({error})",
            "move it, with what it uses, to a file of its own, and import it from there",
            code="code_not_portable",
        ) from None


def _fingerprint(code: Any, pickled: bytes) -> str:
    """Of the pickle, but for the random id that it gives each class; and of the source, which it may only name."""
    digest = hashlib.sha256(re.sub(rb"\x8c [0-9a-f]{32}", b"", pickled))
    for each in code if isinstance(code, list) else [code]:
        with suppress(OSError, TypeError):  # Not everything that can be called has a source.
            digest.update(inspect.getsource(each.func if hasattr(each, "func") else each).encode())
    return digest.hexdigest()


def _json_lines(label: str, rows: Any) -> bytes:
    remedy = "give a path, a list of dicts, or a datasets.Dataset"
    if not isinstance(rows, Iterable):
        raise UserError(f"{label} is {rows!r:.40}", remedy, code="rows_invalid")
    lines = []
    for number, row in enumerate(rows):
        if not isinstance(row, Mapping):
            raise UserError(f"{label}[{number}] is {row!r:.40}, and no dict", remedy, code="rows_invalid")
        try:
            lines.append(msgspec.json.encode(dict(row), enc_hook=_plain) + b"\n")
        except (TypeError, ValueError, RecursionError) as error:
            raise UserError(
                f"{label}[{number}] is no JSON ({error})",
                "keep to texts, numbers, lists and dicts",
                code="rows_invalid",
            ) from None
    if not lines:
        raise UserError(f"{label} has no rows", "give it some problems", code="no_problems")
    return b"".join(lines)


def _plain(value: Any) -> Any:
    if is_picture(value):
        return as_url(value)
    if hasattr(value, "tolist"):  # numpy's and torch's.
        return value.tolist()
    raise TypeError(f"it holds a {type(value).__name__}")
