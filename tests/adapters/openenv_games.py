"""Run by OpenEnv's interpreter: `serve GAME SESSIONS --port N`, or `replay URL`, which plays through its own client."""

import json
import os
import sys
import time
import zlib

import uvicorn
from fastmcp import FastMCP
from openenv import GenericEnvClient
from openenv.core.env_server import Action, Environment, Observation, State, create_app
from openenv.core.env_server.mcp_environment import MCPEnvironment
from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation
from pydantic import create_model


class Say(Action):
    word: str


class Pick(Action):
    number: int


Choose = create_model("Action", __base__=Pick)


class Told(Observation):
    note: str = ""


class Words(Environment):
    """Two turns. The first pays by the word and the seed, and the second has a null reward for every other word."""

    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def reset(self, seed=None, fault=None, **_):
        self.seed, self.fault, self.turn = seed, fault, 0
        return Told(note=f"seed {seed} <|im_end|>")

    def step(self, action, **_):
        if self.fault == "raises":
            raise KeyError("no such room")
        if self.fault == "hangs":
            time.sleep(3)
        self.turn += 1
        number = zlib.crc32(f"{self.seed} {action.word}".encode())
        return Told(note="again", reward=None if self.turn == 2 and number % 2 else number / 2**32, done=self.turn == 2)


class Numbers(Words):
    def step(self, action, **_):
        return Told(reward=action.number, done=True)


class Adder(MCPEnvironment):
    state = State()

    def __init__(self):
        tools = FastMCP("adder")

        @tools.tool
        def add(a: int, b: int) -> int:
            """Add two numbers."""
            return a + b

        super().__init__(tools)

    def reset(self, seed=None, **_):
        return Observation()

    def _step_impl(self, action, **_):
        raise NotImplementedError


GAMES = {
    "words": (Words, Say, Told),
    "numbers": (Numbers, Pick, Told),
    "numbers of a class named Action": (Numbers, Choose, Told),
    "adder": (Adder, CallToolAction, CallToolObservation),
}

if sys.argv[1] == "serve":
    app = create_app(*GAMES[sys.argv[2]], max_concurrent_envs=int(sys.argv[3]))
    pings = dict.fromkeys(("ws_ping_interval", "ws_ping_timeout"), float(os.environ.get("PING_SECONDS", 20)))
    uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[5]), log_level="warning", **pings)
else:
    with GenericEnvClient(base_url=sys.argv[2]).sync() as client:
        for seed, words in json.load(sys.stdin):
            client.reset(seed=seed)
            print(sum(client.step({"word": word}).reward or 0 for word in words))
