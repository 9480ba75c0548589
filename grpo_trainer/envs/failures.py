"""Ends a run whose episodes keep failing, and no other."""

import math
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from grpo_trainer.errors import GraderBroken, PeerFailure, UserError
from grpo_trainer.wire.grading import Failure

GROUPS_REMEMBERED = 64
FEWEST_EPISODES = 16


@dataclass
class GroupResult:
    """How one group's episodes have ended. A group that was given up has none."""

    size: int = 0
    failures: list[Failure] = field(default_factory=list)
    is_over: bool = False


class FailureWatch:
    """Looks at groups in the order in which they began, since those that fail tend to end first."""

    def __init__(self) -> None:
        self._begun: deque[GroupResult] = deque()
        self._recent: deque[GroupResult] = deque(maxlen=GROUPS_REMEMBERED)
        self._has_worked = False

    @contextmanager
    def group(self) -> Iterator[GroupResult]:
        """Yield a result to fill in. Afterwards, raise if clearly most of the recent episodes have failed."""
        self._begun.append(result := GroupResult())
        try:
            yield result
        finally:
            result.is_over = True
        while self._begun and self._begun[0].is_over:
            if (oldest := self._begun.popleft()).size:
                self._recent.append(oldest)
        self.judge(self._recent)

    def judge(self, results: Iterable[GroupResult]) -> None:
        """Raise if clearly most of these groups' episodes have failed."""
        played = [each for each in results if each.size]
        groups, episodes = len(played), sum(each.size for each in played)
        failed_groups = sum(len(each.failures) / each.size for each in played)
        self._has_worked |= groups >= GROUPS_REMEMBERED and failed_groups < groups / 2
        # A problem's episodes often fail together, so the margin is two standard deviations of a count of groups.
        if episodes < FEWEST_EPISODES or failed_groups <= groups / 2 + math.sqrt(groups):
            return
        failures = [failure for each in played for failure in each.failures]
        cause = f"{len(failures)} of the last {episodes} episodes failed, the last because {failures[-1].cause}"
        if self._has_worked:  # Whatever broke may work again in a new process.
            raise PeerFailure(cause, "the environment's log has each kind of cause", code="episodes_failing")
        if failures[-1].traceback:
            raise GraderBroken(failures[-1].traceback + cause)
        raise UserError(cause, "mend that, and try it with --dry-run", code="episodes_failing")
