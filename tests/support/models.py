"""Small random models with a byte-level tokenizer, and plain transformers as the independent reference."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig, PreTrainedTokenizerFast

BOS, EOS, SECOND_EOS = 256, 257, 258
VOCAB_SIZE = 300  # More than the tokenizer's 259, and no multiple of the 64 that vLLM pads to.
MAX_LEN = 512

CHAT_TEMPLATE = "{% for m in messages %}<s>{{ m.content }}</s>{% endfor %}{% if add_generation_prompt %}<s>{% endif %}"
SCALED_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 10000.0,
    "factor": 4.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
# Each has what makes its family awkward to share.
FAMILIES = {
    "llama": ("llama", {"tie_word_embeddings": True, "head_dim": 64, "rope_parameters": SCALED_ROPE}),
    "qwen2": ("qwen2", {"tie_word_embeddings": False}),
    "mistral": ("mistral", {"head_dim": 32, "sliding_window": 16}),
    "gemma2": (
        "gemma2",
        {"head_dim": 32, "sliding_window": 16, "final_logit_softcapping": 2.0, "attn_logit_softcapping": None},
    ),
}


def random_model(family, seed=0, **changes):
    model_type, features = FAMILIES[family]
    settings = {
        "vocab_size": VOCAB_SIZE,
        "hidden_size": 128,
        "intermediate_size": 192,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": MAX_LEN,
        "bos_token_id": BOS,
        "eos_token_id": EOS,
        "pad_token_id": None,
    }
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **settings | features | changes))
    with torch.no_grad():
        for parameter in model.parameters():  # Biases and norms start out constant, which would hide a mix-up.
            parameter.add_(torch.randn_like(parameter) * 0.05)
    return model.eval()


def byte_tokenizer():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>", "<end>"])
    special = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<end>", "pad_token": "<end>"}
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=CHAT_TEMPLATE, **special)


def save_random_model(folder, family, **changes):
    """Its generation config would make every sample equal, if a server applied it."""
    model = random_model(family, **changes)
    model.generation_config = GenerationConfig(
        do_sample=True, top_k=1, repetition_penalty=1.3, eos_token_id=[EOS, SECOND_EOS]
    )
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return str(folder)


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()


def plain_logprobs(model, prompt, answer, temperature=1.0):
    """One sequence, no cache and no padding."""
    logits = model(torch.tensor([prompt + answer], device=model.device)).logits[0, len(prompt) - 1 : -1].float()
    return (logits / temperature).log_softmax(-1)[range(len(answer)), answer].cpu()


@torch.no_grad()
def gap(model, prompt, answer, logprobs, temperature=1.0):
    return float((plain_logprobs(model, prompt, answer, temperature) - torch.tensor(logprobs)).abs().max())
