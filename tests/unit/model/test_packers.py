"""Several samples in a pass of a hybrid model, against the model's own forward pass over one sequence at a time."""

import peft
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from grpo_trainer.model import packers
from grpo_trainer.model.logprobs import Scorer, recompute_layers
from grpo_trainer.model.packers import PaddedPacker, TreePacker
from grpo_trainer.model.recurrence import MOST_PADDING
from tests.support.learning import distance, gradient
from tests.support.models import random_model
from tests.unit.model.test_packing import assert_equals_plain, plain, sample, tree

NARROW = {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
MAMBA2 = {"mamba_n_heads": 8, "mamba_d_state": 8, "mamba_chunk_size": 16}


def hybrid(**changes):
    return random_model("qwen3_5_text", **NARROW | changes)


def group():
    """Eight answers to one prompt. The longest crosses a chunk of the linear attention, and is batched apart."""
    ids = torch.randint(250, (9, 80), generator=torch.Generator().manual_seed(0)).tolist()
    return [sample(ids[8][:12] + ids[row][:length], 12) for row, length in enumerate((1, 3, 5, 6, 8, 9, 20, 80))]


@pytest.mark.parametrize("how", ["plainly", "recomputed", "adapted"])
def test_one_pass_over_eight_samples_of_a_hybrid_model_has_the_gradient_of_one_at_a_time(how):
    model = hybrid()
    if how == "adapted":
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))
    scorer = Scorer(model)
    assert how != "recomputed" or recompute_layers(model) == 2
    [pack] = scorer.split(group(), 4096)
    assert isinstance(scorer.packer, TreePacker) and len(pack.samples) == 8
    with scorer.scoring(pack) as (logprobs, _):
        logprobs.sum().backward()
    ours, expected = gradient(model), plain(model, pack.samples)[0]
    expected.sum().backward()
    torch.testing.assert_close(logprobs, expected, rtol=0, atol=2e-5)
    assert distance(ours, gradient(model)) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "changes", "packer"),
    [
        ("qwen3_5", {}, TreePacker),
        ("qwen3_5_moe", {}, TreePacker),
        ("mamba", {}, TreePacker),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, TreePacker),
        ("jamba", {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 2}, TreePacker),
        ("granitemoehybrid", {"layer_types": ["mamba", "attention"], "num_local_experts": 2, **MAMBA2}, TreePacker),
        ("falcon_h1", {"mamba_d_ssm": 64, **MAMBA2}, TreePacker),
        ("gptj", {"rotary_dim": 8}, PaddedPacker),
        ("rwkv", {}, PaddedPacker),
    ],
)
def test_the_trial_picks_a_packer_that_is_exact(family, changes, packer):
    scorer = Scorer(model := random_model(family, **changes))
    assert scorer.packs and isinstance(scorer.packer, packer)
    assert_equals_plain(scorer, model)


def test_a_tree_through_which_a_state_leaks_fails_the_trial_and_the_padded_batch_is_taken(monkeypatch, caplog):
    monkeypatch.setattr(packers, "recurrent_layers", lambda model: [model.model.layers[0].linear_attn])
    scorer = Scorer(model := hybrid(layer_types=["linear_attention"] * 2))
    assert scorer.packs and isinstance(scorer.packer, PaddedPacker) and "it is off by" in caplog.text
    assert_equals_plain(scorer, model)


def test_a_recurrent_layers_projections_compute_a_common_prompt_once():
    scorer, rows = Scorer(model := hybrid()), []
    projection = model.model.layers[0].linear_attn.in_proj_qkv
    forward, projection.forward = projection.forward, lambda states: rows.append(states.shape[:2]) or forward(states)
    [pack] = scorer.split([sample([7] * 30 + [answer] * 4, 30) for answer in range(10, 18)], 4096)
    with torch.no_grad(), scorer.scoring(pack):
        assert rows == [(1, 30 + 8 * 3)]


def test_a_hybrid_models_budget_counts_the_prompt_for_each_sample():
    scorer = Scorer(hybrid())
    packs = scorer.split(tree(), 100)
    assert max(len(pack.samples) for pack in packs) > 1
    for pack in packs:
        assert scorer.packer.size(pack) == sum(len(each.tokens) - 1 for each in pack.samples) <= 100


@given(st.lists(st.integers(2, 40), max_size=25), st.integers(0, 120))
def test_a_padded_batch_is_within_its_budget_and_mostly_tokens(lengths, budget):
    packer, samples = PaddedPacker(None), [sample([row, *range(1, length)]) for row, length in enumerate(lengths)]
    packs = packer.split(samples, budget)
    assert sorted(id(each) for pack in packs for each in pack.samples) == sorted(map(id, samples))
    for pack in packs:
        inputs, predictors = packer.lay_out(pack)
        ids = inputs["input_ids"].ravel()
        assert ids[predictors].tolist() == [token for each in pack.samples for token in each.tokens[:-1]]
        assert len(ids) == packer.size(pack) <= (budget if len(pack.samples) > 1 else 40)
        assert len(predictors) >= (1 - MOST_PADDING) * len(ids)
