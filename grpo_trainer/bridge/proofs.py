"""The proofs beyond checksums, which shared memory would always pass."""

from contextlib import nullcontext

import torch
from torch import Tensor
from transformers import AutoTokenizer, PreTrainedModel

from grpo_trainer.bridge.link import ServerLink
from grpo_trainer.bridge.servers import Servers
from grpo_trainer.errors import UserError
from grpo_trainer.models.files import trusts_remote_code
from grpo_trainer.ranks import team
from grpo_trainer.ranks.sharding import gathering
from grpo_trainer.wire.generation import GenerateReply
from grpo_trainer.wire.weights import ModelInfo, Sentinels

PROBE_TEXT = "A ferry leaves the harbour at 7, and 14 + 9 people wave from its deck."

_REMEDY = "run grpo-doctor on this model, and report what it prints"


def require_seen(written: list[Sentinels], seen: list[Sentinels]) -> None:
    """Each worker must have read the marks of the rank beside it."""
    for marks, read in zip(written, seen, strict=True):
        for name, values in read.items():
            if values != marks[name]:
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

    def __init__(self, model: PreTrainedModel) -> None:
        self._model = model
        self._prompt: str | list[int] = PROBE_TEXT
        self._ahead: Tensor | None = None
        self._first: tuple[Tensor, Tensor] | None = None

    def score_ahead(self) -> None:
        """Compute the trainer's side of the next check now, for a model that cannot be read then."""
        if isinstance(self._prompt, str):  # The servers are asleep, and cannot tokenise it.
            name = self._model.config.name_or_path
            tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=trusts_remote_code())
            self._prompt = tokenizer.encode(PROBE_TEXT)
        self._ahead = team.everywhere(_own_logprobs, self._model, self._prompt)

    def check(self, servers: Servers) -> float:
        """The largest mean gap between a server's log-probs and the trainer's. No server may be paused."""
        replies = servers.each(lambda link: (link, link.score(self._prompt)))
        if isinstance(self._prompt, str):
            self._prompt = replies[0][1].prompt_token_ids
        own = team.everywhere(_own_logprobs, self._model, self._prompt) if self._ahead is None else self._ahead
        self._ahead, gaps = None, []
        for link, reply in replies:  # One that is open may have answered from wrong weights, which ends the run.
            with servers.excusing(link, UserError) if link.closed else nullcontext():
                gaps.append(self._gap(link, reply, own))
        return max(gaps)

    def _gap(self, link: ServerLink, reply: GenerateReply, own: Tensor) -> float:
        if reply.prompt_token_ids != self._prompt:
            raise UserError(f"{link.peer} has another tokenizer than the others; give them all the same model.")
        scored = zip(reply.prompt_token_ids[1:], (reply.prompt_logprobs or [])[1:], strict=True)
        served = torch.tensor([(at or {})[token] for token, at in scored])
        gap = float((served - own).abs().mean())
        # In 16 bits the tolerance is wide, so a server that has not moved at all is caught apart.
        self._first = first_served, first_own = self._first or (served, own)
        unmoved = torch.equal(served, first_served) and (own - first_own).abs().mean() > 0.05
        if unmoved or not gap <= tolerance(link.served, self._model.device):
            raise UserError(
                f"The log-probs of {link.peer} differ from the trainer's by {gap:.2g} on average, "
                f"so it does not compute from the trainer's weights; {_REMEDY}."
            )
        return gap


@torch.no_grad()
def _own_logprobs(model: PreTrainedModel, prompt: list[int]) -> Tensor:
    ids = torch.tensor([prompt], device=model.device)
    with gathering(model):
        logits = model(ids, use_cache=False).logits[0, :-1].float()
    return -torch.nn.functional.cross_entropy(logits, ids[0, 1:], reduction="none").cpu()
