"""Gives a bridge's refusal its remedy: a bridge that the server says it can take for this model."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

from grpo_trainer.bridge.trainer.servers import ServerLink, Servers
from grpo_trainer.errors import Refused, Unsupported, UserError, is_unsupported
from grpo_trainer.wire.weights import Abilities

Way = Literal["share", "share base", "replace", "adapt"]
"""What was refused: single-copy, LoRA on the shared base, a broadcast, or an adapter."""


@contextmanager
def advising(servers: Servers, refused: Way) -> Iterator[None]:
    """Complete an `Unsupported` that has no remedy. Where it is raised, nobody knows which other bridge would work."""
    try:
        yield
    except (UserError, Refused) as error:
        if error.remedy or not is_unsupported(error) or not servers.links:
            raise
        raise Unsupported(error.cause, _ask(servers.links[0], refused), code=error.code) from None


def remedy_for(refused: Way, abilities: Abilities, quantised: bool) -> str:
    """The nearest bridge that works. A restart needs nothing of the engine, but cannot train quantised layers."""
    if refused == "share base" and abilities.adapts:
        return "pass --no-single-copy, so that the trainer loads a base of its own"
    if not quantised and refused != "replace" and abilities.replaces:
        return "use --weight-bridge-mode shared_vllm --use-shared-memory, which trains all weights and copies them"
    if not quantised:
        return "use --weight-bridge-mode none, which starts the server again on each version"
    if refused != "adapt" and abilities.adapts:
        return "use --weight-bridge-mode lora_only with --no-single-copy"
    return "serve and train the model without quantisation"


def _ask(link: ServerLink, refused: Way) -> str:
    try:
        return remedy_for(refused, link.ask("abilities", Abilities), bool(link.served.quantization))
    except (UserError, Refused):  # The first error matters more.
        return "run grpo-doctor on this model, which tries each bridge"
