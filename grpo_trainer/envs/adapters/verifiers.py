"""--env verifiers:ID: an environment of verifiers 0.4, whose harness is an agent of the recording endpoint.

The package runs in a process of its own, which is verifiers_worker.py.
"""

import asyncio
import itertools
import json
import os
import shutil
import subprocess
import sys
import weakref
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Annotated, Any

import msgspec

from grpo_trainer.base.logs import printable
from grpo_trainer.config.tasks import TaskOptions
from grpo_trainer.envs.adapters.adapter import Adapter, is_held_out, read_settings
from grpo_trainer.envs.agents.endpoint import Endpoint, open_endpoint
from grpo_trainer.envs.agents.processes import openai_variables
from grpo_trainer.envs.rollout import EpisodeFailed, Policy, Rollout
from grpo_trainer.errors import PeerFailure, UserError
from grpo_trainer.grading.failures import as_reward, no_reward
from grpo_trainer.net.token import without_token
from grpo_trainer.wire.episodes import Episode
from grpo_trainer.wire.grading import Failure
from grpo_trainer.wire.problems import Problem

HELD_OUT = 200
HELD_OUT_ONE_IN = 10
LABELS = ("id", "name", "system_prompt")
"""Fields that do not make another problem of a task that has a prompt."""
AT_ONCE = 16
"""Each episode is a process or more, which import the openai package anew."""
EXIT_SECONDS = 10.0


class Settings(msgspec.Struct):
    """What --env-args may hold for us. All else in it is the environment's config."""

    python: str = sys.executable
    size: Annotated[int, msgspec.Meta(ge=1)] | None = None


class Verifiers(Adapter):
    """A taskset's tasks are the problems. One in ten is held out, by its hash, so whatever `size` is."""

    def __init__(self, name: str, options: TaskOptions) -> None:
        if options.system_prompt is not None:
            raise UserError(
                "A harness writes its own messages, so --system-prompt has no place in them",
                "give taskset.system_prompt a file, in --env-args",
                code="flags_conflict",
            )
        super().__init__(name, options)
        given = options.environment_arguments()
        settings = read_settings(Settings, given, "verifiers")
        config = {key: value for key, value in given.items() if key not in Settings.__struct_fields__}
        self._worker = _Worker(settings.python)
        tasks = self._worker.load({"id": name, "config": config, "size": settings.size, "max_turns": options.max_turns})
        keys = [_identity(task["data"]) for task in tasks]
        has_spare = len(set(keys)) >= HELD_OUT_ONE_IN
        self._train: list[Problem] = []
        self._held_out: dict[str, Problem] = {}
        for index, (task, key) in enumerate(zip(tasks, keys, strict=True)):
            answer = task["data"].get("answer")
            problem = Problem(
                task["prompt"], "" if answer is None else str(answer), {"task": task["data"], "idx": index}
            )
            if has_spare and is_held_out(key, HELD_OUT_ONE_IN):
                self._held_out.setdefault(key, problem)
            else:
                self._train.append(problem)

    def train_problems(self) -> list[Problem]:
        return self._train

    def eval_problems(self) -> list[Problem]:
        return list(self._held_out.values())[: self._options.eval_limit or HELD_OUT]

    @asynccontextmanager
    async def open_rollout(self) -> AsyncIterator[Rollout]:
        async with open_endpoint() as endpoint, self._worker.serving():
            yield _Harness(self._worker, endpoint, self._options)


def _identity(data: dict[str, Any]) -> str:
    """What is equal for two tasks that pose the same problem."""
    labels = LABELS if data.get("prompt") else ()
    return json.dumps({name: value for name, value in data.items() if name not in labels}, sort_keys=True)


class _Harness:
    """The rollout. The samples are the harness's calls, and the reward is that of its trace."""

    def __init__(self, worker: "_Worker", endpoint: Endpoint, options: TaskOptions) -> None:
        self._worker, self._endpoint, self.max_turns = worker, endpoint, options.max_turns
        self._slots = asyncio.Semaphore(options.agents.max_agents or AT_ONCE)

    async def __call__(self, problem: Problem, policy: Policy) -> Episode:
        async with self._slots, self._endpoint.session(policy) as session:
            connection = {"base_url": session.base_url, "key": session.api_key, "model": session.model}
            ending = await self._worker.play(connection | {"task": problem.columns["idx"]})
            if "failure" in ending:
                raise EpisodeFailed(Failure(printable(f"verifiers reports {' '.join(ending['failure'].split())}")))
            if (reward := as_reward(float(ending["reward"]))) is None:
                raise EpisodeFailed(no_reward("verifiers gave as its reward", ending["reward"]))
            if ending["is_cut_off"]:
                policy.finish_reason = "length"
            if not (episode := policy.episode(reward)).trained_tokens:
                raise EpisodeFailed(Failure("the harness ended without a reply from the endpoint"))
        return episode


