"""A refusal names only a bridge that the server can take."""

from itertools import product
from typing import get_args

import pytest

from grpo_trainer.bridge.trainer.advice import Way, remedy_for
from grpo_trainer.wire.weights import Abilities

BOTH = (False, True)


@pytest.mark.parametrize("refused", get_args(Way))
def test_no_remedy_names_a_bridge_that_would_fail(refused):
    for replaces, adapts, quantised in product(BOTH, BOTH, BOTH):
        remedy = remedy_for(refused, Abilities(replaces, adapts), quantised)
        works = {
            "--use-shared-memory": replaces and not quantised and refused != "replace",
            "--no-single-copy": adapts and refused != "adapt",
            "--weight-bridge-mode none": not quantised,
        }
        named = [flag for flag in works if flag in remedy]
        assert all(works[flag] for flag in named) and len(named) == any(works.values()), remedy
