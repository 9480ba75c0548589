"""The embedded engine beside `transformers.generate`, on the same groups of sums. The two take turns."""

import asyncio
import random
import statistics
import time
from collections.abc import Callable

import torch
import tyro
from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase

from grpo_trainer.config.roles import ServeConfig
from grpo_trainer.engines.embedded.engine import EmbeddedEngine
from grpo_trainer.engines.embedded.server import load_engine
from grpo_trainer.model.loading import load_model
from grpo_trainer.wire.generation import Sampling


def sums(tokenizer: PreTrainedTokenizerBase, count: int, rng: random.Random) -> list[list[int]]:
    questions = [f"What is {rng.randint(1, 20)} + {rng.randint(1, 20)}?" for _ in range(count)]
    chats = [[{"role": "user", "content": each}] for each in questions]
    return tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]


async def with_engine(engine: EmbeddedEngine, prompts: list[list[int]], sampling: Sampling) -> int:
    """Returns how many tokens were sampled."""
    groups = await asyncio.gather(*(engine.generate(each, sampling) for each in prompts))
    return sum(len(each.token_ids) for group in groups for each in group.completions)


def with_transformers(model: PreTrainedModel, prompts: list[list[int]], sampling: Sampling, eos: int) -> int:
    """Likewise, in one batch. It is spared the log-probs and the text, which the engine returns."""
    width = max(map(len, prompts))
    ids = torch.tensor([[-1] * (width - len(each)) + each for each in prompts], device=model.device)
    settings = GenerationConfig(
        do_sample=True,
        top_k=0,
        num_return_sequences=sampling.n,
        max_new_tokens=sampling.max_tokens,
        min_new_tokens=sampling.min_tokens,
        eos_token_id=eos,
        pad_token_id=eos,
    )
    with torch.inference_mode():
        rows = model.generate(ids.clamp(min=0), attention_mask=(ids >= 0).long(), generation_config=settings)
    return sum(row.index(eos) + 1 if eos in row else len(row) for row in rows[:, width:].tolist())


def main(
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    prompts: int = 4,
    group_size: int = 8,
    new_tokens: int = 16,
    full_length: bool = False,
    rounds: int = 7,
    cpu_time: bool = False,
) -> None:
    """
    Args:
        full_length: No answer may stop early.
        cpu_time: Count this process's CPU time, for a busy machine and OMP_NUM_THREADS=1.
    """
    engine = load_engine(ServeConfig.from_flags(model_name=model))
    plain = load_model(model, getattr(torch, engine.info.dtype), "cuda" if torch.cuda.is_available() else "cpu")
    sampling = Sampling(n=group_size, max_tokens=new_tokens, min_tokens=new_tokens if full_length else 0)
    clock, rng = time.process_time if cpu_time else time.perf_counter, random.Random(0)
    with asyncio.Runner() as loop:
        sides: dict[str, Callable[[list[list[int]]], int]] = {
            "transformers.generate": lambda ids: with_transformers(plain, ids, sampling, engine.tokenizer.eos_token_id),
            "embedded engine": lambda ids: loop.run(with_engine(engine, ids, sampling)),
        }
        seconds: dict[str, list[float]] = {name: [] for name in sides}
        tokens: dict[str, list[int]] = {name: [] for name in sides}
        for _ in range(1 + rounds):  # The first warms up.
            ids = sums(engine.tokenizer, prompts, rng)
            for name, side in sides.items():
                started = clock()
                tokens[name].append(side(ids))
                seconds[name].append(clock() - started)

    for name in sides:
        print(
            f"{name:<22} {statistics.median(seconds[name][1:]):6.2f} s  {statistics.mean(tokens[name][1:]):.0f} tokens"
        )
    ratios = [theirs / ours for theirs, ours in zip(*seconds.values(), strict=True)][1:]
    print(f"{'speed-up':<22} {statistics.median(ratios):6.2f}    from {min(ratios):.2f} to {max(ratios):.2f}")


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
