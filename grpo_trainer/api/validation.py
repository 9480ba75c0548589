"""What makes a group unfit to train on. Each answer names the field."""

from grpo_trainer.wire.rollouts import MASKED, Group, Registration


def malformed(group: Group) -> str | None:
    """A fault that no trainer could accept."""
    size = len(group.tokens)
    if size == 0:
        return "tokens is empty; a group needs at least one sequence."
    if len(group.scores) != size:
        return f"scores has {len(group.scores)} values for {size} sequences; send one for each."
    per_token = {"masks": group.masks, "inference_logprobs": group.inference_logprobs, "advantages": group.advantages}
    for field, rows in per_token.items():
        if not rows and field != "masks":
            continue
        if [len(row) for row in rows or []] != [len(row) for row in group.tokens]:
            return f"{field} differs from tokens in shape; send one value for each token, the prompt's included."
    for row, (tokens, mask) in enumerate(zip(group.tokens, group.masks, strict=True)):
        if not tokens or min(tokens) < 0:
            return f"tokens[{row}] is empty or holds a negative id; send the prompt's and the answer's ids."
        if mask[0] != MASKED:
            return f"masks[{row}] trains on the first token, which nothing predicts; mark the prompt with {MASKED}."
        temperature = group.temperature(row)
        if not isinstance(temperature, int | float) or temperature <= 0:
            return f"temperature is {temperature!r}; training data must be sampled at a temperature above 0."
    return None


def unfit_for(run: Registration, group: Group) -> str | None:
    """A fault under this trainer's settings."""
    if problem := size_problem(run, len(group.tokens)):
        return problem
    longest = max(map(len, group.tokens))
    if 0 < run.max_token_len < longest:
        return f"tokens has a sequence of {longest}, over the trainer's {run.max_token_len}; raise its --seq-len."
    highest = max(map(max, group.tokens))
    if run.vocab_size is not None and highest >= run.vocab_size:
        return f"tokens holds id {highest}, outside the model's {run.vocab_size}; use the trained model's tokenizer."
    return None


def size_problem(run: Registration, group_size: int) -> str | None:
    if run.batch_size % group_size == 0:
        return None
    return (
        f"A group size of {group_size} does not divide the trainer's {run.batch_size} sequences a step; change "
        "--group-size, or make --batch-size x --gradient-accumulation-steps a multiple of it."
    )
