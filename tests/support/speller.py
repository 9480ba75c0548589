"""A tiny random model that writes a few letters and ends its turn, so that its replies can be sent back as text."""

import torch

from grpo_trainer.doctor.tiny import EOS, byte_tokenizer
from tests.support.models import random_model

# Under `thinking` the prompt opens the reasoning, which the template leaves out of earlier turns.
TEMPLATE = """\
{%- for m in messages %}<s>{{ m.role[0] }}:{{ m.content.split('</think>')[-1] }}</s>{% endfor %}
{%- if add_generation_prompt %}<s>a:{{ '<think>' if thinking }}{% endif %}"""


@torch.no_grad()
def save_speller(folder):
    """One dimension of the residual stream is held constant, and through it the head rules most tokens out."""
    model, tokenizer = random_model("llama", tie_word_embeddings=False), byte_tokenizer()
    model.model.embed_tokens.weight[:, 0] = 1
    for layer in model.model.layers:
        for projection in (layer.self_attn.o_proj, layer.mlp.down_proj):
            for parameter in projection.parameters():
                parameter[0] = 0
    model.lm_head.weight[:, 0] = -100
    model.lm_head.weight[[*tokenizer.encode("abcd"), EOS], 0] = 0
    tokenizer.chat_template = TEMPLATE
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)
