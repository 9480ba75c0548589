"""The recording endpoint, under the official client, against what the agent itself has seen."""

import asyncio
import json
import random
from collections import Counter
from contextlib import asynccontextmanager
from statistics import fmean

import msgspec
import openai
import pytest
import torch
from transformers import AutoTokenizer

from grpo_trainer.config.tasks import TaskOptions
from grpo_trainer.envs.agents.endpoint import open_endpoint
from grpo_trainer.envs.prompts import PromptTooLong
from grpo_trainer.envs.rollout import EpisodeFailed, GroupRequests, Policy
from grpo_trainer.envs.sampler import Sampler
from grpo_trainer.errors import Refused
from grpo_trainer.net.async_client import AsyncClient, open_session
from grpo_trainer.trainer.metrics import rollout_metrics
from grpo_trainer.wire.atropos import PostedGroup, to_group, to_posted
from grpo_trainer.wire.episodes import Group
from grpo_trainer.wire.posted_checks import malformed
from grpo_trainer.wire.problems import Problem
from tests.support.errors import raising
from tests.support.in_process import InProcess
from tests.support.learning import VERSION, distance, gradient, our_pass
from tests.support.models import load, plain_logprobs
from tests.support.roles import Server
from tests.support.speller import save_speller

pytestmark = pytest.mark.anyio
TEMPERATURE = 0.8
THINKING = {"chat_template_kwargs": {"thinking": True}}
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object", "properties": {}}}}]


@pytest.fixture(scope="module")
def speller(tmp_path_factory):
    return save_speller(tmp_path_factory.mktemp("speller"))


@pytest.fixture(scope="module")
def vllm_speller(speller, tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("serve"), speller, "vllm")
    yield server.ready()
    server.stop()


@pytest.fixture(params=["transformers", pytest.param("vllm", marks=pytest.mark.slow)])
def any_engine(request, speller):
    return request.getfixturevalue("vllm_speller").url if request.param == "vllm" else InProcess(speller)


class Interposed:
    """A server whose completions pass through `hook`, which may hold them back."""

    def __init__(self, server):
        self.server, self.hook = server, None

    async def call(self, method, path, body, reply_type):
        reply = await self.server.call(method, path, body, reply_type)
        if path == "/generate" and (hook := self.hook):
            self.hook = None
            await hook(reply)
        return reply


class Agent:
    """It keeps a log of its own: for each reply that it got, the prompt's ids, the sampled ids and their log-probs."""

    def __init__(self, client, policy, server, tokenizer):
        self.client, self.policy, self.server, self.tokenizer, self.log = client, policy, server, tokenizer, []

    async def call(self, messages, variables=None, **fields):
        """Returns the chat with the reply."""
        body = {"return_token_ids": True} | (variables or {})
        reply = await self.client.chat.completions.create(
            model="any", messages=messages, logprobs=True, extra_body=body, **fields
        )
        prompt = self.tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_dict=False, **body.get("chat_template_kwargs", {})
        )
        assert reply.prompt_token_ids == prompt and reply.usage.prompt_tokens == len(prompt)
        for choice in reply.choices:
            text = (getattr(choice.message, "reasoning_content", None) or "") + choice.message.content
            assert text == self.tokenizer.decode(choice.token_ids, skip_special_tokens=True)
            self.log.append((prompt, choice.token_ids, [each.logprob for each in choice.logprobs.content]))
        return [*messages, {"role": "assistant", "content": reply.choices[0].message.content}]

    async def give_up_on(self, messages):
        """Hang up on a call whose completion has been sampled."""
        sampled, dropped = asyncio.Event(), asyncio.Event()

        async def hold(_reply):
            sampled.set()
            try:
                await asyncio.Event().wait()
            finally:
                dropped.set()

        self.server.hook = hold
        call = asyncio.create_task(self.call(messages))
        await sampled.wait()
        call.cancel()
        await dropped.wait()


