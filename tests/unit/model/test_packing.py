"""The fast path, against the model's own forward pass over one sequence at a time."""

import functools
import gc
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.attention.flex_attention import BlockMask, create_mask, flex_attention
from transformers.masking_utils import sliding_window_causal_mask_function

from grpo_trainer.model import flex
from grpo_trainer.model.loading import load_model
from grpo_trainer.model.logprobs import Scorer, recompute_layers
from grpo_trainer.model.packing import packs_of
from grpo_trainer.wire.episodes import Sample
from tests.support.learning import distance, gradient, saved_bytes
from tests.support.models import FAMILIES, random_model, save_random_model

SLIDING = {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]}
UNUSUAL = {
    "gemma2": {"attn_logit_softcapping": 0.5, "attn_implementation": "eager"},
    "qwen2": {"use_sliding_window": True, **SLIDING},
    "phi3": {"sliding_window": 16, "partial_rotary_factor": 0.5},
    "cohere2": {"logit_scale": 3.0, **SLIDING},
}


def sample(tokens, first=1, temperature=1.0):
    return Sample(tokens, range(first, len(tokens)), temperature=temperature)


def tree():
    """Answers that share a prompt, a part of an answer, or nothing; one lies inside another, and two are equal."""
    draw = random.Random(0).choices
    system, answer = draw(range(250), k=20), draw(range(250), k=30)
    prompts = [system + draw(range(250), k=9), system + draw(range(250), k=3), draw(range(250), k=5)]
    answers = [answer, answer, answer[:7], answer[:3] + draw(range(250), k=40), [1]]
    return [sample(each + ids, len(each), 0.7 + len(ids) / 50) for each in prompts for ids in answers]


def plain(model, samples):
    scores = []
    for each in samples:
        logits = (
            model(torch.tensor(each.tokens[None]), use_cache=False).logits[0, each.positions[0] - 1 : -1]
            / each.temperature
        )
        tokens = torch.distributions.Categorical(logits=logits)
        scores.append(torch.stack([tokens.log_prob(torch.tensor(each.tokens[each.positions[0] :])), tokens.entropy()]))
    return torch.cat(scores, dim=1)


def assert_equals_plain(scorer, model):
    packs, found = scorer.split(tree(), 10_000), []
    mix = torch.tensor([[1.0], [0.3]])
    for pack in packs:
        with scorer.scoring(pack, entropy_gradient=True) as scores:
            found.append(torch.stack(scores))
            (found[-1] * mix).sum().backward()
    ours = gradient(model)
    expected = plain(model, [each for pack in packs for each in pack.samples])
    (expected * mix).sum().backward()
    torch.testing.assert_close(torch.cat(found, dim=1), expected, rtol=0, atol=2e-5)
    assert distance(ours, gradient(model)) < 1e-5


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr("grpo_trainer.model.packing.BLOCK_TOKENS", 24)
    monkeypatch.setattr("grpo_trainer.model.packing.LONG_PAST_TOKENS", 60)
    monkeypatch.setattr("grpo_trainer.model.logprobs.LOGITS_PER_CHUNK", 300 * 50)


@pytest.mark.parametrize("recomputed", [False, True])
@pytest.mark.parametrize("family", [*FAMILIES, "cohere2"])
def test_packed_and_chunked_scores_and_gradients_are_the_plain_ones(family, recomputed):
    model = random_model(family, **UNUSUAL.get(family, {}))
    scorer = Scorer(model)
    assert scorer.packs and scorer.chunks
    assert not recomputed or recompute_layers(model) == 2
    assert_equals_plain(scorer, model)


