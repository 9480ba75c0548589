"""From logits to tokens, in vLLM's order: biases and penalties, temperature, then truncation."""

import torch
from torch import Tensor

from grpo_trainer.serving.embedded.sequence import Sequence
from grpo_trainer.wire.generation import LOGPROB_FLOOR, MIN_TEMPERATURE, Sampling, TokenLogprobs


def sample(logits: Tensor, sequences: list[Sequence]) -> list[TokenLogprobs]:
    """Draw a token for each row of `logits` [sequence, vocabulary], which is overwritten."""
    logits = logits.float()
    for row, sequence in zip(logits, sequences, strict=True):
        _penalise(row, sequence)
        if sequence.sampling.temperature > 0:
            _temper_and_truncate(row, sequence.sampling)
    logprobs = logits.log_softmax(-1)

    # Inverting the distribution lets each sequence bring its own random numbers, whatever shares its batch.
    cumulative = logprobs.exp().cumsum(-1, dtype=torch.float64)
    totals = cumulative[:, -1:]
    if not totals.isfinite().all():
        raise FloatingPointError("the model's logits are not finite")
    draws = cumulative.new_tensor([[sequence.rng.random()] for sequence in sequences])
    tokens = torch.searchsorted(cumulative, draws * totals, right=True).squeeze(1)
    if any(greedy := [sequence.sampling.temperature == 0 for sequence in sequences]):
        tokens = torch.where(torch.tensor(greedy, device=tokens.device), logprobs.argmax(-1), tokens)
    return report_logprobs(logprobs, tokens, [sequence.sampling.logprobs for sequence in sequences])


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


def _temper_and_truncate(row: Tensor, sampling: Sampling) -> None:
    if sampling.temperature != 1:
        row /= max(sampling.temperature, MIN_TEMPERATURE)
    if sampling.min_p > 0:
        probs = row.softmax(-1)
        row[probs < sampling.min_p * probs.max()] = -torch.inf
    if 0 < sampling.top_k < len(row):
        row[row < row.topk(sampling.top_k).values[-1]] = -torch.inf
    if sampling.top_p < 1:
        probs, order = row.softmax(-1).sort(descending=True)
        row[order[1:][probs.cumsum(-1)[:-1] >= sampling.top_p]] = -torch.inf
