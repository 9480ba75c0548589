"""Which parameters a run trains."""

from torch import Tensor
from transformers import PreTrainedModel

from grpo_trainer.config.checks import layer_indices
from grpo_trainer.config.training import TrainingOptions
from grpo_trainer.models.architectures import layer_number


def trained_parameters(model: PreTrainedModel, options: TrainingOptions) -> dict[str, Tensor]:
    """Freezes the others."""
    if options.train_layer_indices is not None:
        count = model.config.get_text_config().num_hidden_layers
        wanted = layer_indices("train_layer_indices", options.train_layer_indices, count)
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(layer_number(name) in wanted)
    return {name: each for name, each in model.named_parameters() if each.requires_grad}
