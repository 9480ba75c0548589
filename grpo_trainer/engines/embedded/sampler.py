"""From logits to tokens, in vLLM's order: biases and penalties, temperature, then truncation."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from grpo_trainer.engines.embedded.sequence import Sequence
from grpo_trainer.wire.generation import LOGPROB_FLOOR, MIN_TEMPERATURE, Sampling, TokenLogprobs

BLOCK_TOKENS = 256
LOGITS_PER_TRUNCATION = 2**23
"""Rows are truncated together, up to this many logits: a sort takes several times their memory."""


def sample(logits: Tensor, sequences: list[Sequence]) -> list[TokenLogprobs]:
    """Draw a token for each row of `logits` [sequence, vocabulary], which is overwritten."""
    logits, samplings = logits.float(), [sequence.sampling for sequence in sequences]
    for row, sequence in enumerate(sequences):
        if _is_penalised(sequence):
            _penalise(logits[row], sequence)
    temperatures = [max(each.temperature, MIN_TEMPERATURE) if each.temperature else 1.0 for each in samplings]
    if set(temperatures) != {1.0}:
        logits /= logits.new_tensor(temperatures)[:, None]
    truncate(logits, samplings)
    logprobs = logits.log_softmax(-1)

    tokens = draw(torch.exp(logprobs, out=logits), [sequence.rng.random() for sequence in sequences])
    if any(greedy := [each.temperature == 0 for each in samplings]):
        tokens = torch.where(torch.tensor(greedy, device=tokens.device), logprobs.argmax(-1), tokens)
    return report_logprobs(logprobs, tokens, [each.logprobs for each in samplings])


def draw(probs: Tensor, uniforms: list[float]) -> Tensor:
    """Inverting the distribution lets each row bring its own random number, whatever shares its batch.

    A running sum in float32 would lose the rare tokens. So that few sums need float64, a block is found first.
    """
    if missing := -probs.shape[1] % BLOCK_TOKENS:
        probs = pad(probs, (0, missing))
    blocks = probs.view(len(probs), -1, BLOCK_TOKENS)
    masses = blocks.sum(-1)
    if not masses.isfinite().all():
        raise FloatingPointError("the model's logits are not finite")
    block, rest = _invert(masses, probs.new_tensor(uniforms, dtype=torch.float64)[:, None])
    within, _ = _invert(blocks[torch.arange(len(blocks), device=block.device), block[:, 0]], rest)
    return (block * BLOCK_TOKENS + within)[:, 0]


def _invert(masses: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
    """For each row: the entry in which that share of its mass is passed, and at what share of the entry."""
    edges = pad(masses.cumsum(-1, dtype=torch.float64), (1, 0))
    points = shares.clamp(max=1 - 1e-15) * edges[:, -1:]  # Rounding must not carry one past the last entry with mass.
    entries = torch.searchsorted(edges, points, right=True) - 1
    low, high = edges.gather(1, entries), edges.gather(1, entries + 1)
    return entries, (points - low) / (high - low)


def report_logprobs(logprobs: Tensor, tokens: Tensor, top_counts: list[int]) -> list[TokenLogprobs]:
    """For each row: the given token's log-prob, then those of its likeliest tokens."""
    ids = tokens[:, None]
    if most := max(top_counts, default=0):
        ids = torch.cat([ids, logprobs.topk(most).indices], dim=1)
    values = logprobs.gather(1, ids).clamp(min=LOGPROB_FLOOR)
    return [
        dict(zip(row_ids[: count + 1], row_values, strict=False))
        for row_ids, row_values, count in zip(ids.tolist(), values.tolist(), top_counts, strict=True)
    ]


def _is_penalised(sequence: Sequence) -> bool:
    sampling = sequence.sampling
    repeats = sampling.repetition_penalty != 1 or sampling.frequency_penalty or sampling.presence_penalty
    return bool(repeats or sampling.logit_bias) or len(sequence.token_ids) < sampling.min_tokens


def _penalise(row: Tensor, sequence: Sequence) -> None:
    sampling = sequence.sampling
    if sampling.logit_bias:
        row[list(sampling.logit_bias)] += row.new_tensor(list(sampling.logit_bias.values()))
    if len(sequence.token_ids) < sampling.min_tokens:
        row[list(sequence.stop_ids)] = -torch.inf
    if sampling.repetition_penalty != 1:
        seen = list(set(sequence.all_ids))
        row[seen] *= torch.where(row[seen] > 0, 1 / sampling.repetition_penalty, sampling.repetition_penalty)
    if (sampling.frequency_penalty or sampling.presence_penalty) and sequence.token_ids:
        ids, counts = torch.tensor(sequence.token_ids, device=row.device).unique(return_counts=True)
        row[ids] -= sampling.frequency_penalty * counts + sampling.presence_penalty


def truncate(logits: Tensor, samplings: list[Sampling]) -> None:
    """Apply each row's min-p, top-k and top-p in place, in that order, without waiting for the device."""
    vocab_size = logits.shape[1]
    drawn = {row: each for row, each in enumerate(samplings) if each.temperature}
    rules: list[tuple[Callable[[Tensor, list], Tensor], dict[int, float]]] = [
        (_under_min_p, {row: each.min_p for row, each in drawn.items() if each.min_p > 0}),
        (_past_top_k, {row: each.top_k for row, each in drawn.items() if 0 < each.top_k < vocab_size}),
        (_past_top_p, {row: each.top_p for row, each in drawn.items() if each.top_p < 1}),
    ]
    at_once = max(LOGITS_PER_TRUNCATION // vocab_size, 1)
    for excluded, limits in rules:
        for start in range(0, len(limits), at_once):
            rows = list(limits)[start : start + at_once]
            index = torch.tensor(rows, device=logits.device)
            part = logits.index_select(0, index)
            logits.index_copy_(0, index, part.masked_fill_(excluded(part, [limits[row] for row in rows]), -torch.inf))


def _under_min_p(logits: Tensor, shares: list[float]) -> Tensor:
    return logits < logits.amax(-1, keepdim=True) + logits.new_tensor(shares).log()[:, None]


def _past_top_k(logits: Tensor, counts: list[int]) -> Tensor:
    last = torch.tensor(counts, device=logits.device)[:, None] - 1
    return logits < logits.topk(max(counts)).values.gather(1, last)


def _past_top_p(logits: Tensor, masses: list[float]) -> Tensor:
    """True for a token if the likelier ones have reached the row's mass without it."""
    probs, order = logits.softmax(-1).sort(descending=True)
    reached = probs.cumsum_(-1)[:, :-1] >= logits.new_tensor(masses)[:, None]
    return torch.zeros_like(logits, dtype=torch.bool).scatter_(1, order[:, 1:], reached)
