"""A few groups from samples.jsonl, spread over the run, and cut to a size that a page can hold."""

import json
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any, BinaryIO, TypeVar

from grpo_trainer.errors import listed
from grpo_trainer.runs.lines import line_start
from grpo_trainer.runs.report.records import Record, Run, decode_record, is_figure

MOST_GROUPS = 6
MOST_ANSWERS = 16
MOST_MESSAGES = 9
MOST_CHARACTERS = 3000
"""Of a prompt or an answer, over all its messages."""
MOST_COUNTED_BYTES = 8 * 2**20
"""In a longer file, lines are chosen by their offset, and not counted."""
Item = TypeVar("Item")
Message = tuple[str, str]
"""A role, and a text."""


@dataclass(frozen=True)
class Answer:
    """One episode of a shown group."""

    reward: float
    messages: list[Message]


@dataclass(frozen=True)
class ShownGroup:
    """A group that the report shows."""

    step: int
    prompt: list[Message]
    answers: list[Answer]
    """The best first."""
    size: int
    mean_reward: float

    @property
    def tied(self) -> bool:
        return self.answers[0].reward == self.answers[-1].reward


def read_groups(run: Run) -> list[ShownGroup]:
    """The file may be gigabytes long, so only the chosen lines are read. Damage to those is added to the run's."""
    if not (path := run.path / "samples.jsonl").is_file():
        return []
    with open(path, "rb") as file:
        groups = {}
        for place, start in _chosen_lines(file, path):
            file.seek(start)
            record = decode_record(file.readline(), path)
            groups[place] = _group(record) if record and _is_group(record) else None
    if bad := listed([place for place, each in groups.items() if each is None]):
        run.damage.append(f"Of {len(groups)} lines read from {path.name}, some hold no group, and are left out: {bad}.")
    return [each for each in groups.values() if each]


def _chosen_lines(file: BinaryIO, path: Path) -> list[tuple[str, int]]:
    """Each one's place in words, and its offset."""
    end = path.stat().st_size
    last = file.seek(line_start(file, end))
    if not decode_record(file.readline(), path):  # Half a last line is being written, or was when the run ended.
        end = last
    if end > MOST_COUNTED_BYTES:
        starts = {line_start(file, at * (end - 1) // (MOST_GROUPS - 1)) for at in range(MOST_GROUPS)}
        return [(f"the line at byte {start}", start) for start in sorted(starts)]
    lines, start = [], file.seek(0)
    for number, line in enumerate(file, 1):
        if start < end and not line.isspace():
            lines.append((str(number), start))
        start += len(line)
    return _spread(lines, MOST_GROUPS)


def _is_group(record: Record) -> bool:
    scores, chats = record.get("scores"), record.get("messages")
    lists = isinstance(scores, list) and isinstance(chats, list) and len(scores) == len(chats) > 0
    return lists and all(map(is_figure, record["scores"])) and all(isinstance(each, list) for each in chats or ())


def _group(record: Record) -> ShownGroup:
    chats = [[_message(each) for each in chat] for chat in record["messages"]]
    shared = 0
    while all(shared < len(chat) - 1 and chat[shared] == chats[0][shared] for chat in chats):
        shared += 1
    ranked = sorted(zip(record["scores"], chats, strict=True), key=lambda each: -each[0])
    answers = [Answer(reward, _shortened(chat[shared:])) for reward, chat in _spread(ranked, MOST_ANSWERS)]
    return ShownGroup(record["step"], _shortened(chats[0][:shared]), answers, len(chats), fmean(record["scores"]))


def _message(given: Any) -> Message:
    """An environment of another project's may put anything there."""
    role, content = (given.get("role", ""), given.get("content", "")) if isinstance(given, dict) else ("", given)
    return str(role)[:20], content if isinstance(content, str) else json.dumps(content, ensure_ascii=False)


def _shortened(messages: list[Message]) -> list[Message]:
    """Middles go, as an answer's end is what a grader reads."""
    if len(messages) > MOST_MESSAGES:
        half = MOST_MESSAGES // 2
        messages = [*messages[:half], ("", f"[{len(messages) - 2 * half} messages left out]"), *messages[-half:]]
    half = MOST_CHARACTERS // max(len(messages), 1) // 2
    return [
        (role, f"{text[:half]}\n[{extra} characters left out]\n{text[-half:]}" if extra > 0 else text)
        for role, text in messages
        for extra in [len(text) - 2 * half]
    ]


def _spread(items: list[Item], most: int) -> list[Item]:
    """The first and the last among them."""
    return items if len(items) <= most else [items[round(at * (len(items) - 1) / (most - 1))] for at in range(most)]
