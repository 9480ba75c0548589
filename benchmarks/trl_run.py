"""TRL's GRPOTrainer on `arithmetic`, as against_trl.py starts it."""

import json
import time
from pathlib import Path
from typing import Any

import tyro
from datasets import Dataset
from measuring import SMOL, never_tied
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from grpo_trainer.envs.arithmetic import Arithmetic
from grpo_trainer.grading.graders import last_number


class Record(TrainerCallback):
    def __init__(self, path: Path) -> None:
        self._path, self._clock = path, time.monotonic()

    def on_log(self, *_: Any, logs: dict[str, Any], **__: Any) -> None:
        if "reward" in logs:
            previous, self._clock = self._clock, time.monotonic()
            line = {"reward/mean": logs["reward"], "completion/length_mean": logs["completions/mean_length"]}
            with open(self._path, "a") as file:
                print(json.dumps(line | {"time/step": self._clock - previous}), file=file)


def main(save_path: Path, steps: int, lr: float, seed: int, micro_batch: int, tied: bool) -> None:
    def reward(completions: list[Any], answer: list[str], **_: Any) -> list[float]:
        grade = last_number if tied else never_tied
        return [grade(chat[0]["content"], each) for chat, each in zip(completions, answer, strict=True)]

    save_path.mkdir()
    settings = GRPOConfig(
        output_dir=str(save_path),
        max_steps=steps,
        seed=seed,
        num_generations=8,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=32 // micro_batch,
        max_completion_length=16,
        learning_rate=lr,
        lr_scheduler_type="constant",
        beta=0.0,
        use_cpu=True,
        bf16=False,
        model_init_kwargs={"dtype": "float32"},
        gradient_checkpointing=False,
        optim="adamw_torch_fused",
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    rows = Dataset.from_list(
        [{"prompt": each.messages, "answer": each.answer} for each in Arithmetic().train_problems()]
    )
    callbacks = [Record(save_path / "metrics.jsonl")]
    GRPOTrainer(SMOL, reward_funcs=reward, args=settings, train_dataset=rows, callbacks=callbacks).train()


if __name__ == "__main__":
    tyro.cli(main, config=(tyro.conf.FlagConversionOff,))
