"""grpo-run beside TRL's GRPOTrainer, on SmolLM2-135M in float32: 4 prompts x 8 samples, 16 new tokens, staleness 0."""

import sys
from pathlib import Path
from statistics import fmean, stdev
from typing import Literal

import tyro
from measuring import NEVER_TIED, SMOL, Run, grpo_run, watched

SPEED_LR = 1e-6
"""So low that neither side's answers get shorter while it is timed."""
LEARNING_LR = 2e-5


def ours(engine: str, steps: int, lr: float, seed: int, tied: bool) -> Run:
    work = {"batch_size": 4, "gradient_accumulation_steps": 8, "max_new_tokens": 16, "max_staleness": 0}
    reward = "last_number" if tied else NEVER_TIED
    return grpo_run(model=SMOL, engine=engine, training_steps=steps, lr=lr, seed=seed, reward=reward, **work)


def trl(micro_batch: int, steps: int, lr: float, seed: int, tied: bool) -> Run:
    flags = [f"--steps={steps}", f"--lr={lr}", f"--seed={seed}", f"--micro-batch={micro_batch}", f"--tied={tied}"]
    return watched([sys.executable, str(Path(__file__).with_name("trl_run.py")), *flags])


def compare_speed(engines: tuple[str, ...], micro_batches: tuple[int, ...], steps: int) -> None:
    theirs = {size: trl(size, steps, SPEED_LR, 0, tied=False) for size in micro_batches}
    for size, run in theirs.items():
        print(
            f"TRL, micro-batches of {size}: {run.mean('time/step'):.2f} s a step, {run.peak_pss / 1e9:.2f} GB",
            flush=True,
        )
    best = min(theirs.values(), key=lambda each: each.mean("time/step"))
    for engine in engines:
        run = ours(engine, steps, SPEED_LR, 0, tied=False)
        parts = ", ".join(f"{part} {run.mean(f'time/{part}'):.2f}" for part in ("wait", "train", "sync"))
        print(
            f"{engine}: {run.mean('time/step'):.2f} s a step ({parts}), {run.peak_pss / 1e9:.2f} GB; against TRL's "
            f"fastest, {best.mean('time/step') / run.mean('time/step'):.2f}x the steps a second, "
            f"in {run.peak_pss / best.peak_pss:.2f} of the memory",
            flush=True,
        )


def compare_learning(engines: tuple[str, ...], micro_batch: int, steps: int) -> None:
    for name in (*engines, "TRL"):
        gains = []
        for seed in range(3):
            run = (
                trl(micro_batch, steps, LEARNING_LR, seed, True)
                if name == "TRL"
                else ours(name, steps, LEARNING_LR, seed, True)
            )
            rewards = [each["reward/mean"] for each in run.steps]
            gains.append((fmean(rewards[-3:]) - fmean(rewards[:3])) / (steps - 3))
        listed = ", ".join(f"{each:.3f}" for each in gains)
        print(f"{name}: reward gained a step {fmean(gains):.3f} +- {stdev(gains):.3f} ({listed})", flush=True)


def main(
    what: Literal["speed", "learning"],
    /,
    engines: tuple[str, ...] = ("transformers", "vllm"),
    micro_batches: tuple[int, ...] = (8, 32),
    steps: int = 10,
) -> None:
    if what == "speed":
        compare_speed(engines, micro_batches, steps)
    else:
        compare_learning(engines, micro_batches[0], steps)


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
