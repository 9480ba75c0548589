"""Our sampler in SGLang's place, which reports its log-probs from before top-k, top-p and min-p."""

from typing import Any

import torch
from sglang.srt.layers.sampler import Sampler
from torch import Tensor

from grpo_trainer.wire.generation import MIN_TEMPERATURE, Sampling

GREEDY = 1
"""The top-k that SGLang puts for a temperature of 0. As in vLLM, such a row's log-probs are not truncated."""


def sampling_params(sampling: Sampling, seed: int) -> dict[str, Any]:
    """For one sample. Every setting is stated, so that no default of SGLang's applies."""
    only_the_likeliest = sampling.top_k == GREEDY and sampling.temperature > 0
    return {
        "max_new_tokens": sampling.max_tokens,
        "min_new_tokens": sampling.min_tokens,
        "temperature": sampling.temperature and max(sampling.temperature, MIN_TEMPERATURE),
        "top_k": sampling.top_k if sampling.top_k > GREEDY else -1,
        "top_p": sampling.top_p,
        "min_p": 1.0 if only_the_likeliest else sampling.min_p,
        "presence_penalty": sampling.presence_penalty,
        "frequency_penalty": sampling.frequency_penalty,
        "repetition_penalty": sampling.repetition_penalty,
        "logit_bias": {str(token): bias for token, bias in sampling.logit_bias.items()} or None,
        "sampling_seed": seed,
        "stop": list(sampling.stop),
        "stop_token_ids": sampling.stop_token_ids,
        "ignore_eos": sampling.ignore_eos,
        "skip_special_tokens": sampling.skip_special_tokens,
    }


class TruncatingSampler(Sampler):
    """SGLang's sampler, with the log-probs of the distribution that was really sampled."""

    def forward(
        self,
        output: Any,
        rows: Any,
        return_logprob: bool,
        top_counts: list[int],
        asked_tokens: list[list[int]],
        positions: Tensor,
    ) -> Tensor:
        """The logits [sequence, vocabulary] come with their biases and penalties applied."""
        logits = output.next_token_logits.float() / rows.temperatures
        greedy = rows.top_ks == GREEDY
        if rows.facts.truncates and not rows.facts.all_greedy:
            logits = torch.where(greedy[:, None], logits, _truncated(logits, rows))
        logprobs = logits.log_softmax(-1)
        tokens = logprobs.argmax(-1)
        if rows.sampling_seeds is not None:  # Every request has one, so only a wholly greedy batch has none.
            tokens = torch.where(greedy, tokens, _draw(logprobs, _uniform(rows.sampling_seeds, positions)))
        tokens = tokens.int()
        self._sync_token_ids_across_tp(tokens, rows)
        if return_logprob:
            report = self.output_logprob_processor.compute_logprobs(logprobs, top_counts, asked_tokens, tokens)
            report.write_output_to(output)
        return tokens


def _truncated(logits: Tensor, rows: Any) -> Tensor:
    """In vLLM's order: min-p, top-k, then top-p of what is left."""
    ranked, order = logits.sort(descending=True)
    last_kept = ranked.gather(1, rows.top_ks.long().clamp(max=logits.shape[1])[:, None] - 1)
    ranked = ranked.masked_fill(
        ranked < torch.maximum(last_kept, ranked[:, :1] + rows.min_ps.log()[:, None]), -torch.inf
    )
    probs, top_ps = ranked.softmax(-1), rows.top_ps[:, None]
    ranked = ranked.masked_fill((probs.cumsum(-1) - probs >= top_ps) & (top_ps < 1), -torch.inf)
    return logits.scatter(1, order, ranked)


def _draw(logprobs: Tensor, uniform: Tensor) -> Tensor:
    cumulative = logprobs.exp().cumsum(-1, dtype=torch.float64)
    tokens = torch.searchsorted(cumulative, uniform[:, None] * cumulative[:, -1:], right=True).squeeze(1)
    return tokens.clamp(max=logprobs.shape[1] - 1)  # Logits that are not finite must not index past the embedding.


def _uniform(seeds: Tensor, positions: Tensor) -> Tensor:
    """SplitMix64 of the seed and the position: a draw is the same in every worker, in any batch, and after a pause."""

    def shifted(bits: Tensor, count: int) -> Tensor:
        return (bits >> count) & (2 ** (64 - count) - 1)  # torch's own shift would bring in the sign.

    bits = seeds + positions.long() * (0x9E3779B97F4A7C15 - 2**64)
    bits = (bits ^ shifted(bits, 30)) * (0xBF58476D1CE4E5B9 - 2**64)
    bits = (bits ^ shifted(bits, 27)) * (0x94D049BB133111EB - 2**64)
    return shifted(bits ^ shifted(bits, 31), 11).double() / 2**53
