"""The reading path of docs/architecture.md."""

import ast
import re

from tests.support.roles import ROOT

SECTION = (ROOT / "docs/architecture.md").read_text().partition("## A reading path")[2].partition("\n## ")[0]
FILES = [ROOT / "grpo_trainer" / each for each in re.findall(r"`([\w/]+\.py)`", SECTION)]


def test_the_path_fits_an_afternoon():
    assert 2000 < sum(len(each.read_text().splitlines()) for each in FILES) < 2750


def test_every_public_class_and_function_on_the_path_has_a_docstring():
    def undocumented(body):
        for node in body:
            if isinstance(node, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef) and node.name[0] != "_":
                yield from [] if ast.get_docstring(node) else [node.name]
                yield from undocumented(node.body) if isinstance(node, ast.ClassDef) else ()

    assert [(path.name, name) for path in FILES for name in undocumented(ast.parse(path.read_text()).body)] == []
