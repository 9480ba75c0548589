"""Continuous batching: between any two tokens, new sequences join the batch and finished ones leave."""

from collections import deque
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from grpo_trainer.engines.embedded.batch import Batch
from grpo_trainer.engines.embedded.budget import MAX_PREFILL_TOKENS, MAX_ROWS, cache_budget
from grpo_trainer.engines.embedded.cache import columns_for
from grpo_trainer.engines.embedded.model import adapted
from grpo_trainer.engines.embedded.sampler import report_logprobs, sample
from grpo_trainer.engines.embedded.sequence import Sequence
from grpo_trainer.wire.generation import TokenLogprobs
from grpo_trainer.wire.weights import WeightVersion

if TYPE_CHECKING:
    from grpo_trainer.model.vision import Vision


class Scheduler:
    """`waiting` may be appended to at any time. No two methods may run at once."""

    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        gpu_share: float | None = None,
        vision: "Vision | None" = None,
    ) -> None:
        self.waiting: deque[Sequence] = deque()
        self._model = model
        self._tokenizer = tokenizer
        self._max_cached_tokens = cache_budget(model, gpu_share)
        self._vision, self._batch = vision, Batch(model, self._max_cached_tokens, vision)

    @property
    def has_work(self) -> bool:
        return bool(self.waiting or self._batch.sequences)

    @torch.inference_mode()
    def step(self, version: WeightVersion | None) -> None:
        """Give every running sequence one more token."""
        if running := self._batch.sequences:
            self._extend(running, self._batch.advance(), version)
        if newcomers := self._admissible():
            self._extend(newcomers, self._batch.admit(newcomers), version)
        self._batch.drop_finished()

    @torch.inference_mode()
    def score(self, group: list[Sequence], version: WeightVersion | None) -> list[TokenLogprobs | None]:
        """The log-probs of the group's prompt. The same pass gives the first tokens, which are all a probe asks for."""
        first = group[0]
        ids = torch.tensor([first.prompt], device=self._model.device)
        placed = np.array(first.prompt), first.images, np.arange(len(first.prompt))
        showing: AbstractContextManager[dict[str, Tensor]] = nullcontext({})
        if self._vision and first.images:
            showing = self._vision.showing([placed], ids.shape)
        with adapted([first.adapter]), showing as more:
            logits = self._model(ids, use_cache=False, **more).logits[0]
        if first.sampling.max_tokens == 1:
            for start in range(0, len(group), MAX_ROWS):
                some = group[start : start + MAX_ROWS]
                self._extend(some, logits[-1].repeat(len(some), 1), version)
        top_counts = [first.sampling.prompt_logprobs or 0] * (len(logits) - 1)
        return [None, *report_logprobs(logits[:-1].float().log_softmax(-1), ids[0, 1:], top_counts)]

    def forget_cache(self) -> None:
        """Running sequences keep their tokens, and go to the head of the line to be computed again."""
        self.waiting.extendleft(reversed(self._batch.sequences))
        self._batch.clear()
        if self._vision:
            self._vision.forget()

    def release_memory(self) -> None:
        """Call after `forget_cache`, and before the weights move."""
        self._batch.release()

    def text(self, sequence: Sequence) -> tuple[str, bool]:
        """The answer's text, cut at its first stop string, and whether it has one."""
        sampling, ids = sequence.sampling, sequence.token_ids
        if ids[-1] in sequence.stop_ids and not sampling.include_stop_str_in_output:
            ids = ids[:-1]
        text: str = self._tokenizer.decode(ids, skip_special_tokens=sampling.skip_special_tokens)
        text = text.rstrip("\N{REPLACEMENT CHARACTER}")  # A character whose last bytes were never sampled.
        # As in vLLM, a stop string that ends within the first min_tokens does not count.
        head = len(self._tokenizer.decode(ids[: sampling.min_tokens], skip_special_tokens=sampling.skip_special_tokens))
        found = [(at, stop) for stop in sampling.stop if (at := text.find(stop, max(head - len(stop) + 1, 0))) >= 0]
        if not found:
            return text, False
        at, stop = min(found)
        return text[: at + len(stop) if sampling.include_stop_str_in_output else at], True

    def _admissible(self) -> list[Sequence]:
        chosen: list[Sequence] = []
        prompts: set[tuple[object, ...]] = set()
        rows = len(self._batch.sequences)
        longest = max((each.longest for each in self._batch.sequences), default=0)
        widest = 0
        while self.waiting and rows < MAX_ROWS:
            candidate = self.waiting[0]
            if candidate.finish_reason is not None:  # Its caller has hung up.
                self.waiting.popleft()
                continue
            prompts.add(candidate.key)
            longest, widest = max(longest, candidate.longest), max(widest, candidate.length)
            cache_full = rows and (rows + 1) * columns_for(longest) > self._max_cached_tokens
            prefill_full = len(prompts) > 1 and len(prompts) * widest > MAX_PREFILL_TOKENS
            if cache_full or prefill_full:
                break
            chosen.append(self.waiting.popleft())
            rows += 1
        return chosen

    def _extend(self, sequences: list[Sequence], logits: Tensor, version: WeightVersion | None) -> None:
        for sequence, logprobs in zip(sequences, sample(logits, sequences), strict=True):
            if not sequence.token_ids:
                sequence.first_version = version
            token = next(iter(logprobs))
            sequence.token_ids.append(token)
            sequence.logprobs.append(logprobs)
            if token in sequence.stop_ids or (sequence.sampling.stop and self.text(sequence)[1]):
                sequence.finish_reason = "stop"
            elif len(sequence.token_ids) == sequence.sampling.max_tokens:
                sequence.finish_reason = "length"
