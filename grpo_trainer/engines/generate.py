"""Atropos's /generate, on any engine."""

import asyncio
from functools import partial
from typing import Annotated, Any

import msgspec
import numpy as np

from grpo_trainer.engines.engine import Engine, Prioritising
from grpo_trainer.errors import Refused
from grpo_trainer.net.routes import Route
from grpo_trainer.wire.generation import Completion, GenerateReply, Generation, Sampling, TokenPrompt
from grpo_trainer.wire.images import IMAGES_A_SAMPLE, Image
from grpo_trainer.wire.weights import Scoring, WeightVersion

CHARACTERS_A_TOKEN = 32
_NO_EFFECT = ("model", "user", "stream")
_Images = Annotated[list[str], msgspec.Meta(max_length=IMAGES_A_SAMPLE)]
PROBE_TOKENS = 4
"""How many tokens the probe samples, since decoding runs other kernels and graphs than scoring a prompt does."""


def generate_route(engine: Engine) -> Route:
    return Route("POST", "/generate", partial(generate, engine), dict[str, Any], cancellable=True)


async def checked_generation(
    engine: Engine, prompt: list[int], sampling: Sampling, urgent: bool = False, images: tuple[Image, ...] = ()
) -> Generation:
    """Refuse what would crash an engine, and cut the answer to the context that is left.

    An urgent request passes those that wait, on an engine that allows it.
    """
    info = engine.info
    if not 0 < len(prompt) < info.max_model_len:
        raise Refused(
            400,
            f"The prompt has {len(prompt)} tokens",
            f"send from 1 to {info.max_model_len - 1}",
            code="prompt_too_long",
        )
    for field, ids in (
        ("prompt", prompt),
        ("logit_bias", sampling.logit_bias),
        ("stop_token_ids", sampling.stop_token_ids),
    ):
        if ids and not 0 <= min(ids) <= max(ids) < info.vocab_size:
            raise Refused(400, f"{field} holds a token id outside 0 to {info.vocab_size - 1}.", code="request_invalid")
    if images and engine.processor is None:
        raise Refused(400, "This server takes no images", "start it with --images", code="images_unsupported")
    if images:
        await asyncio.to_thread(engine.processor.slots, np.array(prompt), images)
    room = info.max_model_len - len(prompt)
    max_tokens = min(sampling.max_tokens or room, room)
    fitted = msgspec.structs.replace(sampling, max_tokens=max_tokens, min_tokens=min(sampling.min_tokens, max_tokens))
    if urgent and isinstance(engine, Prioritising):
        return await engine.generate_first(prompt, fitted, images)
    return await engine.generate(prompt, fitted, images)


def fitting(engine: Engine, text: str) -> str:
    """Tokenising takes a hundred times a text's size in memory, so one that cannot possibly fit is refused first."""
    if len(text) > (most := max(CHARACTERS_A_TOKEN * engine.info.max_model_len, 2**20)):
        raise Refused(
            400, f"The prompt has over {most} characters, which no context of this server holds.", code="text_too_long"
        )
    return text


def refuse_streaming(request: dict[str, Any]) -> None:
    if request.get("stream"):
        raise Refused(400, "This route does not stream", "leave out 'stream'", code="option_unsupported")


async def generate(engine: Engine, request: dict[str, Any], urgent: bool = False) -> GenerateReply:
    """Answer a request to /generate."""
    refuse_streaming(request)
    if "prompt" not in request:
        raise Refused(
            422, "prompt is missing", "send text, token ids, or {'prompt_token_ids': [...]}", code="request_invalid"
        )
    given = msgspec.convert(request.pop("prompt"), str | list[int] | TokenPrompt)
    if isinstance(given, TokenPrompt):
        given = given.prompt_token_ids
    prompt = engine.encode(fitting(engine, given)) if isinstance(given, str) else given
    oldest = msgspec.convert(request.pop("oldest_version", None), WeightVersion | None)
    omits_end = msgspec.convert(request.pop("omit_end_of_turn", False), bool)
    images = tuple(map(Image.parse, msgspec.convert(request.pop("images", None), _Images | None) or ()))
    sampling = Sampling.from_fields({name: value for name, value in request.items() if name not in _NO_EFFECT})

    generation = await checked_generation(engine, prompt, sampling, urgent, images)
    completions, version = generation.completions, generation.weight_version
    if oldest and not (version and version.attempt == oldest.attempt and version.number >= oldest.number):
        raise Refused(
            503,
            f"The server has yet to get version {oldest.number} from the trainer",
            "ask again",
            code="version_not_reached",
        )
    return GenerateReply(
        text=[_as_graded(engine, each, sampling) if omits_end else each.text for each in completions],
        prompt=engine.decode(prompt),
        prompt_token_ids=prompt,
        token_ids=[each.token_ids for each in completions],
        logprobs=[[[position] for position in each.logprobs] for each in completions],
        finish_reasons=[each.finish_reason for each in completions],
        weight_version=version,
        prompt_logprobs=generation.prompt_logprobs,
    )


def _as_graded(engine: Engine, completion: Completion, sampling: Sampling) -> str:
    """The text with its tags, but without the token that ended the turn, a BOS or padding."""
    text, tokenizer = completion.text, engine.tokenizer
    # Engines keep or drop the closing token together with a stop string, so it is taken off here.
    if completion.finish_reason != "length" and not text.endswith(tuple(sampling.stop)):
        text = text.removesuffix(engine.decode(completion.token_ids[-1:]))
    for marker in {tokenizer.bos_token_id, tokenizer.pad_token_id}.intersection(completion.token_ids):
        text = text.replace(engine.decode([marker]), "")
    return text.rstrip("\N{REPLACEMENT CHARACTER}")  # A character whose last bytes were never sampled.


async def score_probe(engine: Engine, request: Scoring) -> GenerateReply:
    """Answer the trainer's probe. Decoding needs a place in the batch, for which the probe must not queue."""
    length = PROBE_TOKENS if isinstance(engine, Prioritising) else 1
    sampling = {"prompt_logprobs": 0, "max_tokens": length, "ignore_eos": True, "seed": request.seed}
    return await generate(engine, {"prompt": request.prompt, "images": request.images, **sampling}, urgent=True)
