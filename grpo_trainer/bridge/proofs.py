"""The proofs beyond checksums, which shared memory would always pass."""

from contextlib import AbstractContextManager, nullcontext
from itertools import takewhile
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from transformers import AutoTokenizer, PreTrainedModel

from grpo_trainer.bridge.frozen import FROZEN_PUBLISHES, ScoreHistory
from grpo_trainer.bridge.link import ServerLink
from grpo_trainer.bridge.servers import Servers
from grpo_trainer.errors import UserError
from grpo_trainer.models.files import trusts_remote_code
from grpo_trainer.ranks import team
from grpo_trainer.ranks.sharding import gathering
from grpo_trainer.wire.generation import GenerateReply
from grpo_trainer.wire.weights import ModelInfo, Scoring, Sentinels

PROBE_TEXT = "A ferry leaves the harbour at 7, and 14 + 9 people wave from its deck."

_REMEDY = "run grpo-doctor on this model, and report what it prints"


def require_seen(written: list[Sentinels], seen: list[Sentinels]) -> None:
    """Each worker must have read the marks of the rank beside it."""
    for marks, read in zip(written, seen, strict=True):
        for name, values in read.items():
            if values != marks[name]:
                raise UserError(
                    f"The server did not see a write to {name}, so it holds a copy of its own",
                    _REMEDY,
                    code="sentinel_unseen",
                )


def tolerance(served: ModelInfo, device: torch.device) -> float:
    """The mean gap between two sides' log-probs that equal weights can give."""
    if served.quantization:
        return 1.0
    if served.dtype != "float32":
        return 0.25
    return 1e-3 if device.type == "cpu" else 2e-2  # GPU kernels may round float32 to TF32.


class Scores(NamedTuple):
    """One side's log-probs: of the probe's text, and of the tokens that follow it."""

    text: Tensor
    sampled_ids: list[int]
    sampled: Tensor


class Probe:
    """Scores one text on both sides, which catches an engine that computes from a private copy.

    The server also samples a few tokens, as it may decode from other tensors than it scores a prompt with.
    """

    def __init__(self, model: PreTrainedModel) -> None:
        self._model = model
        self._prompt: str | list[int] = PROBE_TEXT
        self._seed = 0
        self._sampled_ids: list[int] = []
        self._doubted = False
        self._ahead: Scores | None = None
        self._histories: WeakKeyDictionary[ServerLink, ScoreHistory] = WeakKeyDictionary()

    def score_ahead(self) -> None:
        """Compute the trainer's side of the next check now, for a model that cannot be read then.

        The seed stays the same, so the server mostly samples the tokens that it did at the last check.
        """
        if isinstance(self._prompt, str):  # The servers are asleep, and cannot tokenise it.
            name = self._model.config.name_or_path
            tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=trusts_remote_code())
            self._prompt = tokenizer.encode(PROBE_TEXT)
        self._ahead = self._own_scores()

    def check(self, servers: Servers) -> float:
        """The largest mean gap between a server's log-probs and the trainer's. No server may be paused."""
        ahead, self._ahead = self._ahead, None
        own, served = self._score_both(servers, ahead)
        doubted = not all(_gap(scores, own) <= self._tolerance(link) for link, scores in served)
        if doubted:
            # In a mixture of experts, a route that rounding has changed can move so few tokens that far. So ask once
            # more, for other tokens. A model that was scored ahead meets those only at the next check, which decides.
            if not (ahead and self._doubted):
                self._seed += 1
            own, served = self._score_both(servers, ahead)
        self._doubted = doubted
        gaps = []
        for link, scores in served:
            with _excusing_if_closed(servers, link):
                gaps.append(self._require_agreement(link, scores, own))
        return max(gaps)

    def _score_both(self, servers: Servers, ahead: Scores | None) -> tuple[Scores, list[tuple[ServerLink, Scores]]]:
        replies = servers.each(lambda link: (link, link.score(Scoring(self._prompt, self._seed))))
        self._prompt, self._sampled_ids = replies[0][1].prompt_token_ids, replies[0][1].token_ids[0]
        served = []
        for link, reply in replies:
            with _excusing_if_closed(servers, link):
                if reply.prompt_token_ids != self._prompt:
                    raise UserError(
                        f"{link.peer} has another tokenizer than the others",
                        "give them all the same model",
                        code="tokenizer_differs",
                    )
                served.append((link, _served_scores(reply)))
        return ahead or self._own_scores(), served

    def _own_scores(self) -> Scores:
        logprobs = team.everywhere(_own_logprobs, self._model, [*self._prompt, *self._sampled_ids])
        scored = len(self._prompt) - 1
        return Scores(logprobs[:scored], self._sampled_ids, logprobs[scored:])

    def _require_agreement(self, link: ServerLink, served: Scores, own: Scores) -> float:
        gap, allowed = _gap(served, own), self._tolerance(link)
        history = self._histories.setdefault(link, ScoreHistory())
        history.add(served.text, own.text)
        if not gap <= allowed:
            fault = f"differ from the trainer's by {gap:.2g} on average"
        elif moved := history.missed_movement(allowed):
            fault = f"have stood still for {FROZEN_PUBLISHES} versions, while the trainer's have moved by {moved:.2g}"
        else:
            return gap
        raise UserError(
            f"The log-probs of {link.peer} {fault}, so it does not compute from the trainer's weights",
            _REMEDY,
            code="probe_failed",
        )

    def _tolerance(self, link: ServerLink) -> float:
        return tolerance(link.served, self._model.device)


def _excusing_if_closed(servers: Servers, link: ServerLink) -> AbstractContextManager[None]:
    """Drop a faulty server that is closed. An open one may have sampled from wrong weights, which ends the run."""
    return servers.excusing(link, UserError) if link.closed else nullcontext()


def _served_scores(reply: GenerateReply) -> Scores:
    scored = zip(reply.prompt_token_ids[1:], (reply.prompt_logprobs or [])[1:], strict=True)
    sampled = zip(reply.token_ids[0], reply.logprobs[0], strict=True)
    return Scores(
        torch.tensor([(at or {})[token] for token, at in scored]),
        reply.token_ids[0],
        torch.tensor([at[0][token] for token, at in sampled]),
    )


def _gap(served: Scores, own: Scores) -> float:
    """The mean gap over the text, or the median gap over the decoded tokens if that is larger.

    The sampled tokens are compared for as long as both sides have the same ones, and the rest count as no gap.
    """
    pairs = zip(served.sampled_ids, own.sampled_ids, strict=False)
    shared = len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
    decoded = torch.zeros(max(len(served.sampled), 2))
    decoded[:shared] = (served.sampled[:shared] - own.sampled[:shared]).abs()
    # The first token comes from the prompt's own pass, and only the later ones are decoded.
    return float(torch.maximum((served.text - own.text).abs().mean(), decoded[1:].median()))


@torch.no_grad()
def _own_logprobs(model: PreTrainedModel, prompt: list[int]) -> Tensor:
    ids = torch.tensor([prompt], device=model.device)
    with gathering(model):
        logits = model(ids, use_cache=False).logits[0, :-1].float()
    return -torch.nn.functional.cross_entropy(logits, ids[0, 1:], reduction="none").cpu()
