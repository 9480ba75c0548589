"""Small groups and registrations, as wire types and as the JSON that Atropos sends."""

import uuid

import msgspec

from grpo_trainer.wire.atropos import PostedGroup
from grpo_trainer.wire.rollouts import Registration
from grpo_trainer.wire.weights import WeightVersion

BATCH = 12
TRAINER = {
    "wandb_group": "group",
    "wandb_project": "project",
    "batch_size": 4,
    "max_token_len": 16,
    "checkpoint_dir": "checkpoints",
    "save_checkpoint_interval": 5,
    "starting_step": 0,
    "num_steps": 10,
}
ENV = {"max_token_length": 16, "desired_name": "sums", "weight": 1.0, "group_size": 2, "min_batch_allocation": None}


def posted(mark=2, **changes):
    return {"tokens": [[1, mark]] * 2, "masks": [[-100, mark]] * 2, "scores": [0, 1]} | changes


def group(size=4, **fields):
    usual = {"scores": list(range(size)), "inference_logprobs": [[1.0, -0.5]] * size, "group_id": uuid.uuid4().hex}
    return PostedGroup([[1, 2]] * size, [[-100, 2]] * size, **usual | fields)


def registration(attempt="a", **fields):
    usual = {"batch_size": BATCH, "max_token_len": 8, "weight_version": attempt and WeightVersion(attempt, 0)}
    return Registration(**usual | fields)


def decoded(bodies):
    return [msgspec.json.decode(body, type=PostedGroup) for body in bodies]


def take(queue, acknowledged=True):
    """The next batch, as the API sends it before it sweeps."""
    batch = queue.take(lambda _: {}, acknowledged) and decoded(queue.handed_out(queue.ledger.step))
    sweep(queue)
    return batch


def sweep(queue):
    while queue.sweep():
        pass


def assert_conserved(api):
    status = api.get("/status")
    assert status["accepted"] == status["trained"] + status["queued"] + sum(status["dropped"].values())
