"""A program written against the first release keeps working: its flags, routes and names are all still there."""

import inspect
import json
from importlib import import_module
from pathlib import Path

import pytest

from tests.support.roles import BIN

RELEASE = Path(__file__).with_name("0.1.0")
SURFACE = json.loads((RELEASE / "surface.json").read_text())
LINES = [json.loads(each) for each in (RELEASE / "flags.jsonl").read_text().splitlines()]
LEFT_OPEN = ("gradient_checkpointing", "colocate", "single_copy")
"""Switches that were off unless given, and that a later release may leave to be chosen."""


@pytest.mark.parametrize("command", sorted({each["command"] for each in LINES}))
def test_every_flag_gives_the_value_that_it_gave(command, settings_of):
    assert (BIN / command).exists()
    for line in (each for each in LINES if each["command"] == command):
        words, expected = line["words"].split(), dict(line["values"])
        found = settings_of(command, words)
        for name in LEFT_OPEN:
            if expected.get(name) is False and f"--no-{name.replace('_', '-')}" not in words:
                found[name] = bool(found[name])
        if "lora" in expected.get("weight_bridge_mode", "") and "--lr" not in words:
            del expected["lr"]  # An adapter's default rate is its own.
        assert {name: found[name] for name in expected} == expected, words


def assert_still_takes(value, released):
    if released:
        parameters = inspect.signature(value).parameters
        named = [each for each in released["parameters"] if each != "flags"]
        assert list(parameters)[: len(named)] == named
        added = [each for name, each in parameters.items() if name not in named]
        assert all(each.default is not each.empty or each.kind == each.VAR_KEYWORD for each in added)
        for name, member in released["members"].items():
            assert_still_takes(getattr(value, name), member)


@pytest.mark.parametrize("module", SURFACE["names"])
def test_every_public_name_takes_the_arguments_that_it_took(module):
    for name, released in SURFACE["names"][module].items():
        assert_still_takes(getattr(import_module(module), name), released)


def assert_answers(service, command):
    """A list is no request's body, so a route that exists refuses it, and changes nothing."""
    for method, path in (each.split() for each in SURFACE["routes"][command]):
        status = service.request(method, path, [] if method == "POST" else None).status_code
        assert status in (200, 400, 422), (method, path)
    assert service.request("POST", "/no_such_route", []).status_code == 404


def test_every_route_of_a_server_is_there(server):
    assert_answers(server, "grpo-serve")


def test_every_route_of_the_other_services_is_there(start, embedded_server, samples):
    flags = {
        "grpo-api": {},
        "grpo-reward": {"reward": "exact"},
        "grpo-data": {"data": "questions.csv"},
        "grpo-router": {"vllm_urls": embedded_server.url},
    }
    for command, service in {command: start(command, **each) for command, each in flags.items()}.items():
        assert_answers(service.ready(), command)
