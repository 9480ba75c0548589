"""The fast paths that only a GPU takes, against the plain ones."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

from grpo_trainer.model import flex, fusion
from grpo_trainer.model.logprobs import Scorer, recompute_layers
from grpo_trainer.model.packing import packs_of
from tests.support.learning import distance, gradient
from tests.support.models import FAMILIES, plain_logprobs, random_model
from tests.unit.engines.test_embedded import SYSTEM, group, largest_gap, passes_of, run, served, traffic
from tests.unit.model.test_fusion import scored
from tests.unit.model.test_packing import sample


@pytest.mark.parametrize("family", FAMILIES)
def test_decoding_has_the_plain_logprobs_with_graphs_or_without(device, family):
    model = random_model(family).to(device)
    assert largest_gap(model, run(served(model)[0], traffic())) < 2e-4


@pytest.mark.usefixtures("cuda")
@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma3"])
def test_graphs_run_no_python_and_see_new_weights(family, caplog):
    scheduler, own = served(model := random_model(family).cuda())
    run(scheduler, {0: group(SYSTEM, [12])})
    scheduler.forget_cache()
    for each in (model, own):
        each.model.layers[0].self_attn.v_proj.weight.data.neg_()
    passes = passes_of(own)
    assert largest_gap(model, run(scheduler, {0: group(SYSTEM, [12])})) < 2e-4
    assert "CUDA graphs" not in caplog.text
    assert passes == [(1, len(SYSTEM))]


def gap_of_a_model_that_cannot_be_captured():
    scheduler, own = served(model := random_model("qwen2").cuda())
    own.model.norm.register_forward_hook(lambda _, __, output: output if output.isfinite().all() else None)
    return largest_gap(model, run(scheduler, traffic()))


@pytest.mark.usefixtures("cuda")
def test_decoding_goes_on_after_a_failed_capture(capfd):
    # In a process of its own, as torch 2.11 leaves its allocator in the middle of the capture.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
        assert child.submit(gap_of_a_model_that_cannot_be_captured).result() < 2e-4
    assert capfd.readouterr().err.count("CUDA graphs do not suit this model") == 1


@pytest.mark.parametrize("recomputed", [False, True])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-3), (torch.bfloat16, 0.1)])
@pytest.mark.parametrize("family", ["qwen3", "gemma3", "granite"])
def test_the_sparse_kernels_scores_and_gradients_are_the_plain_ones(device, family, dtype, tolerance, recomputed):
    torch.compiler.reset()  # A run has one model. These many would pass torch's limit on a function's kernels.
    scorer = Scorer(model := random_model(family, use_cache=False).to(device, dtype))
    assert scorer.packs and flex.is_supported(model) == (device.type == "cuda")
    if recomputed:
        recompute_layers(model)
    for length in (140, 200, 300):  # The third must take the kernel that the second compiled.
        prompt, *answers = torch.randint(250, (6, length)).tolist()
        [pack] = packs_of([sample(prompt + each[:150], length) for each in answers], 10_000)
        with scorer.scoring(pack) as (logprobs, _):
            logprobs.sum().backward()
        ours = gradient(model).float()
        expected = torch.cat([plain_logprobs(model, prompt, each.tokens[length:].tolist()) for each in pack.samples])
        expected.sum().backward()
        assert (logprobs.cpu() - expected).abs().mean() < tolerance
        assert distance(ours, gradient(model).float()) < tolerance


@pytest.mark.usefixtures("cuda")
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.1)])
def test_fused_layers_give_the_plain_gradient(dtype, tolerance, monkeypatch, caplog):
    torch.compiler.reset()
    scorer = Scorer(model := random_model("qwen3", use_cache=False).to("cuda", dtype))
    recompute_layers(model)
    expected = [scored(scorer, length)[1].float() for length in (50, 90)]  # These are too small to be fused.
    monkeypatch.setattr(fusion, "FEWEST_VALUES", 0)
    monkeypatch.setattr(fusion, "LEAST_SPEED_UP", 0)
    for length, plain in zip((50, 90), expected, strict=True):
        assert distance(scored(scorer, length)[1].float(), plain) < tolerance
    assert "left unfused" not in caplog.text and all(each.verdicts for each in scorer.fused)
