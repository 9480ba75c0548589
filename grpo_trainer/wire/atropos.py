"""A group in Atropos's shape, as it is posted and stored. Its encodings (-100, 1.0) end here."""

from contextlib import suppress
from itertools import repeat
from operator import indexOf, ne
from statistics import fmean
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np
from msgspec import Meta, Struct

from grpo_trainer.wire.episodes import Episode, Floats, Group, Sample
from grpo_trainer.wire.generation import MIN_TEMPERATURE, Truncation
from grpo_trainer.wire.images import Image, by_reference
from grpo_trainer.wire.posted_images import Fetch, read_images, write_images
from grpo_trainer.wire.problems import DataIndices
from grpo_trainer.wire.weights import WeightVersion

MASKED = -100
"""In `masks`: no loss at this position."""
NO_LOGPROB = 1.0
"""In `inference_logprobs`: masked or unknown, as is any positive value."""


class PostedGroup(Struct):
    """A group as rows of lists, one row for each sample. Per-token lists are unshifted: entry i belongs to token i."""

    tokens: list[list[int]]
    masks: list[list[int]]
    scores: list[float | bool]
    inference_logprobs: list[list[float]] | None = None
    advantages: list[list[float]] | None = None
    ref_logprobs: list[list[float]] | None = None
    messages: list[list[dict[str, Any]]] | None = None
    generation_params: dict[str, Any] | None = None
    overrides: list[dict[str, Any]] | None = None
    group_overrides: dict[str, Any] | None = None
    images: Any = None
    """For each sequence, its images. posted_images.py has the forms."""
    distill_token_ids: list[list[list[int]]] | None = None
    distill_logprobs: list[list[list[float]]] | None = None
    env_id: Annotated[int, Meta(ge=0, lt=2**31)] | None = None
    env_name: str | None = None
    """The API fills it in for a registered environment."""
    episode_ids: list[int | str] | None = None
    """Rows with the same id are one episode. Without ids, each row is an episode."""
    turn_rewards: list[dict[int, float]] | None = None
    """For each sequence, the parts of its episode's score that came early, by the position of a trained token."""
    finish_reasons: list[str] | None = None
    reward_parts: dict[str, list[float | None]] | None = None
    """Each grader's scores, before its weight. None where it did not apply."""
    grader_errors: dict[int, str] = {}
    """The cause, for each sequence that a grader failed on."""
    failures: dict[int, str] | None = None
    """The cause, for each sequence whose episode was broken off."""
    forks: dict[int, str] | None = None
    """The cause, for each sequence that could not extend an earlier one of its episode."""
    logged: list[dict[str, Any]] | None = None
    logged_metrics: dict[str, list[float]] | None = None
    prompting: dict[str, Any] | None = None
    reference: Any = None
    """The problem's reference answer, for display. What is no text is not shown."""
    draws: DataIndices | None = None
    group_id: str | None = None
    """From /reserve, or any unique text. A second post with the same id is not queued again."""
    weight_version: WeightVersion | None = None
    version_estimated: bool = False
    replayed: bool = False

    @property
    def episode_rows(self) -> list[list[int]]:
        """The rows of each episode."""
        rows: dict[int | str, list[int]] = {}
        for row, episode_id in enumerate(self.episode_ids or range(len(self.tokens))):
            rows.setdefault(episode_id, []).append(row)
        return list(rows.values())

    @property
    def size(self) -> int:
        """The number of episodes, which is what a batch counts."""
        return len(set(self.episode_ids)) if self.episode_ids else len(self.tokens)

    @property
    def rewards(self) -> list[float]:
        """One for each episode."""
        return [float(self.scores[rows[0]]) for rows in self.episode_rows]

    def trained_spans(self, row: int) -> list[range]:
        """The runs of positions that have a loss: one for each turn. Never the first, which nothing predicts."""
        spans, stop = [], 0
        unread = iter([*self.masks[row][1:], MASKED])  # Each search goes on from where the last one ended.
        with suppress(ValueError):  # No span is left.
            while True:
                start = stop + 1 + indexOf(map(ne, unread, repeat(MASKED)), True)
                stop = start + 1 + indexOf(unread, MASKED)
                spans.append(range(start, stop))
        return spans

    def is_supervised(self, row: int) -> bool:
        return bool(self.override(row, "sft") or (self.group_overrides or {}).get("sft"))

    def override(self, row: int, name: str) -> Any:
        return self.overrides[row].get(name) if self.overrides and row < len(self.overrides) else None

    def temperature(self, row: int, default: float) -> Any:
        """The temperature that a row was sampled at, looked up in Atropos's order."""
        shared = (source.get("temperature") for source in (self.generation_params, self.group_overrides) if source)
        return next((value for value in (self.override(row, "temperature"), *shared) if value is not None), default)


def values_at(rows: list[list[float]] | None, row: int, spans: list[range], default: float) -> list[float]:
    """Read an optional per-token field, whose list may end early or have empty rows."""
    values = rows[row] if rows and row < len(rows) else []
    found: list[float] = []
    for span in spans:
        part = values[span.start : span.stop]
        found += part
        found += [default] * (len(span) - len(part))
    return found


