"""Prints a few prompts as the model sees them, with completions and rewards, so that a task can be debugged."""

import asyncio
import os
import sys
import textwrap

from grpo_trainer.config.tasks import GroupOptions
from grpo_trainer.data.layout import RESERVED
from grpo_trainer.data.tables import column_key
from grpo_trainer.envs.producer import GroupProducer
from grpo_trainer.envs.runner import open_runner
from grpo_trainer.envs.task import Task
from grpo_trainer.errors import first_error
from grpo_trainer.grading.pool import LocalGrader
from grpo_trainer.grading.rubric import Rubric
from grpo_trainer.net.async_client import AsyncClient, open_session
from grpo_trainer.runs.report.transcripts import passages_of
from grpo_trainer.wire.episodes import Episode, Group
from grpo_trainer.wire.images import with_runs_counted

PROMPTS = 3


def dry_run(options: GroupOptions, task: Task, server_url: str) -> None:
    try:
        with first_error():
            asyncio.run(_show_groups(options, task, server_url))
    except BrokenPipeError:  # A reader such as head has seen enough. Python would fail again as it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


async def _show_groups(options: GroupOptions, task: Task, server_url: str) -> None:
    async with (
        open_session() as session,
        open_runner(options, task, AsyncClient(session, "grpo-serve", server_url)) as runner,
    ):
        producer, tied = GroupProducer(options, task, runner, session), 0
        _show_columns(task, runner.rubric, options.agents.has_agent)
        runner.tell = lambda note: print(_visible(f"=== {note}"))
        for number in range(1, PROMPTS + 1):
            group = await producer.next_group()
            problem = producer.last_problem
            assert problem
            print(_visible(f"=== {task.name}, prompt {number}; the reference answer is {problem.answer!r:.200}"))
            _show(group, runner.rubric)
            tied += group.tied
    if options.group_size > 1 and options.needs_reward:
        print(f"The rewards differ within {PROMPTS - tied} of {PROMPTS} groups. GRPO learns only from such groups.")


def _show_columns(task: Task, rubric: Rubric, has_agent: bool) -> None:
    if task.column_uses:
        print("=== columns")
    for column, use in task.column_uses.items():
        takers = [name for name, part in rubric.parts.items() if _takes(part.grader, column)]
        uses = [f"used as the {use}"] if use and not (has_agent and use == "tools") else []
        uses += ["offered to the agent"] if has_agent and column not in RESERVED else []
        uses += [f"given to {', '.join(takers)}"] if takers else []
        print(_indented(f"{column!r}: {'; '.join(uses) or 'ignored'}"))


def _takes(grader: object, column: str) -> bool:
    if column_key(column) in RESERVED:  # Those arguments are our own.
        return False
    if not isinstance(grader, LocalGrader) or grader.signature.takes_any:
        return True
    return not {column, column_key(column)}.isdisjoint(grader.signature.parameters)


def _show(group: Group, rubric: Rubric) -> None:
    """Each prompt is decoded from the ids that were sampled from, and shown again only where it differs."""
    shown = None
    for episode in group.episodes:
        if episode.trained_tokens and episode.prompt_text != shown:
            print(f"--- the model sees {episode.samples[-1].positions[0]} tokens")
            print(_indented(with_runs_counted(shown := episode.prompt_text)))
        print(_visible(f"--- {_verdict(episode, rubric)}{', cut off' * episode.is_cut_off}{_shape(episode)}"))
        if episode.trained_tokens:
            for message in episode.messages[episode.prompt_messages :]:
                print(_indented("\n".join(f"{each.label}: {each.text}" for each in passages_of(message))))
            if episode.completion not in (None, episode.messages[-1]["content"]):
                print(_indented(f"the agent returned: {episode.completion}"))
        for title, cause in (("A GRADER FAILED", episode.grader_error), ("THE EPISODE FAILED", episode.failure)):
            if cause:
                print(_indented(f"{title}: {cause}"))
        if episode.logged:
            print(_indented(f"logged: {episode.logged}"))
    print(flush=True)


def _verdict(episode: Episode, rubric: Rubric) -> str:
    scores = {} if episode.failure else dict.fromkeys(rubric.parts, "does not apply")
    scores |= {name: f"{score:g}" for name, score in episode.reward_parts.items()}
    parts = f" ({', '.join(f'{name} {score}' for name, score in scores.items())})" if scores else ""
    if episode.scored:
        parts = "" if scores == {"reward": f"{episode.reward:g}"} else parts  # It would say the same twice.
        return f"reward {episode.reward:g}{parts}"
    return f"no reward, and no advantage{parts}" if parts else "no reward"


def _shape(episode: Episode) -> str:
    if episode.turns < 2:
        return ""
    forks = f" (forks: {', '.join(episode.forks)})" if episode.forks else ""
    return f"; {episode.turns} turns in {len(episode.samples)} sample{'s' * (len(episode.samples) > 1)}{forks}"


def _indented(text: str) -> str:
    return textwrap.indent(_visible(text), "  ", lambda _: True)


def _visible(text: str) -> str:
    """Stricter than the console: whatever a grader sees and a reader would not, such as a tab, is spelt out."""
    return "".join(each if each.isprintable() or each == "\n" else repr(each)[1:-1] for each in text)
