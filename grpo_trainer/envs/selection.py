"""--prompt-selection informative: passes over the problems that are likely to tie, most of the time."""

import logging
from random import Random

from grpo_trainer.data.order import row_at
from grpo_trainer.envs.task import Task
from grpo_trainer.errors import UserError
from grpo_trainer.grading.specs import label
from grpo_trainer.wire.episodes import Group
from grpo_trainer.wire.problems import DataIndices
from grpo_trainer.wire.ties import MOST_PROBLEMS, Outcomes, TieHistory

log = logging.getLogger(__name__)

MOST_PASSED_OVER = 1000
"""For one posted group, whose list of indices has a limit. Only many resamples come near it."""


class Selection:
    """Decides which problems are sampled.

    The histories are the rollout API's, so replicas share them and a restart loses none. A copy comes with each grant
    of room, and what adds to them travels with each group.
    """

    def __init__(self, task: Task) -> None:
        if task.train_count > MOST_PROBLEMS:
            raise UserError(
                f"{task.name} has {task.train_count:,} problems, and --prompt-selection informative keeps a history of "
                f"at most {MOST_PROBLEMS:,}",
                "use fewer, or --dynamic-sampling, which needs no problem to come twice",
                code="flags_conflict",
            )
        self._count = task.train_count
        self._history = TieHistory()
        self.data = f"{self._count} problems of {task.name}, graded by {' + '.join(map(label, task.graders))}"[:2000]

    def follow(self, history: TieHistory | None) -> None:
        """Take the histories that came with a grant of room."""
        if history is None:
            raise UserError(
                "This rollout API keeps no history of the problems for --prompt-selection informative",
                "start this release's grpo-api, or use --dynamic-sampling",
                code="flags_conflict",
            )
        self._history = history

    def passes_over(self, used: DataIndices) -> bool:
        """Decide on the problem that was drawn last, and count it if it is not to be sampled."""
        lot = Random(f"{used.seed} select {used.indices[-1]}").random()
        if lot < self._history.chance(self._row(used)) or used.passed_over >= MOST_PASSED_OVER:
            return False
        used.passed_over += 1
        return True

    def note(self, used: DataIndices, group: Group) -> None:
        """Keep how the last problem's group went. A tie that faults have made says nothing of the problem."""
        used.outcomes = used.outcomes or Outcomes(self.data)
        if not (group.tied and any(each.has_failed for each in group.episodes)):
            used.outcomes.tied[self._row(used)] = group.tied

    def warn_if_idle(self, groups: int) -> None:
        """`groups` is how many the whole run samples at most. It is not positive if that is unknown."""
        if 0 < groups <= self._count:
            log.warning(
                "--prompt-selection informative acts from the second epoch on, and this run ends within the first of "
                "%d problems; --dynamic-sampling needs no history",
                self._count,
            )

    def _row(self, used: DataIndices) -> int:
        return row_at(self._count, used.seed, used.indices[-1])