def mean_absolute_advantage(posted: PostedGroup) -> float:
    """A group's worth for replay, in units of reward: standardised, every group would score about the same."""
    rewards, by_episode = posted.rewards, []
    for reward, rows in zip(rewards, posted.episode_rows, strict=True):
        usual, advantages = 0.0 if min(rewards) == max(rewards) else reward - fmean(rewards), []
        for row in rows:
            spans = posted.trained_spans(row)
            # Without the sampler's log-probs, nothing would correct for the policy having moved since.
            if max(values_at(posted.inference_logprobs, row, spans, NO_LOGPROB), default=0.0) > 0:
                return 0.0
            counts = not posted.override(row, "set_advantage_to_zero")
            advantages += [abs(value) * counts for value in values_at(posted.advantages, row, spans, usual)]
        by_episode.append(fmean(advantages) if advantages else 0.0)
    return fmean(by_episode)


class BatchReply(Struct):
    """The answer to GET /batch. Groups stay text until each is wanted, as lists take several times the memory."""

    batch: list[msgspec.Raw] | None = None
    waiting_for: str | None = None
    next_start: int | None = None
    """Where the next page begins. None on the last."""
    preview: list[msgspec.Raw] = []
    """Groups that wait for the batch. It is likely to have them, but need not."""


class _PerToken(msgspec.Struct):
    """Lists of numbers alone, so no unknown field can hide in their text. An empty Raw means that one was not sent."""

    tokens: msgspec.Raw = msgspec.Raw()
    masks: msgspec.Raw = msgspec.Raw()
    inference_logprobs: msgspec.Raw = msgspec.Raw()
    advantages: msgspec.Raw = msgspec.Raw()
    ref_logprobs: msgspec.Raw = msgspec.Raw()
    distill_token_ids: msgspec.Raw = msgspec.Raw()
    distill_logprobs: msgspec.Raw = msgspec.Raw()


class Post(NamedTuple):
    """A posted group, with the text of its per-token fields as it came."""

    group: PostedGroup
    """To check, and to change, but for the per-token fields: `text` overrules those."""
    text: _PerToken = _PerToken()

    def encode(self) -> bytes:
        sent = {name: text for name, text in msgspec.structs.asdict(self.text).items() if text}
        return msgspec.json.encode(msgspec.structs.replace(self.group, **sent))


def read_post(body: bytes) -> Post:
    try:
        return Post(msgspec.json.decode(body, type=PostedGroup), msgspec.json.decode(body, type=_PerToken))
    except msgspec.ValidationError:
        # Atropos lets 2.0 or "2" stand for 2. A trainer need not, so such a group is encoded afresh.
        return Post(msgspec.json.decode(body, type=PostedGroup, strict=False))


def read_posts(body: bytes) -> list[Post]:
    """The list is read whole, so that an error names the group's place in it."""
    try:
        return list(
            map(
                Post, msgspec.json.decode(body, type=list[PostedGroup]), msgspec.json.decode(body, type=list[_PerToken])
            )
        )
    except msgspec.ValidationError:
        return list(map(Post, msgspec.json.decode(body, type=list[PostedGroup], strict=False)))


def to_group(posted: PostedGroup, temperature: float = 1.0, fetch: Fetch | None = None) -> Group:
    """Read a group that has passed posted_checks.py. `temperature` is for one that does not state its own."""
    images = read_images(posted.images, len(posted.tokens), fetch)
    episodes, parts, failures = [], (posted.reward_parts or {}).items(), posted.failures or {}
    for rows in posted.episode_rows:
        first, last = rows[0], rows[-1]
        errors = [posted.grader_errors[row] for row in rows if row in posted.grader_errors]
        causes = [failures[row] for row in rows if row in failures]
        episodes.append(
            Episode(
                samples=[_sample_at(posted, row, temperature, images[row]) for row in rows],
                reward=float(posted.scores[first]),
                messages=_item_at(posted.messages, last) or [],
                finish_reason=_item_at(posted.finish_reasons, last),
                reward_parts={name: score for name, scores in parts if (score := scores[first]) is not None},
                grader_error=errors[0] if errors else None,
                supervised=all(map(posted.is_supervised, rows)),
                scored=not any(posted.override(row, "unscored") for row in rows),
                failure=causes[0] if causes else None,
                logged=_item_at(posted.logged, first) or {},
                other_chats=[chat for row in rows[:-1] if (chat := _item_at(posted.messages, row))],
                forks=[posted.forks[row] for row in rows if posted.forks and row in posted.forks],
            )
        )
    origin = posted.env_id, posted.env_name, posted.draws, posted.version_estimated, posted.replayed
    metrics = {name: values for name, values in (posted.logged_metrics or {}).items() if values}
    reference = posted.reference if isinstance(posted.reference, str) else None
    return Group(episodes, posted.generation_params or {}, *origin, metrics, posted.prompting or {}, reference)


