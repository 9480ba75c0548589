"""Why a posted group cannot be trained on. Each check returns the fault as a sentence, or None."""

from collections.abc import Sequence
from itertools import chain
from math import hypot, isfinite, isnan

from grpo_trainer.wire import limits
from grpo_trainer.wire.atropos import MASKED, PostedGroup
from grpo_trainer.wire.limits import LARGEST_NUMBER, too_deep
from grpo_trainer.wire.posted_images import has_images
from grpo_trainer.wire.rollouts import Registration

_FREE_FORM = (
    *("messages", "generation_params", "overrides", "group_overrides"),
    *("images", "logged", "prompting", "reference"),
)


def malformed(group: PostedGroup) -> str | None:
    """A fault that no trainer could accept."""
    size = len(group.tokens)
    if size == 0:
        return "tokens is empty; a group needs at least one sequence."
    if size > limits.SEQUENCES_A_GROUP:
        return f"tokens has {size} sequences, over the limit of {limits.SEQUENCES_A_GROUP} a group."
    if (longest := max(map(len, group.tokens))) > limits.TOKENS_A_SEQUENCE:
        return f"tokens has a sequence of {longest}, over the limit of {limits.TOKENS_A_SEQUENCE}."
    for field in _FREE_FORM:
        if too_deep(getattr(group, field)):
            return f"{field} is nested over {limits.NESTING} levels deep."
    for part in (group.reward_parts or {}).values():
        if len(part) != size or not _in_range([score or 0.0 for score in part]):
            return f"reward_parts must have null or a number up to {LARGEST_NUMBER:g} for each of the {size} sequences."
    if not all(map(_in_range, (group.logged_metrics or {}).values())):
        return f"logged_metrics holds a value that is not finite, or is beyond {LARGEST_NUMBER:g}."
    for field in ("failures", "forks"):
        if not all(0 <= row < size for row in getattr(group, field) or {}):
            return f"{field} has a key that is no sequence's; they count from 0 to {size - 1}."
    if spoilt := _not_finite(group):
        return f"{spoilt} holds a value that is not finite."
    for field, values in (("scores", group.scores), ("masks", group.masks)):
        if len(values) != size:
            return f"{field} has {len(values)} items for {size} sequences; send one for each."
    if not _in_range(group.scores):
        return f"scores holds a value that is not finite, or is beyond {LARGEST_NUMBER:g}."
    if group.episode_ids is not None:
        if len(group.episode_ids) != size:
            return f"episode_ids has {len(group.episode_ids)} items for {size} sequences; send one for each."
        columns: list[tuple[str, Sequence[float | None]]] = [("scores", group.scores)]
        columns += [("reward_parts", part) for part in (group.reward_parts or {}).values()]
        for first, *others in group.episode_rows:
            for field, column in columns:
                if any(column[row] != column[first] for row in others):
                    return f"{field} differ within episode {group.episode_ids[first]!r:.40}; give its sequences one."
    for row, tokens in enumerate(group.tokens):
        if not tokens or min(tokens) < 0:
            return f"tokens[{row}] is empty or holds a negative id; send the prompt's and the answer's ids."
    for row, messages in enumerate(group.messages or []):
        if not all("role" in message and "content" in message for message in messages):
            return f"messages[{row}] has a message without a role or without content."
    return (
        _misaligned(group, "masks", group.masks)
        or _misaligned(group, "inference_logprobs", group.inference_logprobs)
        or _misplaced_reward(group)
    )


def unfit_for(run: Registration, group: PostedGroup) -> str | None:
    """A fault of a well-formed group under this trainer's settings."""
    if group.size > run.batch_size:
        return f"tokens has {group.size} episodes, more than the {run.batch_size} of a whole step."
    if run.vocab_size is None:  # Atropos promises its own trainers no more checks, and its tests rely on that.
        return None
    longest, highest = max(map(len, group.tokens)), max(map(max, group.tokens))
    if 0 < run.max_token_len < longest:
        return f"tokens has a sequence of {longest}, over the trainer's {run.max_token_len}; raise its --seq-len."
    if highest >= run.vocab_size:
        return (
            f"tokens holds id {highest!s:.40}, outside the model's {run.vocab_size}; use the trained model's tokenizer."
        )
    if has_images(group.images) and not run.takes_images:
        return "images is set, but the trainer learns from text alone; for a vision model, give grpo-serve --images."
    for row in range(len(group.tokens)):
        temperature = group.temperature(row, default=1.0)
        if not isinstance(temperature, int | float) or not 0 < temperature < LARGEST_NUMBER:
            return f"temperature is {temperature!r:.40}; training data must be sampled at a temperature above 0."
    return _misaligned(group, "advantages", group.advantages)


def size_problem(batch_size: int, group_size: int) -> str | None:
    """Why groups of this size could never fill a batch, if so."""
    if batch_size % group_size == 0:
        return None
    return (
        f"A group size of {group_size} does not divide the trainer's {batch_size} episodes a step; change "
        "--group-size, or make --batch-size x --gradient-accumulation-steps a multiple of it."
    )


def _misaligned(group: PostedGroup, field: str, rows: Sequence[Sequence[float]] | None) -> str | None:
    """An optional list may end early or have empty rows, but a row that is there covers its whole sequence."""
    if len(rows or []) > len(group.tokens):
        return f"{field} has more rows than tokens has."
    for row, (values, tokens) in enumerate(zip(rows or [], group.tokens, strict=False)):
        if len(values) != len(tokens) and (values or field == "masks"):
            return f"{field}[{row}] has {len(values)} values for {len(tokens)} tokens; include the prompt's positions."
        if field != "masks" and not _in_range(values):
            return f"{field}[{row}] holds a value that is not finite, or is beyond {LARGEST_NUMBER:g}."
    return None


def _misplaced_reward(group: PostedGroup) -> str | None:
    if len(group.turn_rewards or []) > len(group.tokens):
        return "turn_rewards has more rows than tokens has."
    for row, (rewards, mask) in enumerate(zip(group.turn_rewards or [], group.masks, strict=False)):
        if not all(0 < position < len(mask) and mask[position] != MASKED for position in rewards):
            return f"turn_rewards[{row}] has a key that is no trained token's position; count from the prompt's start."
        if not _in_range(list(rewards.values())):
            return f"turn_rewards[{row}] holds a value that is not finite, or is beyond {LARGEST_NUMBER:g}."
    return None


def _not_finite(group: PostedGroup) -> str | None:
    """The field, if any. The text "nan" is read as a number, and would be stored as a null that no trainer reads."""
    distilled = list(chain.from_iterable(group.distill_logprobs or []))
    fields = {"advantages": group.advantages, "ref_logprobs": group.ref_logprobs, "distill_logprobs": distilled}
    return next((name for name, rows in fields.items() if not all(map(isfinite, chain(*rows or [])))), None)


def _in_range(values: Sequence[float]) -> bool:
    if hypot(*values) < LARGEST_NUMBER:  # No value exceeds the norm, so one pass settles the usual case.
        return True
    # The sum catches a NaN, which comparisons pass over.
    return min(values) >= -LARGEST_NUMBER and max(values) <= LARGEST_NUMBER and not isnan(sum(values))
