"""Opens the bridge that a config asks for."""

from collections.abc import Iterator
from contextlib import contextmanager

from grpo_trainer.bridge.interface import Bridge
from grpo_trainer.bridge.link import ServerLink
from grpo_trainer.bridge.single_copy import SingleCopyBridge
from grpo_trainer.config.roles import TrainConfig
from grpo_trainer.errors import UserError


@contextmanager
def open_bridge(config: TrainConfig) -> Iterator[Bridge]:
    link = ServerLink(config.server_url, config.model_name)
    if link.served.dtype == "float16":
        raise UserError("The server's weights are float16, in which gradients underflow; serve bfloat16 or float32.")
    with link.attached() as attached:
        yield SingleCopyBridge(link, config.model_name, attached.pristine)
