"""The sizes in the config.json of published models, which tests cannot download."""

import json

SIZES = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads"
QWEN2 = {"model_type": "qwen2", "architectures": ["Qwen2ForCausalLM"], "max_position_embeddings": 32_768}
SMALL, LARGE = (
    {"vocab_size": 151_936, "tie_word_embeddings": True},
    {"vocab_size": 152_064, "tie_word_embeddings": False},
)
SHAPES = {
    "Qwen2.5-0.5B": ((896, 4864, 24, 14, 2), QWEN2 | SMALL),
    "Qwen2.5-1.5B": ((1536, 8960, 28, 12, 2), QWEN2 | SMALL),
    "Qwen2.5-3B": ((2048, 11008, 36, 16, 2), QWEN2 | SMALL),
    "Qwen2.5-7B": ((3584, 18944, 28, 28, 4), QWEN2 | LARGE),
    "Qwen2.5-14B": ((5120, 13824, 48, 40, 8), QWEN2 | LARGE),
    "Qwen2.5-32B": ((5120, 27648, 64, 40, 8), QWEN2 | LARGE),
    "Qwen2.5-72B": ((8192, 29568, 80, 64, 8), QWEN2 | LARGE),
    "Qwen3-0.6B": ((1024, 3072, 28, 16, 8), {"model_type": "qwen3", "head_dim": 128} | SMALL),
    "Llama-3.1-8B": ((4096, 14336, 32, 32, 8), {"model_type": "llama", "vocab_size": 128_256}),
    "gemma-3-1b": ((1152, 6912, 26, 4, 1), {"model_type": "gemma3_text", "head_dim": 256, "vocab_size": 262_144}),
    "SmolLM2-135M": ((576, 1536, 30, 9, 3), {"model_type": "llama", "vocab_size": 49_152, "tie_word_embeddings": True}),
}


def save_config_of(model, parent, **changes):
    """A folder that holds only the config.json of a model such as Qwen/Qwen2.5-7B-Instruct."""
    name = model.rpartition("/")[2].removesuffix("-Instruct")
    sizes, rest = SHAPES[name]
    (folder := parent / name).mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(dict(zip(SIZES, sizes, strict=True)) | rest | changes))
    return str(folder)
