"""One episode's calls to the endpoint: each is rendered, sampled, and recorded once its reply is on its way."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass

import msgspec

from grpo_trainer.envs.agents.chat import ChatRequest, Choice
from grpo_trainer.envs.agents.forks import ForkFinder
from grpo_trainer.envs.prompts import Opening, PromptTooLong
from grpo_trainer.envs.recorder import Turn
from grpo_trainer.envs.rollout import EpisodeFailed, Policy
from grpo_trainer.errors import Refused, first_error
from grpo_trainer.wire.grading import Failure
from grpo_trainer.wire.images import images_in
from grpo_trainer.wire.limits import SEQUENCES_A_GROUP
from grpo_trainer.wire.prompts import Prompt, PromptRequest

MODEL = "policy"


@dataclass(frozen=True)
class Answer:
    """What has been sampled for a call, and is yet to be delivered."""

    opening: Opening
    prompt: Prompt
    choices: list[Choice]


class Session:
    """What an agent needs to call the model in one episode: `base_url`, `api_key` and `model`."""

    def __init__(self, policy: Policy, base_url: str) -> None:
        self.base_url, self.api_key, self.model = base_url, f"sk-{secrets.token_urlsafe(24)}", MODEL
        self.policy, self._options = policy, policy.group.sampler.options
        self._forks = ForkFinder()
        self._turns = 0
        self._calls: set[asyncio.Task[object]] = set()
        self._deadline = asyncio.timeout(None)
        self._idle_seconds_left = self._options.tool_timeout
        self._is_open = False
        self._run_error: Exception | None = None
        self._too_long: PromptTooLong | None = None

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """The block in which the agent runs. It is cancelled if the agent idles too long, or the run cannot go on."""
        try:
            async with self._deadline:
                self._is_open = True
                self._wind_clock()
                yield
        except TimeoutError:
            if not self._deadline.expired():
                raise
            if not self._run_error:
                seconds = self._options.tool_timeout
                cause = f"the agent neither called the model nor ended within --tool-timeout, {seconds:g} s"
                raise EpisodeFailed(Failure(cause)) from None
        except EpisodeFailed:
            if self._too_long and not self._turns:
                raise self._too_long from None
            if not self._run_error:
                raise
        finally:
            self._is_open = False
            for call in self._calls:
                call.cancel()
        if self._run_error:  # It is no fault of this episode's, and ends the environment as under any rollout.
            raise self._run_error

    async def answer(self, request: ChatRequest) -> Answer:
        """Sample for a call. Nothing of it is trained until `deliver`. Raises Refused for the agent's own faults."""
        with self._in_flight():
            try:
                return await self._answer(request)
            except PromptTooLong as error:
                self._too_long, self.policy.finish_reason = error, "length"
                # Agents know this code and these words, and may shorten their history.
                cause = f"The prompt is over the maximum context length ({error})"
                raise _AgentsFault(
                    400, cause, "shorten it, or raise --seq-len", code="context_length_exceeded"
                ) from None
            except EpisodeFailed as error:
                raise _AgentsFault(400, f"The call is refused, as {error.failure.cause}", code="chat_refused") from None
            except _AgentsFault:
                raise
            except Exception as error:
                self._run_error = error
                raise Refused(500, f"The run cannot go on ({error})", code="peer_failed") from None

    def deliver(self, answer: Answer) -> None:
        """Record a reply that is being written to the agent."""
        for choice in answer.choices:
            fork = self._forks.note(answer.opening.request, answer.prompt.text, choice)
            self.policy.show(answer.opening, answer.prompt, list(self._forks.open_chats.values())[:-1])
            self.policy.record(choice.turn, choice.message, fork)

    async def _answer(self, request: ChatRequest) -> Answer:
        policy, count = self.policy, request.n or 1
        # Only the agent offers tools. A row's are one of its columns, and a deployed agent's server would add none.
        variables = (request.chat_template_kwargs or {}) | {"tools": request.tools or None}
        opening = policy.group.sampler.prompts.of_call(policy.group.problem, request.messages, variables)
        if request.tools:
            await policy.group.sampler.prompts.require_tools()
        prompt, limit = await policy.build(opening, is_first=not self._turns)
        images = images_in(request.messages)
        self._require_turns(count)
        self._turns += count
        self._idle_seconds_left = self._options.tool_timeout
        if request.most_tokens:
            limit = min(limit, len(prompt.tokens) + request.most_tokens)

        async def choose() -> Choice:
            turn = await policy.sample(prompt.tokens, limit, request.stop_texts, images=images)
            return await self._read(request, opening.request, turn)

        with first_error():
            async with asyncio.TaskGroup() as tasks:
                choices = [tasks.create_task(choose()) for _ in range(count)]
        return Answer(opening, prompt, [each.result() for each in choices])

    async def _read(self, request: ChatRequest, asked: PromptRequest, turn: Turn) -> Choice:
        """A call that cannot be read stays in the text, as on any server."""
        if request.tool_choice == "none":
            asked = msgspec.structs.replace(asked, chat_template_kwargs=asked.chat_template_kwargs | {"tools": None})
        message = (await self.policy.group.sampler.prompts.parse(asked, turn.prompt, turn.ids)).message
        if stop := next((each for each in request.stop_texts if turn.text.endswith(each)), None):
            last = "content" if message["content"] or "reasoning_content" not in message else "reasoning_content"
            kept, found, _ = message[last].partition(stop)
            message[last] = kept if found else kept.removesuffix(stop.strip())  # Beside reasoning, texts are stripped.
        return Choice(turn, message, stop is not None)

    def _require_turns(self, count: int) -> None:
        # Each turn may be a sample, and a group holds only so many.
        most = min(self._options.max_turns, SEQUENCES_A_GROUP // self.policy.group.size)
        if self._turns + count > most:
            self.policy.finish_reason = "length"
            remedy = "raise --max-turns" if most == self._options.max_turns else "lower --group-size"
            raise _AgentsFault(400, f"An episode has at most {most} turns", remedy, code="too_many_turns")

    @contextmanager
    def _in_flight(self) -> Iterator[None]:
        """Stop the clock during a call, which may wait long for a busy or paused server."""
        call = asyncio.current_task()
        assert call
        if (when := self._deadline.when()) is not None:
            self._idle_seconds_left = when - asyncio.get_running_loop().time()
        self._calls.add(call)
        self._wind_clock()
        try:
            yield
        finally:
            self._calls.remove(call)
            self._wind_clock()

    def _wind_clock(self) -> None:
        if self._is_open and not self._deadline.expired():
            now = asyncio.get_running_loop().time()
            idle_until = None if self._calls else now + self._idle_seconds_left
            self._deadline.reschedule(now if self._run_error else idle_until)


class _AgentsFault(Refused):
    """A refusal of ours. One that comes from the server is no fault of the agent's."""
