"""Memory and CPU time of a forward and backward pass over two long samples: in one pack, and one after the other.

The model is random, with one narrow layer, so that attention and its mask are most of the cost.
"""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import psutil
import torch
import tyro
from batch_memory import Cost, used_by
from training_pass import random_group
from transformers import AutoModelForCausalLM, Qwen2Config

from grpo_trainer.model.logprobs import Scorer

VOCABULARY = 300
PROMPT_TOKENS = 50


def one_pass(tokens: int, packed: bool) -> Cost:
    """Runs in a process of its own, so that it finds no memory that an earlier pass has freed."""
    torch.set_num_threads(1)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
    model = AutoModelForCausalLM.from_config(Qwen2Config(vocab_size=VOCABULARY, num_hidden_layers=1, **sizes))
    scorer, cost = Scorer(model.eval()), Cost()
    samples = random_group(VOCABULARY, PROMPT_TOKENS, tokens - PROMPT_TOKENS, size=2, seed=0)
    with used_by(psutil.Process(), cost):
        for pack in scorer.split(samples, 2 * tokens if packed else 0):
            with scorer.scoring(pack) as (logprobs, _):
                logprobs.sum().backward()
    return cost


def main(lengths: tuple[int, ...] = (4000, 16_000)) -> None:
    print(f"{'tokens':>10}{'':8}{'MB':>6}{'kB a token':>12}{'CPU s':>8}")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as process:
        for tokens in lengths:
            for name, packed in (("packed", True), ("alone", False)):
                cost = process.submit(one_pass, tokens, packed).result()
                memory = f"{cost.peak_bytes / 1e6:6.0f}{cost.peak_bytes / 2000 / tokens:12.1f}"
                print(f"2 x {tokens:6}{name:>8}{memory}{cost.cpu_seconds:8.1f}", flush=True)


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
