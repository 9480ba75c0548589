"""The probe: both sides score one text, which proves that a server computes from the trainer's weights."""

from collections import deque
from contextlib import AbstractContextManager, nullcontext
from itertools import combinations, takewhile
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor
from transformers import AutoTokenizer

from grpo_trainer.base.signals import raise_if_stopping
from grpo_trainer.bridge.trainer.servers import ServerLink, Servers
from grpo_trainer.distributed.fsdp import base_of, gathering
from grpo_trainer.errors import UserError
from grpo_trainer.model.model import Model
from grpo_trainer.wire.generation import GenerateReply
from grpo_trainer.wire.images import Image
from grpo_trainer.wire.weights import ModelInfo, Scoring

PROBE_TEXT = "A ferry leaves the harbour at 7, and 14 + 9 people wave from its deck."

DOCTOR_REMEDY = "run grpo-doctor on this model, and report what it prints"
FROZEN_PUBLISHES = 3
CHANGED_SHARE = 0.95
"""A real update changes nearly every score, whereas a chance flip leaves those before it as they were."""
LEAST_SHARE_OF_TOLERANCE = 0.04
"""A smaller movement is not judged."""
LEAST_RATIO = 3
"""Of the trainer's movement to the server's. Over some twenty tokens, two sides' noise can differ twofold by chance."""


def tolerance(served: ModelInfo, device: torch.device) -> float:
    """The mean gap between two sides' log-probs that equal weights can give."""
    if served.unlike_the_trainer:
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

    The server also samples a few tokens, as it may decode from other tensors than it scores a prompt with. With a
    vision tower, the text follows an image: at the first check, and if the tower is trained, at every one.
    """

    def __init__(self, model: Model) -> None:
        self._model, self._spec, self._ranks = model, model.spec, model.ranks
        self._seed = 0
        self._doubted = False
        self._ahead: Scores | None = None
        self._ask_about(PROBE_TEXT)
        if model.processor:
            from grpo_trainer.model.processor import trial_image

            text, image = self._text_ids(), trial_image()
            opening = [*text[:2], *model.processor.expansion(image).ids.tolist()]
            self._ask_about([*opening, *text[2:]], (image,), unscored=len(opening) - 1)

    def _ask_about(self, prompt: str | list[int], images: tuple[Image, ...] = (), unscored: int = 0) -> None:
        self._prompt, self._images, self._unscored = prompt, images, unscored
        self._sampled_ids: list[int] = []
        self._histories: WeakKeyDictionary[ServerLink, ScoreHistory] = WeakKeyDictionary()

    def _text_ids(self) -> list[int]:
        tokenizer = AutoTokenizer.from_pretrained(self._spec.name, trust_remote_code=self._spec.trust_remote_code)
        return tokenizer.encode(PROBE_TEXT)

    def score_ahead(self) -> None:
        """Compute the trainer's side of the next check now, for a model that cannot be read then.

        The seed stays the same, so the server mostly samples the tokens that it did at the last check.
        """
        if isinstance(self._prompt, str):  # The servers are asleep, and cannot tokenise it.
            self._prompt = self._text_ids()
        self._ahead = self._own_scores()

    def check(self, servers: Servers) -> float:
        """The largest mean gap between a server's log-probs and the trainer's. No server may be paused.

        A busy server may keep the probe waiting for long, so a signal to stop ends the wait with `Stopping`.
        """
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
            with _dropping_if_closed(servers, link):
                gaps.append(self._require_agreement(link, scores, own))
        if self._images and not self._spec.trains_tower:
            self._ask_about(PROBE_TEXT)
        return max(gaps)

    def _score_both(self, servers: Servers, ahead: Scores | None) -> tuple[Scores, list[tuple[ServerLink, Scores]]]:
        request = Scoring(self._prompt, self._seed, [each.url for each in self._images])
        replies = servers.each(lambda link: (link, link.score(request)), raise_if_stopping)
        self._prompt, self._sampled_ids = replies[0][1].prompt_token_ids, replies[0][1].token_ids[0]
        if processor := self._model.processor:  # The model's own pass would take a sampled one for a slot.
            self._sampled_ids = list(takewhile(lambda token: token != processor.token_id, self._sampled_ids))
        served = []
        for link, reply in replies:
            with _dropping_if_closed(servers, link):
                if reply.prompt_token_ids != self._prompt:
                    raise UserError(
                        f"{link.peer} has another tokenizer than the others",
                        "give them all the same model",
                        code="tokenizer_differs",
                    )
                served.append((link, _served_scores(reply, self._unscored)))
        return ahead or self._own_scores(), served

    def _own_scores(self) -> Scores:
        logprobs = self._ranks.run(_own_logprobs, self._model, [*self._prompt, *self._sampled_ids], self._images)
        scored = len(self._prompt) - 1
        return Scores(logprobs[self._unscored : scored], self._sampled_ids, logprobs[scored:])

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
            DOCTOR_REMEDY,
            code="probe_failed",
        )

    def _tolerance(self, link: ServerLink) -> float:
        return tolerance(link.served, self._model.module.device)


def _dropping_if_closed(servers: Servers, link: ServerLink) -> AbstractContextManager[None]:
    """Drop a faulty server that is closed. An open one may have sampled from wrong weights, which ends the run."""
    return servers.dropping_on_failure(link, UserError) if link.closed else nullcontext()


def _served_scores(reply: GenerateReply, unscored: int = 0) -> Scores:
    scored = zip(reply.prompt_token_ids[1:], (reply.prompt_logprobs or [])[1:], strict=True)
    sampled = zip(reply.token_ids[0], reply.logprobs[0], strict=True)
    return Scores(
        torch.tensor([(at or {})[token] for token, at in scored])[unscored:],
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
def _own_logprobs(model: Model, prompt: list[int], images: tuple[Image, ...]) -> Tensor:
    """By the model's own forward pass, with none of the trainer's shortcuts."""
    ids, pixels = torch.tensor([prompt], device=model.module.device), {}
    if images and model.processor:
        from grpo_trainer.model.vision import Vision

        pixels = Vision(base_of(model.module), model.processor).plain_arguments(np.array(prompt), images)
    with gathering(model.module):
        logits = model.module(ids, use_cache=False, **pixels).logits[0, :-1].float()
    return -torch.nn.functional.cross_entropy(logits, ids[0, 1:], reduction="none").cpu()


class ScoreHistory:
    """One server's log-probs of the probe's text, beside the trainer's, at each of the last few publishes."""

    def __init__(self) -> None:
        self._served: deque[Tensor] = deque(maxlen=FROZEN_PUBLISHES + 1)
        self._own: deque[Tensor] = deque(maxlen=FROZEN_PUBLISHES + 1)

    def add(self, served: Tensor, own: Tensor) -> None:
        """Record a publish, unless it is of the same weights again."""
        if not (self._own and torch.equal(own, self._own[-1])):
            self._served.append(served)
            self._own.append(own)

    def missed_movement(self, tolerance: float) -> float | None:
        """How far the trainer's scores have moved over the last three publishes, if the server's have not followed."""
        if len(self._own) <= FROZEN_PUBLISHES:
            return None
        if any((one != other).float().mean() < CHANGED_SHARE for one, other in combinations(self._own, 2)):
            return None
        # The median for the trainer and the mean for the server, so that one token's jump never speaks for a fault.
        moved = float((self._own[-1] - self._own[0]).abs().median())
        followed = max(float((one - other).abs().mean()) for one, other in combinations(self._served, 2))
        return moved if moved > max(LEAST_SHARE_OF_TOLERANCE * tolerance, LEAST_RATIO * followed) else None
