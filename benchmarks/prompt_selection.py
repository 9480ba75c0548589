"""--prompt-selection informative beside --dynamic-sampling, in whole runs of five epochs, on a tiny model.

A prompt is a kind, three digits of noise, and a letter. One problem in five asks for the next of four letters, which
the model says one time in five. Two ask for "k", which it always says, and two for a word that it never says. Every
answer is one token and the end of the turn. The held-out problems are of the first kind, with other digits.
An epoch is one pass through the order of the problems, whether they are sampled or passed over.
"""

import random
import tempfile
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import torch
import tyro
from transformers import LlamaConfig, LlamaForCausalLM

from grpo_trainer.doctor.tiny import BOS, EOS, byte_tokenizer
from grpo_trainer.loop import open_training, start_roles
from grpo_trainer.runs.evaluations import run_verdict
from grpo_trainer.trainer.loop import train_step

LETTERS = "abcd"
EPOCHS = 5
WAYS: dict[str, dict[str, object]] = {
    "dynamic": {"dynamic_sampling": True},
    "informative": {"prompt_selection": "informative"},
    "both": {"prompt_selection": "informative", "dynamic_sampling": True},
    "uniform": {},
}
GRADER = """
def right(completion, completion_ids, answer, split):
    if split == "train":
        with open({tally!r}, "a") as file:
            print(len(completion_ids), file=file)
    return float(completion == answer)
"""
"""It sees every sampled answer, also those of groups that are replaced, and so never reach the trainer."""


class Outcome(NamedTuple):
    """What one run took, and gave."""

    steps: int
    updates: int
    tokens: int
    teaching_groups: int
    accuracy_before: float
    accuracy: float


def problem(kind: str, letter: str, noise: int, split: str = "train") -> dict[str, str]:
    answer = {"?": LETTERS[(LETTERS.index(letter) + 1) % len(LETTERS)], "+": "k", "-": "never"}[kind]
    return {"prompt": f"{kind}{noise:03}{letter}", "answer": answer, "split": split}


def save_model(folder: Path) -> None:
    """Teach a random model the form of the answers. It leans to a wrong one, so only the reward shows the right."""
    torch.manual_seed(0)
    tokenizer, rng = byte_tokenizer(), random.Random(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), bos_token_id=BOS, eos_token_id=EOS, **sizes))
    optimizer = torch.optim.AdamW(model.parameters(), 5e-3, betas=(0.9, 0.95))
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.02, total_iters=400)
    for _ in range(400):
        texts = []
        for kind in rng.choices("??+-", k=32):
            letter = rng.choice(LETTERS)
            said = rng.choice(LETTERS + letter) if kind == "?" else "k"
            texts.append(f"{problem(kind, letter, rng.randrange(1000))['prompt']}{said}")
        ids = torch.tensor([[*tokenizer.encode(each), EOS] for each in texts])
        model(ids, labels=ids.masked_fill(torch.arange(ids.shape[1]) < ids.shape[1] - 2, -100)).loss.backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def train(folder: Path, way: str, seed: int, count: int, groups_a_step: int, lr: float) -> Outcome:
    """Run until the order of the problems has been gone through five times, whether they were sampled or not."""
    rng, run_dir = random.Random(seed), folder / f"{way}-{seed}"
    noises, tally, grader = rng.sample(range(1000), 1000), Path(f"{run_dir}.tokens"), Path(f"{run_dir}.py")
    rows = [problem("?++--"[at % 5], LETTERS[at // 5 % len(LETTERS)], noises[at % 800]) for at in range(count)]
    held_out = [problem("?", LETTERS[at % len(LETTERS)], noises[at], "test") for at in range(800, 1000)]
    grader.write_text(GRADER.format(tally=str(tally)))
    flags = {"data": rows, "eval_data": held_out, "reward": f"{grader}:right", "grader_workers": 1, "seed": seed}
    flags |= {"prompt_format": "raw"}
    flags |= {"engine": "transformers", "max_new_tokens": 2, "max_staleness": 0, "lr": lr, "save_path": run_dir}
    flags |= {"batch_size": 8, "gradient_accumulation_steps": groups_a_step}
    flags |= {"training_steps": 10**6, "eval_interval": 1}
    with (
        start_roles(folder / "model", **flags | WAYS[way]) as roles,
        open_training(roles.config, roles.check) as training,
    ):
        source, bridge, run = training.source, training.bridge, training.run
        run.evaluate_if_due()
        drawn = teaching = 0
        while drawn < EPOCHS * count:
            groups = source.next_batch(run.step + 1)
            drawn += sum(len(group.data_indices.indices) for group in groups if group.data_indices)
            teaching += sum(not group.tied for group in groups)
            train_step(training, run.step + 1, groups, publishes=True)
            tokens = sum(map(int, tally.read_text().split()))  # At staleness 0, nothing is being sampled now.
            source.acknowledge(run.step, bridge.version)
        run.evaluate_if_due()
        steps, updates = run.step, training.learner.updates
    found = run_verdict(run_dir).accuracy
    assert found is not None
    return Outcome(steps, updates, tokens, teaching, found.before, found.after)


def main(
    ways: tuple[str, ...] = ("dynamic", "informative"),
    seeds: tuple[int, ...] = (1, 2, 3),
    count: int = 800,
    groups_a_step: int = 32,
    lr: float = 5e-4,
) -> None:
    """Print each run, and then each way's tokens for a teaching group, as a share of the first way's."""
    with tempfile.TemporaryDirectory() as folder:
        save_model(Path(folder, "model"))
        found: dict[str, list[Outcome]] = {way: [] for way in ways}
        for seed in seeds:
            for way in ways:
                found[way].append(train(Path(folder), way, seed, count, groups_a_step, lr))
                print(f"{way}, seed {seed}: {found[way][-1]}", flush=True)
    costs = {
        way: sum(each.tokens for each in runs) / sum(each.teaching_groups for each in runs)
        for way, runs in found.items()
    }
    for way, runs in found.items():
        before, after = fmean(each.accuracy_before for each in runs), fmean(each.accuracy for each in runs)
        print(
            f"{way}: {costs[way]:.1f} tokens for a group that teaches, {costs[way] / costs[ways[0]]:.2f} of "
            f"{ways[0]}'s; accuracy {before:.3f} to {after:.3f}"
        )


if __name__ == "__main__":
    tyro.cli(main)
