"""The plan's figure for the trainer, against the peak of the trainer's own code at the model's real size.

A trace of a whole large model takes up to a minute, so by default every model is cut to four layers.
"""

import pytest
import torch

from grpo_trainer.config.derived import part
from grpo_trainer.config.roles import RunConfig
from grpo_trainer.model.loading import meta_model
from grpo_trainer.model.plan.facts import GB, Gpu
from grpo_trainer.model.plan.needs import CONTEXT_BYTES, Trainer
from grpo_trainer.model.plan.run import Placement, plan_run
from grpo_trainer.model.plan.survey import shape_of
from grpo_trainer.model.plan.trainer import fit_trainer
from tests.support.learning import config_of
from tests.support.recipes import RECIPES, recipe
from tests.support.shapes import save_config_of
from tests.support.trace import traced_peak

LORA, RECOMPUTED = {"weight_bridge_mode": "lora_only"}, {"gradient_checkpointing": True}
DEPTHS = [pytest.param({"num_hidden_layers": 4}, id="4-layers"), pytest.param({}, id="whole", marks=pytest.mark.slow)]


def shape_in(folder):
    return shape_of(meta_model(folder, torch.bfloat16))


def assert_near_the_trace(folder, config, ranks, shares_weights, sums_on_device=True):
    trainer = Trainer(shape_in(folder).loaded(config.load_in_4bit), config, 2, ranks, shares_weights)
    plan = fit_trainer(trainer, float("inf") if sums_on_device else 0)
    peak = traced_peak(folder, config.with_flags(**plan.flags), ranks, shares_weights, plan.sums_on_device)
    planned = plan.needed - CONTEXT_BYTES
    print(f"planned {planned / GB:.2f} GB, traced {peak / GB:.2f} GB: {planned / peak:.3f}")
    assert peak <= planned <= 1.15 * peak


def plan_of(found, shape):
    """What grpo-run would plan for the recipe's flags, on its card."""
    together = found.gpus == found.ranks
    served = {
        name: getattr((found.serve or found.train).serving, name) for name in ("tensor_parallel_size", "max_model_len")
    }
    config = found.run or part(RunConfig, found.train, **served, atropos_url=None, vllm_port=None)
    return plan_run(config, shape, Placement(Gpu(size := found.card_gb * GB, size), "vllm", found.ranks, together))


@pytest.mark.parametrize("depth", DEPTHS)
@pytest.mark.parametrize("path", RECIPES)
def test_every_recipe_fits_its_card_and_its_plan_is_near_the_trace(tmp_path, path, depth):
    found = recipe(path)
    plan = plan_of(found, shape_in(save_config_of(found.model_name, tmp_path)))
    assert plan.fits
    config = found.train.with_flags(**plan.trainer.flags)
    folder = save_config_of(found.model_name, tmp_path, **depth)
    assert_near_the_trace(folder, config, found.ranks, plan.shares_weights, plan.trainer.sums_on_device)


@pytest.mark.parametrize("depth", DEPTHS)
@pytest.mark.parametrize(
    ("model", "flags", "ranks", "shares_weights"),
    [
        ("Qwen2.5-7B", LORA | RECOMPUTED | {"micro_batch_tokens": 2048}, 1, True),
        ("Qwen3-0.6B", {"seq_len": 16_384, "batch_size": 1}, 1, False),
        *(
            pytest.param(*each, marks=pytest.mark.slow)
            for each in [
                ("Qwen2.5-0.5B", RECOMPUTED, 1, True),
                ("Qwen2.5-1.5B", LORA | RECOMPUTED, 1, True),
                ("Qwen2.5-14B", LORA | RECOMPUTED | {"micro_batch_tokens": 2048}, 1, True),
                ("Qwen2.5-7B", LORA | RECOMPUTED, 2, False),
                ("Qwen2.5-1.5B", {"kl_coef": 0.1, "entropy_coef": 0.01}, 1, True),
                ("Llama-3.1-8B", RECOMPUTED | {"optimizer": "adafactor", "update_precision": "stochastic"}, 1, True),
                ("gemma-3-1b", LORA, 1, True),
            ]
        ),
    ],
)
def test_other_models_and_flags_are_near_the_trace_too(tmp_path, model, flags, ranks, shares_weights, depth):
    assert_near_the_trace(save_config_of(model, tmp_path, **depth), config_of(**flags), ranks, shares_weights)
