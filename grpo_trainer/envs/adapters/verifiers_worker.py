"""Plays the episodes of a verifiers environment. It may run in another interpreter, so it imports nothing of ours.

It speaks lines of JSON. First comes its setup, which it answers with the tasks or a refusal. Then each line begins or
cancels an episode, and each episode's end is a line back. The end of its input ends it.
"""

import asyncio
import json
import os
import secrets
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from copy import deepcopy
from itertools import islice
from typing import Any
from urllib.parse import urlsplit

Json = dict[str, Any]
EXIT_SECONDS = 8.0
HOSTED_RUNTIMES = ("prime", "modal", "e2b")
NOWHERE = "unset://name-a-base-url-in-env-args"


class Refusal(Exception):
    """A cause, a remedy and a code."""


def load(setup: Json) -> Any:
    """The environment, with no default that would reach a hosted service, or run the model's commands here."""
    for name in ("PRIME_INFERENCE_URL", "OPENAI_BASE_URL"):  # For clients that a task's code makes.
        os.environ.setdefault(name, NOWHERE)
    try:
        import verifiers.v1 as vf
        from verifiers.v1.configs.agent import agent_config_fields
        from verifiers.v1.configs.env import default_agent_harness
    except ImportError as error:
        remedy = """run pip install 'verifiers==0.4.*' uv, or name another interpreter: --env-args '{"python": PATH}'"""
        raise Refusal(f"{sys.executable} has no verifiers 0.4 ({error})", remedy, "not_installed") from None
    vf.DecisionJudgeConfig.model_fields["base_url"].default = NOWHERE  # It heeds no variable.
    vf.DecisionJudgeConfig.model_rebuild(force=True)

    given = setup["config"] | {"taskset": setup["config"].get("taskset", {}) | {"id": setup["id"]}}
    seats = agent_config_fields(vf.resolve_env_config(deepcopy(given)))  # It changes what it is given.
    if len(playing := [name for name, seat in seats.items() if seat.client is None]) != 1:
        raise Refusal(
            f"{setup['id']} has {len(playing)} seats for the model ({', '.join(playing)}), but one reward",
            "leave one, and give each other seat a client and a model in --env-args",
            "env_args_invalid",
        )
    for name, seat in seats.items():
        ours: Json = {"runtime": {"type": "subprocess"}} if seat.runtime.type in HOSTED_RUNTIMES else {}
        if seat.harness is None and default_agent_harness(setup["id"]).id == "bash":
            ours["harness"] = {"id": "null"}
        if name in playing:
            ours["retries"] = {"max_retries": 0, "rules": []}  # The endpoint would record every try as one episode.
        given[name] = ours | given.get(name, {})
        if name in playing:  # Its calls are routed by the model's name, and the endpoint allows no more turns.
            given[name] |= {"model": None, "max_turns": min(seat.max_turns or setup["max_turns"], setup["max_turns"])}
    config = vf.resolve_env_config(deepcopy(given))
    _refuse_hosted(vf, config, setup["config"])
    for name, seat in agent_config_fields(config).items():
        harness = vf.load_harness(seat.harness or default_agent_harness(setup["id"]))
        is_chosen = _named(setup["config"], (name, "runtime", "type"))
        if harness.EXECUTES_CODE and seat.runtime.type == "subprocess" and not is_chosen:
            raise Refusal(
                f"The harness of {setup['id']}'s {name} runs the model's commands",
                f'say where, as in --env-args \'{{"{name}": {{"runtime": {{"type": "docker"}}}}}}\'',
                "env_args_invalid",
            )
    return vf.load_environment(config), playing[0]


def _refuse_hosted(vf: Any, config: Any, given: Json) -> None:
    """A judge, a seat or a tool's server may bring a hosted default of its own. It stands only if the user names it."""
    has_sandbox = False
    for path, part in _parts(config, ()):
        if isinstance(part, vf.BaseClientConfig) and urlsplit(part.base_url).hostname not in ("127.0.0.1", "localhost"):
            field = "base_url"
        elif getattr(part, "type", None) in HOSTED_RUNTIMES and "tunnel" not in path:  # Only they open a tunnel.
            field, has_sandbox = "type", True
        else:
            continue
        if not _named(given, (*path, field)):
            place = ".".join(path)
            raise Refusal(
                f"{place} would use a hosted service", f"name {place}.{field} in --env-args", "hosted_default"
            )
    if not has_sandbox:  # An agent that a task's code makes would rent one, and open a tunnel to it.
        os.environ.setdefault("PRIME_API_BASE_URL", NOWHERE)


def _named(given: Any, path: tuple[str, ...]) -> bool:
    """Whether the user's config has a value at this place."""
    for name in path:
        given = dict(_children(given)).get(name)
    return given is not None


def _parts(value: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    """A config, and each config inside it."""
    if hasattr(type(value), "model_fields"):
        yield path, value
        value = dict(value)
    for name, each in _children(value):
        yield from _parts(each, (*path, name))


def _children(value: Any) -> list[tuple[str, Any]]:
    pairs = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list | tuple) else ()
    return [(str(name), each) for name, each in pairs]


