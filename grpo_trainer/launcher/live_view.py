"""The layout of grpo-run's live view."""

import time
from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import fmean

from rich.console import Console, ConsoleOptions, RenderableType, RenderResult
from rich.filesize import decimal
from rich.progress_bar import ProgressBar
from rich.rule import Rule
from rich.table import Table
from rich.text import Text

from grpo_trainer.base.logs import printable
from grpo_trainer.config.roles import RunConfig
from grpo_trainer.launcher.health import Condition, Health, Role
from grpo_trainer.runs.directory import Metrics
from grpo_trainer.runs.progress import SKIPPED, duration, has_biased_reward, shown

RECENT_STEPS = 20
_MOST_ROLE_ROWS = 8
_MOST_COLUMNS = 120
_FIGURES_COLUMNS = 32
"""What a row with a bar or a trend keeps for its label and its words."""
_LEVELS = "▁▂▃▄▅▆▇█"
_STYLES: dict[Condition, str] = {"up": "green", "no answer": "red", "not ready": "red", "ended": "dim"}


@dataclass
class _History:
    rewards: list[float] = field(default_factory=list)
    recent_steps: deque[Metrics] = field(default_factory=lambda: deque(maxlen=RECENT_STEPS))
    newest: dict[str, Metrics] = field(default_factory=dict)
    """Under each key, the last record that had a value for it."""
    first_accuracy: Metrics | None = None
    synced_at: float | None = None
    has_begun: bool = False

    def add(self, record: Metrics) -> None:
        self.newest |= {key: record for key, value in record.items() if value is not None}
        if "eval/accuracy" in record:
            self.first_accuracy = self.first_accuracy or record
        if record.get("reward/mean") is not None:
            self.rewards.append(record["reward/mean"])
        if record.get("time/step") is not None:
            self.recent_steps.append(record)


