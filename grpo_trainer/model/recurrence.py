"""Lets a hybrid model compute a pack: its recurrent layers see a padded batch, and all others the tree.

A recurrent layer, such as Qwen3.5's linear attention or Mamba's mixer, has no mask, and would carry one sample's state
into the next. Its projections act on each token alone, so they still compute a common prompt once.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from grpo_trainer.model.capabilities import capabilities_of
from grpo_trainer.model.packing import Pack
from grpo_trainer.wire.episodes import Ints

MOST_PADDING = 0.25
"""The share of a batch's tokens that may be padding."""
_KNOWN_LAYERS = {"full_attention", "sliding_attention", "linear_attention", "mamba", "conv", "hybrid", "mlp", "moe"}


def recurrent_layers(model: PreTrainedModel) -> list[nn.Module]:
    """The modules that carry a state along a sequence. Each begins with a short convolution, and is found by it."""
    kinds = set(getattr(model.config.get_text_config(), "layer_types", None) or ())
    if capabilities_of(model).plain_cache or not kinds <= _KNOWN_LAYERS:
        return []
    return [each for each in model.modules() if any(isinstance(child, nn.Conv1d) for child in each.children())]


def similar_lengths(lengths: Sequence[int], max_tokens: float = math.inf) -> list[list[int]]:
    """The sequences' indices, in batches with little padding. Each is within the budget, or else holds one sequence."""
    batches: list[list[int]] = []
    tokens = 0
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        size = (len(batches[-1]) + 1) * lengths[batches[-1][0]] if batches else math.inf
        if not batches or size > max_tokens or tokens + lengths[index] < (1 - MOST_PADDING) * size:
            batches.append([])
            tokens = 0
        batches[-1].append(index)
        tokens += lengths[index]
    return batches


def padded(rows: list[Ints]) -> Ints:
    """The rows as one matrix, each filled up with its last value."""
    width = max(map(len, rows))
    return np.stack([np.pad(row, (0, width - len(row)), mode="edge") for row in rows])


@contextmanager
def by_sample(layers: list[nn.Module], pack: Pack, device: torch.device) -> Iterator[None]:
    """Within the block, these layers take the pack's row, and run along each of its samples apart."""
    if not layers:
        yield
        return
    unfolded = _Unfolded(pack, device)
    with ExitStack() as stack:
        for layer in layers:
            stack.callback(setattr, layer, "forward", layer.forward)
            layer.forward = partial(unfolded.run, layer, layer.forward)
        yield


class _Unfolded:
    """A pack's samples as padded batches, each of which says where its tokens lie in the pack's row."""

    def __init__(self, pack: Pack, device: torch.device) -> None:
        paths = list(pack.paths())
        batches = [padded([paths[index] for index in batch]) for batch in similar_lengths(list(map(len, paths)))]
        self._batches = [_Batch(places, device) for places in batches]
        # A token's first place is never padding, which only repeats the token before it.
        _, firsts = np.unique(np.concatenate([places.ravel() for places in batches]), return_index=True)
        self._firsts = torch.tensor(firsts, device=device)

    def run(self, layer: nn.Module, forward: Callable[..., Tensor], hidden_states: Tensor, **options: Any) -> Tensor:
        """The layer's output for the row. Both are [1, token, channel]."""
        options.pop("attention_mask", None)  # It has the row's shape, and hides nothing.
        projections = [child for child in layer.children() if hasattr(child, "in_features")]
        outputs = []
        for batch in self._batches:
            with ExitStack() as hooks:
                for projection in projections:
                    hooks.enter_context(projection.register_forward_pre_hook(batch.fold))
                    hooks.enter_context(projection.register_forward_hook(batch.unfold))
                outputs.append(forward(_taken(hidden_states, batch.places), **options).flatten(0, 1))
        return torch.cat(outputs).index_select(0, self._firsts)[None]


class _Batch:
    """Some samples of a pack, padded. `fold` and `unfold` are the hooks around a projection."""

    def __init__(self, places: Ints, device: torch.device) -> None:
        _, firsts, copies = np.unique(places, return_index=True, return_inverse=True)
        arrays = places, firsts[None], copies.reshape(places.shape)
        self.places, self._firsts, self._copies = (torch.tensor(each, device=device) for each in arrays)

    def fold(self, _: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        """From the batch to a row of its distinct tokens."""
        return _taken(inputs[0], self._firsts)

    def unfold(self, _: nn.Module, _inputs: tuple[Tensor], output: Tensor) -> Tensor:
        """From that row back to the batch."""
        return _taken(output, self._copies)


def _taken(states: Tensor, places: Tensor) -> Tensor:
    """The tokens at these places of [row, token, channel], counted through all rows, in the shape of `places`."""
    return states.flatten(0, 1).index_select(0, places.flatten()).unflatten(0, places.shape)
