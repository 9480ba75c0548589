"""The router's choice of a server."""

import pytest

from grpo_trainer.engines.router import Backend, choose

PREFIXES = [str(each).encode() for each in range(300)]


def servers(*loads):
    return [Backend(f"http://server-{at}", requests=set(range(load))) for at, load in enumerate(loads)]


def test_prompts_spread_evenly_and_only_a_lost_servers_prompts_move():
    three = servers(0, 0, 0)
    before, after = ([choose(some, each) for each in PREFIXES] for some in (three, three[:2]))
    assert all(75 < before.count(each) < 125 for each in three)
    assert all(old is new for old, new in zip(before, after, strict=True) if old is not three[2])


@pytest.mark.parametrize(("loads", "used"), [((1, 0), 2), ((2, 0), 1), ((13, 10), 2), ((14, 10), 1)])
def test_a_prompt_leaves_its_server_only_when_that_is_far_busier(loads, used):
    both = servers(*loads)
    assert {choose(both, each) for each in PREFIXES} == set(both[-used:])
