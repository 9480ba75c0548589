"""The teacher of --algorithm distill, on the leader: whether it suits the student, and which tokens it can score."""

import logging
from collections.abc import Callable, Mapping

import numpy as np
from transformers import AutoTokenizer

from grpo_trainer.base.model_files import has_vision_tower, tokenizer_of
from grpo_trainer.config.training import TrainingOptions
from grpo_trainer.errors import UserError
from grpo_trainer.model.loading import context_length, load_config
from grpo_trainer.model.spec import ModelSpec
from grpo_trainer.trainer.served_teacher import ServedTeacher
from grpo_trainer.wire.episodes import Floats, Sample
from grpo_trainer.wire.generation import LOGPROB_FLOOR

log = logging.getLogger(__name__)

Score = Callable[[list[Sample]], list[Floats]]


class Teacher:
    """Gives the same log-probs whether the model is local or served."""

    def __init__(self, score: Score, vocab_size: int, longest: int) -> None:
        """`vocab_size` counts the rows of the embedding, and `longest` the tokens of a sequence that can be scored."""
        self._score, self._vocab_size, self._longest = score, vocab_size, longest
        self._has_warned = False

    def logprobs(self, samples: list[Sample]) -> list[Floats]:
        """Each sample's log-probs, at its temperature, and with no top-p or top-k. NaN where there are none."""
        starts = {sample: start for sample in samples if len((start := self._readable_start(sample)).positions)}
        found = {sample: np.full(len(sample.positions), np.nan, np.float32) for sample in samples}
        for sample, logprobs in zip(starts, self._score(list(starts.values())), strict=True):
            if np.isnan(logprobs).any():
                cause = "The teacher's log-probs are not numbers"
                raise UserError(cause, "check its weights, and avoid float16", code="teacher_not_finite")
            found[sample][: len(logprobs)] = np.maximum(logprobs, LOGPROB_FLOOR)
        return [found[sample] for sample in samples]

    def _readable_start(self, sample: Sample) -> Sample:
        """A student may sample one of the ids that pad its embedding, and the teacher's may have no such row."""
        wanted = sample.positions[-1] + 1
        end = min(wanted, self._longest, *np.flatnonzero(sample.tokens >= self._vocab_size)[:1])
        if end < wanted and not self._has_warned:
            log.warning(
                "the teacher reads up to %d tokens, with ids below %d; the rest of a sample has no advantage",
                *(self._longest, self._vocab_size),
            )
            self._has_warned = True
        positions = sample.positions[sample.positions < end]
        return Sample(sample.tokens[:end], positions, temperature=sample.temperature, images=sample.images)


def open_teacher(options: TrainingOptions, student: ModelSpec, score_locally: Score) -> Teacher | None:
    """The run's teacher, if it has one. Raises unless it can read what the student writes."""
    if (name := options.learning.teacher) is None:
        return None
    trusted = student.trust_remote_code
    if options.learning.teacher_model:
        config = load_config(name, trusted).get_text_config()
        vocabulary, context = _vocabulary_of(tokenizer_of(name), trusted), context_length(name, trusted)
        teacher, sees_alike = Teacher(score_locally, config.vocab_size, context), has_vision_tower(name)
    else:
        server = ServedTeacher(name, options.stall_timeout)
        vocabulary, context = server.vocabulary(), server.served.max_model_len
        teacher = Teacher(server.logprobs, server.served.vocab_size, context - 1)  # It has to sample a token too.
        sees_alike = server.served.images and server.served.image_size == student.image_size
    if student.images and not sees_alike:
        remedy = "choose one with a vision tower, and give its server --images and the student's --image-size"
        raise UserError(f"The teacher {name} does not see the student's images", remedy, code="images_unsupported")
    _require_same_vocabulary(name, vocabulary, _vocabulary_of(student.tokenizer, trusted))
    if context < min(options.seq_len, context_length(student.name, trusted)):
        raise UserError(
            f"The teacher {name} reads at most {context} tokens, and the student's sequences may be longer",
            f"pass --seq-len {context}",
            code="teacher_context_short",
        )
    return teacher


def _vocabulary_of(model: str, trust_remote_code: bool) -> dict[str, int]:
    try:
        return AutoTokenizer.from_pretrained(model, trust_remote_code=trust_remote_code).get_vocab()
    except (OSError, ValueError, TypeError, KeyError) as error:
        cause = f"Cannot load the tokenizer of '{model}' ({' '.join(str(error).split())[:150]})"
        raise UserError(cause, "save it beside the model", code="model_unloadable") from None


def _require_same_vocabulary(name: str, teacher: Mapping[str, int], student: Mapping[str, int]) -> None:
    """The tokenizers are compared, since the models of one family pad their embeddings to different sizes."""
    if differing := {token for token, _ in teacher.items() ^ student.items()}:
        token = min(differing)
        raise UserError(
            f"The vocabulary of the teacher {name} differs from the student's in {len(differing)} token(s): "
            f"{token!r:.40} is {teacher.get(token, 'missing')} there, and {student.get(token, 'missing')} here",
            "choose a teacher that has the student's tokenizer",
            code="vocabulary_differs",
        )
