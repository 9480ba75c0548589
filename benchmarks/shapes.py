"""The two kinds of step on which speed is measured."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from grpo_trainer.envs.arithmetic import Arithmetic

GROUP_SIZE = 8
LORA_RANK = 16
MAX_LENGTH = 512
GSM8K_ROWS = 8
"""So few that four steps take each once, and both sides answer the same ones."""


@dataclass(frozen=True)
class Shape:
    """A step's work. Each row has a `prompt`, which is a chat, and an `answer`."""

    rows: list[dict[str, Any]]
    prompts: int
    new_tokens: int
    lora: bool

    @property
    def episodes(self) -> int:
        return self.prompts * GROUP_SIZE


def shape_of(gsm8k: Path | None) -> Shape:
    """Short sums, with all weights trained; or, given the folder of GSM8K's train.jsonl, its problems under LoRA."""
    if gsm8k is None:
        rows = [{"prompt": each.messages, "answer": each.answer} for each in Arithmetic().train_problems()]
        return Shape(rows, prompts=4, new_tokens=16, lora=False)
    rows = [
        {"prompt": [{"role": "user", "content": each["question"]}], "answer": each["answer"].rpartition("#### ")[2]}
        for each in map(json.loads, (gsm8k / "train.jsonl").read_text().splitlines()[:GSM8K_ROWS])
    ]
    return Shape(rows, prompts=2, new_tokens=256, lora=True)
