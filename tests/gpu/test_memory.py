"""The trainer against a real allocator: running out of memory, and the plan's figure."""

import random

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, Qwen2Config

from grpo_trainer.errors import OutOfMemory
from grpo_trainer.model.plan.needs import CONTEXT_BYTES, Trainer
from grpo_trainer.model.plan.survey import shape_of
from grpo_trainer.model.plan.trainer import fit_trainer
from grpo_trainer.wire.atropos import MASKED, PostedGroup
from tests.gpu.memory import capped, peak_bytes
from tests.gpu.test_training import first_moments
from tests.support.errors import raising
from tests.support.learning import config_of, distance, learn, learner_of, weights
from tests.support.models import random_model

MB = 10**6
QWEN_05B = {
    "vocab_size": 151_936,
    "hidden_size": 896,
    "intermediate_size": 4864,
    "num_hidden_layers": 24,
    "num_attention_heads": 14,
    "num_key_value_heads": 2,
}
SMALL_QWEN = QWEN_05B | {"vocab_size": 2048, "hidden_size": 224, "intermediate_size": 1216, "num_hidden_layers": 4}


def unrelated_sequences(count, length):
    """A group whose sequences share no prompt, so that its packs are as full as they can be."""
    rng = random.Random(0)
    tokens = [[first, *rng.choices(range(250), k=length - 1)] for first in range(count)]
    return [PostedGroup(tokens, [[MASKED, *each[1:]] for each in tokens], scores=[0.0, 1.0] * (count // 2))]


def wide_learner(device):
    """A token's activations take about 0.4 MB, and the model next to nothing."""
    model = random_model("qwen2", hidden_size=64, intermediate_size=16_384, num_hidden_layers=1, noise=0.01)
    return learner_of(model.to(device), micro_batch_tokens=2048, gradient_checkpointing=False, max_grad_norm=1e6)


def test_a_step_that_runs_out_of_memory_is_computed_again_with_the_same_gradient(device, caplog):
    groups, expected, learner = unrelated_sequences(16, 128), wide_learner(device), wide_learner(device)
    learn(expected, 1, groups)
    assert "out of memory" not in caplog.text
    with capped(device, 350 * MB):
        assert learn(learner, 1, groups)["train/skipped"] is None
    assert "out of memory; computing the step again" in caplog.text
    assert distance(first_moments(learner), first_moments(expected)) < 1e-3


def test_a_sequence_that_cannot_fit_ends_in_advice_and_leaves_the_weights(device):
    learner = wide_learner(device)
    learn(learner, 1, unrelated_sequences(2, 8))
    before = weights(learner.model.module)
    with capped(device, 200 * MB), raising("out_of_memory", OutOfMemory, naming=r"a single sequence.*--seq-len"):
        learn(learner, 2, unrelated_sequences(2, 2048))
    assert torch.equal(weights(learner.model.module), before)


@pytest.mark.parametrize(
    "flags",
    [
        pytest.param({"gradient_checkpointing": False}, id="full"),
        pytest.param({"gradient_checkpointing": True}, id="recomputed"),
        pytest.param({"gradient_checkpointing": False, "weight_bridge_mode": "lora_only"}, id="lora"),
    ],
)
def test_the_plan_is_a_little_above_the_measured_peak(device, flags, report):
    """On a GPU, Qwen2.5-0.5B's shape with the default micro-batch.

    A CPU gets a smaller shape, and one sequence a pass: it attends to packs with masks that the plan leaves out.
    """
    sizes, length, per_pack = (QWEN_05B, 1024, 4) if device.type == "cuda" else (SMALL_QWEN, 512, 1)
    architecture = Qwen2Config(**sizes, tie_word_embeddings=True)
    flags = flags | {"seq_len": length, "micro_batch_tokens": per_pack * length}
    config, groups = config_of(**flags), unrelated_sequences(2 * per_pack, length)

    def model_on(where):
        with torch.device(where):
            return AutoModelForCausalLM.from_config(architecture, dtype=torch.bfloat16).eval()

    def two_steps():
        model = model_on(device)
        if config.uses_lora:
            adapter = peft.LoraConfig(r=config.lora.lora_r, target_modules="all-linear")
            model = peft.get_peft_model(model, adapter, autocast_adapter_dtype=False).eval()
        learner = learner_of(model, **flags)
        for step in (1, 2):
            assert learn(learner, step, groups)["train/skipped"] is None

    plan = fit_trainer(Trainer(shape_of(model_on("meta")), config, width=2), room=float("inf"))
    if device.type == "cuda" and plan.needed > torch.cuda.get_device_properties(device).total_memory:
        pytest.skip(f"needs a GPU of {plan.needed / 1e9:.0f} GB")
    planned, peak = plan.needed - CONTEXT_BYTES, peak_bytes(device, two_steps)
    report(f"planned {planned / MB:.0f} MB, peak {peak / MB:.0f} MB")
    assert peak <= planned <= 1.25 * peak
