"""Plain torch in place of the bookkeeping operators that vLLM 0.35 calls and the extensions of 0.32 lack.

vLLM keeps each request's state in one row of some tables. `rows` gives that row for each request of the batch, and
`starts` gives where the request's tokens begin in the flat batch. None of these operators touches a weight or computes
a log-prob. Speculative decoding and `min_tokens` under a grammar are left out.
"""

import random

import torch

__all__ = [
    "apply_logit_bias_cpu",
    "combine_sampled_and_draft_tokens_cpu",
    "compute_slot_mapping_cpu",
    "gather_block_table_cpu",
    "get_prompt_logprobs_token_ids_cpu",
    "gumbel_sample_cpu",
    "post_update_cpu",
    "prepare_mrope_positions_cpu",
    "prepare_pos_seq_lens_cpu",
    "prepare_prefill_inputs_cpu",
]


def _requests(rows, starts):
    """Each request's row, and the bounds of its tokens in the batch."""
    bounds = starts[: len(rows) + 1].tolist()
    return zip(rows.tolist(), bounds[:-1], bounds[1:], strict=True)


def gather_block_table_cpu(table, output, rows, block_counts, padded_rows):
    """Copy the batch's cache blocks to `output`, which the caller has zeroed."""
    for index, (row, count) in enumerate(zip(rows.tolist(), block_counts[rows].tolist(), strict=True)):
        output[index, :count] = table[row, :count]


def compute_slot_mapping_cpu(table, slots, rows, starts, positions, block_size, enabled, padding):
    """Write the place of each token in the cache."""
    slots.fill_(padding)
    if enabled:
        token_rows = rows.repeat_interleave(starts[: len(rows) + 1].diff())
        positions = positions[: len(token_rows)]
        blocks = table[token_rows, positions // block_size].long()
        slots[: len(token_rows)] = blocks * block_size + positions % block_size


def prepare_prefill_inputs_cpu(input_ids, upcoming, rows, starts, tokens, prefill_lengths, computed):
    """Put the next part of each unfinished prompt into the batch. Only a draft model would read `upcoming`."""
    for row, start, end in _requests(rows, starts):
        if (done := int(computed[row])) < prefill_lengths[row]:
            input_ids[start:end] = tokens[row, done : done + end - start]


def get_prompt_logprobs_token_ids_cpu(count, starts, rows, computed, tokens):
    """Return the token that follows each token of the batch."""
    targets = torch.zeros(count, dtype=torch.int64)
    for row, start, end in _requests(rows, starts):
        following = tokens[row, int(computed[row]) + 1 :][: end - start]
        targets[start : start + len(following)] = following
    return targets


def prepare_pos_seq_lens_cpu(rows, starts, computed, positions, lengths):
    """Write each token's position, and each sequence's length after this step."""
    counts, done = starts[: len(rows) + 1].diff(), computed[rows]
    lengths.zero_()
    lengths[: len(rows)] = done + counts
    shifts = (done - starts[: len(rows)]).repeat_interleave(counts)
    positions[: len(shifts)] = torch.arange(len(shifts)) + shifts


def prepare_mrope_positions_cpu(positions, prompt_positions, shifts, rows, starts, prefill_lengths, computed):
    """Write each token's position along every axis of a multimodal RoPE. A prompt's have been computed already."""
    axes = len(positions)
    for row, start, end in _requests(rows, starts):
        places = torch.arange(end - start) + int(computed[row])
        in_prompt = computed[row] < prefill_lengths[row]
        positions[:, start:end] = prompt_positions[row * axes :][:axes, places] if in_prompt else places + shifts[row]


def combine_sampled_and_draft_tokens_cpu(
    input_ids, rows, last_sampled, starts, lengths, prefill_lengths, drafts, logit_starts, logit_count, new_tokens
):
    """Feed each decoding request its last sampled token, and return the places in the batch that need logits."""
    assert (logit_count, new_tokens) == (len(rows), 1), "These stand-ins do no speculative decoding."
    last = starts[1 : len(rows) + 1].long() - 1
    decoding = lengths[: len(rows)] > prefill_lengths[rows]
    input_ids[last[decoding]] = last_sampled[rows[decoding], 0].to(input_ids.dtype)
    return last


def post_update_cpu(rows, computed, last_sampled, token_counts, sampled, kept, rejected, starts, tokens, lengths):
    """Append the sampled tokens to their sequences, and count the step's tokens as computed."""
    for index, row in enumerate(rows.tolist()):
        if row < 0:
            continue
        for token in sampled[index, : kept[index]].tolist():
            last_sampled[row] = tokens[row, lengths[row]] = token
            lengths[row] += 1
            if token_counts is not None:
                token_counts[row, token] += 1
        computed[row] += (0 if starts is None else starts[index + 1] - starts[index]) - rejected[index]


def gumbel_sample_cpu(logits, rows, temperatures, seeds, positions, apply_temperature, is_drafting, use_fp64):
    """Sample one token from each row of logits. The draw depends only on the request's seed and the position."""
    sampled = logits.argmax(-1)
    for index, (row, position) in enumerate(zip(rows.tolist(), positions.tolist(), strict=True)):
        if temperature := float(temperatures[row]):
            cumulative = (logits[index].double() / (temperature if apply_temperature else 1)).softmax(-1).cumsum(-1)
            share = random.Random(f"{int(seeds[row])} {position}").random()
            sampled[index] = torch.searchsorted(cumulative, share * cumulative[-1], right=True)
    return sampled


def apply_logit_bias_cpu(
    logits,
    rows,
    positions,
    allowed_counts,
    allowed_ids,
    bias_counts,
    bias_ids,
    biases,
    min_lengths,
    stop_counts,
    restore_stops,
    stop_ids,
    under_grammar,
):
    """Apply `allowed_token_ids`, `logit_bias` and `min_tokens`, in place."""
    assert not under_grammar, "These stand-ins do not combine min_tokens with a grammar."
    for scores, row, position in zip(logits, rows.tolist(), positions.tolist(), strict=True):
        if allowed_counts[row]:
            forbidden = torch.ones_like(scores, dtype=torch.bool)
            forbidden[allowed_ids[row, : allowed_counts[row]]] = False
            scores[forbidden] = -torch.inf
        scores[bias_ids[row, : bias_counts[row]]] += biases[row, : bias_counts[row]]
        if position + 1 < min_lengths[row]:
            scores[stop_ids[row, : stop_counts[row]]] = -torch.inf
