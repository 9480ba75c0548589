"""What vllm-bnb-plugin cannot serve in 4 bits, found from config.json before vLLM starts. It needs no torch."""

from grpo_trainer.errors import Unsupported, UserError
from grpo_trainer.model.quantisation import BLOCK_SIZE, installed_release, require_bitsandbytes, text_settings

PLUGIN_RELEASE = (0, 0, 3)
"""We patch its private names, so no other will do."""


def has_plugin() -> bool:
    return installed_release("vllm-bnb-plugin") == PLUGIN_RELEASE


def require_servable(model_name: str, workers: int) -> None:
    """Refuse a 4-bit model that the plugin would fail on, or would hold in other bytes than a trainer does."""
    require_bitsandbytes()
    if not has_plugin():
        wanted = "vllm-bnb-plugin=={}.{}.{}".format(*PLUGIN_RELEASE)
        raise UserError(f"A 4-bit model on vLLM needs {wanted}", f"run pip install {wanted}", code="not_installed")
    settings = text_settings(model_name)
    stored = settings["quantization_config"]
    if (storage := stored.get("bnb_4bit_quant_storage") or "uint8") != "uint8":
        raise Unsupported(
            f"'{model_name}' has its 4 bits packed in {storage}, and vLLM reads only uint8",
            "use its 16-bit checkpoint with --load-in-4bit, or --engine transformers",
            code="four_bit_unsupported",
        )
    if stored and workers > 1:
        raise Unsupported(
            f"'{model_name}' is saved in 4 bits, so vLLM cannot split it between workers",
            "use --tensor-parallel-size 1, or its 16-bit checkpoint with --load-in-4bit",
            code="four_bit_unsupported",
        )
    # Each worker quantises its own columns of the attention's and the MLP's last layers.
    heads, head_size = settings.get("num_attention_heads", 0), settings.get("head_dim")
    for width in (heads * head_size if head_size else settings.get("hidden_size"), settings.get("intermediate_size")):
        if workers > 1 and isinstance(width, int) and width % (workers * BLOCK_SIZE):
            raise Unsupported(
                f"{workers} workers would cut the rows of {width} values in '{model_name}' inside a block of "
                f"{BLOCK_SIZE}, and so hold other 4-bit values than a trainer",
                "use a smaller --tensor-parallel-size",
                code="four_bit_unsupported",
            )
