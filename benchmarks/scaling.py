"""Whole runs on a tiny random model: ten times the batch, ten times the steps, and what staleness 1 overlaps."""

from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

import tyro
from measuring import NEVER_TIED, Run, grpo_run

from grpo_trainer.doctor.tiny import save_tiny_model


def main(engine: str = "transformers", steps: int = 20) -> None:
    with TemporaryDirectory() as folder:
        model = save_tiny_model(Path(folder))

        def run(groups: int, steps: int, staleness: int = 0) -> Run:
            work = {"batch_size": 8, "gradient_accumulation_steps": groups, "max_new_tokens": 16, "seq_len": 128}
            return grpo_run(
                model=model, engine=engine, reward=NEVER_TIED, training_steps=steps, max_staleness=staleness, **work
            )

        long, stale, narrow, wide = run(4, 10 * steps), run(4, 3 * steps, staleness=1), run(16, 6), run(160, 4)
    step = long.mean("time/step")
    first, last = (fmean(each["time/step"] for each in part) for part in (long.steps[2:steps], long.steps[-steps:]))
    early, late = (
        max(size for at, size in long.pss_by_step.items() if end - steps < at < end) for end in (steps, 10 * steps)
    )
    print(f"10x the batch: {wide.mean('time/step') / narrow.mean('time/step'):.2f}x the time, from 128 sequences")
    print(f"10x the steps: a late one takes {last / first:.2f}x the time, in {late / early:.3f}x the memory")
    print(f"staleness 1: {step / stale.mean('time/step'):.2f}x the steps a second of staleness 0")


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