def test_a_cap_on_attention_scores_is_not_dropped_at_loading(tmp_path):
    capped, uncapped = (
        load_model(save_random_model(tmp_path / str(cap), "gemma2", attn_logit_softcapping=cap), torch.float32)
        for cap in (0.1, None)
    )
    assert (plain(capped, tree()[:1]) - plain(uncapped, tree()[:1])).abs().max() > 0.01


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("bloom", {}),  # Its positions come from the mask.
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}),
    ],
)
def test_a_model_that_cannot_be_packed_falls_back_and_says_so(family, changes, caplog):
    scorer = Scorer(model := random_model(family, **changes))
    assert_equals_plain(scorer, model)
    assert "packing in a tree does not suit this model" in caplog.text
    assert (len(scorer.split(tree(), 10_000)) < len(tree())) == (family == "bloom")  # It takes padded batches.


def test_a_model_that_does_something_unknown_to_its_logits_falls_back_and_says_so(caplog):
    model = random_model("llama")
    model.register_forward_hook(lambda _, __, output: type(output)(logits=output.logits * 1.01))
    assert_equals_plain(Scorer(model), model)
    assert "computing logits in chunks does not suit this model" in caplog.text


def test_editing_one_packed_sequence_leaves_its_neighbour_unchanged():
    scorer = Scorer(random_model("llama"))

    def last_scores(first):
        [pack] = scorer.split([sample([1, 2, *first]), sample([1, 2, 200, 201, 202])], 100)
        with torch.no_grad(), scorer.scoring(pack) as (logprobs, _):
            return logprobs[-4:]

    assert torch.equal(last_scores([5, 6, 7]), last_scores([8, 9, 10]))


def test_saved_activations_do_not_grow_with_tokens_times_vocabulary(monkeypatch):
    def growth(vocab_size, chunks):
        scorer = Scorer(random_model("qwen2", vocab_size=vocab_size))
        scorer.chunks = chunks
        monkeypatch.setattr("grpo_trainer.model.logprobs.LOGITS_PER_CHUNK", 10 * vocab_size)  # One is kept.
        [short], [long] = (packs_of([sample([first] * length) for first in (1, 2)], 999) for length in (20, 120))
        return saved_bytes(scorer, long) - saved_bytes(scorer, short)

    assert growth(3000, chunks=True) == growth(300, chunks=True)
    assert growth(3000, chunks=False) - growth(300, chunks=False) >= 200 * 2700 * 4  # The gauge does see logits.


def test_the_masks_that_a_pass_keeps_do_not_grow_with_the_square_of_the_row():
    scorer = Scorer(random_model("qwen2", num_hidden_layers=1))

    def mask_bytes(length):
        [pack] = packs_of([sample([first] * length) for first in (1, 2)], 9999)
        with scorer.scoring(pack) as _graph_kept:
            tensors = (each for each in gc.get_objects() if type(each) is torch.Tensor)
            return sum(each.numel() for each in tensors if each.dtype == torch.bool)

    assert mask_bytes(800) < 5 * mask_bytes(200) + 1000


def test_a_chunk_of_logits_does_not_wait_for_the_device(monkeypatch):
    scorer, [pack] = Scorer(random_model("qwen2")), packs_of(tree(), 10_000)

    def reads_of_a_value(rows):
        monkeypatch.setattr("grpo_trainer.model.logprobs.LOGITS_PER_CHUNK", rows * 300)
        with torch.profiler.profile() as profile, scorer.scoring(pack) as (logprobs, _):
            logprobs.sum().backward()
        return sum(each.name == "aten::is_nonzero" for each in profile.events())

    assert reads_of_a_value(rows=50) == reads_of_a_value(rows=10_000)


def test_the_trainer_does_not_let_cudnn_attend():
    torch.backends.cuda.enable_cudnn_sdp(True)
    Scorer(random_model("qwen2"))
    assert not torch.backends.cuda.cudnn_sdp_enabled()


def test_recomputing_layers_saves_most_activations():
    scorer, [pack] = Scorer(model := random_model("qwen2", num_hidden_layers=6)), packs_of(tree(), 10_000)
    before = saved_bytes(scorer, pack)
    recompute_layers(model)
    assert saved_bytes(scorer, pack) < before / 5


