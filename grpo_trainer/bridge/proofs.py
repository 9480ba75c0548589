"""The proofs beyond checksums, which shared memory would always pass."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor
from transformers import PreTrainedModel

from grpo_trainer.bridge.export import read_sentinels, sentinel_cells
from grpo_trainer.bridge.link import ServerLink
from grpo_trainer.bridge.memory import synchronize
from grpo_trainer.errors import UserError
from grpo_trainer.wire.weights import ModelInfo, Sentinels

PROBE_TEXT = "A ferry leaves the harbour at 7, and 14 + 9 people wave from its deck."

_REMEDY = "run grpo-doctor on this model, and report what it prints"


def prove_shared(tensors: Mapping[str, Tensor], read_on_server: Callable[[], Sentinels]) -> None:
    """Write marks into every tensor, have the server read them, and undo them. The server must be paused."""
    cells = {tensor.data_ptr(): sentinel_cells(tensor) for tensor in tensors.values()}.values()
    originals = [each.clone() for each in cells]
    device = originals[0].device
    try:
        for each in cells:
            marks = torch.randint(8, 120, each.shape, device=device).to(each.dtype)  # Exact in any dtype.
            each.copy_(marks + (marks == each))
        synchronize(device)
        written, seen = read_sentinels(tensors), read_on_server()
    finally:
        for each, original in zip(cells, originals, strict=True):
            each.copy_(original)
    for name, values in seen.items():
        if values != written[name]:
            raise UserError(f"The server did not see a write to {name}, so it holds a copy of its own; {_REMEDY}.")


def tolerance(served: ModelInfo, device: torch.device) -> float:
    """The mean gap between two sides' log-probs that equal weights can give."""
    if served.quantization:
        return 1.0
    if served.dtype != "float32":
        return 0.25
    return 1e-3 if device.type == "cpu" else 2e-2  # GPU kernels may round float32 to TF32.


class Probe:
    """Scores one text on both sides, which catches an engine that computes from a private copy."""

    def __init__(self, link: ServerLink, model: PreTrainedModel) -> None:
        self._link = link
        self._model = model
        self._prompt: str | list[int] = PROBE_TEXT
        self._first: tuple[Tensor, Tensor] | None = None

    def check(self) -> float:
        """The mean gap between the two sides' log-probs. The server must not be paused."""
        reply = self._link.score(self._prompt)
        self._prompt = ids = reply.prompt_token_ids
        positions = (reply.prompt_logprobs or [])[1:]
        served = torch.tensor([(at or {})[token] for token, at in zip(ids[1:], positions, strict=True)])
        own = self._own_logprobs(ids)
        gap = float((served - own).abs().mean())

        # In 16 bits the tolerance is wide, so a server that has not moved at all is caught apart.
        self._first = first_served, first_own = self._first or (served, own)
        unmoved = torch.equal(served, first_served) and (own - first_own).abs().mean() > 0.05
        if unmoved or not gap <= tolerance(self._link.served, self._model.device):
            raise UserError(
                f"The server's log-probs differ from the trainer's by {gap:.2g} on average, "
                f"so it does not compute from the trainer's weights; {_REMEDY}."
            )
        return gap

    @torch.no_grad()
    def _own_logprobs(self, prompt: list[int]) -> Tensor:
        ids = torch.tensor([prompt], device=self._model.device)
        logits = self._model(ids, use_cache=False).logits[0, :-1].float()
        return -torch.nn.functional.cross_entropy(logits, ids[0, 1:], reduction="none").cpu()
