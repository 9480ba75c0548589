"""Which problems have tied, and how often each is sampled for that, under --prompt-selection informative.

A problem's history is one byte: a 1 bit, and then a bit for each of its last groups, which is set if the group taught
something. 0 is a problem that has not been sampled. What a history promises is not assumed: it is counted, over all
the problems that have had it. So where ties are mere chance, every history comes to promise the same.
"""

from typing import Annotated

from msgspec import Meta, Struct, field

REMEMBERED_GROUPS = 3
LEAST_CHANCE = 0.05
"""A problem that always tied may stop doing so as the model learns, which only sampling it can show."""
MOST_PROBLEMS = 250_000
"""The histories are written with each transaction of the queue, and sent with each grant of room."""
_HISTORIES = 2 << REMEMBERED_GROUPS
_EVEN_ODDS = 0.5
_FADING = 1 - 1 / 200
"""A count follows about the last 200 groups, as the model changes."""

DataName = Annotated[str, Meta(max_length=2000)]
"""Names a list of problems, with its graders."""
_Row = Annotated[int, Meta(ge=0, lt=MOST_PROBLEMS)]
_Counts = Annotated[list[Annotated[float, Meta(ge=0, le=1e9)]], Meta(min_length=_HISTORIES, max_length=_HISTORIES)]


class Outcomes(Struct):
    """How the groups went that were sampled for one posted group."""

    data: DataName
    tied: dict[_Row, bool] = {}
    """By the problem's place in its list."""


class TieHistory(Struct):
    """The histories of one list of problems."""

    rows: Annotated[bytearray, Meta(max_length=MOST_PROBLEMS)] = field(default_factory=bytearray)
    """A byte for each problem, up to the last that has been sampled."""
    sampled: _Counts = field(default_factory=lambda: [0.0] * _HISTORIES)
    taught: _Counts = field(default_factory=lambda: [0.0] * _HISTORIES)
    """For each history: how many groups followed it, and how many of those were not tied."""

    def record(self, row: int, tied: bool) -> None:
        """Add a group to its problem's history, and to the counts."""
        history = self._history(row)
        self.sampled[history] = self.sampled[history] * _FADING + 1
        self.taught[history] = self.taught[history] * _FADING + (not tied)
        longer = 2 * (history or 1) + (not tied)
        self.rows += bytes(max(row + 1 - len(self.rows), 0))
        self.rows[row] = longer if longer < _HISTORIES else _without_oldest(longer)

    def chance(self, row: int) -> float:
        """How likely a problem is to be sampled when its turn comes.

        It is 1 for a new problem, and for one that is as likely to teach as to tie. Below that, it falls in proportion.
        """
        return min(max(self._teaching_rate(self._history(row)) / _EVEN_ODDS, LEAST_CHANCE), 1.0)

    def _history(self, row: int) -> int:
        return self.rows[row] % _HISTORIES if row < len(self.rows) else 0

    def _teaching_rate(self, history: int) -> float:
        """The rate of the shorter history counts as one group, so a history that nothing has followed yet has that."""
        if history <= 1:
            return _EVEN_ODDS
        return (self.taught[history] + self._teaching_rate(_without_oldest(history))) / (self.sampled[history] + 1)


def record_outcomes(histories: dict[str, TieHistory], outcomes: Outcomes | None) -> None:
    """Add what a posted group brings: in the rollout API once it is accepted, in a trainer once it is trained on."""
    if outcomes:
        history = histories.setdefault(outcomes.data, TieHistory())
        for row, tied in outcomes.tied.items():
            history.record(row, tied)


def _without_oldest(history: int) -> int:
    leading = 1 << (history.bit_length() - 2)
    return leading + history % leading
