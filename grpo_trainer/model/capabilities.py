"""What a model can do, and so which of our shortcuts suit it."""

from dataclasses import dataclass

from transformers import GradientCheckpointingLayer, PreTrainedConfig, PreTrainedModel

from grpo_trainer.errors import Unsupported
from grpo_trainer.model.internals import (
    has_static_control_flow,
    is_marked_stateful,
    passes_gradients,
)
from grpo_trainer.model.loading import attention_for, load_config
from grpo_trainer.model.quantisation import DEQUANTISED_METHODS

_ATTENTION = {"full_attention", "sliding_attention"}


@dataclass(frozen=True)
class Capabilities:
    """What a model's architecture allows. A shortcut that these permit is still tried before it is used."""

    plain_cache: bool
    """Its only state is a key and a value for each token, which can be copied, padded and cut."""
    packs: bool
    """Samples can share a row. Not so where RoPE or attention depends on the row's length, which a trial would miss."""
    batches: bool
    """Samples can share a pass in some way, as those of a hybrid model can."""
    recomputes: bool
    """It has layers that gradient checkpointing can compute again."""
    static_control_flow: bool
    """Its Python does not depend on its tensors' values, so a CUDA graph can hold it."""
    eager_attention: bool
    """It caps its attention scores, which only transformers' eager kernel does."""
    has_experts: bool
    latent_attention: bool
    keys_are_values: bool
    """In some layers one projection gives both, as in Gemma 4 31B."""


def capabilities_of(model: PreTrainedModel) -> Capabilities:
    """Read the capabilities of a base model, which may be a meta model."""
    config = model.config.get_text_config()
    last_layer = config.per_layer_config[-1] if getattr(config, "is_heterogeneous", False) else config
    attends = hasattr(config, "num_attention_heads")  # RWKV and xLSTM do not, and list no layer types.
    plain = attends and set(getattr(config, "layer_types", None) or ()) <= _ATTENTION and not is_marked_stateful(model)
    rope = str(getattr(config, "rope_parameters", ""))
    by_length = "'dynamic'" in rope or "'longrope'" in rope or getattr(config, "attn_temperature_tuning", False)
    return Capabilities(
        plain_cache=plain,
        packs=plain and not by_length,
        batches=not by_length,
        recomputes=any(isinstance(module, GradientCheckpointingLayer) for module in model.modules()),
        static_control_flow=has_static_control_flow(model),
        eager_attention=attention_for(model.config) == "eager",
        has_experts=bool(experts_per_token(last_layer)),
        latent_attention=bool(getattr(last_layer, "kv_lora_rank", None)),
        keys_are_values=bool(getattr(last_layer, "attention_k_eq_v", False)),
    )


def experts_per_token(config: PreTrainedConfig) -> int:
    """0 for a dense model. Gemma 4 has a word of its own for it."""
    if getattr(config, "enable_moe_block", False):
        return config.top_k_experts
    return getattr(config, "num_experts_per_tok", None) or 0


def require_trainable(model_name: str, trust_remote_code: bool = False) -> None:
    """Refuse a quantised checkpoint whose layers have no backward pass. It needs only config.json.

    Some devices would dequantise it, and others would skip those layers in the gradient, so all are refused alike.
    """
    config = load_config(model_name, trust_remote_code)
    settings = getattr(config, "quantization_config", None)
    if not (settings := settings or getattr(config.get_text_config(), "quantization_config", None)):
        return
    try:
        if passes_gradients(settings):
            return
        cause = "transformers cannot compute gradients through such layers"
    except (ValueError, ImportError) as error:  # transformers loads an unknown kind's numbers without their scales.
        detail = str(error).strip().partition("\n")[0].partition(" - ")[0][:150]
        cause = f"transformers cannot load it so ({detail})"
    method = settings.get("quant_method", "bitsandbytes")
    raise Unsupported(
        f"'{model_name}' is quantised ({method}), and {cause}",
        "use --weight-bridge-mode lora_only, whose trainer dequantises it"
        if method in DEQUANTISED_METHODS
        else "train its bfloat16 checkpoint, which vLLM can quantise for sampling: --weight-bridge-mode lora_only, "
        "with --quantization fp8 on the server",
        code="model_quantised",
    )