@asynccontextmanager
async def episodes(server, folder, max_token_len=-1, **flags):
    """Yields a function that opens an episode. `server` is a URL, or is in this process."""
    options = TaskOptions.from_flags(**{"max_new_tokens": 6, "max_turns": 64, "temperature": TEMPERATURE} | flags)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    async with (
        open_session() as http,
        open_endpoint() as endpoint,
        openai.AsyncOpenAI(base_url=endpoint.base_url, api_key="none", max_retries=0) as client,
    ):
        server = Interposed(AsyncClient(http, "grpo-serve", server) if isinstance(server, str) else server)
        await (sampler := Sampler(server, options)).prompts.settle([], [])

        @asynccontextmanager
        async def episode(number=0):
            policy = Policy(GroupRequests(sampler, Problem(""), 4, 0, sampler.settings, max_token_len), number)
            async with endpoint.session(policy) as session:
                yield Agent(client.with_options(api_key=session.api_key), policy, server, tokenizer)

        yield episode


def user(text):
    return {"role": "user", "content": text}


def through_the_queue(played):
    posted = msgspec.json.decode(
        msgspec.json.encode(to_posted(Group(played, {"temperature": TEMPERATURE}))), type=PostedGroup
    )
    assert malformed(posted) is None
    return posted


@torch.no_grad()
def assert_trains_its_log_once(agent, model):
    """Each token is known by all the ids up to it, and by its log-prob. Returns the episode as the trainer has it."""
    [episode] = to_group(through_the_queue([agent.policy.episode()])).episodes
    delivered, trained = Counter(), Counter()
    for prompt, ids, logprobs in agent.log:
        delivered.update((*prompt, *ids[: at + 1], float(torch.tensor(each))) for at, each in enumerate(logprobs))
    for sample in episode.samples:
        tokens, recorded = sample.tokens.tolist(), sample.arrays["sampler_logprobs"]
        trained.update((*tokens[: at + 1], float(each)) for at, each in zip(sample.positions, recorded, strict=True))
        fresh = plain_logprobs(model, tokens[:1], tokens[1:], TEMPERATURE)[sample.positions - 1]
        assert (fresh - torch.tensor(recorded)).abs().max() < 1e-4
    assert trained == delivered and delivered
    assert episode.turns == len(agent.log)
    return episode


async def appended(agent):
    chat = await agent.call([user("One.")])
    chat = await agent.call([*chat, user("Two.")])
    await agent.call([*chat, user("Three.")])


async def reasoning_dropped_by_the_agent(agent):
    chat = await agent.call([user("One.")], THINKING, max_tokens=6)
    await agent.call([chat[0], {"role": "assistant", "content": "Its conclusion."}, user("Two.")], THINKING)


async def reasoning_dropped_by_the_template(agent):
    await agent.call([user("One.")], THINKING)
    await agent.call([*agent.policy.episode().messages, user("Two.")], THINKING)


async def summarised(agent):
    chat = await agent.call([system := {"role": "system", "content": "Be brief."}, user("One.")])
    summary = await agent.call([*chat, user("Sum it up.")])
    chat = await agent.call([system, user(f"So far: {summary[-1]['content']}")])
    await agent.call([*chat, user("Two.")])


async def with_a_sub_agent(agent):
    chat = await agent.call([user("One.")])
    helper = await agent.call([user("Look it up.")])
    await agent.call([*chat, user(f"Found: {helper[-1]['content']}")])


async def in_parallel(agent):
    chat = await agent.call([user("One.")])
    await asyncio.gather(*(agent.call([*chat, user(each)]) for each in "XYZ"))


async def retried(agent):
    await agent.give_up_on([user("One.")])
    await agent.call([user("One.")])
    chat = await agent.call([user("One.")])  # It did not like the first reply.
    await agent.give_up_on([*chat, user("Two.")])
    await agent.call([*chat, user("Two.")])


async def several_choices(agent):
    await agent.call([user("One.")], n=3)


async def with_other_variables(agent):
    await agent.call([user("One.")], THINKING)
    await agent.call([*agent.policy.episode().messages, user("Two.")])


FORKS = {
    appended: [],
    reasoning_dropped_by_the_agent: ["reply_changed"],
    reasoning_dropped_by_the_template: ["template"],
    summarised: ["rewritten"],
    with_a_sub_agent: ["new_chat"],
    in_parallel: ["branch", "branch"],
    retried: ["repeated"],
    several_choices: ["repeated", "repeated"],
    with_other_variables: ["tools_changed"],
}


