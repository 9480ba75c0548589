"""Reads a YAML file with every value left as text, since YAML's own guesses misread 1e-5 and 010."""

import json
import re
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, Self

import yaml
from yaml.reader import ReaderError

from grpo_trainer.errors import UserError
from grpo_trainer.wire import limits

MOST_BYTES = 16 * 2**20
MOST_VALUES = 10_000
"""Like the bytes, they are counted with every alias written out."""
_NULLS = ("~", "null")
_NO_TEXT = re.compile(r"[\0\ud800-\udfff]")
_NO_ARGUMENT = re.compile(r"[\0\ud800-\udc7f\udd00-\udfff]")
"""Python holds an argument's bytes that are no UTF-8 as the surrogates which this leaves out."""


class Text(str):
    """A key or a value, which knows how it was written."""

    line: int
    quoted: bool

    def __new__(cls, text: str, line: int, quoted: bool = False) -> Self:
        self = super().__new__(cls, text)
        self.line, self.quoted = line, quoted
        return self


def read_yaml(path: Path) -> Any:
    """The file's dicts and lists, of `Text` and None."""
    try:
        with open(path, "rb") as file:
            content = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise UserError(
            f"Cannot read {path} ({error.strerror})", "check the path given to --config", code="file_unreadable"
        ) from None
    if len(content) > MOST_BYTES:
        raise UserError(f"{path} has over {MOST_BYTES >> 20} MiB", "check that it is a config", code="over_limit")
    try:
        return yaml.load(content, _Loader)  # From bytes, YAML detects a BOM and UTF-16.
    except yaml.YAMLError as error:
        cause = str(error).splitlines()[0]
        if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
            cause = f"line {error.problem_mark.line + 1}: {error.problem!s:.200}"
        elif isinstance(error, ReaderError):
            cause = f"line {_line_of(error, content)}: {cause}"
        raise UserError(
            f"{path} is not valid YAML for a config ({cause})",
            "write one 'flag: value' a line, in UTF-8",
            code="config_malformed",
        ) from None


def _line_of(error: ReaderError, content: bytes) -> int:
    """Its position counts bytes where they did not decode, and characters where one is not allowed."""
    if error.encoding != "unicode":
        return content[: error.position].decode(error.encoding, "replace").count("\n") + 1
    return content.decode(json.detect_encoding(content), "replace")[: error.position + 1].count("\n") + 1


class _Extent(NamedTuple):
    """A node's size with every alias written out."""

    levels: int
    values: int
    characters: int


class _Loader(yaml.BaseLoader):
    """Refuses a repeated key, broken text, and whatever is too deep or too large to work through."""

    def __init__(self, content: bytes) -> None:
        super().__init__(content)
        self._depth = self._nodes = 0
        self._extents: dict[yaml.Node, _Extent] = {}
        self._no_text = _NO_ARGUMENT if content.startswith(b"format_version:") else _NO_TEXT  # A run wrote it.

    def fetch_more_tokens(self) -> None:
        try:
            super().fetch_more_tokens()
        except (ValueError, OverflowError):  # As from "\U99999999".
            _refuse("an escape or a number is out of range", self.get_mark())

    def compose_node(self, parent: Any, index: Any) -> Any:
        mark = self.peek_event().start_mark
        self._depth, self._nodes = self._depth + 1, self._nodes + 1
        _require_within_limits(_Extent(self._depth, self._nodes, 0), mark)  # Before the parser has read it all.
        node: Any = super().compose_node(parent, index)
        self._depth -= 1
        if node.end_mark is None:
            _refuse("an alias stands inside its own anchor", mark)
        if node not in self._extents:
            self._extents[node] = self._extent(node)
            _require_within_limits(self._extents[node], mark)
        return node

    def construct_scalar(self, node: Any) -> Any:
        return None if node.style is None and node.value.lower() in _NULLS else self._text(node)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        mapping = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                _refuse("a key is a list or a mapping", key.start_mark)
            if (name := self._text(key)) in mapping:
                _refuse(f"'{name}' is set twice", key.start_mark)
            mapping[name] = self.construct_object(value, deep)
        return mapping

    def _text(self, node: yaml.ScalarNode) -> Text:
        # JSON escapes an emoji as two halves, which YAML leaves apart.
        text = node.value.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "surrogatepass")
        if found := self._no_text.search(text):
            _refuse(f"{found[0]!a} is a NUL or half a character, and no text", node.start_mark)
        return Text(text, node.start_mark.line + 1, quoted=node.style is not None)

    def _extent(self, node: yaml.Node) -> _Extent:
        if isinstance(node, yaml.ScalarNode):
            return _Extent(1, 1, len(node.value))
        children = [each for pair in node.value for each in pair] if isinstance(node, yaml.MappingNode) else node.value
        levels, values, characters = zip(_Extent(0, 1, 0), *(self._extents[each] for each in children), strict=True)
        return _Extent(1 + max(levels), sum(values), sum(characters))


def _require_within_limits(extent: _Extent, mark: yaml.Mark) -> None:
    if extent.levels > limits.NESTING:
        _refuse(f"it is nested over {limits.NESTING} levels deep", mark)
    if extent.values > MOST_VALUES or extent.characters > MOST_BYTES:
        _refuse(f"with its aliases written out, it has over {MOST_VALUES:,} values or {MOST_BYTES >> 20} MiB", mark)


def _refuse(problem: str, mark: yaml.Mark) -> NoReturn:
    raise yaml.MarkedYAMLError(problem=problem, problem_mark=mark) from None
