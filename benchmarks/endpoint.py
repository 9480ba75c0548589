"""What the agents' endpoint costs: against sampling directly, and for one call as its prompt grows."""

import asyncio
import random
import statistics
import time
from collections import defaultdict
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import aiohttp
import psutil
import tyro
from measuring import SMOL

from grpo_trainer.config.roles import ServeConfig
from grpo_trainer.config.tasks import TaskOptions
from grpo_trainer.envs.agents.endpoint import Endpoint, open_endpoint
from grpo_trainer.envs.agents.session import Session
from grpo_trainer.envs.rollout import GroupRequests, Policy
from grpo_trainer.envs.sampler import Sampler
from grpo_trainer.net.async_client import AsyncClient, open_session
from grpo_trainer.net.ports import LOOPBACK, free_ports
from grpo_trainer.runs.roles import serving
from grpo_trainer.wire.generation import GenerateReply
from grpo_trainer.wire.problems import Messages, Problem

GO_ON = {"role": "user", "content": "Go on."}


class EvenServer(AsyncClient):
    """Every completion has its full length, so that both sides sample as much. With `canned`, none is sampled."""

    canned: GenerateReply | None = None

    async def call(self, method: str, path: str, body: Any = None, *rest: Any, **named: Any) -> Any:
        if path == "/generate":
            body |= {"min_tokens": body["max_tokens"]}
        return self.canned if self.canned and path == "/generate" else await super().call(method, path, body, *rest)


def new_policy(sampler: Sampler) -> Policy:
    return Policy(GroupRequests(sampler, Problem(""), 1, random.getrandbits(32), sampler.settings, -1), 0)


def new_chat() -> Messages:
    """Each is another, so that neither side finds the other's prompts in the server's cache."""
    return [{"role": "user", "content": f"Tell story number {random.randrange(10**5, 10**6)}."}]


async def ask(http: aiohttp.ClientSession, session: Session, chat: Messages) -> Any:
    headers = {"Authorization": f"Bearer {session.api_key}"}
    async with http.post(f"{session.base_url}/chat/completions", json={"messages": chat}, headers=headers) as reply:
        reply.raise_for_status()
        return await reply.json()


@cache
def server_processes() -> list[psutil.Process]:
    return psutil.Process().children(recursive=True)


def cpu_seconds() -> float:
    """Of this process and the server's."""
    return time.process_time() + sum(sum(each.cpu_times()[:2]) for each in server_processes())


async def against_direct(
    http: aiohttp.ClientSession, endpoint: Endpoint, sampler: Sampler, episodes: int, turns: int, rounds: int
) -> None:
    opening = sampler.prompts.of_call(Problem(""), new_chat(), {})
    between = await sampler.prompts.between_turns(opening.request, [GO_ON], 0)

    async def directly(ids: list[int]) -> None:
        for _ in range(turns):
            ids = ids + (await sampler.generate(ids, 2**20, sampler.settings)).token_ids[0] + between

    async def by_endpoint(_ids: list[int]) -> None:
        async with endpoint.session(policy := new_policy(sampler)) as session:
            chat = new_chat()
            for _ in range(turns):
                chat += [(await ask(http, session, chat))["choices"][0]["message"], GO_ON]
        policy.episode()

    seconds: dict[Any, list[tuple[float, float]]] = {directly: [], by_endpoint: []}
    for number in range(1 + rounds):  # The first warms up.
        openings = [sampler.prompts.of_call(Problem(""), new_chat(), {}) for _ in range(episodes)]
        prompts = [(await sampler.prompts.build(each)).tokens for each in openings]
        for side in list(seconds)[:: (-1) ** number]:
            wall, cpu = time.perf_counter(), cpu_seconds()
            await asyncio.gather(*map(side, prompts))
            seconds[side].append((time.perf_counter() - wall, cpu_seconds() - cpu))
    for at, clock in enumerate(("wall", "CPU")):
        direct, ours = ([each[at] for each in side[1:]] for side in seconds.values())
        ratios = [one / other for one, other in zip(ours, direct, strict=True)]
        print(
            f"{clock:<4} time: {statistics.median(direct):.2f} s directly; by the endpoint "
            f"{statistics.median(ratios):.3f} times that, from {min(ratios):.3f} to {max(ratios):.3f}"
        )


async def by_prompt_length(http: aiohttp.ClientSession, endpoint: Endpoint, sampler: Sampler, longest: int) -> None:
    """All of a call's work but its sampling, in one long episode. If the agent edits each reply, each call forks."""
    for edits in (False, True):
        calls: dict[int, list[tuple[int, float]]] = defaultdict(list)
        for _ in range(5):
            async with endpoint.session(policy := new_policy(sampler)) as session:
                chat, length = new_chat(), 0
                while length < longest:
                    began = cpu_seconds()
                    reply = await ask(http, session, chat)
                    length = reply["usage"]["prompt_tokens"]
                    calls[max(length, 256).bit_length()].append((length, cpu_seconds() - began))
                    message = reply["choices"][0]["message"]
                    chat += [message | {"content": "Well. " * edits + message["content"]}, GO_ON]
        print(f"an episode of {policy.episode().turns} turns, in {len(policy.episode().samples)} sample(s):")
        for sized in calls.values():
            tokens, cost = map(statistics.fmean, zip(*sized, strict=True))
            print(f"  {tokens:6.0f} tokens: {1e3 * cost:6.1f} ms of CPU a call, {1e6 * cost / tokens:5.1f} us a token")


async def measure(url: str, episodes: int, turns: int, new_tokens: int, rounds: int, longest: int) -> None:
    async with open_session() as http, open_endpoint() as endpoint:
        server = EvenServer(http, "grpo-serve", url)
        sampler = Sampler(server, TaskOptions.from_flags(max_new_tokens=new_tokens, max_turns=4096))
        await sampler.prompts.settle([], [])
        await against_direct(http, endpoint, sampler, episodes, turns, rounds)
        prompt = await sampler.prompts.build(sampler.prompts.of_call(Problem(""), new_chat(), {}))
        server.canned = await sampler.generate(prompt.tokens, 2**20, {"temperature": 0})
        await by_prompt_length(http, endpoint, sampler, longest)


def main(
    model: str = SMOL,
    engine: str = "vllm",
    episodes: int = 32,
    turns: int = 2,
    new_tokens: int = 32,
    rounds: int = 6,
    longest: int = 8000,
) -> None:
    [port] = free_ports(1)
    config = ServeConfig.from_flags(model_name=model, engine=engine, port=port, max_model_len=longest + 192)
    with TemporaryDirectory() as logs, serving(config, Path(logs)):
        asyncio.run(measure(f"http://{LOOPBACK}:{port}", episodes, turns, new_tokens, rounds, longest))


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
