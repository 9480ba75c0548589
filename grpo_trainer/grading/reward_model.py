"""A sequence classifier as a grader."""

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from grpo_trainer.engines.prompts.forms import text_of
from grpo_trainer.engines.prompts.template import ChatTemplate
from grpo_trainer.errors import UserError
from grpo_trainer.grading.calling import Convention, Signature
from grpo_trainer.wire.grading import Failure, Grade, Graded, Item, ScoreRequest
from grpo_trainer.wire.images import with_image_parts

BATCH_SIZE = 16


class RewardModel:
    """Scores chats with a model that has a classification head."""

    signature = Signature([Convention(batched=True)])

    def __init__(self, name: str, trust_remote_code: bool = False) -> None:
        on_gpu = torch.cuda.is_available()
        self._tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=trust_remote_code, padding_side="right")
        self._model, loading = AutoModelForSequenceClassification.from_pretrained(
            name,
            dtype="auto" if on_gpu else torch.float32,
            device_map="cuda" if on_gpu else "cpu",
            trust_remote_code=trust_remote_code,
            output_loading_info=True,
        )
        config = self._model.config
        self._template = ChatTemplate(self._tokenizer)
        if missing := sorted(loading["missing_keys"]):  # transformers would grade with a random head.
            raise UserError(
                f"'{name}' has no {missing[0]}, so it is no reward model",
                "give a sequence classifier",
                code="not_a_reward_model",
            )
        if config.num_labels > 2:
            raise UserError(
                f"'{name}' has {config.num_labels} labels",
                "give a reward model with one or two",
                code="not_a_reward_model",
            )
        self._limit = min(self._tokenizer.model_max_length, getattr(config, "max_position_embeddings", 2**31))
        self._batch_size = 1 if config.pad_token_id is None else BATCH_SIZE  # It finds a row's end by that id.

    @torch.no_grad()
    def grade(self, request: ScoreRequest, convention: Convention) -> Graded:
        inputs = [self._encoded(item) for item in request.items]
        lengths = [len(each["input_ids"]) for each in inputs]
        grades: list[Grade] = [Failure(f"{each} tokens are over the reward model's {self._limit}") for each in lengths]
        fitting = sorted((at for at, each in enumerate(lengths) if each <= self._limit), key=lengths.__getitem__)
        for start in range(0, len(fitting), self._batch_size):
            rows = fitting[start : start + self._batch_size]
            logits = self._model(**self._padded([inputs[at] for at in rows])).logits.float()
            scores = logits[:, 0] if logits.shape[1] == 1 else logits.softmax(-1)[:, 1]
            for at, score in zip(rows, scores, strict=True):
                grades[at] = float(score) if score.isfinite() else Failure("the reward model's score is not finite")
        return Graded(grades)

    def _encoded(self, item: Item) -> dict[str, list[int]]:
        prompt, completion = item["prompt"], item["completion"]
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        messages = with_image_parts(messages, lambda _: {"type": "text", "text": ""})  # A classifier reads text.
        if self._tokenizer.chat_template:
            chat = [*messages, {"role": "assistant", "content": completion}]
            ids = self._template.encode(chat, {}, generation_prompt=False).ids
            return {"input_ids": ids, "attention_mask": [1] * len(ids)}
        asked = "\n".join(text_of(each.get("content")) for each in messages)
        return dict(self._tokenizer(asked, completion, split_special_tokens=True))

    def _padded(self, rows: list[dict[str, list[int]]]) -> dict[str, torch.Tensor]:
        width, fill = max(len(row["input_ids"]) for row in rows), {"input_ids": self._model.config.pad_token_id}
        return {
            key: torch.tensor(
                [row[key] + [fill.get(key, 0)] * (width - len(row[key])) for row in rows], device=self._model.device
            )
            for key in rows[0]
        }
