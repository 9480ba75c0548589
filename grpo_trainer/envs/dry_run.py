"""Prints a few prompts, answers and rewards, so that a reward can be debugged without training."""

import asyncio
import textwrap

from grpo_trainer.config.tasks import GroupOptions
from grpo_trainer.envs.producer import GroupProducer
from grpo_trainer.envs.runner import open_runner
from grpo_trainer.envs.task import Task
from grpo_trainer.errors import first_error
from grpo_trainer.net.async_client import AsyncClient, open_session
from grpo_trainer.wire.episodes import Group

PROMPTS = 3


def dry_run(options: GroupOptions, task: Task, server_url: str) -> None:
    with first_error():
        asyncio.run(_show_groups(options, task, server_url))


async def _show_groups(options: GroupOptions, task: Task, server_url: str) -> None:
    async with (
        open_session() as session,
        open_runner(options, task, AsyncClient(session, "grpo-serve", server_url)) as runner,
    ):
        producer, tied = GroupProducer(options, task, runner, session), 0
        for number in range(1, PROMPTS + 1):
            group = await producer.next_group()
            problem = producer.last_problem
            assert problem
            print(f"=== {task.name}, prompt {number}; the reference answer is {problem.answer!r:.200}")
            _show(group)
            tied += group.tied
    print(f"{tied} of {PROMPTS} groups are tied, which under the usual advantage teaches nothing.")


def _show(group: Group) -> None:
    chats = [episode.messages for episode in group.episodes]
    shared = next(
        at
        for at, each in enumerate(zip(*chats, strict=False))
        if at == min(map(len, chats)) - 1 or any(one != each[0] for one in each)
    )
    print(_transcript(chats[0][:shared]))
    for episode in group.episodes:
        parts = ", ".join(f"{name} {score:g}" for name, score in episode.reward_parts.items())
        print(f"--- reward {episode.reward:g} ({parts}){', cut off' * episode.is_cut_off}")
        failed = [{"role": "A GRADER FAILED", "content": episode.grader_error}] if episode.grader_error else []
        print(_transcript(episode.messages[shared:] + failed))
    print(flush=True)


def _transcript(messages: list[dict[str, str]]) -> str:
    """Stricter than the console: whatever a grader sees and a reader would not, such as a tab, is spelt out."""
    text = "\n".join(f"{each['role']}: {each['content']}" for each in messages)
    return textwrap.indent(
        "".join(each if each.isprintable() or each == "\n" else repr(each)[1:-1] for each in text), "  "
    )