class LiveView:
    """The supervisor's thread adds to it, and the screen's draws it."""

    def __init__(self, config: RunConfig, health: Health) -> None:
        self._config = config
        self._health = health
        self._history = _History()
        self._began = time.monotonic()
        self._has_ended = False

    def start_from(self, earlier: Iterable[Metrics]) -> None:
        history = _History()
        for record in earlier:
            history.add(record)
        self._history = history

    def add(self, records: list[Metrics]) -> None:
        for record in records:
            self._history.add(record)
            self._history.has_begun = True
            if record.get("time/sync"):
                self._history.synced_at = time.monotonic()

    def end(self) -> None:
        self._has_ended = True

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        # The last two columns stay free for the ^C that a terminal echoes, which would else wrap, and shift the view.
        width = min(options.max_width - 2, _MOST_COLUMNS)
        graph_width, rows = max(width - _FIGURES_COLUMNS, 5), Table.grid(padding=(0, 2), expand=True)
        rows.add_column(style="dim", no_wrap=True, min_width=9)
        rows.add_column(no_wrap=True, ratio=1)
        rows.add_row("step", self._progress(graph_width))
        for label, text in self._figures(graph_width).items():
            if text:
                rows.add_row(label, text)
        if not self._has_ended:
            rows.add_row()
            for label, text in _role_rows(self._health.roles):
                rows.add_row(Text(label), text)
        title = Text(f"── {_line(self._config.model_name.rstrip('/').rpartition('/')[2])}", "bold")
        title.append(f" → {_line(str(self._config.records.save_path))}", "not bold")
        for part in (Rule(title, align="left", style="dim"), rows):
            yield from console.render(part, options.update(width=width))

    def _progress(self, width: int) -> RenderableType:
        step, total = self._newest("time/step").get("step", 0), self._config.training_steps
        row = Table.grid(padding=(0, 2))
        row.add_row(ProgressBar(total, step, width, complete_style="blue"), Text.assemble((f"{step}/{total}", "bold")))
        return row

    def _figures(self, graph_width: int) -> dict[str, Text]:
        return {
            "reward": self._reward(graph_width),
            "loss": Text(self._loss()),
            "teacher": Text(self._teacher()),
            "time": Text(self._time()),
            "accuracy": Text(self._accuracy()),
            "queue": Text(_line(self._queue())),
            "weights": Text(self._weights()),
            "last sync": Text(self._last_sync()),
            "note": Text(self._note(), "yellow"),
        }

    def _time(self) -> str:
        history, spent = self._history, duration(time.monotonic() - self._began)
        pace = fmean(each["time/step"] for each in recent) if (recent := list(history.recent_steps)) else None
        left = self._config.training_steps - self._newest("time/step").get("step", 0)
        if self._has_ended:
            return _joined(f"{'stopped' if left else 'finished'} after {spent}", pace and f"{pace:.1f} s a step")
        return _joined(
            f"{spent} so far",
            self._phase() or (f"about {duration(pace * left)} left" if pace and left else "finishing" * (not left)),
            history.has_begun and pace and f"{pace:.1f} s a step",
        )

    def _phase(self) -> str:
        roles = self._health.roles
        if (train := roles.get("train")) and train.state == "stopping":
            return "stopping, once the trainer has saved"
        if self._history.has_begun:
            return ""
        # The others wait for those that they call.
        if late := [name for name, role in roles.items() if role.url and role.answer == "starting"]:
            return f"waiting for {', '.join(late)} to start"
        return "waiting for the first evaluation or step"

    def _reward(self, width: int) -> Text:
        if not (rewards := self._history.rewards[:]):
            return Text()
        # It keeps up with the bar, or early in a long run, has a column for each step.
        count = min(max(len(rewards), width * len(rewards) // self._config.training_steps), width)
        edges = [len(rewards) * at // count for at in range(count + 1)]
        means = [fmean(rewards[start : max(end, start + 1)]) for start, end in pairwise(edges)]
        low, span = min(means), (max(means) - min(means)) or 1.0
        trend = "".join(_LEVELS[round((each - low) / span * (len(_LEVELS) - 1))] for each in means)
        return Text.assemble(
            (f"{trend:<{width}}  ", "green"), (f"{rewards[-1]:.3f}", "bold"), f" from {rewards[0]:.3f}"
        )

    def _accuracy(self) -> str:
        first, last = self._history.first_accuracy, self._newest("eval/accuracy")
        records = [] if not first else [first] if first is last else [first, last]
        return " → ".join(f"{each['eval/accuracy']:.3f} at step {each['step']}" for each in records)

    def _teacher(self) -> str:
        divergence = self._newest("distill/kl").get("distill/kl")
        return "" if divergence is None else f"KL {divergence:z.4f}"

    def _loss(self) -> str:
        """Only under SFT is it a measure of progress."""
        losses = {
            "": self._newest("policy/loss").get("policy/loss"),
            " held out": self._newest("eval/loss").get("eval/loss"),
        }
        parts = [f"{value:.4f}{label}" for label, value in losses.items() if value is not None]
        return _joined(*parts) if self._config.is_supervised else ""

    def _queue(self) -> str:
        if self._has_ended or not (queue := self._health.queue):
            return ""
        dropped = ", ".join(f"{count} {reason}" for reason, count in queue["dropped"].items())
        return _joined(
            f"{queue['queued']} groups queued", f"{queue['trained']} trained", f"dropped: {dropped or 'none'}"
        )

    def _weights(self) -> str:
        if self._config.is_supervised or not (step := self._newest("time/step")):
            return ""
        measured = self._newest("policy/logprob_gap_max")
        gap = f"gap {shown(measured.get('policy/logprob_gap_max'), '.1e')}"
        return _joined(
            f"version {step['weight_version']}",
            f"staleness {shown(step.get('staleness/max'), 'd')}, at most {self._config.max_staleness}",
            gap + (f" at step {measured['step']}" if measured and measured is not step else ""),
        )

    def _last_sync(self) -> str:
        sync, synced_at = self._newest("sync/probe_gap"), self._history.synced_at
        if self._has_ended or not (sync and synced_at):
            return ""
        return _joined(
            f"{duration(time.monotonic() - synced_at)} ago",
            f"{decimal(sync['sync/bytes'])} in {sync['time/sync']:.2f} s",
            f"probe gap {sync['sync/probe_gap']:.1e}",
        )

    def _note(self) -> str:
        recent = list(self._history.recent_steps)
        reasons = Counter(SKIPPED[reason] for each in recent if (reason := each.get("train/skipped")) in SKIPPED)
        failed = fmean(each.get("reward/error_share") or 0 for each in recent) if recent else 0
        return _joined(
            *(f"{count} of the last {len(recent)} steps {reason}" for reason, count in reasons.items()),
            failed and f"a grader failed on {failed:.1%}",
            any(map(has_biased_reward, recent)) and "the reward is of selected prompts, and no measure of progress",
        )

    def _newest(self, key: str) -> Metrics:
        return self._history.newest.get(key, {})


def _role_rows(roles: dict[str, Role]) -> list[tuple[str, Text]]:
    """Of many roles, those that are well share a row."""
    well = [name for name, role in roles.items() if role.condition == "up" and not role.restarts]
    shared = well if len(roles) > _MOST_ROLE_ROWS else []
    rows = [(name, _role_text(role)) for name, role in roles.items() if name not in shared]
    if shared:
        rows.append((f"{len(shared)} roles", Text.assemble(_condition_text("up"), (", ".join(shared), "dim"))))
    return rows


def _role_text(role: Role) -> Text:
    restarts = f"restarts: {role.restarts}  " if role.restarts else ""
    return Text.assemble(_condition_text(role.condition), (restarts, "yellow"), (_line(role.remark), "dim"))


def _condition_text(condition: Condition) -> Text:
    return Text(f"● {condition:<11}", _STYLES.get(condition, "yellow"))


def _joined(*parts: object) -> str:
    return " · ".join(str(each) for each in parts if each)


def _line(text: str) -> str:
    return " ".join(printable(text).split())
