"""The chat templates that TRL ships, each on a small tokenizer that has its markers as tokens."""

import importlib.util
import re
from pathlib import Path

from tokenizers import AddedToken

from grpo_trainer.doctor.tiny import byte_tokenizer

FOLDER = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
NAMES = sorted(each.stem for each in FOLDER.glob("*.jinja"))
MARKER = re.compile(r"<[|\uff5c][\w\u2581]+[|\uff5c]?>|<\w+\|>|</?[a-z_]{3,30}>|\[/?[A-Z_]{4,}\]|\[gMASK\]")
BUILT_FROM_ROLES = ["<|system|>", "<|user|>", "<|assistant|>", "<|tool|>"]


def source_of(name):
    return (FOLDER / f"{name}.jinja").read_text()


def tokenizer_for(name):
    """As in published tokenizers, tags in XML's style are added tokens, but not special ones."""
    tokenizer, source = byte_tokenizer(), source_of(name)
    markers = sorted({*MARKER.findall(source), *BUILT_FROM_ROLES, "<think>", "</think>"})
    tokenizer.add_tokens([AddedToken(each, special="|" in each or "[" in each, normalized=False) for each in markers])
    tokenizer.chat_template = source
    return tokenizer
