"""A step of SFT beside one of TRL's SFTTrainer, in float32, on the same ids and labels. The sides take turns.

Ours is the whole step of a run, with reading and encoding its rows. TRL's rows are encoded beforehand.
"""

import json
import random
import time
from collections import defaultdict
from functools import cache
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import torch
import tyro
from datasets import Dataset
from measuring import SMOL
from transformers import PrinterCallback, TrainerCallback
from trl import SFTConfig, SFTTrainer

from grpo_trainer.config.roles import TrainConfig
from grpo_trainer.model import cpu_linear
from grpo_trainer.trainer.demonstrations import Demonstrations
from grpo_trainer.trainer.loop import train_step
from grpo_trainer.trainer.training import Training, open_training
from grpo_trainer.wire.episodes import Sample

LR = 1e-5
WORDS = ["the", "small", "old", "green", "river", "house", "stone", "runs", "sees", "keeps", "under", "over"]


class Turns(TrainerCallback):
    """Times each of TRL's steps, and makes one of ours after it."""

    def __init__(self, training: Training) -> None:
        self._training = training
        self.seconds: dict[tuple[str, str], list[float]] = defaultdict(list)
        self.losses: list[float] = []

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._began = time.perf_counter(), time.process_time()

    def on_step_end(self, _: Any, state: Any, *__: Any, **___: Any) -> None:
        self._lap("TRL")
        step = state.global_step
        train_step(self._training, step, self._training.source.next_batch(step), publishes=True)
        self._lap("ours")
        update = self._training.learner.last_update
        assert update and update[0] == step, "The step was skipped, so its time means nothing."
        self.losses.append(update[1].loss)

    def _lap(self, side: str) -> None:
        began, self._began = self._began, (time.perf_counter(), time.process_time())
        for clock, start, end in zip(("wall", "CPU"), began, self._began, strict=True):
            self.seconds[side, clock].append(end - start)


def random_chats(count: int, words: int) -> list[dict[str, Any]]:
    """They are equally long, so that TRL pads nothing. They share no system prompt, which we would compute once."""
    rng, lengths = random.Random(0), {"system": 1, "user": words, "assistant": words}
    return [
        {"messages": [{"role": role, "content": " ".join(rng.choices(WORDS, k=k))} for role, k in lengths.items()]}
        for _ in range(count)
    ]


def labelled(sample: Sample) -> dict[str, list[int]]:
    ids, trained = sample.tokens.tolist(), set(sample.positions.tolist())
    return {"input_ids": ids, "labels": [each if at in trained else -100 for at, each in enumerate(ids)]}


def main(
    model: str = SMOL, rows: int = 8, words: int = 32, micro_batch: int = 8, steps: int = 7, onednn: bool = True
) -> None:
    """
    Args:
        rows: Every step has all of them, so the two sides' losses can be compared.
        words: In each question, and in each reply.
        micro_batch: TRL's.
        steps: The first is left out of the times.
        onednn: Without it, both sides multiply through torch's BLAS on any processor.
    """
    if not onednn:
        cpu_linear.prefers_onednn = cache(lambda: False)
    with TemporaryDirectory() as folder:
        (data := Path(folder, "chats.jsonl")).write_text("\n".join(map(json.dumps, random_chats(rows, words))))
        config = TrainConfig.from_flags(
            model_name=model,
            algorithm="sft",
            data=str(data),
            eval_fraction=0.0,
            dtype="float32",
            training_steps=steps,
            batch_size=1,
            gradient_accumulation_steps=rows,
            lr=LR,
            save_path=Path(folder, "ours"),
        )
        settings = SFTConfig(
            output_dir=str(Path(folder, "trl")),
            max_steps=steps,
            per_device_train_batch_size=micro_batch,
            gradient_accumulation_steps=rows // micro_batch,
            learning_rate=LR,
            lr_scheduler_type="constant",
            use_cpu=True,
            bf16=False,
            model_init_kwargs={"dtype": "float32"},
            gradient_checkpointing=False,
            optim="adamw_torch_fused",
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        encoded = [labelled(sample) for episode in Demonstrations(config).check() for sample in episode.samples]
        with open_training(config) as training:
            turns = Turns(training)
            trainer = SFTTrainer(model, settings, train_dataset=Dataset.from_list(encoded), callbacks=[turns])
            trainer.remove_callback(PrinterCallback)
            trainer.train()

    lengths = [len(each["input_ids"]) for each in encoded]
    print(f"{len(encoded)} samples of {min(lengths)} to {max(lengths)} tokens, on {torch.get_num_threads()} thread(s)")
    for clock in ("wall", "CPU"):
        theirs, ours = (turns.seconds[side, clock][1:] for side in ("TRL", "ours"))
        ratios = [a / b for a, b in zip(theirs, ours, strict=True)]
        print(
            f"{clock:<4} time a step: TRL {median(theirs):.2f} s, ours {median(ours):.2f} s; "
            f"{median(ratios):.2f}x as fast, from {min(ratios):.2f} to {max(ratios):.2f}"
        )
    theirs = [each["loss"] for each in trainer.state.log_history if "loss" in each]
    off = max(abs(a - b) / a for a, b in zip(theirs, turns.losses, strict=True))
    print(f"The loss went from {turns.losses[0]:.4f} to {turns.losses[-1]:.4f}, within {off:.1e} of TRL's, relatively.")


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
