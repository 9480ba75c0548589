"""Prints a few prompts, answers and rewards, so that a reward can be debugged without training."""

import asyncio
import textwrap

from grpo_trainer.config.tasks import GroupOptions
from grpo_trainer.envs.rollouts import open_sampler
from grpo_trainer.envs.supply import Supply
from grpo_trainer.envs.task import Task
from grpo_trainer.errors import first_error
from grpo_trainer.net.async_client import AsyncClient, open_session
from grpo_trainer.wire.rollouts import Group

PROMPTS = 3


def dry_run(options: GroupOptions, task: Task, server_url: str) -> None:
    with first_error():
        asyncio.run(_show_groups(options, task, server_url))


async def _show_groups(options: GroupOptions, task: Task, server_url: str) -> None:
    async with (
        open_session() as session,
        open_sampler(options, task, AsyncClient(session, "grpo-serve", server_url)) as sampler,
    ):
        supply, tied = Supply(options, task, sampler, session), 0
        for number in range(1, PROMPTS + 1):
            group = await supply.next_group()
            problem = supply.last_problem
            assert problem
            print(f"=== {task.name}, prompt {number}; the reference answer is {problem.answer!r:.200}")
            _show(group)
            tied += group.tied
    print(f"{tied} of {PROMPTS} groups are tied, and would teach nothing.")


def _show(group: Group) -> None:
    assert group.messages and group.reward_parts is not None
    chats = group.messages
    shared = next(
        at
        for at, each in enumerate(zip(*chats, strict=False))
        if at == min(map(len, chats)) - 1 or any(one != each[0] for one in each)
    )
    print(_transcript(chats[0][:shared]))
    for row, chat in enumerate(chats):
        parts = ", ".join(f"{name} {values[row]:g}" for name, values in group.reward_parts.items())
        print(f"--- reward {group.scores[row]:g} ({parts}){', cut off' * group.is_cut_off(row)}")
        failed = [{"role": "A GRADER FAILED", "content": cause}] if (cause := group.grader_errors.get(row)) else []
        print(_transcript(chat[shared:] + failed))
    print(flush=True)


def _transcript(messages: list[dict[str, str]]) -> str:
    """Stricter than the console: whatever a grader sees and a reader would not, such as a tab, is spelt out."""
    text = "\n".join(f"{each['role']}: {each['content']}" for each in messages)
    return textwrap.indent(
        "".join(each if each.isprintable() or each == "\n" else repr(each)[1:-1] for each in text), "  "
    )
