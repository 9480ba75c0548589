"""Small random models with a byte-level tokenizer, and plain transformers as the independent reference."""

from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification, GenerationConfig

from grpo_trainer.doctor.tiny import BOS, EOS, byte_tokenizer

SECOND_EOS = 258
VOCAB_SIZE = 300  # More than the tokenizer's 259, and no multiple of the 64 that vLLM pads to.
MAX_LEN = 512

SCALED_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 10000.0,
    "factor": 4.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {"rope_type": "yarn", "rope_theta": 10000.0, "factor": 4.0, "original_max_position_embeddings": 128}
MIXED_LAYERS = ["sliding_attention", "full_attention"]
# Each has what makes its family awkward to share.
FAMILIES = {
    "llama": ("llama", {"tie_word_embeddings": True, "head_dim": 64, "rope_parameters": SCALED_ROPE}),
    "qwen2": ("qwen2", {"tie_word_embeddings": False}),
    "mistral": ("mistral", {"head_dim": 32, "sliding_window": 16}),
    "gemma2": (
        "gemma2",
        {"head_dim": 32, "sliding_window": 16, "final_logit_softcapping": 2.0, "attn_logit_softcapping": None},
    ),
    "qwen3": ("qwen3", {"tie_word_embeddings": True, "head_dim": 64, "rope_parameters": YARN}),
    "gemma": ("gemma", {"head_dim": 64, "num_key_value_heads": 1}),
    "gemma3": ("gemma3_text", {"head_dim": 32, "sliding_window": 16, "layer_types": MIXED_LAYERS}),
    "granite": ("granite", {"logits_scaling": 0.5, "embedding_multiplier": 3.0, "attention_multiplier": 0.3}),
    "phi3": ("phi3", {}),
    "olmo2": ("olmo2", {}),
    "gpt2": ("gpt2", {"n_inner": 192}),
    "gpt_neox": ("gpt_neox", {"num_key_value_heads": 4}),
    "qwen3_moe": (
        "qwen3_moe",
        {"head_dim": 32, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64},
    ),
}


def random_model(family, seed=0, noise=0.05, **changes):
    model_type, features = FAMILIES.get(family, (family, {}))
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
            parameter.add_(torch.randn_like(parameter) * noise)
    return model.eval()


def save_random_model(folder, family, **changes):
    """Its generation config would make every sample equal, if a server applied it."""
    model = random_model(family, **changes)
    model.generation_config = GenerationConfig(
        do_sample=True, top_k=1, repetition_penalty=1.3, eos_token_id=[EOS, SECOND_EOS]
    )
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return str(folder)


def save_reward_model(folder):
    config = random_model("qwen2", num_labels=1, pad_token_id=SECOND_EOS).config
    AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return str(folder)


def load(folder):
    """A model, or an adapter on its base."""
    if (Path(folder) / "adapter_config.json").exists():
        from peft import AutoPeftModelForCausalLM

        return AutoPeftModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()


def plain_logprobs(model, prompt, answer, temperature=1.0):
    """One sequence, no cache and no padding."""
    logits = model(torch.tensor([prompt + answer], device=model.device)).logits[0, len(prompt) - 1 : -1].float()
    return (logits / temperature).log_softmax(-1)[range(len(answer)), answer].cpu()


@torch.no_grad()
def gap(model, prompt, answer, logprobs, temperature=1.0):
    return float((plain_logprobs(model, prompt, answer, temperature) - torch.tensor(logprobs)).abs().max())