def to_posted(group: Group) -> PostedGroup:
    """Write a sampled group in the shape that the rollout API takes."""
    rows = [(number, episode, sample) for number, episode in enumerate(group.episodes) for sample in episode.samples]
    episodes, samples = [episode for _, episode, _ in rows], [sample for *_, sample in rows]
    forks = [cause for each in group.episodes for cause in _for_each_sample(each, [None, *each.forks], None)]
    graders = dict.fromkeys(name for episode in episodes for name in episode.reward_parts)
    # Any trainer of Atropos's knows the second of these, and its API passes both on.
    overrides = [{} if each.scored else {"unscored": True, "set_advantage_to_zero": True} for each in episodes]
    return PostedGroup(
        tokens=[sample.tokens.tolist() for sample in samples],
        masks=[_spread(sample, sample.tokens[sample.positions], MASKED) for sample in samples],
        scores=[episode.reward for episode in episodes],
        inference_logprobs=[
            _spread(sample, np.nan_to_num(sample.arrays.get("sampler_logprobs", ()), nan=NO_LOGPROB), NO_LOGPROB)
            for sample in samples
        ],
        # An episode's transcript is in its last row, and any other chats are in the rows before.
        messages=[
            by_reference(chat)
            for each in group.episodes
            for chat in (*_for_each_sample(each, each.other_chats, [])[:-1], each.messages)
        ],
        images=write_images([sample.images for sample in samples]),
        generation_params=group.sampling,
        env_id=group.env_id,
        episode_ids=[number for number, *_ in rows] if len(rows) > len(group.episodes) else None,
        turn_rewards=turn_rewards if any(turn_rewards := list(map(_turn_rewards_of, samples))) else None,
        finish_reasons=[episode.finish_reason or "stop" for episode in episodes],
        overrides=overrides if any(overrides) else None,
        reward_parts={name: [episode.reward_parts.get(name) for episode in episodes] for name in graders},
        failures={row: each.failure for row, each in enumerate(episodes) if each.failure is not None},
        forks={row: cause for row, cause in enumerate(forks) if cause is not None} or None,
        logged=[each.logged for each in episodes] if any(each.logged for each in episodes) else None,
        logged_metrics=group.logged_metrics,
        prompting=group.prompting,
        reference=group.reference,
        grader_errors={row: each.grader_error for row, each in enumerate(episodes) if each.grader_error is not None},
        draws=group.data_indices,
        weight_version=group.version,
    )


def _turn_rewards_of(sample: Sample) -> dict[int, float]:
    rewards = sample.arrays.get("turn_rewards", np.zeros(0))
    return {int(sample.positions[at]): float(rewards[at]) for at in np.flatnonzero(rewards)}


def _for_each_sample(episode: Episode, items: list[Any], missing: Any) -> list[Any]:
    return [*items, *[missing] * len(episode.samples)][: len(episode.samples)]


def _sample_at(posted: PostedGroup, row: int, temperature: float, images: tuple[Image, ...]) -> Sample:
    spans = posted.trained_spans(row) or [range(0)]
    positions = np.concatenate([np.arange(span.start, span.stop) for span in spans])

    def read(rows: list[list[float]] | None) -> Floats | None:
        values = _item_at(rows, row)  # The checks have seen to it that a row is missing, empty or whole.
        return np.fromiter(values, np.float64, count=len(values))[positions] if values else None

    # At a ratio of 1 and an advantage of 1, an objective's gradient is that of plain cross-entropy.
    supervised = posted.is_supervised(row)
    logprobs, advantages = None if supervised else read(posted.inference_logprobs), read(posted.advantages)
    arrays = {
        "sampler_logprobs": np.full(len(positions), np.nan)
        if logprobs is None
        else np.where(logprobs > 0, np.nan, logprobs)
    }
    if rewards := _item_at(posted.turn_rewards, row):
        arrays["turn_rewards"] = np.array([rewards.get(position, 0.0) for position in positions.tolist()])
    if posted.override(row, "set_advantage_to_zero"):
        arrays["advantages"] = np.zeros(len(positions))
    elif advantages is not None or supervised:
        arrays["advantages"] = np.ones(len(positions)) if advantages is None else advantages
    temperature = 1.0 if supervised else max(posted.temperature(row, temperature), MIN_TEMPERATURE)
    tokens = np.fromiter(posted.tokens[row], np.int64, count=len(posted.tokens[row]))
    truncation = Truncation() if supervised else Truncation.of(posted.generation_params or {})
    return Sample(tokens, positions, arrays, temperature, posted.weight_version, truncation, images)


def _item_at(items: list[Any] | None, row: int) -> Any:
    """An optional list may end early."""
    return items[row] if items and row < len(items) else None


def _spread(sample: Sample, values: np.ndarray, elsewhere: float) -> list[Any]:
    """From a value for each trained token, to one for each token."""
    spread = np.full(len(sample.tokens), elsewhere, values.dtype)
    spread[sample.positions] = values
    return spread.tolist()
