"""Episodes of several turns, and the calculator."""

import json
import random
import re
from itertools import groupby
from unittest.mock import patch

import pytest
import torch

from grpo_trainer.config.tasks import TaskOptions
from grpo_trainer.doctor.tiny import byte_tokenizer
from grpo_trainer.envs.calculator import Calculator
from grpo_trainer.envs.runner import open_runner
from grpo_trainer.envs.task import load_task
from grpo_trainer.net.async_client import AsyncClient, open_session
from grpo_trainer.trainer.loop import train_steps
from grpo_trainer.wire.atropos import to_posted
from tests.support.models import random_model
from tests.support.roles import read_metrics
from tests.support.training import ENVIRONMENTS, training

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="session")
def caller(tmp_path_factory):
    """A tiny model that has been taught to call the calculator, and then to mark a number."""
    model, tokenizer, rng = random_model("llama", noise=0).train(), byte_tokenizer(), random.Random(0)
    optimizer, environment = torch.optim.AdamW(model.parameters(), 3e-3), Calculator()
    for _ in range(80):
        turns = [f"<calc>{rng.randrange(9)}+{rng.randrange(9)}</calc>", "Result: 7", f"#### {rng.randrange(9)}"]
        chat = environment.reset(rng.choice(environment.train_problems()))
        chat += [{"role": "user", "content": each} for each in turns]  # This template writes no roles.
        ids = torch.tensor([tokenizer.apply_chat_template(chat, return_dict=False)])
        model(ids, labels=ids.where(torch.arange(ids.shape[1]) > ids.shape[1] - 40, -100)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder := tmp_path_factory.mktemp("caller"))
    tokenizer.save_pretrained(folder)
    return str(folder)


SPYING_ENV = """
import json, sys
from grpo_trainer.cli.commands import env
from grpo_trainer.net.async_client import AsyncClient
call = AsyncClient.call
async def spy(self, method, path, body=None, *rest, **named):
    reply = await call(self, method, path, body, *rest, **named)
    if path == "/generate":
        with open("turns.jsonl", "a") as file:
            print(json.dumps([reply.prompt_token_ids, reply.token_ids[0]]), file=file)
    return reply
AsyncClient.call = spy
env(sys.argv[1:])
"""


@pytest.mark.parametrize("engine", ["transformers", pytest.param("vllm", marks=pytest.mark.slow)])
def test_a_calculator_run_trains_on_the_sampled_ids_and_no_others(engine, caller, start, api, tmp_path):
    model = caller if engine == "transformers" else SMOL
    server = start("grpo-serve", model=model, engine=engine, max_model_len=512).ready()
    flags = {"vllm_port": server.port, "atropos_url": api.url, "group_size": 4, "max_new_tokens": 40, "eval_limit": 2}
    start(
        "python",
        "-c",
        SPYING_ENV,
        "--env",
        "calculator",
        "--reward",
        "gsm8k",
        "length",
        f"{ENVIRONMENTS}:noise",
        **flags,
    )
    with (
        training(server, api.url, tmp_path / "run", training_steps=3, max_staleness=0, lr=1e-5) as trainer,
        patch.object(trainer.algorithm, "prepare", wraps=trainer.algorithm.prepare) as prepare,
        patch.object(trainer.learner, "forward_backward", wraps=trainer.learner.forward_backward) as passes,
    ):
        train_steps(trainer)
    groups, samples = ([each for call in spy.call_args_list for each in call.args[0]] for spy in (prepare, passes))

    turns = [json.loads(line) for line in (tmp_path / "turns.jsonl").read_text().splitlines()]
    counts = []
    for sample in samples:  # Each unbroken run of trained tokens is one reply of the server's, to all that precedes it.
        runs = [
            [at for _, at in run] for _, run in groupby(enumerate(sample.positions), lambda each: each[1] - each[0])
        ]
        assert all([sample.tokens[: run[0]].tolist(), sample.tokens[run].tolist()] in turns for run in runs)
        counts.append(len(runs))
    chats = [episode.messages for group in groups for episode in group.episodes]
    assert sorted(counts) == sorted(sum(each["role"] == "assistant" for each in chat[6:]) for chat in chats)
    steps, _ = read_metrics(tmp_path / "run")
    gap = max(each["policy/logprob_gap_max"] for each in steps)
    called = sum(any(each["content"].startswith("Result") for each in chat[6:]) for chat in chats)
    print(f"turns {counts}; {called} of {len(chats)} called the calculator; gap {gap}")
    assert gap < 1e-3 and steps[-1]["weight_version"] > 0
    assert called >= 6 and max(counts) >= 2


async def played(server, name, count=4, max_token_len=-1, **flags):
    options = TaskOptions.from_flags(**{"env": f"{ENVIRONMENTS}:{name}", "max_new_tokens": 200} | flags)
    task = load_task(options)
    async with (
        open_session() as session,
        open_runner(options, task, AsyncClient(session, "grpo-serve", server.url)) as sampler,
    ):
        return to_posted(await sampler.scored_group(task.train[0], count, 1, max_token_len))


@pytest.mark.anyio
async def test_each_episode_has_its_own_state_and_earns_its_steps_rewards(server):
    group = await played(server, "Countdown")
    assert (group.scores, group.finish_reasons) == ([3.0] * 4, ["stop"] * 4)
    assert [[each["content"] for each in chat[2::2]] for chat in group.messages] == [["2 left", "1 left"]] * 4
    assert len(set(map(tuple, group.tokens))) == 4
    tokenizer = byte_tokenizer()
    for tokens, mask in zip(group.tokens, group.masks, strict=True):
        given = tokenizer.decode([token for token, kept in zip(tokens, mask, strict=True) if kept == -100])
        assert given.replace("<s></s>", "<s>") == "<s>Say 0.</s><s><s>2 left</s><s><s>1 left</s><s>"
        assert len(re.findall(r"(?<!</s>)</s><s>\d left", tokenizer.decode(tokens))) == 2  # Each turn ends once.


@pytest.mark.anyio
@pytest.mark.parametrize(("limits", "most"), [({"max_turns": 2}, 2), ({"max_token_len": 18}, 1)])
async def test_turns_and_tokens_are_limited(embedded_server, limits, most):
    group = await played(embedded_server, "Countdown", **limits)
    assert (group.scores, group.finish_reasons) == ([most] * 4, ["length"] * 4)
    assert all(
        len(tokens) <= limits.get("max_token_len", 512) and mask[-1] != -100
        for tokens, mask in zip(group.tokens, group.masks, strict=True)
    )


@pytest.mark.anyio
async def test_a_system_prompt_reaches_the_model_and_not_the_grader(embedded_server):
    group = await played(embedded_server, "Noisy", system_prompt="Be kind.", reward=(f"{ENVIRONMENTS}:prompt_length",))
    assert byte_tokenizer().decode(group.tokens[0]).startswith("<s>Be kind.</s><s>Say 0.</s>")
    assert group.scores == [len("Say 0.")] * 4