async def test_every_delivered_token_is_trained_once_whatever_the_agent_does(any_engine, speller):
    model, played, shown = load(speller), [], []
    async with episodes(any_engine, speller) as episode:
        for number, (play, forks) in enumerate(FORKS.items()):
            async with episode(number) as agent:
                await play(agent)
            played.append(found := assert_trains_its_log_once(agent, model))
            shown.append((agent.policy.episode().prompt_text, agent.policy.episode().prompt_messages))
            assert (found.forks, len(found.samples)) == (forks, len(forks) + 1), play.__name__
    assert [chat[0] for chat in played[4].other_chats] == [user("Look it up.")] and len(played[4].messages) == 4
    assert shown[4] == ("<s>u:One.</s><s>a:", 1)  # The prompt with which the last sample began.
    assert not played[2].other_chats  # Its one chat went on, though in another sample.
    metrics = rollout_metrics([Group(played)], VERSION)
    assert (metrics["episode/turns_mean"], metrics["episode/samples_mean"]) == (26 / 9, 19 / 9)
    assert (metrics["episode/fork/repeated"], metrics["episode/fork/template"]) == (3 / 9, 1 / 9)


async def random_tree(agent, rng, calls):
    """Each call goes on from some earlier chat, in one of the ways that agents do."""
    chats = [[user("Start.")]]

    def some_chat():
        chat = rng.choice(chats[-2:] if rng.random() < 0.6 else chats)
        news = user(rng.choice("XYZ"))
        cut = rng.randrange(len(chat))
        return rng.choice([[*chat, news]] * 5 + [chat[: cut + 1], [*chat[cut:], news], [*chat[:cut], news], [news]])

    for _ in range(calls):
        if rng.random() < 0.15:
            await agent.give_up_on(some_chat())
        ways = [(some_chat(), rng.choice([None, None, None, THINKING])) for _ in range(rng.choice([1, 1, 3]))]
        chats += await asyncio.gather(*(agent.call(*each, n=rng.choice([1, 1, 1, 2])) for each in ways))


@pytest.mark.parametrize("seeds", [range(6), pytest.param(range(6, 106), marks=pytest.mark.slow)], ids=len)
async def test_every_delivered_token_is_trained_once_over_random_trees_of_calls(any_engine, speller, seeds):
    model, joined, forks = load(speller), 0, Counter()
    async with episodes(any_engine, speller) as episode:
        for seed in seeds:
            async with episode(seed) as agent:
                await random_tree(agent, random.Random(seed), calls=6)
            found = assert_trains_its_log_once(agent, model)
            joined += found.turns - len(found.samples)
            forks.update(found.forks)
    print(f"{joined} calls joined a sample; forks: {dict(forks)}")
    assert joined >= len(seeds) and len(forks) >= 4


@pytest.mark.parametrize("aggregation", ["token", "sequence"])
async def test_the_gradient_is_the_one_written_out_over_episodes(speller, aggregation):
    plays, rewards, agents = [appended, in_parallel, retried, summarised], [1.0, 0.0, 0.25, 2.0], []
    async with episodes(InProcess(speller), speller) as episode:
        for number, play in enumerate(plays):
            async with episode(number) as agent:
                await play(agent)
            agents.append(agent)
    model = load(speller)
    posted = through_the_queue([agent.policy.episode(reward) for agent, reward in zip(agents, rewards, strict=True)])
    our_pass(model, [posted], loss_aggregation=aggregation, advantage_scale="none")
    ours = gradient(model)

    # On-policy, the gradient is that of the advantage times each call's log-probs, from the agent's own log.
    model, lengths = load(speller), [sum(len(ids) for _, ids, _ in agent.log) for agent in agents]
    for agent, reward, length in zip(agents, rewards, lengths, strict=True):
        weight = 1 / sum(lengths) if aggregation == "token" else 1 / (length * len(agents))
        for prompt, ids, _ in agent.log:
            (-(reward - fmean(rewards)) * weight * plain_logprobs(model, prompt, ids, TEMPERATURE).sum()).backward()
    print(f"{len(posted.tokens)} samples; the gradients are {(apart := distance(ours, gradient(model))):.1e} apart")
    assert len(posted.tokens) == 8 and apart < 1e-4


def writing(tokenizer, text):
    """A hook that has the model write this, token by token."""

    async def hook(reply):
        ids = [*tokenizer.encode(text), tokenizer.eos_token_id]
        reply.token_ids, reply.text, reply.finish_reasons = [ids], [text], ["stop"]
        reply.logprobs = [[[{each: -1.0}] for each in ids]]

    return hook


