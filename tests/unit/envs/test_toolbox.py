"""Loading tools, their schemas, and their arguments."""

import dataclasses
import enum
import json
from functools import partial
from typing import Any, Literal

import pytest
from transformers.utils import get_json_schema

from grpo_trainer.config.flags import parse
from grpo_trainer.config.paths import sources_of
from grpo_trainer.config.roles import RunConfig
from grpo_trainer.envs.tools.schemas import schema_of
from grpo_trainer.envs.tools.toolbox import BadCall, load_tools
from grpo_trainer.scripting.call import read_keywords
from tests.support.errors import raising


def search(
    query: str, kind: Literal["books", "films"], years: list[int], boost: dict[str, float], key: int | str,
    extra: Any = None, most: int | None = None, exact: bool = False,
) -> list[str]:  # fmt: skip
    """Search the catalogue.

    It knows titles only.

    Args:
        query: What to look for, in words
            that go on: here.
        kind: Which shelf.
        years: When.
        boost: Weights.
        key: Which.
        extra: More.
        most: How many.
        exact: Whether to match whole words.

    Returns:
        The titles.
    """


def test_a_schema_is_the_one_that_transformers_makes():
    assert json.dumps(schema_of(search)) == json.dumps(get_json_schema(search))


class Colour(enum.Enum):
    RED = "red"


@dataclasses.dataclass
class Book:
    title: str
    colour: Colour


def shelve(book: Book, count: int = 1, secret: str = "", **others):
    return book, count, secret


SCHEMA = {"name": "finish", "description": "Ends.", "parameters": {"type": "object", "properties": {}}}


def given(tmp_path, *tools):
    """As `train` hands them to the environment."""
    config, _, inputs = read_keywords({"model_name": "m", "save_path": tmp_path, "tools": list(tools)})
    inputs.write(tmp_path / "inputs")
    return load_tools(config.tools)


def test_arguments_get_their_types_and_what_a_partial_has_bound_is_not_the_models(tmp_path):
    tool = given(tmp_path, partial(shelve, secret="mine"))["shelve"]
    properties = tool.schema["function"]["parameters"]["properties"]
    assert list(properties) == ["book", "count"] and "$ref" not in json.dumps(properties)
    assert properties["book"]["properties"] == {
        "title": {"type": "string"},
        "colour": {"type": "string", "enum": ["red"]},
    }
    book = {"title": "007", "colour": "red"}
    assert tool.bound({"book": book, "count": "2"})() == (Book("007", Colour.RED), 2, "mine")
    for arguments, naming in [({}, "missing.*book"), ({"book": book, "secret": ""}, "secret"), ({"book": 1}, "'book'")]:
        with pytest.raises(BadCall, match=naming):
            tool.bound(arguments)


def test_a_scripts_tools_share_their_state_and_a_schema_stands_for_the_function_of_its_name(tmp_path):
    notes = []

    def write(text):
        notes.append(text)

    def read() -> list[str]:
        return notes

    tools = given(tmp_path, write, read, SCHEMA | {"name": "write"}, {"type": "function", "function": SCHEMA})
    tools["write"].bound({"text": "a"})()
    assert tools["read"].bound({})() == ["a"] and tools["write"].schema["function"]["description"] == "Ends."
    assert (tools["finish"].function, list(tools)) == (None, ["write", "read", "finish"])


FILE = """
from __future__ import annotations
import functools
from os.path import join
def first(a: int): return a
@functools.cache
def second(): return _hidden()
def _hidden(): return 1
class Helper: pass
"""


def test_a_files_tools_are_its_own_public_functions_and_a_resume_knows_the_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "t.py").write_text(FILE)
    (tmp_path / "s.json").write_text(json.dumps([SCHEMA]), "utf-8-sig")
    assert list(load_tools(["t.py", "s.json"])) == ["first", "second", "finish"]
    assert list(load_tools(["t.py:second"])) == ["second"]
    config = parse(RunConfig, "grpo-run", ["--model=m", "--tools", "t.py", "t.py:_hidden", "s.json"])
    sources = sources_of(config)["--tools"]
    assert [each.path for each in sources] == [str(tmp_path / name) for name in ("t.py", "t.py", "s.json")]
    assert all(each.fingerprint for each in sources)


@pytest.mark.parametrize(
    ("spec", "text", "code", "naming"),
    [
        ("t.py", "def f(a): pass", "tool_invalid", "'a' of the tool f has no type hint"),
        ("t.py", "def f(a: complex): pass", "tool_invalid", "no JSON schema"),
        ("t.py", "def f(a: 'Missing'): pass", "tool_invalid", "Missing"),
        ("t.py", "def f(a: int, /): pass", "tool_invalid", "by name"),
        ("t.py", "from math import sqrt", "tool_invalid", "no tools"),
        ("t.py", "f = lambda: 1", "tool_invalid", "lambda"),
        ("t.py:g", "def f(): pass", "user_code_invalid", "defines no 'g'"),
        ("t.py:both", "def f(): pass\nboth = [f, f]", "tool_invalid", "Two tools"),
        ("t.py:f", "f = 3", "tool_invalid", "A tool is 3"),
        ("other.py", "", "file_missing", "other.py"),
        ("t.txt", "", "flag_invalid", "FILE.py"),
        ("t.json", "", "file_unreadable", "t.json"),
        ("t.json", "[" * 5000, "file_unreadable", "t.json"),
        ("t.json", "[]", "tool_invalid", "no tools"),
        ("t.json", '[{"description": "No name."}]', "tool_invalid", "with its name"),
        ("t.json", '{"name": "f", "function": 3}', "tool_invalid", "with its name"),
        ("t.json", '{"name": "f", "parameters": 3}', "tool_invalid", "with its name"),
        ("t.json", '{"name": "f", "input_schema": {}}', "tool_invalid", "'parameters'"),
    ],
    ids=lambda each: each[:25],
)
def test_a_bad_tool_is_refused_by_name(tmp_path, spec, text, code, naming):
    for name in ("t.py", "t.json"):
        (tmp_path / name).write_text(text)
    with raising(code, naming=naming):
        load_tools([str(tmp_path / spec)])
