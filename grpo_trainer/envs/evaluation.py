"""What an evaluation reports: the totals, and each held-out problem's result under an identity that lasts."""

import hashlib
import json
import logging
import os
import statistics
from dataclasses import dataclass
from typing import Any

import msgspec

from grpo_trainer.config.checks import flag
from grpo_trainer.config.tasks import TaskOptions
from grpo_trainer.wire.episodes import Episode
from grpo_trainer.wire.images import is_image_part
from grpo_trainer.wire.problems import Messages, Problem
from grpo_trainer.wire.rollouts import ProblemResult

log = logging.getLogger(__name__)

PROBLEMS_WITH_TEXT = 1000
PROBLEMS_WITH_THUMBNAILS, THUMBNAILS_A_PROBLEM = 32, 2
PROMPT_CHARACTERS, REFERENCE_CHARACTERS, ANSWER_CHARACTERS = 1000, 200, 2000
_SHAPING_FLAGS = (
    *("max_new_tokens", "max_turns", "system_prompt", "env_args"),
    *("prompt_format", "stop", "chat_template_kwargs", "max_prompt_tokens"),
)


@dataclass(frozen=True)
class Evaluation:
    """How the held-out problems went."""

    problems: list[ProblemResult]
    """Those that the first grader applies to."""
    part_means: dict[str, float]
    grader_errors: int
    failed: int
    """How many episodes were broken off. They count as wrong."""

    @property
    def correct_counts(self) -> list[int]:
        """For each problem, how many completions the first grader gave 1 or more."""
        return [each.correct for each in self.problems]


def evaluation_of(groups: list[tuple[Problem, list[Episode]]], env_name: str, first: str) -> Evaluation:
    """Sum up the episodes of each problem. `first` names the part of the reward that says what is correct."""

    def score(episode: Episode) -> float | None:
        if episode.failure:
            return None
        return episode.reward_parts.get(first) if episode.needs_grading else episode.reward

    played = [episode for _, episodes in groups for episode in episodes]
    judged = [group for group in groups if any(each.failure or score(each) is not None for each in group[1])]
    if not judged:
        log.warning("the first grader, %s, applies to no held-out problem, so none counts as correct", first)
    results = []
    for at, (problem, episodes) in enumerate(judged or groups):
        failed = sum(each.has_failed for each in episodes)
        results.append(result := ProblemResult(_identity(problem, env_name, first), list(map(score, episodes)), failed))
        if at < PROBLEMS_WITH_TEXT:
            result.prompt = _shortened(_chat_text(problem.messages), PROMPT_CHARACTERS)
            result.reference = shown_reference(problem)
            result.answer = _shortened(_answer(episodes[0]), ANSWER_CHARACTERS)
            result.cut_off = episodes[0].is_cut_off
        if at < PROBLEMS_WITH_THUMBNAILS and episodes[0].samples:
            result.thumbnails = [each.thumbnail() for each in episodes[0].samples[0].images[:THUMBNAILS_A_PROBLEM]]
    parts: dict[str, list[float]] = {first: []}  # Its mean comes first, as it breaks ties for the best checkpoint.
    for episode in played:
        for name, value in episode.reward_parts.items():
            parts.setdefault(name, []).append(value)
    return Evaluation(
        results,
        {name: statistics.fmean(values) for name, values in parts.items() if values},
        sum(episode.grader_error is not None for episode in played),
        sum(episode.failure is not None for episode in played),
    )


def shown_reference(problem: Problem) -> str:
    """The reference answer, as a report has room for it."""
    return _shortened(str(problem.answer), REFERENCE_CHARACTERS)


def shaping_flags(options: TaskOptions) -> dict[str, str]:
    """The flags that can change a score while the problem and the weights stay the same."""
    values = options.flag_values()
    shaping = {name: values[name] for name in _SHAPING_FLAGS}
    # Not by their paths, which change when a run directory moves.
    shaping["chat_template"] = hashlib.sha256((options.template.template_text() or "").encode()).hexdigest()[:20]
    shaping["tools"] = [os.path.basename(each) for each in values["tools"]]
    shaping["agent"] = os.path.basename(values["agent"] or "")
    return {flag(name): _shortened(str(value), PROMPT_CHARACTERS) for name, value in shaping.items()}


def _identity(problem: Problem, env_name: str, grader: str) -> str:
    """By content, as a place would name another problem once the file has changed. Stored runs hold it: keep it."""
    content = [env_name, grader, problem.messages, problem.answer, problem.columns, problem.chat_template_kwargs]
    text = json.dumps(msgspec.to_builtins(content, str_keys=True, order="deterministic"), sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:20]


def _answer(episode: Episode) -> str:
    """All that follows the opening: the model's turns, with its calls of tools and what came back."""
    replies = [at for at, each in enumerate(episode.messages) if each.get("role") == "assistant"]
    written = replies[-episode.turns :] if episode.turns else []
    own = episode.messages[min([episode.prompt_messages, *written]) :]
    is_its_own = episode.completion is not None and not (own and episode.completion == own[-1].get("content"))
    return "\n".join(filter(None, [_chat_text(own), f"the agent returned: {episode.completion}" * is_its_own]))


def _chat_text(messages: Messages) -> str:
    def text(message: dict[str, Any]) -> str:
        parts = filter(None, (message.get(name) for name in ("reasoning_content", "content", "tool_calls")))
        return "\n".join(map(_part_text, parts))

    if len(messages) == 1:
        return text(messages[0])
    return "\n".join(f"{each.get('role')}: {text(each)}" for each in messages)


def _part_text(part: Any) -> str:
    if isinstance(part, list):
        return "\n".join(map(_part_text, part))
    if isinstance(part, dict) and part.get("type") == "text":
        return str(part.get("text"))
    return part if isinstance(part, str) else "[image]" if is_image_part(part) else json.dumps(part, default=str)


def _shortened(text: str, most: int) -> str:
    """The middle goes, since a grader reads the end. So does half of a surrogate pair, which JSON cannot carry."""
    half = most // 2
    if (extra := len(text) - 2 * half) > 0:
        text = f"{text[:half]}\n[{extra} characters left out]\n{text[-half:]}"
    return text.encode(errors="replace").decode()