@given(st.lists(st.lists(st.integers(0, 2), min_size=2, max_size=9), max_size=25), st.integers(0, 40))
def test_in_a_pack_each_token_sees_its_own_past_and_nothing_else(sequences, budget):
    samples = [sample(each) for each in sequences]
    packs = packs_of(samples, budget)
    assert sorted(id(each) for pack in packs for each in pack.samples) == sorted(map(id, samples))
    for pack in packs:
        assert len(pack.tokens) <= budget or len({tuple(each.tokens[:-1]) for each in pack.samples}) == 1
        pasts = [each.tokens[:position] for each in pack.samples for position in each.positions]
        assert len(pack.tokens) == len(set(map(tuple, pasts)))
        for past, at in zip(pasts, pack.predictors, strict=True):
            seen = [key for key in range(at + 1) if at < pack.ends[key]]
            assert [(pack.positions[key], pack.tokens[key]) for key in seen] == list(enumerate(past))


@pytest.mark.parametrize(("prompt_tokens", "samples"), [(20, [6, 5, 5]), (900, [8, 8])])
def test_on_a_cpu_a_long_enough_pack_ends_where_little_is_computed_again(prompt_tokens, samples):
    groups = [
        sample([prompt] * prompt_tokens + [answer] * 200, prompt_tokens) for prompt in (1, 2) for answer in range(3, 11)
    ]
    assert [len(pack.samples) for pack in Scorer(random_model("llama")).split(groups, 10_000)] == samples


def test_layers_can_be_computed_again_on_another_thread_as_on_cuda():
    scorer, [pack] = Scorer(model := random_model("gemma3")), packs_of(tree(), 10_000)
    recompute_layers(model)
    with scorer.scoring(pack) as (logprobs, _), ThreadPoolExecutor(1) as thread:
        thread.submit(logprobs.sum().backward).result()
    ours = gradient(model)
    plain(model, pack.samples)[0].sum().backward()
    assert distance(ours, gradient(model)) < 1e-5


def flex_mask(pack, window):
    positions = torch.tensor(pack.positions)
    oldest = flex.oldest_seen(sliding_window_causal_mask_function(window), positions)
    return flex.block_mask(torch.tensor(pack.ends), positions, oldest)


def tiles(counts, indices):
    return BlockMask.from_kv_blocks(counts, indices).to_dense()[0, 0].bool()


@given(st.lists(st.lists(st.integers(0, 1), min_size=2, max_size=20), min_size=1, max_size=8), st.integers(1, 24))
def test_the_sparse_kernels_tiles_show_each_token_its_window_and_nothing_else(sequences, window):
    [pack] = packs_of([sample(each) for each in sequences], 10_000)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(flex, "TILE_TOKENS", 3)
        mask = flex_mask(pack, window)
    length, at = len(pack.tokens), pack.positions
    partial, full = (
        tiles(*each).repeat_interleave(3, 0).repeat_interleave(3, 1)[:length, :length]
        for each in ((mask.kv_num_blocks, mask.kv_indices), (mask.full_kv_num_blocks, mask.full_kv_indices))
    )
    seen = full | (partial & create_mask(mask.mask_mod, 1, 1, length, length, "cpu")[0, 0])
    assert not (partial & full).any()
    assert seen.tolist() == [
        [key <= query < pack.ends[key] and at[query] - at[key] < window for key in range(length)]
        for query in range(length)
    ]


def test_the_sparse_kernel_skips_other_answers_and_what_is_out_of_the_window():
    [pack] = packs_of([sample([0] * 512 + [answer] * 129) for answer in range(1, 9)], 10_000)
    whole, windowed = flex_mask(pack, 10_000), flex_mask(pack, 128)
    assert whole.kv_num_blocks.flatten().tolist() == [1] * 12
    assert whole.full_kv_num_blocks.flatten().tolist() == [0, 1, 2, 3] + [4] * 8
    assert windowed.to_dense().sum(-1).flatten().tolist() == [1] + [2] * 11


