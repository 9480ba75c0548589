"""An error's code, cause and remedy reach whoever has to act on them."""

import ast
import asyncio
import pickle
from typing import Any

import pytest

from grpo_trainer.errors import Refused, Unsupported, UserError, decode_error, encode_error
from grpo_trainer.net.replies import read_reply
from grpo_trainer.net.routes import Route
from tests.support.roles import ROOT


def test_a_lone_message_stays_as_it_is_also_through_a_pickle():
    error = pickle.loads(pickle.dumps(UserError("It broke; mend it.")))
    assert (str(error), error.args) == ("It broke; mend it.", ("It broke; mend it.",))


@pytest.mark.parametrize(("kind", "status"), [(UserError, 422), (Unsupported, 501)])
def test_the_parts_cross_http_and_a_process_border(kind, status):
    error = kind("It broke (a; b)", "mend it", code="broken")

    async def handler():
        raise error

    with pytest.raises(Refused) as refused:
        read_reply("a peer", "/", *asyncio.run(Route("GET", "/", handler).answer(b"", {})), Any)
    assert refused.value.status == status and type(decode_error(encode_error(error))) is kind
    for found in (refused.value, decode_error(encode_error(error)), pickle.loads(pickle.dumps(error))):
        assert (found.code, found.cause, found.remedy) == ("broken", "It broke (a; b)", "mend it")
        assert str(found) == "It broke (a; b); mend it."


def test_every_error_that_we_make_has_a_code():
    kinds = {"UserError", "PeerFailure", "Unsupported", "OutOfMemory", "Unreachable", "Refused", "error_type"}
    calls = [
        (path, node)
        for package in ("grpo_trainer", "vllm_patching")
        for path in (ROOT / package).rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Call) and getattr(node.func, "id", None) in kinds
    ]
    assert len(calls) > 200
    assert [(path, node.lineno) for path, node in calls if all(each.arg != "code" for each in node.keywords)] == []
