"""The rollout of --agent and --agent-command: the user's program plays the episode, against the endpoint."""

import asyncio
import logging
import shutil
import signal
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager

import msgspec
import psutil

from grpo_trainer.base.logs import printable
from grpo_trainer.config.tasks import TaskOptions
from grpo_trainer.envs.agents.endpoint import Endpoint, open_endpoint
from grpo_trainer.envs.agents.keeper import Ending, Job, Result, Setup
from grpo_trainer.envs.agents.processes import AgentProcesses, open_processes, openai_variables
from grpo_trainer.envs.agents.session import MODEL
from grpo_trainer.envs.rollout import EpisodeFailed, Policy
from grpo_trainer.errors import UserError
from grpo_trainer.grading.failures import LONGEST_CAUSE, as_reward, in_brief, no_reward
from grpo_trainer.net.connections import most_requests
from grpo_trainer.wire.episodes import Episode
from grpo_trainer.wire.grading import Failure
from grpo_trainer.wire.problems import Problem

log = logging.getLogger(__name__)

AGENT = "agent"
"""Among the parts of a reward, the agent's own."""
MOST_AGENTS = 256
BYTES_AN_AGENT = 50 * 2**20
"""About what Python takes with the openai package."""
_CONNECTION = ("base_url", "api_key", "model")


class AgentRollout:
    """Runs the agent once for each episode."""

    def __init__(self, options: TaskOptions, has_graders: bool, endpoint: Endpoint, processes: AgentProcesses) -> None:
        self._options, self._has_graders, self._endpoint, self._processes = options, has_graders, endpoint, processes
        self.max_turns = options.max_turns
        fitting = min(MOST_AGENTS, most_requests() // 2, psutil.virtual_memory().available // BYTES_AN_AGENT)
        at_once = options.agents.max_agents or max(fitting, 1)
        log.info("up to %d agents run at once (--max-agents), and call %s", at_once, endpoint.base_url)
        self._slots = asyncio.Semaphore(at_once)

    async def __call__(self, problem: Problem, policy: Policy) -> Episode:
        """The episode's samples are the agent's calls. The agent gives its reward, or the text to grade."""
        arguments = problem.columns | {"prompt": problem.prompt, "answer": problem.answer}
        if images := problem.image_urls:
            arguments |= {"images": images} | ({} if isinstance(problem.prompt, str) else {"prompt": problem.messages})
        async with self._slots, self._endpoint.session(policy) as session:
            connection = session.base_url, session.api_key, session.model
            if self._options.agents.agent:
                arguments |= dict(zip(_CONNECTION, connection, strict=True))
            result = _result_of(await self._processes.run(Job(arguments, openai_variables(*connection))))
            if not (episode := policy.episode(result.reward or 0.0)).trained_tokens:
                raise EpisodeFailed(Failure("the agent ended without a reply from the endpoint"))
        if result.reward is None and not self._has_graders and self._options.needs_reward:
            raise EpisodeFailed(Failure("the agent returned a text, and there is no grader: pass --reward"))
        episode.reward_parts = {} if result.reward is None else {AGENT: episode.reward}
        episode.scored = result.reward is not None or self._has_graders
        # An agent's own reward takes the place of the graders that the problems bring, but not of those of --reward.
        episode.needs_grading = self._has_graders and (
            result.completion is not None or bool(self._options.graders.reward)
        )
        episode.completion = episode.messages[-1]["content"] if result.completion is None else result.completion
        return episode


def _result_of(ending: Ending) -> Result:
    if code := ending.code:
        how = f"with code {code}" if code > 0 else f"by a signal ({signal.strsignal(-code)})"
        last_words = printable(ending.output.strip().rpartition("\n")[2][:LONGEST_CAUSE])
        raise EpisodeFailed(Failure(f"the agent ended {how}: {last_words}".removesuffix(": ")))
    try:
        result = msgspec.json.decode(ending.last_line, type=Result)
    except (msgspec.DecodeError, RecursionError):
        result = Result()
    if result.failure:
        raise EpisodeFailed(result.failure)
    if result.reward is None and result.completion is None:
        wanted = "JSON with a number as reward, or a text as completion"
        raise EpisodeFailed(Failure(f"the agent's last line is no {wanted}: {in_brief(ending.last_line)}"))
    if result.reward is not None and as_reward(result.reward) is None:
        raise EpisodeFailed(no_reward("the agent gave as its reward", result.reward))
    return result


@asynccontextmanager
async def open_agent(
    options: TaskOptions, examples: Iterable[Problem], has_graders: bool
) -> AsyncIterator[AgentRollout]:
    """Start the endpoint, and load the agent, which may ask for the columns of these problems."""
    function, command = options.agents.agent, options.agents.command_words
    if command and not shutil.which(command[0]):
        raise UserError(
            f"There is no program {command[0]} that can be run",
            "check --agent-command, which no shell reads",
            code="file_missing",
        )
    columns = _columns(examples)
    if function and (hidden := [name for name in _CONNECTION if name in columns]):
        log.warning("the agent's argument '%s' is the endpoint's, and not the column of that name", hidden[0])
    setup = Setup(function, ["prompt", "answer", *_CONNECTION, *columns], command)
    async with (
        open_endpoint() as endpoint,
        # A client that is made while the file loads must not fall back on a hosted service either.
        open_processes(setup, openai_variables(endpoint.base_url, "of-no-episode", MODEL)) as processes,
    ):
        yield AgentRollout(options, has_graders, endpoint, processes)


def _columns(problems: Iterable[Problem]) -> list[str]:
    names = (name for each in problems for name in (*each.columns, *["images"] * bool(each.image_urls)))
    return list(dict.fromkeys(names))
