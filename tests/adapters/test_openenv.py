"""--env openenv:URL, against servers that the package itself runs."""

import asyncio
import json
import os
import re
import subprocess
from pathlib import Path

import pytest

from grpo_trainer.net.ports import free_ports
from tests.adapters.training import train_two_steps
from tests.support.errors import raising
from tests.support.in_process import running_task
from tests.support.roles import Service

pytestmark = [pytest.mark.slow, pytest.mark.anyio]
PYTHON, GAMES = os.environ["GRPO_TEST_OPENENV"], str(Path(__file__).with_name("openenv_games.py"))
OFFLINE = {"FASTMCP_CHECK_FOR_UPDATES": "off", "GRADIO_ANALYTICS_ENABLED": "False"}


@pytest.fixture
def serve(tmp_path):
    started = []

    def serve(game, sessions, port=None, **variables):
        command = PYTHON, GAMES, "serve", game, str(sessions)
        started.append(Service(tmp_path, *command, port=port, env=OFFLINE | variables))
        return started[-1].ready()

    yield serve
    for each in started:
        each.stop()


class Scripted:
    """A server whose replies have these texts, in turn, and take so many seconds."""

    def __init__(self, server, *texts, seconds=0):
        self.server, self.texts, self.seconds = server, iter(texts), seconds

    async def call(self, method, path, body, reply_type):
        reply = await self.server.call(method, path, body, reply_type)
        if path == "/generate":
            await asyncio.sleep(self.seconds)
            reply.text, reply.finish_reasons = [next(self.texts)], ["stop"]
        return reply


def replayed(url, chats):
    """The rewards that the package's own client gets for these episodes' words."""
    plays = [
        [int(re.search(r"seed (\d+)", chat[0]["content"])[1]), [each["content"].strip() for each in chat[1::2]]]
        for chat in chats
    ]
    command = [PYTHON, GAMES, "replay", url]
    done = subprocess.run(command, input=json.dumps(plays), capture_output=True, text=True, env=os.environ | OFFLINE)
    assert done.returncode == 0, done.stderr
    return list(map(float, done.stdout.split()))


def test_an_openenv_server_trains_two_steps_with_the_rewards_that_its_own_client_gets(serve, start, model, tmp_path):
    game = serve("words", 4)
    flags = {"env": f"openenv:{game.url}", "env_args": '{"held_out": 3}'}
    episodes = train_two_steps(start, model, tmp_path, **flags)
    assert [reward for _, reward in episodes] == pytest.approx(replayed(game.url, [chat for chat, _ in episodes]))


async def test_a_server_of_one_session_plays_every_episode_in_turn(serve, server):
    game = serve("words", 1)
    async with running_task(Scripted(server, *map(str, range(24))), env=f"openenv:{game.url}") as (task, runner):
        groups = await asyncio.gather(*(runner.scored_group(task.train[at], 4, at) for at in range(3)))
    episodes = [episode for group in groups for episode in group.episodes]
    assert [len(each.messages) for each in episodes] == [4] * 12
    assert [each.reward for each in episodes] == pytest.approx(replayed(game.url, [each.messages for each in episodes]))
    assert {each.columns["reset"]["seed"] for each in task.held_out} == set(range(32))
    assert task.train[0].columns["reset"]["seed"] == 32


async def test_a_bad_action_goes_back_to_the_model_and_a_good_one_is_found_in_its_reply(serve, server):
    replies = ["seven", '{"numeral": 1}', '<think>{"number": 1}</think> So:\n```json\n{"number": 5}\n```', " 7 "]
    async with running_task(Scripted(server, *replies), env=f"openenv:{serve('numbers', 1).url}") as (task, runner):
        first, second = (await runner.scored_group(task.train[0], 2, 0)).episodes
    assert (first.reward, second.reward) == (5, 7)
    assert re.match("Error: number: .*integer", first.messages[2]["content"])
    assert re.match("Error: .*numeral", first.messages[4]["content"])


async def test_a_session_lasts_through_a_turn_that_is_longer_than_the_servers_pings(serve, server):
    """The action's class has the name that a server of tools shows, too."""
    game = serve("numbers of a class named Action", 1, PING_SECONDS="1.5")
    async with running_task(Scripted(server, "5", seconds=5), env=f"openenv:{game.url}") as (task, runner):
        [episode] = (await runner.scored_group(task.train[0], 1, 0)).episodes
    assert (episode.failure, episode.reward) == (None, 5)


async def test_a_server_of_tools_lists_them_and_runs_the_one_that_is_called(serve, server):
    replies = ["none", '{"tool_name": "add", "arguments": {"a": 1200, "b": 34}}', "none"]
    flags = {"env": f"openenv:{serve('adder', 1).url}", "max_turns": 3}
    async with running_task(Scripted(server, *replies), **flags) as (task, runner):
        [episode] = (await runner.scored_group(task.train[0], 1, 0)).episodes
    assert "Add two numbers." in episode.messages[0]["content"]
    assert episode.messages[2]["content"].startswith("Error")
    assert "1234" in episode.messages[4]["content"]


@pytest.mark.parametrize(("fault", "cause"), [("raises", "no such room"), ("hangs", "--tool-timeout")])
async def test_a_fault_in_the_server_fails_its_episode_and_frees_the_session(serve, server, fault, cause):
    async with running_task(server, env=f"openenv:{serve('words', 1).url}", tool_timeout=2) as (task, runner):
        (faulty := task.train[0]).columns["reset"]["fault"] = fault
        assert cause in (await runner.scored_group(faulty, 1, 0)).episodes[0].failure
        assert (await runner.scored_group(task.train[1], 1, 0)).episodes[0].failure is None


async def test_a_server_that_is_down_is_waited_for(serve, server):
    [port] = free_ports(1)
    game = serve("words", 1, port)
    async with running_task(server, env=f"openenv:{game.url}") as (task, runner):
        game.stop()
        playing = asyncio.ensure_future(runner.scored_group(task.train[0], 2, 0))
        await asyncio.to_thread(serve, "words", 1, port)
        assert [each.failure for each in (await playing).episodes] == [None, None]


async def test_another_kind_of_server_is_refused(api, server):
    with raising("wrong_peer", naming="/schema"):
        async with running_task(server, env=f"openenv:{api.url}"):
            pass
