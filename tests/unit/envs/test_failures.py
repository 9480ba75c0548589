"""When failures end a run."""

import random
from contextlib import ExitStack

import pytest

from grpo_trainer.envs.failures import FailureWatch
from grpo_trainer.errors import PeerFailure
from grpo_trainer.wire.grading import Failure
from tests.support.errors import raising


def play(watch, *failed_counts):
    for count in failed_counts:
        with watch.group() as result:
            result.size, result.failures = 8, [Failure("the tool is gone")] * count


def test_a_run_goes_on_while_a_fifth_of_its_problems_or_nearly_half_of_its_episodes_fail():
    rng = random.Random(0)
    play(watch := FailureWatch(), *(8 * (rng.random() < 0.2) for _ in range(3000)))
    play(watch, *(sum(rng.random() < 0.45 for _ in range(8)) for _ in range(3000)))
    with raising("episodes_failing", PeerFailure, "the tool is gone"):  # It has worked, so it is worth a restart.
        play(watch, *[8] * 64)


@pytest.mark.parametrize(("failed", "groups"), [(8, 5), (6, 17)])
def test_a_run_ends_soon_when_most_episodes_fail(failed, groups):
    play(watch := FailureWatch(), *[failed] * (groups - 1))
    with raising("episodes_failing", naming=f"{failed * groups} of the last {8 * groups}") as raised:
        play(watch, failed)
    assert raised.value.EXIT_CODE == 2


def test_failures_that_only_end_sooner_than_the_rest_end_nothing():
    watch = FailureWatch()
    with ExitStack() as slow:
        for _ in range(50):
            for _ in range(4):
                slow.enter_context(watch.group()).size = 8
            play(watch, 8)
