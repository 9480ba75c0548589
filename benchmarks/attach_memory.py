"""How much private memory a single-copy attach takes, beside a plain load of the same model.

Start `grpo-serve --model MODEL` on a CPU, then run this with the same model. Attaching resets the server's weights.
With --load-in-4bit, give the server that flag and --enable-lora. The shares are then of the model's size in 16 bits.
"""

import importlib
import json
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch
import tyro
from transformers import AutoModelForCausalLM

from grpo_trainer.bridge.trainer.factory import connect, open_bridge
from grpo_trainer.config.network import SERVER_PORT
from grpo_trainer.config.roles import TrainConfig
from grpo_trainer.distributed.ranks import Ranks
from grpo_trainer.model.base import load_base
from grpo_trainer.model.loading import meta_model


def private_bytes() -> int:
    """Anonymous memory: neither shared, nor a page of a file."""
    fields = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines() if "Rss" in line)
    return int(fields["RssAnon"].split()[0]) * 1024


@contextmanager
def growth() -> Iterator[list[int]]:
    """Samples of the growth, a millisecond apart. The last is taken at the end."""
    before, samples, done = private_bytes(), [0], threading.Event()

    def watch() -> None:
        while not done.wait(0.001):
            samples.append(private_bytes() - before)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield samples
    finally:
        done.set()
        watcher.join()
        samples.append(private_bytes() - before)


def whole_model(model: str, vllm_port: int) -> tuple[dict[str, int], int]:
    config = TrainConfig.from_flags(
        model_name=model, vllm_port=vllm_port, weight_bridge_mode="shared_vllm", single_copy=True
    )
    with growth() as attaching, open_bridge(config) as bridge:
        model_bytes = sum(parameter.nbytes for parameter in bridge.model.module.parameters())
    with growth() as loading:
        plain = AutoModelForCausalLM.from_pretrained(model, dtype=bridge.model.module.dtype)
        for parameter in plain.parameters():
            parameter.data.add_(0)  # As a training step would; until then it may be only a mapping of the file.

    return {"attach": attaching[-1], "attach_peak": max(attaching), "plain_load": loading[-1]}, model_bytes


def four_bit_base(model: str, vllm_port: int) -> tuple[dict[str, int], int]:
    """The attach maps the base, compares it with the files and proves it shared. An adapter comes on top."""
    importlib.import_module("bitsandbytes")
    importlib.import_module("grpo_trainer.bridge.trainer.lora")
    config = TrainConfig.from_flags(
        model_name=model, vllm_port=vllm_port, weight_bridge_mode="lora_only", single_copy=True, load_in_4bit=True
    )
    with ExitStack() as held:
        with growth() as attaching:
            connection = held.enter_context(connect(config))
        connection.open_bridge(connection.load_model())  # It ends the server's pause.
    with growth() as loading:
        _own_copy = load_base(connection.spec, Ranks())
    figures = {"attach": attaching[-1], "attach_peak": max(attaching), "own_copy": loading[-1]}
    return figures, 2 * meta_model(model, torch.bfloat16).num_parameters()


def main(model: str, vllm_port: int = SERVER_PORT, load_in_4bit: bool = False, as_json: bool = False) -> None:
    meta_model(model, torch.float32)  # Importing the architecture's code is no part of either figure.
    figures, model_bytes = (four_bit_base if load_in_4bit else whole_model)(model, vllm_port)
    shares = {name: size / model_bytes for name, size in figures.items()}
    if as_json:
        print(json.dumps(shares))
        return
    for name, size in figures.items():
        print(f"{name:<12} {size / 1e6:7.1f} MB  {shares[name]:.3f} of the model's {model_bytes / 1e6:.0f} MB")


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
