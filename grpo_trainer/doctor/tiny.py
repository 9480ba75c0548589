"""A tiny random model, for a check that needs no download."""

from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, Qwen2Config

BOS, EOS = 256, 257
CHAT_TEMPLATE = "{% for m in messages %}<s>{{ m.content }}</s>{% endfor %}{% if add_generation_prompt %}<s>{% endif %}"


def byte_tokenizer() -> PreTrainedTokenizerFast:
    """A tokenizer with a token for each byte, which needs no download."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>", "<end>"])
    special = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<end>", "pad_token": "<end>"}
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=CHAT_TEMPLATE, **special)


def save_tiny_model(folder: Path) -> str:
    """It has what bridges get wrong: biases, a tied head, few KV heads, and a vocabulary that vLLM pads."""
    sizes = {"vocab_size": 300, "hidden_size": 512, "intermediate_size": 512, "max_position_embeddings": 512}
    heads = {"num_hidden_layers": 2, "num_attention_heads": 8, "num_key_value_heads": 2}
    config = Qwen2Config(**sizes, **heads, tie_word_embeddings=True, bos_token_id=BOS, eos_token_id=EOS)
    model = AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():  # Biases and norms start out constant, which would hide a mix-up.
            parameter.add_(torch.randn_like(parameter) * 0.02)
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return str(folder)
