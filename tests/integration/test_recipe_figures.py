"""The memory and the disk that the recipes and the manual state, against the plan."""

import functools
import math
import re

import pytest
import torch

from grpo_trainer.config.derived import part
from grpo_trainer.config.roles import RunConfig
from grpo_trainer.model.loading import meta_model
from grpo_trainer.model.plan.facts import GB, Gpu
from grpo_trainer.model.plan.run import Placement, plan_run
from grpo_trainer.model.plan.serving import share_by_hand
from grpo_trainer.model.plan.survey import shape_of
from tests.support.recipes import RECIPES, header, recipe
from tests.support.roles import ROOT
from tests.support.shapes import save_config_of


@pytest.fixture(scope="module")
def shape_for(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shapes")
    return functools.cache(lambda model: shape_of(meta_model(save_config_of(model, folder), torch.bfloat16)))


def plan_of(found, shape, card_gb):
    """The plan of a recipe on such cards. A server that is started by hand has chosen its share before the trainer."""
    gpu, config = Gpu(card_gb * GB, card_gb * GB), found.run
    if config is None:
        server = found.serve or found.train
        engine_flags = vars(server.serving)
        config = part(
            RunConfig, found.train, **engine_flags, atropos_url=None, colocate=bool(found.train.bridge.colocate)
        )
        if config.serving.gpu_memory_utilization is None:
            share, _ = share_by_hand(server, "vllm", shape, gpu)
            config = config.with_flags(gpu_memory_utilization=share)
    return plan_run(config, shape, Placement(gpu, "vllm", found.ranks, together=found.gpus == found.ranks))


def in_gb(size):
    return f"{math.ceil(size / GB):,}"


@pytest.mark.parametrize("path", RECIPES)
def test_a_recipe_fits_the_card_that_it_names_and_states_the_plans_figures(path, shape_for):
    found = recipe(path)
    plan = plan_of(found, shape_for(found.model_name), found.card_gb)
    assert plan.fits
    rank, disk = in_gb(plan.trainer.needed), in_gb(plan.disk_bytes)
    assert f"rank takes {rank} GB, and the checkpoints up to {disk} GB of disk" in header(path)
    if found.train.optimization.offload_optimizer or found.train.bridge.colocate:
        assert f"{in_gb(plan.host_bytes)} GB of the host's memory" in header(path)
    [row] = re.findall(rf"(?m)^\| \[.*\]\(\.\./{path}\) .*", (ROOT / "docs/scaling.md").read_text())
    assert row.endswith(
        f"| {found.gpus} \N{MULTIPLICATION SIGN} {found.card_gb} GB | {found.ranks} | {rank} GB | {disk} GB |"
    )


@pytest.mark.parametrize("card_gb", [16, 24])
def test_the_gsm8k_config_fits_common_cards(shape_for, card_gb):
    found = recipe("configs/gsm8k_qwen_lora.yaml")
    assert plan_of(found, shape_for(found.model_name), card_gb).fits
