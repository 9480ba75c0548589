"""How much private memory a single-copy attach takes, beside a plain load of the same model.

Start `grpo-serve --model MODEL` on a CPU, then run this with the same model. Attaching resets the server's weights.
"""

import json
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
import tyro
from transformers import AutoModelForCausalLM

from grpo_trainer.bridge.trainer.factory import open_bridge
from grpo_trainer.config.network import SERVER_PORT
from grpo_trainer.config.roles import TrainConfig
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


def main(model: str, vllm_port: int = SERVER_PORT, as_json: bool = False) -> None:
    meta_model(model, torch.float32)  # Importing the architecture's code is no part of either figure.
    config = TrainConfig.from_flags(
        model_name=model, vllm_port=vllm_port, weight_bridge_mode="shared_vllm", single_copy=True
    )
    with growth() as attaching, open_bridge(config) as bridge:
        model_bytes = sum(parameter.nbytes for parameter in bridge.model.module.parameters())
    with growth() as loading:
        plain = AutoModelForCausalLM.from_pretrained(model, dtype=bridge.model.module.dtype)
        for parameter in plain.parameters():
            parameter.data.add_(0)  # As a training step would; until then it may be only a mapping of the file.

    figures = {"attach": attaching[-1], "attach_peak": max(attaching), "plain_load": loading[-1]}
    shares = {name: size / model_bytes for name, size in figures.items()}
    if as_json:
        print(json.dumps(shares))
        return
    for name, size in figures.items():
        print(f"{name:<12} {size / 1e6:7.1f} MB  {shares[name]:.3f} of the model's {model_bytes / 1e6:.0f} MB")


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
