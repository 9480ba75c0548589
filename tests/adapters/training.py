"""A short run of grpo-run on another package's environment."""

import json

import torch

from tests.support.models import load
from tests.support.roles import read_metrics


def train_two_steps(start, model, folder, env, **flags):
    """Require that both steps changed the weights. Returns each episode's chat and reward: a step is one group."""
    sizes = {"group_size": 4, "batch_size": 4, "gradient_accumulation_steps": 1, "max_new_tokens": 48}
    steps = {
        "training_steps": 2,
        "checkpoint_interval": 1,
        "lr": 1e-3,
        "max_staleness": 0,
        "save_path": "run",
        "seed": 1,
    }
    start("grpo-run", "--env", env, model=model, engine="transformers", **sizes, **steps, **flags).succeeds(600)
    lines, evaluations = read_metrics(folder / "run")
    assert [line["episode/failed_share"] for line in lines] == [0, 0] and len(evaluations) == 2
    first, second, third = (load(each).lm_head.weight for each in (model, folder / "run/step_1", folder / "run/step_2"))
    assert not torch.equal(first, second) and not torch.equal(second, third)
    groups = list(map(json.loads, (folder / "run/samples.jsonl").read_text().splitlines()))
    episodes = [pair for group in groups for pair in zip(group["messages"], group["scores"], strict=True)]
    assert len(episodes) == 8
    return episodes
