"""Says in words, and once, why a run cannot learn, or learns the wrong thing."""

import logging
from collections import Counter

from grpo_trainer.config.roles import TrainConfig
from grpo_trainer.monitoring.run_dir import Metrics
from grpo_trainer.trainer.gradients import PassStats
from grpo_trainer.trainer.metrics import cut_off_share
from grpo_trainer.wire.rollouts import Group

log = logging.getLogger(__name__)

SUSPICIOUS_MEAN_GAP = 0.1
LASTING_STEPS = 5


class Symptoms:
    def __init__(self, config: TrainConfig) -> None:
        self._config = config
        self._streaks: Counter[str] = Counter()
        self._said: set[str] = set()

    def examine(self, groups: list[Group], stats: PassStats, metrics: Metrics) -> None:
        self._streaks = Counter({each: self._streaks[each] + 1 for each in self._lasting(groups, metrics)})
        lasting = [
            f"for {LASTING_STEPS} steps, {each}" for each, steps in self._streaks.items() if steps >= LASTING_STEPS
        ]
        for warning in (*self._at_once(groups, stats), *lasting):
            if warning not in self._said:
                log.warning("%s", warning)
                self._said.add(warning)

    def _at_once(self, groups: list[Group], stats: PassStats) -> list[str]:
        signs = {
            "some tokens came without the sampler's log-probs, so their ratio starts at 1, however stale they are": (
                stats.tokens_without_logprob
            ),
            "the sampler's log-probs are far from the trainer's, which biases the ratio; if an environment samples "
            "at a temperature that it does not report, give grpo-train that --temperature, and avoid top-p and top-k": (
                stats.gap_sum > SUSPICIOUS_MEAN_GAP * stats.gap_tokens
            ),
            "top-p or top-k biases the gradient: the sampler's log-probs cover only the tokens that it kept, and the "
            "trainer's all, so with equal weights the ratio is the kept share of the probability, not 1": any(
                map(_is_truncated, groups)
            ),
            "--mask-truncated cannot apply to groups that come without finish_reasons": (
                self._config.mask_truncated and not all(group.finish_reasons for group in groups)
            ),
            "--lr is 0, so the weights will not change": self._config.lr == 0,
        }
        return [warning for warning, found in signs.items() if found]

    def _lasting(self, groups: list[Group], metrics: Metrics) -> list[str]:
        tied = all(each.tied and not each.advantages and not each.is_supervised(0) for each in groups)
        copies = all(len(set(map(tuple, each.tokens))) == 1 < len(each.tokens) for each in groups)
        entropy = metrics["policy/entropy"]
        signs = {
            "the answers within each group have been copies of each other, which teach nothing; "
            "raise --temperature, and give each sample its own seed": copies,
            "the answers within each group have had equal rewards, which teach nothing; the task may be too hard or "
            "too easy, or the reward broken: read samples.jsonl": tied and not copies,
            "over 90% of the answers have been cut off; raise --max-new-tokens": (cut_off_share(groups) or 0) > 0.9,
            "the gradient has not been finite, so nothing was learned; lower --lr, and avoid float16": (
                metrics["train/skipped"] == "not_finite"
            ),
            "most tokens have been clipped; lower --lr, --max-staleness or --updates-per-batch": (
                metrics["policy/clipped_share"] > 0.5
            ),
            "the entropy has been under 0.01, so the policy has stopped exploring; lower --lr, or set --entropy-coef": (
                entropy is not None and entropy < 0.01
            ),
        }
        return [warning for warning, found in signs.items() if found]


def _is_truncated(group: Group) -> bool:
    params = group.generation_params or {}
    return params.get("top_p") not in (None, 1) or params.get("top_k") not in (None, 0, -1)
