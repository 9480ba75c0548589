"""What it gains to compute the gradient of finished groups while the last completions are still sampled.

grpo-run makes the same steps on GSM8K with and without --no-overlap. The server and the trainer each have half of the
cores, as each would have a GPU. At a learning rate this low, one seed gives both sides nearly the same completions.
"""

import os
from statistics import fmean
from typing import Any

import tyro
from against_trl import Work, ours
from measuring import processor

EPISODES = 16


def main(
    gsm8k_folder: str, /, engines: tuple[str, ...] = ("transformers", "vllm"), steps: int = 4, group_size: int = 2
) -> None:
    sizes: dict[str, Any] = {
        "group_size": group_size,
        "batch_size": EPISODES // group_size,
        "gradient_accumulation_steps": group_size,
    }
    os.environ["OMP_NUM_THREADS"] = str(len(os.sched_getaffinity(0)) // 2)
    print(f"On {processor()}")
    for engine in engines:
        seconds = {}
        for overlap, flags in ((False, sizes | {"overlap": False}), (True, sizes)):
            records = ours(engine, Work(steps, lr=1e-9, shape=gsm8k_folder), **flags).steps
            timed = [each for each in records if "time/step" in each][1:]
            seconds[overlap] = fmean(each["time/step"] for each in timed)
            print(f"{engine}, {'overlapped' if overlap else 'in turns'}: {seconds[overlap]:.1f} s a step")
            for each in timed:
                wait, train, early = (each.get(f"time/{part}", 0.0) for part in ("wait", "train", "overlapped"))
                parts = f"wait {wait:.1f} s, train {train:.1f} s, of which {early:.1f} s began early"
                print(f"  {each['time/step']:.1f} s for {each['train/tokens']} tokens: {parts}", flush=True)
        print(f"{engine}: {seconds[False] / seconds[True]:.2f}x as fast with the overlap")


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
