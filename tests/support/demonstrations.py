"""Chats for SFT, and its loss written out by hand."""

import json

import torch
from transformers import AutoTokenizer

from tests.support.learning import config_of


def chat(*texts):
    """The user and the assistant speak in turn."""
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]


CHATS = [
    chat("Say a word.", "Word"),
    chat("Say a number.", "12345678", "Another?", "Nine"),
    chat("Say a word.", "Another word"),
    chat("Hi", "Hello", "Bye", "So soon?", "Yes", "Bye"),
    chat("Count.", "1 2 3"),
]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def records_of(run_dir):
    """The lines of metrics.jsonl: steps and evaluations, in their order."""
    return [json.loads(line) for line in (run_dir / "metrics.jsonl").read_text().splitlines()]


def sft_config(model, folder, rows, **flags):
    data = write_rows(folder / "rows.jsonl", rows)
    usual = {"algorithm": "sft", "eval_fraction": 0.0, "batch_size": 1, "gradient_accumulation_steps": len(rows)}
    return config_of(**usual | {"model_name": model, "data": data, "save_path": folder / "run"} | flags)


def ids_and_labels(folder, messages):
    """Under the tiny models' template, spelt out here: each message stands between <s> and </s>."""
    tokenizer, ids, labels = AutoTokenizer.from_pretrained(folder), [], []
    for message in messages:
        written = [*tokenizer.encode(message["content"], add_special_tokens=False), tokenizer.eos_token_id]
        ids += [tokenizer.bos_token_id, *written]
        labels += [-100, *(written if message["role"] == "assistant" else [-100] * len(written))]
    return ids, labels


def loss_by_hand(model, chats, aggregation="token"):
    """In plain transformers, a chat at a time."""
    losses = []
    for messages in chats:
        ids, labels = map(torch.tensor, ids_and_labels(model.name_or_path, messages))
        each = torch.nn.functional.cross_entropy(model(ids[None]).logits[0, :-1], labels[1:], reduction="none")
        losses.append(each[labels[1:] != -100])
    return torch.cat(losses).mean() if aggregation == "token" else torch.stack([each.mean() for each in losses]).mean()
