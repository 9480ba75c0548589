"""What makes a group unusable. Each answer names the field."""

from collections.abc import Sequence
from math import hypot, isnan
from typing import Any

from grpo_trainer.wire import limits
from grpo_trainer.wire.rollouts import Group, Registration

LARGEST_NUMBER = 1e9
"""Beyond it, sums and squares could overflow in float32, and spoil the whole step."""


def malformed(group: Group) -> str | None:
    """A fault that no trainer could accept."""
    size = len(group.tokens)
    if size == 0:
        return "tokens is empty; a group needs at least one sequence."
    if size > limits.SEQUENCES_A_GROUP:
        return f"tokens has {size} sequences, over the limit of {limits.SEQUENCES_A_GROUP} a group."
    if (longest := max(map(len, group.tokens))) > limits.TOKENS_A_SEQUENCE:
        return f"tokens has a sequence of {longest}, over the limit of {limits.TOKENS_A_SEQUENCE}."
    for field in ("messages", "generation_params", "overrides", "group_overrides", "images"):
        if too_deep(getattr(group, field)):
            return f"{field} is nested over {limits.NESTING} levels deep."
    if not all(len(each) == size and _in_range(each) for each in (group.reward_parts or {}).values()):
        return f"reward_parts must have a number up to {LARGEST_NUMBER:g} for each of the {size} sequences."
    for field, values in (("scores", group.scores), ("masks", group.masks)):
        if len(values) != size:
            return f"{field} has {len(values)} items for {size} sequences; send one for each."
    if not _in_range(group.scores):
        return f"scores holds a value that is not finite, or is beyond {LARGEST_NUMBER:g}."
    for row, tokens in enumerate(group.tokens):
        if not tokens or min(tokens) < 0:
            return f"tokens[{row}] is empty or holds a negative id; send the prompt's and the answer's ids."
    for row, messages in enumerate(group.messages or []):
        if not all("role" in message and "content" in message for message in messages):
            return f"messages[{row}] has a message without a role or without content."
    return _misaligned(group, "masks", group.masks) or _misaligned(
        group, "inference_logprobs", group.inference_logprobs
    )


def unfit_for(run: Registration, group: Group) -> str | None:
    """A fault of a well-formed group under this trainer's settings."""
    if len(group.tokens) > run.batch_size:
        return f"tokens has {len(group.tokens)} sequences, more than the {run.batch_size} of a whole step."
    if run.vocab_size is None:  # Atropos promises its own trainers no more checks, and its tests rely on that.
        return None
    longest, highest = max(map(len, group.tokens)), max(map(max, group.tokens))
    if 0 < run.max_token_len < longest:
        return f"tokens has a sequence of {longest}, over the trainer's {run.max_token_len}; raise its --seq-len."
    if highest >= run.vocab_size:
        return f"tokens holds id {highest}, outside the model's {run.vocab_size}; use the trained model's tokenizer."
    if group.images and (not isinstance(group.images, list) or any(group.images)):
        return "images is set, but the trainer learns from text alone."
    for row in range(len(group.tokens)):
        temperature = group.temperature(row, default=1.0)
        if not isinstance(temperature, int | float) or not 0 < temperature < LARGEST_NUMBER:
            return f"temperature is {temperature!r}; training data must be sampled at a temperature above 0."
    return _misaligned(group, "advantages", group.advantages)


def size_problem(batch_size: int, group_size: int) -> str | None:
    if batch_size % group_size == 0:
        return None
    return (
        f"A group size of {group_size} does not divide the trainer's {batch_size} sequences a step; change "
        "--group-size, or make --batch-size x --gradient-accumulation-steps a multiple of it."
    )


def too_deep(value: Any) -> bool:
    """What only just fits the stack here could overflow it in the next role."""
    level = [value]
    for _ in range(limits.NESTING + 1):
        holders = [each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list)]
        if not (level := [item for each in holders for item in each]):
            return False
    return True


def _misaligned(group: Group, field: str, rows: Sequence[Sequence[float]] | None) -> str | None:
    """An optional list may end early or have empty rows, but a row that is there covers its whole sequence."""
    if len(rows or []) > len(group.tokens):
        return f"{field} has more rows than tokens has."
    for row, (values, tokens) in enumerate(zip(rows or [], group.tokens, strict=False)):
        if len(values) != len(tokens) and (values or field == "masks"):
            return f"{field}[{row}] has {len(values)} values for {len(tokens)} tokens; include the prompt's positions."
        if field != "masks" and not _in_range(values):
            return f"{field}[{row}] holds a value that is not finite, or is beyond {LARGEST_NUMBER:g}."
    return None


def _in_range(values: Sequence[float]) -> bool:
    if hypot(*values) < LARGEST_NUMBER:  # No value exceeds the norm, so one pass settles the usual case.
        return True
    # The sum catches a NaN, which comparisons pass over.
    return min(values) >= -LARGEST_NUMBER and max(values) <= LARGEST_NUMBER and not isnan(sum(values))
