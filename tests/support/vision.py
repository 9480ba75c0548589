"""Small random vision models with real processors and templates, and transformers' own way of showing them images."""

import json
from pathlib import Path

import numpy as np
import torch
from PIL import Image as Pillow
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoImageProcessor, AutoModelForImageTextToText, AutoProcessor

from grpo_trainer.base.pictures import encoded
from grpo_trainer.doctor.tiny import BOS, EOS, byte_tokenizer
from grpo_trainer.wire.images import Image
from tests.support.models import SECOND_EOS, TOWER, random_model, with_published_tower_names
from tests.support.templates import source_of

VOCAB_SIZE = 330
TILES = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
SCALED = {"do_rescale": True, "do_normalize": True, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
QWEN_PATCHES = {"patch_size": 4, "temporal_patch_size": 2, "merge_size": 2}
QWEN_TOKENS = ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>", "<|im_start|>", "<|im_end|>"]
# By family: the end of a turn, the other special tokens, and the template.
TOKENS = {
    "idefics3": (
        "<end_of_utterance>",
        ["<image>", "<fake_token_around_image>", "<global-img>", "<|im_start|>", *TILES],
        "smolvlm",
    ),
    "gemma3": (
        "<end_of_turn>",
        ["<image_soft_token>", "<start_of_image>", "<end_of_image>", "<start_of_turn>"],
        "gemma3",
    ),
    "qwen3_5": ("<|im_end|>", QWEN_TOKENS, "qwen3_5_nothink"),
    "qwen2_5_vl": ("<|im_end|>", QWEN_TOKENS, "qwen2_5_vl"),
}


def _idefics3(ids):
    text = random_model("llama", vocab_size=VOCAB_SIZE, pad_token_id=SECOND_EOS, tie_word_embeddings=False)
    wrapper = {"text_config": text.config}
    wrapper |= {"vision_config": TOWER | {"image_size": 32, "patch_size": 8}, "scale_factor": 2}
    wrapper |= {"image_token_id": ids("<image>"), "pad_token_id": SECOND_EOS}
    pixels = {"image_processor_type": "Idefics3ImageProcessor", "do_image_splitting": True}
    pixels |= {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
    return wrapper, {"processor_class": "Idefics3Processor", "image_seq_len": 4}, pixels


def _gemma3(ids):
    wrapper = {"text_config": random_model("gemma3", vocab_size=VOCAB_SIZE).config, "mm_tokens_per_image": 4}
    wrapper |= {"vision_config": TOWER | {"image_size": 16, "patch_size": 4, "vision_use_head": False}}
    wrapper |= {"image_token_index": ids("<image_soft_token>"), "boi_token_index": ids("<start_of_image>")}
    wrapper |= {"eoi_token_index": ids("<end_of_image>")}
    pixels = {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 16, "width": 16}}
    return wrapper, {"processor_class": "Gemma3Processor", "image_seq_length": 4}, pixels


def _qwen(ids, text_config, tower, processor):
    names = ("image_token_id", "video_token_id", "vision_start_token_id", "vision_end_token_id")
    tower |= {"depth": 1, "hidden_size": 64, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 128}
    wrapper = {"text_config": text_config, "vision_config": tower | {"patch_size": 4}}
    pixels = {"image_processor_type": "Qwen2VLImageProcessor", "size": {"shortest_edge": 64, "longest_edge": 2048}}
    return wrapper | dict(zip(names, map(ids, QWEN_TOKENS), strict=False)), processor, pixels | QWEN_PATCHES


def _qwen3_5(ids):
    tower = {"num_position_embeddings": 16, "deepstack_visual_indexes": []}
    text_config = random_model("qwen3_5_text", vocab_size=VOCAB_SIZE).config
    return _qwen(ids, text_config, tower, {"processor_class": "Qwen3VLProcessor"})


def _qwen2_5_vl(ids):
    sizes = {"vocab_size": VOCAB_SIZE, "hidden_size": 128, "intermediate_size": 192, "max_position_embeddings": 512}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    rope = {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [4, 6, 6]}
    text_config = sizes | {"rope_parameters": rope, "bos_token_id": BOS, "eos_token_id": EOS}
    tower = {"window_size": 16, "fullatt_block_indexes": []}
    return _qwen(ids, text_config, tower, {"processor_class": "Qwen2_5_VLProcessor"})


LAYOUTS = {"idefics3": _idefics3, "gemma3": _gemma3, "qwen3_5": _qwen3_5, "qwen2_5_vl": _qwen2_5_vl}


def save_vision_model(folder, family):
    end, special, template = TOKENS[family]
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"eos_token": end, "additional_special_tokens": special})
    if family == "gemma3":  # Its own tokenizer joins line breaks, also those around an image.
        tokenizer.add_tokens(["\n" * count for count in range(1, 5)])
    tokenizer.chat_template = source_of(template)
    tokenizer.save_pretrained(folder)
    if family == "gemma3":
        roles = dict(zip(("image_token", "boi_token", "eoi_token"), special, strict=False))
        path = Path(folder, "tokenizer_config.json")
        path.write_text(json.dumps(json.loads(path.read_text()) | {"extra_special_tokens": roles}))

    wrapper, processor, pixels = LAYOUTS[family](tokenizer.convert_tokens_to_ids)
    Path(folder, "processor_config.json").write_text(json.dumps(processor))
    Path(folder, "preprocessor_config.json").write_text(json.dumps(pixels | SCALED))
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(AutoConfig.for_model(family, **wrapper))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.05)
    model.generation_config.eos_token_id = tokenizer.eos_token_id
    model.save_pretrained(folder)
    if family == "gemma3":
        tensors = load_file(path := Path(folder, "model.safetensors"))
        save_file(with_published_tower_names(tensors), path, {"format": "pt"})
    return str(folder)


def picture(seed, width=40, height=24):
    return Pillow.fromarray(np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8))


def image(seed, width=40, height=24):
    return Image.of(encoded(picture(seed, width, height)))


def question(*items):
    """A chat of one message, from texts and pictures."""
    parts = [{"type": "text", "text": x} if isinstance(x, str) else {"type": "image", "image": x} for x in items]
    return [{"role": "user", "content": parts}]


def plain_inputs(folder, chat):
    """What transformers alone makes of a chat."""
    processor = AutoProcessor.from_pretrained(folder)
    processor.image_processor = AutoImageProcessor.from_pretrained(folder, backend="pil")
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    return dict(processor.apply_chat_template(chat, **options))


def logprobs_after(model, inputs, answer):
    """By the model's own forward pass, on one sequence."""
    answer, length = torch.tensor([answer]), inputs["input_ids"].shape[1]
    longer = {"input_ids": torch.cat([inputs["input_ids"], answer], 1)}
    for name in inputs.keys() & {"token_type_ids", "mm_token_type_ids", "attention_mask"}:
        longer[name] = torch.cat([inputs[name], torch.full_like(answer, name == "attention_mask")], 1)
    logits = model(**inputs | longer, use_cache=False).logits[0, length - 1 : -1].float()
    return logits.log_softmax(-1)[range(answer.shape[1]), answer[0]]