class Player:
    """Runs episodes at once.

    verifiers keeps a client for every key that it has seen. So all episodes share one client, which calls a relay here,
    and the model's name tells the relay whose key to add.
    """

    def __init__(self, environment: Any, seat: str, tasks: list[Any], send: Callable[[Json], None]) -> None:
        self._environment, self._seat, self._tasks, self._send = environment, seat, tasks, send
        self._jobs: dict[str, Json] = {}

    async def run(self, lines: "asyncio.Queue[str]") -> None:
        """Take orders until there are no more."""
        import aiohttp
        import verifiers.v1 as vf
        from aiohttp import web

        async def relay(request: web.Request) -> web.Response:
            body = await request.json()
            if (job := self._jobs.get(body.get("model"))) is None:
                raise web.HTTPUnauthorized
            url, headers = f"{job['base_url']}/{request.match_info['route']}", {"Authorization": f"Bearer {job['key']}"}
            async with session.post(url, json=body | {"model": job["model"]}, headers=headers) as reply:
                return web.Response(status=reply.status, body=await reply.read(), content_type=reply.content_type)

        app = web.Application(client_max_size=2**28)
        app.router.add_post("/v1/{route:.*}", relay)
        await (runner := web.AppRunner(app, handler_cancellation=True, access_log=None)).setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        client = vf.EvalClientConfig(
            base_url=f"http://127.0.0.1:{runner.addresses[0][1]}/v1", api_key_var="GRPO_NO_KEY"
        )
        playing: dict[int, asyncio.Task[None]] = {}
        async with (
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(), connector=aiohttp.TCPConnector(limit=0)) as session,
            self._environment.serving(),
        ):
            while line := await lines.get():
                job = json.loads(line)
                playing = {number: task for number, task in playing.items() if not task.done()}
                if "task" in job:
                    context = vf.ModelContext(secrets.token_hex(16), client, vf.SamplingConfig())
                    playing[job["number"]] = asyncio.create_task(self._play(job, context))
                elif job["number"] in playing:
                    playing[job["number"]].cancel()
            for task in playing.values():
                task.cancel()
            await asyncio.gather(*playing.values(), return_exceptions=True)
        await runner.cleanup()

    async def _play(self, job: Json, context: Any) -> None:
        self._jobs[context.model] = job
        try:
            ending = self._ending(await self._environment.run_episode(self._tasks[job["task"]], context))
        except Exception as error:
            ending = {"failure": f"{type(error).__name__}: {error}"}
        finally:
            del self._jobs[context.model]
        self._send({"number": job["number"]} | ending)

    def _ending(self, episode: Any) -> Json:
        if not episode.ok:  # It may have rewards all the same.
            errors = [*episode.errors, *(error for trace in episode.traces for error in trace.errors)]
            return {"failure": f"{errors[-1].type}: {errors[-1].message[-250:]}" if errors else "it did not end well"}
        traces = [trace for trace in episode.traces if trace.agent.name == self._seat]
        if len(traces) != 1 or not traces[0].agent.trainable:
            return {"failure": f"the seat {self._seat} must play once, and be trainable"}
        [trace] = traces
        return {"reward": repr(float(trace.reward)), "is_cut_off": trace.is_truncated or trace.is_timeout}


def _described(task: Any) -> Json:
    data = task.data.model_dump(mode="json", exclude={"idx"}, exclude_defaults=True)
    return {"prompt": task.data.prompt_text or task.data.name or "", "data": data}


async def main() -> None:
    orders, replies = os.fdopen(os.dup(0), encoding="utf-8"), os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # What the environment prints goes to the log.
    loop, lines = asyncio.get_running_loop(), asyncio.Queue[str]()

    def send(value: Json) -> None:
        with suppress(BrokenPipeError):
            print(json.dumps(value), file=replies, flush=True)

    def listen() -> None:
        with suppress(RuntimeError):  # The loop has closed.
            for line in orders:
                loop.call_soon_threadsafe(lines.put_nowait, line)
            loop.call_soon_threadsafe(lines.put_nowait, "")
        time.sleep(EXIT_SECONDS)
        os._exit(1)  # The environment's code hangs.

    setup = json.loads(orders.readline())
    threading.Thread(target=listen, daemon=True).start()
    try:
        environment, seat = load(setup)
        tasks = list(islice(environment.taskset, setup["size"] or (None if environment.taskset.bounded else 10_000)))
        send({"tasks": list(map(_described, tasks))})
    except Refusal as refusal:
        return send({"refusal": refusal.args})
    except Exception as error:
        cause = f"verifiers cannot load {setup['id']} ({type(error).__name__}: {' '.join(str(error).split())[:600]})"
        return send({"refusal": [cause, "check --env and --env-args", "env_args_invalid"]})
    if await lines.get():  # A command that only counts the tasks never asks for the servers.
        await Player(environment, seat, tasks, send).run(lines)


if __name__ == "__main__":
    asyncio.run(main())