async def test_tool_calls_reach_the_client_whole_or_streamed_and_their_results_join_the_sample(speller):
    """The speller calls no tool, so its completion is replaced. All else is real."""
    text = "\n".join(f'<tool_call>\n{{"name": "add", "arguments": {{"a": {a}}}}}\n</tool_call>' for a in (1, 2))
    async with episodes(InProcess(speller), speller, chat_template="add-tools") as episode:
        for streams in (False, True):
            async with episode() as agent:
                agent.server.hook = writing(agent.tokenizer, text)
                request, completions = (
                    {"model": "m", "messages": [user("Add.")], "tools": TOOLS},
                    agent.client.chat.completions,
                )
                if streams:
                    async with completions.stream(**request, stream_options={"include_usage": True}) as stream:
                        reply = await stream.get_final_completion()
                else:
                    reply = await completions.create(**request)
                [choice] = reply.choices
                calls = choice.message.tool_calls
                assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
                assert [(each.function.name, json.loads(each.function.arguments)) for each in calls] == [
                    ("add", {"a": 1}),
                    ("add", {"a": 2}),
                ]
                assert len({each.id for each in calls}) == 2 and reply.usage.completion_tokens == len(text) + 1
                results = [{"role": "tool", "tool_call_id": each.id, "content": "RESULT"} for each in calls]
                await completions.create(**request | {"messages": [user("Add."), choice.message, *results]})
            [sample] = agent.policy.episode().samples
            assert agent.tokenizer.decode(sample.tokens).count("RESULT") == 2 and agent.policy.episode().turns == 2


async def test_tools_under_a_template_that_ignores_them_end_the_run_with_the_remedy(speller):
    async with episodes(InProcess(speller), speller) as episode:
        with raising("tools_unsupported", naming="--chat-template"):
            async with episode() as agent:
                await agent.call([user("Add.")], tools=TOOLS)


async def test_a_stream_adds_up_to_the_whole_reply_and_a_stop_text_is_trained_but_not_returned(speller):
    async with episodes(InProcess(speller), speller, max_new_tokens=40) as episode:
        replies = []
        for number in range(6):
            request = {"model": "m", "messages": [user("One.")], "stop": ["a", "b"]}
            async with episode(number) as agent:
                whole = (await agent.client.chat.completions.create(**request)).choices[0]
            async with episode(number) as agent:
                chunks = [each async for each in await agent.client.chat.completions.create(**request, stream=True)]
            assert "".join(each.choices[0].delta.content or "" for each in chunks) == whole.message.content
            assert chunks[-1].choices[0].finish_reason == whole.finish_reason == "stop"
            [sample] = agent.policy.episode().samples
            replies.append(agent.tokenizer.decode(sample.tokens[sample.positions]).removeprefix(whole.message.content))
        async with episode(replies.index("a")) as agent:
            chat = await agent.client.chat.completions.create(**request)
            await agent.call([user("One."), chat.choices[0].message.to_dict(), user("Two.")])
    assert agent.policy.episode().forks == ["stop_text"]
    assert set(replies) <= {"a", "b", "</s>"}


async def test_the_runs_sampling_stands_and_the_user_is_told_once(speller, caplog):
    async with episodes(InProcess(speller), speller) as episode, episode() as agent:
        for _ in range(2):
            await agent.call([user("One.")], temperature=0, top_p=1, presence_penalty=2, max_completion_tokens=1)
        await agent.call([user("One.")], {"ignore_eos": True}, max_tokens=99, user="Ann", tool_choice="auto")
    assert_trains_its_log_once(agent, load(speller))
    assert [len(ids) for _, ids, _ in agent.log[:2]] == [1, 1]
    assert sorted(each.message for each in caplog.records if "the agent asks" in each.message) == [
        "the agent asks for ignore_eos True; the endpoint ignores that",
        "the agent asks for presence_penalty 2; the endpoint ignores that",
        "the agent asks for temperature 0; the endpoint uses the run's, 0.8",
        "the agent asks for up to 99 tokens; --max-new-tokens allows 6",
    ]


async def test_a_stop_text_is_left_out_of_a_reply_with_reasoning(speller):
    async with episodes(InProcess(speller), speller) as episode, episode() as agent:
        for text, expected in [("Hm.</think>So. Result:\n", ("Hm.", "So.")), ("Hm. Result:\n", ("Hm.", ""))]:
            agent.server.hook = writing(agent.tokenizer, text)
            request = {"model": "m", "messages": [user("One.")], "stop": "Result:\n", "extra_body": THINKING}
            message = (await agent.client.chat.completions.create(**request)).choices[0].message
            assert (message.reasoning_content.strip(), message.content.strip()) == expected


