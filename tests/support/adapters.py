"""Adapters as an SFT run leaves them: made and saved by plain peft."""

import peft
import torch
from transformers import AutoTokenizer

from tests.support.models import load

TEMPLATE = "{% for m in messages %}Q: {{ m.content }}<stop>{% endfor %}A:"
NEW_TOKEN = 259
"""The id of <stop>. The base has spare rows, as Qwen's have, so this token needs no new embedding."""


def save_adapter(folder, base, grown_by=0, tokenizer=True, **settings):
    """Returns the model that it was saved from. `base` is a folder, or a model that was loaded from one.

    Its tokenizer has a template of its own, and ends a turn with a new token.
    """
    model = base if isinstance(base, torch.nn.Module) else load(base)
    torch.manual_seed(1)
    own = AutoTokenizer.from_pretrained(model.name_or_path)
    own.add_special_tokens({"eos_token": "<stop>"})
    own.chat_template = TEMPLATE
    if grown_by:
        size = len(model.get_input_embeddings().weight) + grown_by
        own.add_tokens([f"<new{number}>" for number in range(len(own), size)])
        model.resize_token_embeddings(size, mean_resizing=False)
    usual = {"r": 4, "lora_alpha": 6, "target_modules": ["q_proj", "down_proj"], "task_type": "CAUSAL_LM"}
    adapted = peft.get_peft_model(model, peft.LoraConfig(**usual | settings)).eval()
    with torch.no_grad():
        for name, parameter in adapted.named_parameters():
            if parameter.requires_grad and "vision" not in name:  # Training on text gives a tower no gradient.
                parameter.add_(torch.randn_like(parameter) * 0.1)
    adapted.save_pretrained(folder)
    if tokenizer:
        own.save_pretrained(folder)
    return adapted
