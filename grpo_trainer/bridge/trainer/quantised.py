"""What a quantised base allows: which bridges can train on it, and whether the trainer can share it."""

from grpo_trainer.bridge.trainer.servers import ServerLink
from grpo_trainer.errors import Unsupported, UserError
from grpo_trainer.model.capabilities import require_trainable
from grpo_trainer.model.quantisation import require_unquantised
from grpo_trainer.model.spec import ModelSpec


def require_same_base(link: ServerLink, spec: ModelSpec) -> None:
    """Refuse a base that cannot be trained on, or that only one side holds in 4 bits."""
    if not spec.lora:
        require_unquantised(spec.name)
    if spec.stored_quantisation:  # Then both sides read the same quantised values.
        if not (spec.four_bit_kind or spec.dequantises):
            require_trainable(spec.name, spec.trust_remote_code)
    elif spec.load_in_4bit != link.served.in_four_bits:
        one, other = ("The trainer", link.peer) if spec.load_in_4bit else (link.peer, "the trainer")
        raise UserError(
            f"{one} holds the base in 4 bits and {other} does not, so their log-probs would fail the probe",
            "give --load-in-4bit to both or to neither" + ("" if spec.lora else "; it is for lora_only"),
            code="quantisation_differs",
        )


def require_shareable(spec: ModelSpec, workers: int) -> None:
    """Refuse to map a quantised base, unless it has 4 bits and one worker holds all of it."""
    if spec.four_bit_kind and workers > 1:
        cause = "A 4-bit base cannot be shared with several workers"
    elif spec.stored_quantisation and not spec.four_bit_kind:
        cause = f"'{spec.name}' is quantised ({spec.stored_quantisation['quant_method']}), so it cannot be shared"
    else:
        return
    raise Unsupported(cause, code="model_quantised")
