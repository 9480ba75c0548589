"""Notices a server whose scores have stopped following the trainer's, while their gap is still within the tolerance.

In 16 bits, scores move in two ways that are no fault. On a GPU they vary with the rest of the batch, so a frozen
server's scores are not equal from one probe to the next. And an update too small to matter can flip one rounding on
one side only, which shifts that side's scores from that token on.
"""

from collections import deque
from itertools import combinations

import torch
from torch import Tensor

FROZEN_PUBLISHES = 3
CHANGED_SHARE = 0.95
"""A real update changes nearly every score, whereas a chance flip leaves those before it as they were."""
LEAST_SHARE_OF_TOLERANCE = 0.04
"""A smaller movement is not judged."""
LEAST_RATIO = 3
"""Of the trainer's movement to the server's. Over some twenty tokens, two sides' noise can differ twofold by chance."""


class ScoreHistory:
    """One server's log-probs of the probe's text, beside the trainer's, at each of the last few publishes."""

    def __init__(self) -> None:
        self._served: deque[Tensor] = deque(maxlen=FROZEN_PUBLISHES + 1)
        self._own: deque[Tensor] = deque(maxlen=FROZEN_PUBLISHES + 1)

    def add(self, served: Tensor, own: Tensor) -> None:
        """Record a publish, unless it is of the same weights again."""
        if not (self._own and torch.equal(own, self._own[-1])):
            self._served.append(served)
            self._own.append(own)

    def missed_movement(self, tolerance: float) -> float | None:
        """How far the trainer's scores have moved over the last three publishes, if the server's have not followed."""
        if len(self._own) <= FROZEN_PUBLISHES:
            return None
        if any((one != other).float().mean() < CHANGED_SHARE for one, other in combinations(self._own, 2)):
            return None
        # The median for the trainer and the mean for the server, so that one token's jump never speaks for a fault.
        moved = float((self._own[-1] - self._own[0]).abs().median())
        followed = max(float((one - other).abs().mean()) for one, other in combinations(self._served, 2))
        return moved if moved > max(LEAST_SHARE_OF_TOLERANCE * tolerance, LEAST_RATIO * followed) else None
