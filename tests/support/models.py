"""Small random models with a byte-level tokenizer, and plain transformers as the independent reference."""

import json
import re
from copy import deepcopy
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    GenerationConfig,
)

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

# The heads of linear and of latent attention have their published sizes, as vLLM's CPU kernels take no others.
LINEAR_ATTENTION = {
    "head_dim": 64,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 10000.0,
        "partial_rotary_factor": 0.25,
        "mrope_section": [3, 3, 2],
        "mrope_interleaved": True,
    },
}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 64}
GEMMA4 = {
    "head_dim": 32,
    "global_head_dim": 64,
    "sliding_window": 16,
    "final_logit_softcapping": 30.0,
    "pad_token_id": SECOND_EOS,
    "vocab_size_per_layer_input": VOCAB_SIZE,
}
RECENT_FAMILIES = {
    "qwen3_5_text": ("qwen3_5_text", LINEAR_ATTENTION),
    "qwen3_5": ("qwen3_5_text", LINEAR_ATTENTION | {"tie_word_embeddings": True}),
    "qwen3_5_moe": (
        "qwen3_5_moe_text",
        LINEAR_ATTENTION | EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 64},
    ),
    "gemma3_wrapped": FAMILIES["gemma3"],
    # As E2B and E4B: an embedding for each layer, and last layers that use the keys and values of earlier ones.
    "gemma4": (
        "gemma4_text",
        GEMMA4
        | {"num_hidden_layers": 4, "layer_types": MIXED_LAYERS * 2, "num_kv_shared_layers": 2}
        | {"hidden_size_per_layer_input": 32, "use_double_wide_mlp": True},
    ),
    # As 31B: in a layer of full attention, one projection gives both the keys and the values.
    "gemma4_31b": (
        "gemma4_text",
        GEMMA4
        | {"layer_types": MIXED_LAYERS, "hidden_size_per_layer_input": 0}
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    ),
    "gpt_oss": (
        "gpt_oss",
        {"head_dim": 64, "num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 16}
        | {"rope_parameters": YARN | {"beta_fast": 32.0, "beta_slow": 1.0, "truncate": False}},
    ),
    "deepseek_v3": (
        "deepseek_v3",
        EXPERTS
        | {"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 1}
        | {"num_key_value_heads": 4, "q_lora_rank": 64, "topk_method": "noaux_tc", "scoring_func": "sigmoid"}
        | {"rope_parameters": YARN | {"beta_fast": 32.0, "beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0}},
    ),
}
TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
QWEN_WRAPPER = {
    "vision_config": {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 128}
    | {"patch_size": 4, "num_position_embeddings": 16, "deepstack_visual_indexes": []},
}
GEMMA4_WRAPPER = {"vision_config": TOWER | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 16}}
# The families that are published inside a multimodal wrapper: its type, its settings, and its processor's class.
WRAPPERS = {
    "qwen3_5": ("qwen3_5", QWEN_WRAPPER, "Qwen3VLProcessor"),
    "qwen3_5_moe": ("qwen3_5_moe", QWEN_WRAPPER, "Qwen3VLProcessor"),
    "gemma3_wrapped": (
        "gemma3",
        {"vision_config": TOWER | {"image_size": 16, "patch_size": 4, "vision_use_head": False}}
        | {"mm_tokens_per_image": 4},
        "Gemma3Processor",
    ),
    "gemma4": ("gemma4", GEMMA4_WRAPPER, "Gemma4Processor"),
    "gemma4_31b": ("gemma4", GEMMA4_WRAPPER, "Gemma4Processor"),
}
PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")


def random_model(family, seed=0, noise=0.05, **changes):
    model_type, features = (FAMILIES | RECENT_FAMILIES).get(family, (family, {}))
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
    config = AutoConfig.for_model(model_type, **settings | features | changes)
    if family in WRAPPERS:
        wrapper, parts, _ = WRAPPERS[family]
        whole = AutoConfig.for_model(
            wrapper, text_config=config, tie_word_embeddings=config.tie_word_embeddings, **deepcopy(parts)
        )
        model = AutoModelForImageTextToText.from_config(whole)
    else:
        model = AutoModelForCausalLM.from_config(config)
    stored_buffers = [each for name, each in model.named_buffers() if name.endswith(("_scalar", "correction_bias"))]
    with torch.no_grad():
        # Biases and norms start out constant, which would hide a mix-up.
        for tensor in (*model.parameters(), *stored_buffers):
            tensor.add_(torch.randn_like(tensor) * noise)
    return model.eval()


def save_random_model(folder, family, **changes):
    """Its generation config would make every sample equal, if a server applied it."""
    model = random_model(family, **changes)
    model.generation_config = GenerationConfig(
        do_sample=True, top_k=1, repetition_penalty=1.3, eos_token_id=[EOS, SECOND_EOS]
    )
    # Qwen3.5 is published with each layer's experts in one tensor, as transformers holds them.
    model.save_pretrained(folder, save_original_format=family != "qwen3_5_moe")
    byte_tokenizer().save_pretrained(folder)
    if family in WRAPPERS:
        _lay_out_as_published(Path(folder), family)
    return str(folder)


def with_published_tower_names(tensors):
    """Gemma 3 is older than transformers' present names."""
    return {re.sub(r"^vision_tower\.(?!vision_model)", "vision_tower.vision_model.", x): tensors[x] for x in tensors}


def _lay_out_as_published(folder, family):
    for name in PROCESSOR_FILES:
        (folder / name).write_text(json.dumps({"processor_class": WRAPPERS[family][2]}))
    tensors = load_file(folder / "model.safetensors")
    if family == "gemma3_wrapped":
        tensors = with_published_tower_names(tensors)
    if family.startswith("qwen3_5"):  # A head for speculative decoding, which transformers does not load.
        tensors["mtp.fc.weight"] = torch.randn(128, 256)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def save_reward_model(folder):
    config = random_model("qwen2", num_labels=1, pad_token_id=SECOND_EOS).config
    AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return str(folder)


def load(folder):
    """A model, or an adapter on its base. A multimodal wrapper is loaded whole."""
    if (adapter := Path(folder) / "adapter_config.json").exists():
        from peft import AutoPeftModelForCausalLM, PeftModel

        if _is_wrapped(base := json.loads(adapter.read_text())["base_model_name_or_path"]):
            return PeftModel.from_pretrained(load(base), folder).eval()
        return AutoPeftModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
    kind = AutoModelForImageTextToText if _is_wrapped(folder) else AutoModelForCausalLM
    return kind.from_pretrained(folder, dtype=torch.float32).eval()


def _is_wrapped(folder):
    return hasattr(AutoConfig.from_pretrained(folder), "vision_config")


def plain_logprobs(model, prompt, answer, temperature=1.0):
    """One sequence, no cache and no padding."""
    logits = model(torch.tensor([prompt + answer], device=model.device)).logits[0, len(prompt) - 1 : -1].float()
    return (logits / temperature).log_softmax(-1)[range(len(answer)), answer].cpu()


@torch.no_grad()
def gap(model, prompt, answer, logprobs, temperature=1.0):
    return float((plain_logprobs(model, prompt, answer, temperature) - torch.tensor(logprobs)).abs().max())