async def refusal(call):
    with pytest.raises(openai.APIStatusError) as raised:
        await call
    return raised.value.status_code, raised.value.code


async def test_a_key_serves_its_own_episode_and_dies_with_it(speller):
    async with episodes(InProcess(speller), speller) as episode:
        async with episode(0) as first, episode(1) as second:
            assert [each.id async for each in first.client.models.list()] == ["policy"]
            await first.call([user("One.")])
            assert await refusal(first.client.with_options(api_key="other").models.list()) == (401, "invalid_api_key")
            sampled = asyncio.Event()
            second.server.hook = lambda _: sampled.set() or asyncio.Event().wait()
            left_behind = asyncio.create_task(second.call([user("Two.")]))
            await sampled.wait()
        with pytest.raises(openai.APIConnectionError):
            await left_behind
        assert await refusal(first.call([user("Late.")])) == (401, "invalid_api_key")
    assert (first.policy.episode().turns, second.policy.episode().turns) == (1, 0)


async def test_a_bad_call_gets_an_error_and_the_episode_goes_on(speller, caplog):
    nested = []
    for _ in range(40):
        nested = [nested]
    image = {"type": "image_url", "image_url": {"url": "data:,"}}
    async with episodes(InProcess(speller), speller, max_token_len=60, max_turns=2) as episode, episode() as agent:
        for changes, expected in [
            ({"messages": []}, (422, "request_invalid")),
            ({"messages": [{"content": "No role."}]}, (422, "request_invalid")),
            ({"messages": [{"role": "assistant", "tool_calls": [{}]}]}, (422, "request_invalid")),
            ({"tools": [{"type": "web_search"}]}, (422, "request_invalid")),
            ({"max_tokens": 0}, (422, "request_invalid")),
            ({"functions": [{"name": "add"}]}, (400, "option_unsupported")),
            ({"chat_template_kwargs": {"tools": TOOLS}}, (400, "option_unsupported")),
            ({"messages": [user(nested)]}, (400, "over_limit")),
            ({"messages": [user([image])]}, (400, "chat_refused")),
            ({"chat_template_kwargs": {"tokenize": True}}, (400, "chat_refused")),
            ({"messages": [user("x" * 60)]}, (400, "context_length_exceeded")),
            ({"messages": [user("x" * 2**24)]}, (413, "over_limit")),
            ({"n": 3}, (400, "too_many_turns")),
        ]:
            call = agent.client.post("/chat/completions", cast_to=object, body={"messages": [user("One.")]} | changes)
            assert await refusal(call) == expected, str(changes)[:100]
        assert await refusal(agent.client.post("/responses", cast_to=object, body={})) == (404, "route_unknown")
        await agent.call([user("One.")], n=2)
        assert await refusal(agent.call([user("Two.")])) == (400, "too_many_turns")
    assert assert_trains_its_log_once(agent, load(speller)).is_cut_off
    assert caplog.text.count("the endpoint refused a call") == 7  # One for each code.


async def test_an_agent_that_fails_on_an_opening_that_is_too_long_has_its_problem_passed_over(speller):
    async with episodes(InProcess(speller), speller, max_prompt_tokens=12) as episode:
        with pytest.raises(PromptTooLong):
            async with episode() as agent:
                await refusal(agent.call([user("x" * 12)]))
                raise EpisodeFailed(None)
        async with episode() as agent:
            await appended(agent)  # Its later prompts are longer than that.


async def test_the_clock_stops_while_the_server_works_and_its_failure_is_not_the_episodes(speller):
    async def fail(_reply):
        raise Refused(500, "The engine is gone.", code="peer_failed")

    async with episodes(InProcess(speller), speller, tool_timeout=0.5) as episode:
        with pytest.raises(EpisodeFailed) as raised:
            async with episode() as agent:
                agent.server.hook = lambda _: asyncio.sleep(0.7)
                await agent.call([user("One.")])
                await asyncio.Event().wait()
        assert "--tool-timeout" in raised.value.failure.cause and len(agent.log) == 1
        with raising("peer_failed", Refused):
            async with episode() as agent:
                agent.server.hook = fail
                await refusal(agent.call([user("One.")]))
