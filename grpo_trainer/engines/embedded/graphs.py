"""Decoding by CUDA graphs, which spare a GPU the wait for Python between its kernels. It has not run on a GPU."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import PreTrainedModel

from grpo_trainer.engines.embedded.cache import Buffers, Window, next_logits, power_of_two
from grpo_trainer.model.capabilities import capabilities_of
from grpo_trainer.model.internals import attention_kernel

log = logging.getLogger(__name__)

Step = Callable[[], Tensor]
Recorder = Callable[[Step], Step]
"""Returns a replay, which runs the same kernels on the same addresses, and none of the step's Python."""

MIN_COLUMNS = 256


@dataclass(frozen=True)
class _Graph:
    inputs: Tensor
    """[row, 3]: the token, the row's first column, and the column to write."""
    replay: Step


class Graphs:
    """One for each layout of the buffers, and each size of window in powers of two.

    They read the weights where they lie, and so see every update.
    """

    def __init__(self, model: PreTrainedModel, buffers: Buffers, new_recorder: Callable[[], Recorder]) -> None:
        self._model, self._buffers, self._new_recorder = model, buffers, new_recorder
        self._failed = False
        self.forget()

    def forget(self) -> None:
        self._graphs: dict[tuple[int, int, int], _Graph] = {}
        self._logits: dict[int, Tensor] = {}
        self._capacity = self._buffers.capacity
        self._record = self._new_recorder()

    def decode(self, tokens: list[int], lengths: list[int]) -> Tensor | None:
        """Feed the first rows their last tokens. The next call overwrites the logits. None if the model is unfit."""
        if self._failed:
            return None
        buffers = self._buffers
        if self._capacity != buffers.capacity:  # They have moved.
            self.forget()
        rows = min(power_of_two(len(tokens)), buffers.rows)
        columns = min(max(power_of_two(buffers.end), MIN_COLUMNS), buffers.columns)
        fed = [*zip(tokens, lengths, strict=True), *[(0, 1)] * (rows - len(tokens))]
        inputs = torch.tensor([[token, buffers.end - length, buffers.end - 1] for token, length in fed])
        if (shape := (buffers.columns, rows, columns)) not in self._graphs:
            try:
                self._graphs[shape] = self._capture(inputs.to(self._model.device, copy=True), columns)
            except Exception as error:  # A model's code may do anything that a graph cannot hold.
                cause = str(error).strip().partition("\n")[0][:100] or repr(error)
                log.warning("CUDA graphs do not suit this model (%s), so it decodes without them", cause)
                self._failed = True
                self.forget()
                return None
        graph = self._graphs[shape]
        graph.inputs.copy_(inputs)
        return graph.replay()[: len(tokens)]

    def _capture(self, inputs: Tensor, columns: int) -> _Graph:
        """Running a step again does no harm, as it writes the same keys to the same column."""
        window = Window(self._buffers, slice(len(inputs)), slice(0, columns), inputs[0, 2])

        def step() -> Tensor:
            logits = next_logits(self._model, window, inputs[:, :1], inputs[:, 1:2])
            if len(inputs) not in self._logits:  # Graphs of as many rows share their output, which is large.
                self._logits[len(inputs)] = torch.empty_like(logits)
            return self._logits[len(inputs)].copy_(logits)

        return _Graph(inputs, self._record(step))


def can_be_captured(model: PreTrainedModel) -> bool:
    """The eager kernel's mask copies a number from the host, and a capture that fails keeps its memory for good."""
    able = capabilities_of(model)
    return able.static_control_flow and able.packs and attention_kernel(model) != "eager"


def graphs_for(model: PreTrainedModel, buffers: Buffers) -> Graphs | None:
    suits = model.device.type == "cuda" and can_be_captured(model)
    return Graphs(model, buffers, lambda: _cuda_recorder(model.device)) if suits else None


def _cuda_recorder(device: torch.device) -> Recorder:
    """Its graphs share their scratch memory, which is safe as each one's logits are read before another runs."""
    pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)

    def record(step: Step) -> Step:
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize(device)
        with torch.cuda.stream(stream):  # It also restores the stream, which a failed capture would not.
            step()  # Libraries set themselves up on first use, which cannot be captured.
            with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
                logits = step()

        def replay() -> Tensor:
            graph.replay()
            return logits

        return replay

    return record
