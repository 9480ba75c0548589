"""What our shortcuts need to know about a transformers model."""

from transformers import PreTrainedModel

_ATTENTION = {"full_attention", "sliding_attention"}


def keeps_plain_cache(model: PreTrainedModel) -> bool:
    """Whether its only state is a key and a value for each token, which can be copied, padded and cut."""
    layer_types = getattr(model.config.get_text_config(), "layer_types", None) or ()
    return not model._is_stateful and set(layer_types) <= _ATTENTION
