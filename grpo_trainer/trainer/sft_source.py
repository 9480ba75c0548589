"""The batches of --algorithm sft, and its dry run."""

import logging
from collections.abc import Callable, Iterator
from itertools import groupby

import numpy as np

from grpo_trainer.base.logs import NEWS, printable
from grpo_trainer.config.roles import TrainConfig
from grpo_trainer.data.order import problem_at
from grpo_trainer.errors import UserError
from grpo_trainer.runs.checkpoints import Progress
from grpo_trainer.trainer.demonstrations import LENGTH_REMEDY, Demonstrations
from grpo_trainer.trainer.sources import Source
from grpo_trainer.wire import rollouts as wire
from grpo_trainer.wire.episodes import Episode, Group, Sample
from grpo_trainer.wire.images import with_runs_counted
from grpo_trainer.wire.problems import MAX_SKIPPED, DataIndices, DataPosition
from grpo_trainer.wire.weights import WeightVersion

log = logging.getLogger(__name__)

ORDER_NAME = "demonstrations"
"""Under which a checkpoint keeps its place in the data."""
SHOWN_ROWS = 3


class DemonstrationSource(Source):
    """Draws demonstrations in an order that the seed fixes. Each is a group of one episode."""

    def __init__(self, config: TrainConfig, evaluator: Source | None) -> None:
        """`evaluator` is the rollout API, if environments answer the held-out problems."""
        super().__init__(config)
        self._data, self._evaluator = Demonstrations(config), evaluator
        self._data.check()
        self.held_out = self._data.fitting(self._data.held_out, is_held_out=True)
        self._too_long = 0
        held_out = "" if evaluator else f", and {len(self.held_out)} held out"
        log.info("%d demonstrations to train on%s", len(self._data.train), held_out, extra=NEWS)

    def register(self, progress: Progress, version: WeightVersion, vocab_size: int) -> None:
        own = (each for each in progress.data_positions if (each.env_name, each.seed) == (ORDER_NAME, progress.seed))
        self._seed, self.dropped_groups = progress.seed, progress.dropped_groups
        self._next_index = next(own, DataPosition(ORDER_NAME, progress.seed)).next_index
        if self._evaluator:
            self._evaluator.check = self.check
            self._evaluator.register(progress, version, vocab_size)

    def acknowledge(self, step: int, version: WeightVersion) -> None:
        if self._evaluator:
            self._evaluator.acknowledge(step, version)

    def evaluate(self) -> list[wire.EvaluationResult]:
        return self._evaluator.evaluate() if self._evaluator else []

    def finish(self) -> None:
        if self._evaluator:
            self._evaluator.finish()

    def _groups(self, step: int) -> list[Group]:
        return [self._next_group() for _ in range(self._config.episodes_per_step)]

    def _next_group(self) -> Group:
        used = DataIndices(self._seed, [])
        for _ in range(MAX_SKIPPED):
            index, self._next_index = self._next_index, self._next_index + 1
            demonstration = problem_at(self._data.train, self._seed, index)
            try:
                episode = self._data.episode(demonstration)
            except UserError as error:
                self.dropped_groups += 1
                if self.dropped_groups.bit_count() == 1:  # Ever more seldom.
                    log.warning("passed over %d row(s) that make no prompt; the last is %s", self.dropped_groups, error)
                continue
            used.indices.append(index)
            if self._data.fits(episode):
                return Group([episode], env_name=ORDER_NAME, data_indices=used, prompting=self._data.prompting)
            used.too_long, self._too_long = used.too_long + 1, self._too_long + 1
            if self._too_long.bit_count() == 1:
                figures = self._too_long, self._data.limit, demonstration.place
                log.warning("passed over %d row(s) over %s; the last is %s", *figures)
        raise UserError(f"{MAX_SKIPPED} rows in a row were passed over", LENGTH_REMEDY, code="prompt_too_long")


def dry_run(config: TrainConfig) -> None:
    """Print a few demonstrations as the model gets them, and the lengths of many."""
    data = Demonstrations(config)
    episodes = data.check()
    for demonstration in data.train[:SHOWN_ROWS]:
        episode = data.episode(demonstration)
        print(printable(f"=== {demonstration.place}" + ("" if data.fits(episode) else f", which is over {data.limit}")))
        for sample in episode.samples:
            print(f"--- {len(sample.tokens)} tokens, of which the {len(sample.positions)} within ⟦ ⟧ are trained")
            print(printable(with_runs_counted("".join(_marked(sample, data.template.decode)))), end="\n\n")
    print(_lengths(episodes, len(data.train)))


def _marked(sample: Sample, decode: Callable[[list[int]], str]) -> Iterator[str]:
    is_trained = np.isin(np.arange(len(sample.tokens)), sample.positions)
    for trained, pairs in groupby(zip(is_trained, sample.tokens.tolist(), strict=True), key=lambda pair: pair[0]):
        text = decode([token for _, token in pairs])
        yield f"⟦{text}⟧" if trained else text


def _lengths(episodes: list[Episode], count: int) -> str:
    lengths = [len(sample.tokens) for episode in episodes for sample in episode.samples]
    trained = sum(episode.trained_tokens for episode in episodes)
    return (
        f"{len(episodes)} of the {count} demonstrations make {len(lengths)} samples, of {np.mean(lengths):.0f} tokens "
        f"on average and {max(lengths)} at most; {trained / sum(lengths):.0%} of the tokens are trained."
    )
