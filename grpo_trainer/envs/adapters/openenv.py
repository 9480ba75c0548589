"""--env openenv:URL: a server of OpenEnv, by its socket.

OpenEnv has no prompt, and no way from text to an action. Here the model sees JSON, and replies in JSON.
"""

import asyncio
import json
import re
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Annotated, Any

import aiohttp
import msgspec

from grpo_trainer.config.tasks import TaskOptions
from grpo_trainer.data.tables import LazyList
from grpo_trainer.envs.adapters.adapter import Adapter, read_settings
from grpo_trainer.envs.base import MultiTurnEnvironment, Step
from grpo_trainer.envs.conversation import Conversation
from grpo_trainer.envs.rollout import EpisodeFailed, Policy, Rollout
from grpo_trainer.errors import UserError
from grpo_trainer.grading.failures import LONGEST_CAUSE, in_brief
from grpo_trainer.net.async_client import open_session
from grpo_trainer.net.connections import most_requests
from grpo_trainer.net.waiting import RETRY_SECONDS, Waiting, cause_of
from grpo_trainer.wire.episodes import Episode
from grpo_trainer.wire.grading import Failure
from grpo_trainer.wire.limits import OBSERVATION_BYTES
from grpo_trainer.wire.problems import Messages, Problem

TOOL_ACTIONS = ("CallToolAction", "ListToolsAction")
"""The titles of the action's schema on a server of tools. Such a server may also name the bare class of all actions."""
CLOSE_SECONDS = 5.0


class Settings(msgspec.Struct, forbid_unknown_fields=True):
    """What --env-args may hold."""

    reset: dict[str, Any] = {}
    """Arguments of every reset, beside its seed."""
    size: Annotated[int, msgspec.Meta(ge=1, le=10**7)] = 1_000_000
    held_out: Annotated[int, msgspec.Meta(ge=0, le=10**5)] = 32


class OpenEnv(Adapter):
    """A problem is a seed for the server's `reset`. The first seeds are held out."""

    def __init__(self, url: str, options: TaskOptions) -> None:
        super().__init__("openenv", options)
        self._url = url.rstrip("/")
        self._settings = read_settings(Settings, options.environment_arguments(), "OpenEnv")
        if "seed" in self._settings.reset:
            raise UserError("Each of OpenEnv's problems has a seed of its own", "give none", code="env_args_invalid")

    def train_problems(self) -> Sequence[Problem]:
        return LazyList(self._problem, range(self._settings.held_out, self._settings.held_out + self._settings.size))

    def eval_problems(self) -> Sequence[Problem]:
        return LazyList(self._problem, range(self._settings.held_out))

    def _problem(self, seed: int) -> Problem:
        return Problem(f"The game of seed {seed}", columns={"reset": self._settings.reset | {"seed": seed}})

    @asynccontextmanager
    async def open_rollout(self) -> AsyncIterator[Rollout]:
        async with open_session() as session:
            server = _Server(session, self._url, self._options)
            await server.read_schema()
            yield server


