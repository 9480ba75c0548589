"""The signs that a run cannot learn, or learns the wrong thing. The trainer's warnings and the report share them."""

import logging
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from grpo_trainer.config.training import TrainingOptions
from grpo_trainer.runs.directory import Metrics
from grpo_trainer.runs.progress import BIASED_REWARD, has_biased_reward, is_supervised
from grpo_trainer.wire.episodes import Group

log = logging.getLogger(__name__)

LASTING_STEPS = 5


@dataclass(frozen=True)
class Rule:
    """A metric's sound range, and what to say outside it."""

    metric: str
    finding: str
    """With a place for the value."""
    most: float = math.inf
    least: float = -math.inf
    steps: int = LASTING_STEPS
    """For how many steps in a row the trainer sees it broken before it warns."""

    def is_broken_by(self, value: float | None) -> bool:
        return value is not None and not self.least <= value <= self.most


RULES = (
    Rule(
        "completion/duplicate_share",
        "{:.0%} of the answers were copies of another in their group, which teach nothing; "
        "unless the task is solved, raise --temperature",
        most=0.7,
    ),
    Rule(
        "reward/tied_share",
        "{:.0%} of the groups had equal rewards throughout, which teach nothing; "
        "the task may be solved or too hard, or the reward broken: read the samples",
        most=0.8,
    ),
    Rule(
        "reward/error_share", "a grader failed on {:.0%} of the answers; the environment's log has the cause", most=0.01
    ),
    Rule("episode/failed_share", "{:.0%} of the episodes failed; the environment's log has the causes", most=0.1),
    Rule("completion/cut_off_share", "{:.0%} of the answers were cut off; raise --max-new-tokens", most=0.5),
    Rule(
        "policy/clipped_share",
        "{:.0%} of the tokens were clipped; lower --lr, --max-staleness or --updates-per-batch",
        most=0.5,
    ),
    Rule(
        "policy/logprob_gap_mean",
        "the sampler's log-probs were {:.2f} from the trainer's on average, which biases the gradient; "
        "give both the same --temperature, and run grpo-doctor",
        most=0.1,
        steps=1,
    ),
    Rule(
        "policy/entropy",
        "the entropy was near 0, so the policy has stopped exploring; "
        "unless the task is solved, lower --lr, or set --entropy-coef",
        least=0.01,
    ),
)
_NOT_FINITE = Rule(
    "not_finite", "the gradient was not finite, so nothing was learned; lower --lr, and avoid float16", most=0
)


class HealthMonitor:
    """Looks at each step, and gives each warning once."""

    def __init__(self, config: TrainingOptions) -> None:
        self._config = config
        self._streaks: Counter[Rule] = Counter()
        self._said: set[Rule | str] = set()

    def examine(self, record: Metrics, groups: list[Group], idle: bool, lacks_logprobs: bool) -> None:
        """`idle` is the algorithm's word that the step had nothing to learn from. Without it, ties are no fault."""
        values = record | {"not_finite": record["train/skipped"] == "not_finite"}
        if record["reward/tied_share"] == 1 and not idle:
            values["reward/tied_share"] = None
        if is_supervised(record):  # Nothing is sampled, so nothing explores.
            values["policy/entropy"], lacks_logprobs = None, False
        broken = [rule for rule in (*RULES, _NOT_FINITE) if rule.is_broken_by(values.get(rule.metric))]
        self._streaks = Counter({rule: self._streaks[rule] + 1 for rule in broken})
        for rule in (each for each in broken if self._streaks[each] >= each.steps):
            when = f"for {rule.steps} steps, " if rule.steps > 1 else ""
            self._warn(rule, when + rule.finding.format(values[rule.metric]))
        for warning in self._faults_of_setup(groups, lacks_logprobs):
            self._warn(warning, warning)
        if has_biased_reward(record):
            self._warn(BIASED_REWARD, BIASED_REWARD)
            if (algorithm := self._config.learning.algorithm) != "grpo":
                self._warn("selection", f"--algorithm {algorithm} learns from ties too; leave out --prompt-selection")

    def _warn(self, kind: Rule | str, warning: str) -> None:
        if kind not in self._said:
            log.warning("%s", warning)
            self._said.add(kind)

    def _faults_of_setup(self, groups: list[Group], lacks_logprobs: bool) -> Iterator[str]:
        if lacks_logprobs:
            yield "some tokens came without the sampler's log-probs, so their ratio starts at 1, however stale they are"
        if self._config.learning.mask_truncated and not all(group.episodes[0].finish_reason for group in groups):
            yield "--mask-truncated cannot apply to groups that come without finish_reasons"
        if self._config.learning.compares_within_groups and any(map(_is_lone, groups)):
            yield "a group of one has no baseline, and teaches nothing; raise --group-size, or pass --algorithm ppo"
        if self._config.learning.critic_warmup_steps >= self._config.training_steps:
            yield "--critic-warmup-steps takes up the whole run, so only the critic will learn"
        if self._config.optimization.lr == 0:
            yield "--lr is 0, so the weights will not change"


def _is_lone(group: Group) -> bool:
    """True for a group of one that brings no advantages of its own, as a demonstration does."""
    return len(group.episodes) == 1 and not any("advantages" in each.arrays for each in group.episodes[0].samples)
