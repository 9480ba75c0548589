"""grpo-run beside TRL's GRPOTrainer, on SmolLM2-135M in float32: 4 prompts x 8 samples, 16 new tokens, staleness 0."""

import sys
from pathlib import Path
from statistics import fmean, stdev
from typing import Literal

import tyro
from measuring import NEVER_TIED, SMOL, Run, grpo_run, watched

from grpo_trainer.launcher.role_configs import KEEP_FREED_MEMORY

SPEED_LR = 1e-6
"""So low that neither side's answers get shorter while it is timed."""
LEARNING_LR = 2e-5


def ours(engine: str, steps: int, lr: float, seed: int, tied: bool) -> Run:
    work = {"batch_size": 4, "gradient_accumulation_steps": 8, "max_new_tokens": 16, "max_staleness": 0}
    reward = "last_number" if tied else NEVER_TIED
    return grpo_run(model=SMOL, engine=engine, training_steps=steps, lr=lr, seed=seed, reward=reward, **work)


def trl(micro_batch: int, steps: int, lr: float, seed: int, tied: bool, keeps_memory: bool = True) -> Run:
    """`keeps_memory` gives it the allocator's settings that grpo-run gives our trainer."""
    flags = [f"--steps={steps}", f"--lr={lr}", f"--seed={seed}", f"--micro-batch={micro_batch}", f"--tied={tied}"]
    variables = [f"{name}={value}" for name, value in KEEP_FREED_MEMORY.items() if keeps_memory]
    return watched(["env", *variables, sys.executable, str(Path(__file__).with_name("trl_run.py")), *flags])


def show(name: str, run: Run) -> None:
    figures = run.mean("time/step"), run.peak_pss / 1e9, run.mean("completion/length_mean")
    print("{}: {:.2f} s a step, {:.2f} GB, {:.1f} tokens an answer".format(name, *figures), flush=True)


def compare_speed(engines: tuple[str, ...], steps: int) -> None:
    theirs = []
    for size, keeps_memory in ((8, False), (8, True), (32, True)):
        theirs.append(trl(size, steps, SPEED_LR, 0, False, keeps_memory))
        show(f"TRL, micro-batches of {size}{', our allocator settings' * keeps_memory}", theirs[-1])
    fastest, leanest = min(theirs, key=lambda each: each.mean("time/step")), min(each.peak_pss for each in theirs)
    for engine in engines:
        show(engine, run := ours(engine, steps, SPEED_LR, 0, tied=False))
        print("  " + ", ".join(f"{part} {run.mean(f'time/{part}'):.2f} s" for part in ("wait", "train", "sync")))
        print(f"  {fastest.mean('time/step') / run.mean('time/step'):.2f}x the steps a second of TRL's fastest")
        print(
            f"  {run.peak_pss / fastest.peak_pss:.2f} of its memory, and {run.peak_pss / leanest:.2f} of the leanest's"
        )


def compare_learning(engines: tuple[str, ...], steps: int) -> None:
    """On the plain reward, as noise in tied groups would be learned from."""
    for name in (*engines, "TRL"):
        gains = []
        for seed in range(3):
            run = (
                trl(8, steps, LEARNING_LR, seed, True) if name == "TRL" else ours(name, steps, LEARNING_LR, seed, True)
            )
            rewards = [each["reward/mean"] for each in run.steps]
            first, last = fmean(rewards[:3]), fmean(rewards[-3:])
            gains.append((last - first) / (steps - 3))
            print(f"  {name}, seed {seed}: {first:.2f} to {last:.2f}", flush=True)
        listed = ", ".join(f"{each:.3f}" for each in gains)
        print(f"{name}: reward gained a step {fmean(gains):.3f} +- {stdev(gains):.3f} ({listed})", flush=True)


def main(
    what: Literal["speed", "learning"],
    /,
    engines: tuple[str, ...] = ("transformers", "vllm"),
    steps: int = 10,
) -> None:
    (compare_speed if what == "speed" else compare_learning)(engines, steps)


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