class _Server:
    """The rollout. Each episode has a session of its own, and waits for one while the server is full or down."""

    def __init__(self, session: aiohttp.ClientSession, url: str, options: TaskOptions) -> None:
        self._session, self._url, self._options, self.max_turns = session, url, options, options.max_turns
        self._schema: dict[str, Any] = {}
        self._slots = asyncio.Semaphore(most_requests() // 4)
        self._queue, self._freed = asyncio.Lock(), asyncio.Event()
        self._waiting = Waiting()

    async def read_schema(self) -> None:
        """Wait for the server, and ask it what an action looks like."""
        while True:
            try:
                async with (
                    asyncio.timeout(self._options.tool_timeout),
                    self._session.get(f"{self._url}/schema") as reply,
                ):
                    self._schema = dict((await reply.json())["action"])
                    return
            except aiohttp.ClientConnectorError as error:
                self._waiting.say(f"OpenEnv at {self._url} to come up ({cause_of(error)})", news=True)
                await asyncio.sleep(RETRY_SECONDS)
            except (aiohttp.ClientError, TimeoutError, ValueError, LookupError, TypeError):
                raise UserError(
                    f"{self._url}/schema gives no schema of an action",
                    "give --env an OpenEnv server",
                    code="wrong_peer",
                ) from None

    async def __call__(self, problem: Problem, policy: Policy) -> Episode:
        async with self._slots:
            game = await self._admitted(problem)
            try:
                return await Conversation(game, self._options)(problem, policy)
            finally:
                await game.close()
                self._freed.set()

    async def _admitted(self, problem: Problem) -> "_Game":
        """Only the head of the queue knocks, so that a server of one session is not flooded."""
        if not self._queue.locked() and (game := await self._begin(problem)):
            return game
        async with self._queue:
            while True:
                self._freed.clear()
                if game := await self._begin(problem):
                    return game
                with suppress(TimeoutError):  # Another client may hold the sessions.
                    await asyncio.wait_for(self._freed.wait(), RETRY_SECONDS)

    async def _begin(self, problem: Problem) -> "_Game | None":
        """A session after its reset, or None if there is none to be had now."""
        game = None
        try:
            async with asyncio.timeout(self._options.tool_timeout):
                socket = await self._session.ws_connect(f"{self._url}/ws", max_msg_size=OBSERVATION_BYTES)
                await (game := _Game(socket, self._schema)).begin(problem.columns["reset"])
            begun, game = game, None
            return begun
        except _Full:
            self._waiting.say(f"a free session of OpenEnv at {self._url}; its max_concurrent_envs says how many it has")
        except aiohttp.ClientConnectorError as error:
            self._waiting.say(f"OpenEnv at {self._url} to come up ({cause_of(error)})", news=True)
        except TimeoutError:
            raise _failed(f"OpenEnv's reset took over --tool-timeout, {self._options.tool_timeout:g} s") from None
        except aiohttp.ClientError as error:
            raise _failed(f"OpenEnv gave no session: {cause_of(error)}") from None
        finally:
            if game:
                await game.close()
        return None


class _Full(Exception):
    """The server has no session free."""


class _ActionRefused(Exception):
    """The model's reply is no action. The model is told why, and the episode goes on."""


class _Game(MultiTurnEnvironment):
    """One session."""

    def __init__(self, socket: aiohttp.ClientWebSocketResponse, schema: dict[str, Any]) -> None:
        fields = {name: each for name, each in schema.get("properties", {}).items() if name != "metadata"}
        self._socket, self._schema, self._opening = socket, schema | {"properties": fields}, ""
        self._has_tools = schema.get("title") in TOOL_ACTIONS or (schema.get("title") == "Action" and not fields)
        self._inbox = asyncio.Queue[aiohttp.WSMessage | None]()
        self._listening = asyncio.create_task(self._listen())

    def train_problems(self) -> list[Problem]:
        return []

    async def begin(self, arguments: dict[str, Any]) -> None:
        try:
            first = await self._ask("reset", arguments)
            if self._has_tools:
                tools = _compact((await self._ask("step", {"type": "list_tools"}))["observation"].get("tools"))
                form = f'{{"tool_name": NAME, "arguments": {{...}}}}, which calls one of these tools: {tools}'
            else:
                form = f"which has this schema: {_compact(self._schema)}"
        except _ActionRefused as error:
            raise _failed(f"OpenEnv refused the reset: {error}") from None
        self._opening = f"Reply with your next action, as one JSON object, {form}\n\n{_shown(first)}"

    async def reset(self, problem: Problem) -> Messages:  # type: ignore[override]
        return [{"role": "user", "content": self._opening}]

    async def step(self, completion: str) -> Step:  # type: ignore[override]
        try:
            result = await self._ask("step", self._action_in(completion))
        except _ActionRefused as error:
            return Step(f"Error: {error}")
        reward = result.get("reward")
        return Step(None if result.get("done") else _shown(result), 0.0 if reward is None else reward)

    async def close(self) -> None:
        """The server frees the session before it closes the socket, so the next episode waits for that."""
        try:
            with suppress(aiohttp.ClientError, ConnectionError, TimeoutError):
                async with asyncio.timeout(CLOSE_SECONDS):
                    await self._socket.send_json({"type": "close"})
                    await self._listening
        finally:
            self._listening.cancel()
            await self._socket.close()

    async def _listen(self) -> None:
        """Read the socket all along. Only a read answers the server's pings, and without answers it hangs up."""
        with suppress(ConnectionError):
            async for message in self._socket:
                self._inbox.put_nowait(message)
        self._inbox.put_nowait(None)

    def _action_in(self, completion: str) -> dict[str, Any]:
        """The reply's last JSON object. Where an action has one required field, a reply without any is its value."""
        reply = completion.rpartition("</think>")[2].strip()
        if (action := _last_object(reply)) is not None:
            return {"type": "call_tool"} | action if self._has_tools else action
        if self._has_tools or len(required := self._schema.get("required", ())) != 1:
            raise _ActionRefused("the reply holds no JSON object")
        return {required[0]: reply}  # The server reads a number from its text.

    async def _ask(self, kind: str, data: dict[str, Any]) -> dict[str, Any]:
        with suppress(ConnectionError):  # A server that is full says so and hangs up, and that is still to be read.
            await self._socket.send_json({"type": kind, "data": data})
        if (message := await self._inbox.get()) is None:
            raise _failed(f"OpenEnv hung up, with code {self._socket.close_code}")
        if message.type is not aiohttp.WSMsgType.TEXT:
            raise _failed(f"OpenEnv sent no text: {in_brief(message.data)}")
        try:
            reply = json.loads(message.data)
            said = dict(reply["data"])
            if reply["type"] == "observation":
                return said | {"observation": dict(said["observation"])}
        except (ValueError, LookupError, TypeError, RecursionError):
            raise _failed(f"OpenEnv sent no observation: {message.data[:80]!r}") from None
        if said.get("code") == "CAPACITY_REACHED":
            raise _Full
        if said.get("code") == "VALIDATION_ERROR":
            faults = (
                f"{'.'.join(map(str, each.get('loc', ())))}: {each.get('msg')}" for each in said.get("errors", ())
            )
            raise _ActionRefused("; ".join(faults) or said.get("message"))
        raise _failed(f"OpenEnv answered {said.get('code')}: {said.get('message')}")


def _last_object(text: str) -> dict[str, Any] | None:
    found, end = None, 0
    for opening in re.finditer(r'\{\s*["}]', text):
        if opening.start() >= end:  # Else it is inside the last one.
            with suppress(ValueError, RecursionError):
                found, end = json.JSONDecoder().raw_decode(text, opening.start())
    return found


def _shown(result: dict[str, Any]) -> str:
    return f"Observation: {_compact(result['observation'])}"


def _compact(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def _failed(cause: str) -> EpisodeFailed:
    return EpisodeFailed(Failure(cause[:LONGEST_CAUSE]))