@torch.no_grad()
def assert_flex_forward_equals_plain(family, monkeypatch, kernel):
    """A CPU has no backward pass for it."""
    scorer, [pack] = Scorer(model := random_model(family)), packs_of(tree(), 10_000)
    calls = []
    monkeypatch.setattr(flex, "is_supported", lambda _: True)
    monkeypatch.setattr(flex, "_kernel", lambda: calls.append(1) or kernel)
    expected = plain(model, pack.samples)
    with scorer.scoring(pack) as scores:
        torch.testing.assert_close(torch.stack(scores), expected, rtol=0, atol=2e-5)
    assert len(calls) == 2


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
@pytest.mark.parametrize("family", ["gemma3", "granite"])  # Two kinds of layer; a scale of its own.
def test_the_sparse_kernels_scores_are_the_plain_ones(family, monkeypatch):
    assert_flex_forward_equals_plain(family, monkeypatch, flex_attention)


@pytest.mark.slow
def test_the_compiled_sparse_kernel_skips_tiles_and_has_the_plain_scores(monkeypatch):
    assert_flex_forward_equals_plain("gemma3", monkeypatch, flex._kernel())


def test_a_sparse_kernel_that_fails_its_trial_is_not_used_and_says_so(monkeypatch, caplog):
    monkeypatch.setattr(flex, "_kernel", lambda: flex_attention)
    assert not flex.passes_trial.__wrapped__(torch.device("cpu"), torch.float32, 4, 2, 32)
    assert "FlexAttention does not work here" in caplog.text


def dense(query, key, value, block_mask, enable_gqa, kernel_options=None, masked=True):
    mask = create_mask(block_mask.mask_mod, 1, 1, *block_mask.seq_lengths, "cpu") if masked else None
    return torch.nn.functional.scaled_dot_product_attention(query, key, value, mask, enable_gqa=enable_gqa)


@pytest.mark.parametrize("masked", [True, False])
def test_the_trial_tells_a_right_kernel_from_a_wrong_one(monkeypatch, masked):
    monkeypatch.setattr(flex, "_kernel", lambda: functools.partial(dense, masked=masked))
    assert flex.passes_trial.__wrapped__(torch.device("cpu"), torch.float32, 4, 2, 32) == masked


def test_where_only_small_blocks_fit_a_run_uses_the_kernels_that_the_trial_compiled_with_them(monkeypatch, caplog):
    kinds = []

    def kernel(*inputs, kernel_options=None, **options):
        if kernel_options != flex.SMALL_BLOCKS:
            raise RuntimeError("out of resource: shared memory")
        kinds.append((torch.is_grad_enabled(), *(each.requires_grad for each in inputs)))  # torch compiles for each.
        return dense(*inputs, **options)

    monkeypatch.setattr(flex, "_options", {})
    monkeypatch.setattr(flex, "_kernel", lambda: kernel)
    assert flex.passes_trial.__wrapped__(torch.device("cpu"), torch.float32, 4, 2, 32)
    tried = set(kinds)
    kinds.clear()

    monkeypatch.setattr(flex, "is_supported", lambda _: True)
    model = random_model("qwen2", num_hidden_layers=3).requires_grad_(False)
    weight = model.model.layers[1].self_attn.v_proj.weight.requires_grad_()  # One layer before it, and one after.
    scorer, [pack] = Scorer(model), packs_of(tree(), 10_000)
    with torch.no_grad(), scorer.scoring(pack):
        pass
    with scorer.scoring(pack) as (logprobs, _):
        [ours] = torch.autograd.grad(logprobs.sum(), weight)
    assert distance(ours, torch.autograd.grad(plain(model, pack.samples)[0].sum(), weight)[0]) < 1e-5
    assert set(kinds) == tried and not caplog.text