class _Worker:
    """The process that has loaded the environment. It ends with its input, and so with us."""

    def __init__(self, python: str) -> None:
        if not (found := shutil.which(os.path.expanduser(python))):
            raise UserError(f"There is no program {python}", "check python in --env-args", code="file_missing")
        self._python, self._variables = found, _variables(os.path.abspath(found))
        self._process = subprocess.Popen(
            [found, "-P", "-u", str(Path(__file__).with_name("verifiers_worker.py"))],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=self._variables,
            start_new_session=True,  # So it outlives a Ctrl-C, and ends its harnesses itself.
        )
        assert self._process.stdin and self._process.stdout
        self._orders, self._replies = self._process.stdin, self._process.stdout
        self._end = weakref.finalize(self, _end, self._process)
        self._numbers = itertools.count()
        self._endings: dict[int, asyncio.Future[dict[str, Any]]] = {}

    def load(self, setup: dict[str, Any]) -> list[dict[str, Any]]:
        """Returns the tasks."""
        self._send(setup)
        try:
            reply = json.loads(self._replies.readline())
        except ValueError:
            cause = f"{self._python} ended while it loaded {setup['id']}"
            raise UserError(
                cause, "see what it printed; it must be Python 3.11 or later", code="user_code_invalid"
            ) from None
        if "refusal" in reply:
            cause, remedy, code = reply["refusal"]
            raise UserError(printable(cause), remedy, code=code)
        if not shutil.which("uv", path=self._variables["PATH"]):  # verifiers would fetch it with a script from the web.
            raise UserError(
                "verifiers' harnesses need uv", f"run {self._python} -m pip install uv", code="not_installed"
            )
        return reply["tasks"]

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        """The block in which episodes can be played. Afterwards the process is gone."""
        reader = asyncio.StreamReader(2**24)
        protocol = asyncio.StreamReaderProtocol(reader)
        transport, _ = await asyncio.get_running_loop().connect_read_pipe(lambda: protocol, self._replies)
        self._reading = asyncio.ensure_future(self._read(reader))
        self._send({})
        try:
            yield
        finally:
            transport.close()
            self._end()

    async def play(self, job: dict[str, Any]) -> dict[str, Any]:
        """Returns how the episode ended."""
        number = next(self._numbers)
        ending = self._endings[number] = asyncio.get_running_loop().create_future()
        self._send(job | {"number": number})
        try:
            await asyncio.wait([ending, self._reading], return_when=asyncio.FIRST_COMPLETED)
        finally:
            del self._endings[number]
            if not ending.done():
                self._send({"number": number})
        if not ending.done():
            raise PeerFailure("The process of verifiers has ended", "see what it printed", code="agent_lost")
        return ending.result()

    async def _read(self, reader: asyncio.StreamReader) -> None:
        async for line in reader:
            if waiting := self._endings.get((ending := json.loads(line))["number"]):
                waiting.set_result(ending)

    def _send(self, order: dict[str, Any]) -> None:
        with suppress(BrokenPipeError, ValueError):  # Its end shows where its replies are read.
            self._orders.write(json.dumps(order).encode() + b"\n")
            self._orders.flush()


def _variables(python: str) -> dict[str, str]:
    """The worker's environment. uv is beside its interpreter, and fetches no other Python."""
    unproxied = {name: value for name, value in openai_variables("", "", "").items() if name.lower() == "no_proxy"}
    paths = {
        "PATH": [os.path.dirname(python), os.environ.get("PATH")],
        "PYTHONPATH": [os.environ.get("PYTHONPATH"), os.getcwd()],  # A taskset may be a file in the working folder.
    }
    joined = {name: os.pathsep.join(filter(None, folders)) for name, folders in paths.items()}
    return {"UV_PYTHON_DOWNLOADS": "never"} | without_token() | unproxied | joined


def _end(process: "subprocess.Popen[bytes]") -> None:
    assert process.stdin
    with suppress(BrokenPipeError):
        process.stdin.close()
    try:
        process.wait(EXIT_SECONDS)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
