"""Forward and backward over groups with long prompts: packed, beside one sequence at a time. The two take turns."""

import random
import statistics
import time

import numpy as np
import torch
import tyro

from grpo_trainer.base.devices import default_device, synchronize
from grpo_trainer.config.roles import TrainConfig
from grpo_trainer.model.loading import load_model
from grpo_trainer.model.logprobs import Scorer
from grpo_trainer.wire.episodes import Sample


def random_group(vocab_size: int, prompt_tokens: int, answer_tokens: int, size: int, seed: int) -> list[Sample]:
    """Its answers share nothing but the prompt, and each has an advantage."""
    rng = random.Random(seed)
    prompt, trained = (
        rng.choices(range(vocab_size), k=prompt_tokens),
        range(prompt_tokens, prompt_tokens + answer_tokens),
    )
    return [
        Sample(np.array(prompt + rng.choices(range(vocab_size), k=answer_tokens)), np.array(trained)).with_arrays(
            advantages=(-1.0) ** number
        )
        for number in range(size)
    ]


def main(
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    dtype: str = "float32",
    groups: int = 1,
    group_size: int = 8,
    prompt_tokens: int = 512,
    answer_tokens: int = 64,
    rounds: int = 3,
    cpu_time: bool = False,
) -> None:
    """
    Args:
        cpu_time: Count this process's CPU time, for a busy machine and OMP_NUM_THREADS=1.
    """
    config, policy = (
        TrainConfig.from_flags(model_name=model),
        load_model(model, getattr(torch, dtype), default_device()),
    )
    scorer, clock = Scorer(policy), time.process_time if cpu_time else time.perf_counter
    if not scorer.packs:
        raise SystemExit("This model cannot be packed, so there is nothing to compare.")
    shape = policy.config.get_text_config().vocab_size, prompt_tokens, answer_tokens, group_size
    samples = [each for seed in range(groups) for each in random_group(*shape, seed)]

    def timed_pass(packs: bool, samples: list[Sample]) -> tuple[float, torch.Tensor]:
        scorer.packs = packs
        policy.zero_grad()
        started = clock()
        for pack in scorer.split(samples, config.token_budget):
            with scorer.scoring(pack) as (logprobs, _):
                advantages = logprobs.new_tensor(np.concatenate([each.arrays["advantages"] for each in pack.samples]))
                (-(advantages * logprobs).sum() / (len(samples) * answer_tokens)).backward()
        synchronize(policy.device)
        return clock() - started, torch.cat([each.grad.flatten() for each in policy.parameters()])

    timed_pass(True, samples[:2])  # It warms up.
    plain, packed = [], []
    for _ in range(rounds):
        (theirs, expected), (ours, gradient) = timed_pass(False, samples), timed_pass(True, samples)
        plain.append(theirs)
        packed.append(ours)
    for name, packs, seconds in (("plain", False, plain), ("packed", True, packed)):
        scorer.packs = packs
        tokens = sum(len(each.tokens) for each in scorer.split(samples, config.token_budget))
        print(f"{name:<9} {statistics.median(seconds):6.2f} s  {tokens} tokens through the model")
    ratios = [theirs / ours for theirs, ours in zip(plain, packed, strict=True)]
    print(f"{'speed-up':<9} {statistics.median(ratios):6.2f}    from {min(ratios):.2f} to {max(ratios):.2f}")
    print(f"The gradients differ by {float((gradient - expected).norm() / expected.norm()):.1e} of their norm.")


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
