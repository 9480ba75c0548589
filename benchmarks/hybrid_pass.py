"""Forward and backward over a group on a hybrid model: one sequence at a time, and by each packer. They take turns.

The default model has random weights and Qwen3.5-0.8B's widths, with a sixth of its layers and of its vocabulary.
"""

import random
import statistics
import time

import numpy as np
import torch
import tyro
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel

from grpo_trainer.base.devices import default_device, synchronize
from grpo_trainer.config.roles import TrainConfig
from grpo_trainer.model.loading import load_model
from grpo_trainer.model.logprobs import Scorer
from grpo_trainer.model.packers import PaddedPacker
from grpo_trainer.wire.episodes import Sample

SIXTH_OF_QWEN3_5 = {
    **{"vocab_size": 248_320 // 6, "hidden_size": 1024, "intermediate_size": 3584, "tie_word_embeddings": True},
    **{"num_hidden_layers": 4, "layer_types": ["linear_attention"] * 3 + ["full_attention"]},
    **{"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 256},
    **{"linear_num_key_heads": 16, "linear_num_value_heads": 16},
}


def load(model: str | None, dtype: torch.dtype) -> PreTrainedModel:
    if model:
        return load_model(model, dtype, default_device())
    torch.manual_seed(0)
    config = AutoConfig.for_model("qwen3_5_text", **SIXTH_OF_QWEN3_5)
    return AutoModelForCausalLM.from_config(config, dtype=dtype).to(default_device()).eval()


def uneven_group(vocab_size: int, prompt_tokens: int, answer_tokens: int, size: int) -> list[Sample]:
    """Its answers share nothing but the prompt, and have from half to one and a half times `answer_tokens`."""
    rng = random.Random(0)
    prompt = rng.choices(range(vocab_size), k=prompt_tokens)
    lengths = np.linspace(answer_tokens / 2, answer_tokens * 3 / 2, size).round().astype(int)
    rows = [np.array(prompt + rng.choices(range(vocab_size), k=length)) for length in lengths]
    return [
        Sample(row, np.arange(prompt_tokens, len(row))).with_arrays(advantages=(-1.0) ** number)
        for number, row in enumerate(rows)
    ]


def main(
    model: str | None = None,
    dtype: str = "float32",
    group_size: int = 8,
    prompt_tokens: int = 256,
    answer_tokens: int = 64,
    rounds: int = 3,
    cpu_time: bool = False,
) -> None:
    """
    Args:
        cpu_time: Count this process's CPU time, for a busy machine and OMP_NUM_THREADS=1.
    """
    policy, budget = load(model, getattr(torch, dtype)), TrainConfig.from_flags(model_name="").token_budget
    scorer, clock = Scorer(policy), time.process_time if cpu_time else time.perf_counter
    if not scorer.packs:
        raise SystemExit("No packer suits this model, so there is nothing to compare.")
    samples = uneven_group(policy.config.get_text_config().vocab_size, prompt_tokens, answer_tokens, group_size)
    padded = PaddedPacker(policy)
    ways = {"one at a time": (padded, 0), padded.name: (padded, budget), scorer.packer.name: (scorer.packer, budget)}

    def timed_pass(way: str, samples: list[Sample]) -> tuple[float, int, torch.Tensor]:
        scorer.packer, max_tokens = ways[way]
        policy.zero_grad()
        started = clock()
        for pack in (packs := scorer.split(samples, max_tokens)):
            with scorer.scoring(pack) as (logprobs, _):
                advantages = logprobs.new_tensor(np.concatenate([each.arrays["advantages"] for each in pack.samples]))
                (-(advantages * logprobs).sum() / (len(samples) * answer_tokens)).backward()
        synchronize(policy.device)
        seconds = clock() - started
        return seconds, len(packs), torch.cat([p.grad.flatten() for p in policy.parameters() if p.grad is not None])

    timed_pass(scorer.packer.name, samples[:2])  # It warms up.
    seconds: dict[str, list[float]] = {way: [] for way in ways}
    notes = {}
    for _ in range(rounds):
        expected = None
        for way in ways:
            taken, passes, gradient = timed_pass(way, samples)
            expected = gradient if expected is None else expected
            seconds[way].append(taken)
            notes[way] = f"{passes:6}  {float((gradient - expected).norm() / expected.norm()):.1e}"
    print(f"{'':<18} seconds  speed-up (least to most)  passes  gradient's distance, of its norm")
    for way, own in seconds.items():
        ratios = [plain / taken for plain, taken in zip(seconds["one at a time"], own, strict=True)]
        speed = f"{statistics.median(ratios):8.2f} ({min(ratios):5.2f} to {max(ratios):4.2f})"
        print(f"{way:<18} {statistics.median(own):7.2f}  {speed}  {notes[way]}")


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
