"""Which parameters a run trains, and whether a checkpoint can be trained at all."""

from torch import Tensor
from transformers import PreTrainedModel

from grpo_trainer.config.checks import layer_indices
from grpo_trainer.config.training import TrainingOptions
from grpo_trainer.errors import UserError
from grpo_trainer.models.architectures import layer_number
from grpo_trainer.models.internals import has_frozen_quantised_layers, passes_gradients
from grpo_trainer.models.loading import load_config


def require_trainable(model_name: str) -> None:
    """Refuse a quantised checkpoint whose layers have no backward pass. It needs only config.json.

    Some devices would dequantise it, and others would skip those layers in the gradient, so all are refused alike.
    """
    config = load_config(model_name)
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
    raise UserError(
        f"'{model_name}' is quantised ({settings.get('quant_method', 'bitsandbytes')}), and {cause}",
        "train its bfloat16 checkpoint, which vLLM can quantise for sampling: --weight-bridge-mode lora_only, "
        "with --quantization fp8 on the server",
        code="model_quantised",
    )


def trained_parameters(model: PreTrainedModel, options: TrainingOptions) -> dict[str, Tensor]:
    """The parameters to optimise, by name. It freezes the others."""
    if has_frozen_quantised_layers(model) and not options.uses_lora:
        raise UserError(
            f"'{model.name_or_path}' is quantised, so its linear layers would never change",
            "use --weight-bridge-mode lora_only, or train its bfloat16 checkpoint",
            code="model_quantised",
        )
    if options.train_layer_indices is not None:
        count = model.config.get_text_config().num_hidden_layers
        wanted = layer_indices("train_layer_indices", options.train_layer_indices, count)
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(layer_number(name) in wanted)
    return {name: each for name, each in model.named_parameters() if each.requires_grad}
