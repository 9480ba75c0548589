"""Fused parts, against the plain path. Only the slow tests generate code; the others trace it, and run torch's own."""

import random
from functools import partial

import peft
import pytest
import torch
from transformers.models.qwen3 import modeling_qwen3

from grpo_trainer.model import fusion
from grpo_trainer.model.logprobs import Scorer, recompute_layers
from grpo_trainer.wire.episodes import Sample
from tests.support.learning import distance
from tests.support.models import random_model


@pytest.fixture(autouse=True)
def compilations(monkeypatch):
    """The graphs that were compiled. Every fused part is taken to pay, whatever its size."""
    graphs = []
    monkeypatch.setattr("grpo_trainer.model.logprobs.use_cpu_linear", lambda _: None)  # As on a GPU.
    monkeypatch.setattr(fusion, "FEWEST_VALUES", 0)
    monkeypatch.setattr(fusion, "LEAST_SPEED_UP", 0)
    monkeypatch.setattr(modeling_qwen3, "apply_rotary_pos_emb", modeling_qwen3.apply_rotary_pos_emb)
    monkeypatch.setattr(
        torch, "compile", partial(torch.compile, backend=lambda graph, _: graphs.append(graph) or graph)
    )
    yield graphs
    torch.compiler.reset()


def scored(scorer, length, entropy_gradient=False):
    """A pack's scores and gradient."""
    draw = partial(random.Random(length).choices, range(250))
    prompt = draw(k=5)
    [pack] = scorer.split([Sample(prompt + draw(k=each), range(5, 5 + each)) for each in (length, 7)], 10_000)
    trained = [each for each in scorer.model.parameters() if each.requires_grad]
    with scorer.scoring(pack, entropy_gradient) as (logprobs, entropy):
        gradients = torch.autograd.grad(logprobs.sin().sum() + entropy.sum(), trained)
    return torch.cat([logprobs, entropy]).detach(), torch.cat([each.flatten() for each in gradients])


def assert_fused_and_plain_agree(lora, entropy_gradient=False):
    model = random_model("qwen3")
    if lora:
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)).eval()
        recompute_layers(model)
    scorer = Scorer(model)
    width = scorer.model.config.hidden_size
    lengths = width - 10, 20, 333  # The first pack is as long as the model is wide.
    expected = [scored(scorer, length, entropy_gradient) for length in lengths]
    scorer.fuse()
    for length, (scores, gradient) in zip(lengths, expected, strict=True):
        with pytest.MonkeyPatch.context() as patch:
            if length != lengths[0]:  # Where it would fall back, it now fails.
                stance = torch.compiler.set_stance
                patch.setattr(torch.compiler, "set_stance", lambda _, stance=stance: stance("fail_on_recompile"))
            found = scored(scorer, length, entropy_gradient)
        torch.testing.assert_close(found[0], scores)
        assert distance(found[1], gradient) < 1e-5
    assert len(scorer.fused) == 4 and all(each.verdicts and all(each.verdicts.values()) for each in scorer.fused)


@pytest.mark.parametrize("lora", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_fused_parts_give_the_plain_gradient_and_compile_for_no_new_length(lora, compilations):
    assert_fused_and_plain_agree(lora)
    assert compilations


@pytest.mark.slow
@pytest.mark.parametrize(("lora", "entropy_gradient"), [(False, True), (True, False)])
def test_so_does_the_generated_code(lora, entropy_gradient, monkeypatch):
    monkeypatch.setattr(torch, "compile", torch.compile.func)
    assert_fused_and_plain_agree(lora, entropy_gradient)


def fail(inputs):
    raise RuntimeError("no compiler")


@pytest.mark.parametrize(
    "compilable",
    [lambda x: x.exp() * 1.001, lambda x: x.exp().detach() + (x - x.detach()), fail],
    ids=["value", "gradient", "error"],
)
def test_a_part_that_is_wrong_is_left_unfused_with_a_warning(compilable, caplog):
    inputs = torch.randn(4, 4, requires_grad=True)
    result = fusion.Fused("exp", torch.exp, compilable)(inputs)
    assert torch.equal(result, inputs.exp()) and torch.equal(*torch.autograd.grad(result.sum(), inputs), result)
    assert "exp is left unfused" in caplog.text


@pytest.mark.parametrize(("fused_seconds", "kept"), [(0.5, True), (1.5, False)])
def test_a_part_is_kept_only_if_it_is_faster(fused_seconds, kept, monkeypatch):
    seconds = iter([1.0, fused_seconds])
    monkeypatch.setattr(fusion, "LEAST_SPEED_UP", 1.03)
    monkeypatch.setattr(fusion, "least_seconds", lambda *_: next(seconds))
    (fused := fusion.Fused("exp", torch.exp, lambda x: x.exp()))(torch.randn(4, 4))
    assert list(fused.verdicts.values()) == [kept]
