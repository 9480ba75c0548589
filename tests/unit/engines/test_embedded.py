"""The embedded engine's shortcuts, against the model's own forward pass over one whole sequence at a time."""

import asyncio
import copy
import random
from itertools import pairwise, product

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from grpo_trainer.doctor.tiny import byte_tokenizer
from grpo_trainer.engines.embedded import budget
from grpo_trainer.engines.embedded.engine import EmbeddedEngine
from grpo_trainer.engines.embedded.graphs import Graphs, can_be_captured
from grpo_trainer.engines.embedded.kernels import use_decoding_kernels
from grpo_trainer.engines.embedded.sampler import draw, truncate
from grpo_trainer.engines.embedded.scheduler import Scheduler
from grpo_trainer.engines.embedded.sequence import Sequence
from grpo_trainer.errors import Refused
from grpo_trainer.model.internals import cache_keyword
from grpo_trainer.wire.generation import Sampling
from grpo_trainer.wire.weights import ModelInfo
from tests.support.errors import raising
from tests.support.models import FAMILIES, MAX_LEN, VOCAB_SIZE, gap, random_model

SYSTEM = list(range(20, 45))
COLD = 0.15  # Answers then agree for a while, and part one by one.
LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "short_factor": [1.0] * 16,
    "long_factor": [4.0] * 16,
    "original_max_position_embeddings": 26,
}
UNUSUAL = {
    "gemma2": {"attn_logit_softcapping": 0.5, "attn_implementation": "eager"},
    "gemma4_text": {"vocab_size_per_layer_input": VOCAB_SIZE, "sliding_window": 16},  # Its layers differ in shape.
    "gptj": {"rotary_dim": 16},  # Like Bloom, it has no attention interface.
}


def served(model):
    model = copy.deepcopy(model).requires_grad_(False)
    use_decoding_kernels(model)
    return Scheduler(model, byte_tokenizer()), model


def group(prompt, lengths, seed=0, adapter=None):
    return [
        Sequence(prompt, Sampling(max_tokens=most, temperature=COLD), frozenset(), random.Random(seed + at), adapter)
        for at, most in enumerate(lengths)
    ]


def run(scheduler, arrivals):
    """`arrivals` holds the sequences that come before each step."""
    step = 0
    while scheduler.has_work or step <= max(arrivals):
        scheduler.waiting.extend(arrivals.get(step, []))
        scheduler.step(None)
        step += 1
    return [each for some in arrivals.values() for each in some]


def traffic():
    """The cache has to grow both ways, to shift for a longer prompt, and to slide under rows that come and go."""
    return {
        0: group([*SYSTEM, 1, 2, 3], [2, 22, 9, 4]) + group([*SYSTEM, 4], [5, 3]) + group(SYSTEM, [1]),
        2: group([7], [12, 6, 3]) + group([8, 9] * 9, [4]),
        5: group([*SYSTEM, *range(12)], [3, 7]),
        18: group([5, 6], [14, 14]),
    }


def largest_gap(model, sequences):
    """In units of logits."""
    assert all(len(each.token_ids) == each.sampling.max_tokens for each in sequences)
    chosen = [[next(iter(at.values())) for at in each.logprobs] for each in sequences]
    gaps = [gap(model, each.prompt, each.token_ids, own, COLD) for each, own in zip(sequences, chosen, strict=True)]
    return float(torch.tensor(gaps).max()) * COLD


def passes_of(model):
    """The shape of each forward pass from now on: rows and tokens."""
    shapes = []
    model.register_forward_pre_hook(lambda _, inputs: shapes.append(tuple(inputs[0].shape)))
    return shapes


def engine_on(model, **more):
    info = ModelInfo("transformers", "random", "float32", VOCAB_SIZE, MAX_LEN, **more)
    return EmbeddedEngine(model.requires_grad_(False), byte_tokenizer(), info)


@pytest.mark.parametrize("family", [*FAMILIES, "gemma4_text", "bloom", "gptj"])
def test_sequences_that_come_part_and_go_have_the_plain_logprobs(family):
    model = random_model(family, **UNUSUAL.get(family, {}))
    assert largest_gap(model, run(served(model)[0], traffic())) < 2e-5


def test_a_prefix_is_not_computed_apart_where_its_keys_depend_on_the_whole_length():
    model = random_model("llama", head_dim=32, rope_parameters=LONG_ROPE)
    sequences = [each for last in range(3) for each in group([*SYSTEM, last, 1, 2], [2])]
    assert largest_gap(model, run(served(model)[0], {0: sequences})) < 2e-5


def test_rows_keep_their_own_adapters_as_they_move():
    model = random_model("qwen2")
    scheduler, own = served(model)
    merged, a, b = copy.deepcopy(model), torch.randn(4, 128) / 10, torch.randn(64, 4) / 10
    merged.model.layers[0].self_attn.v_proj.weight.data += b @ a
    adapter = {own.model.layers[0].self_attn.v_proj: (a, b)}
    base = group([*SYSTEM, 1], [2, 8, 3]) + group([*SYSTEM, 2], [2])
    adapted = group([*SYSTEM, 1], [8, 3, 9], adapter=adapter) + group([*SYSTEM, 3], [5], adapter=adapter)
    run(scheduler, {0: base + adapted})
    assert max(largest_gap(model, base), largest_gap(merged, adapted)) < 2e-5 < largest_gap(model, adapted)


def test_a_seed_gives_the_same_answer_whatever_shares_the_batch():
    scheduler, _ = served(random_model("llama"))
    alone = [run(scheduler, {0: group(SYSTEM, [12], seed)})[0].token_ids for seed in range(4)]
    run(scheduler, traffic() | {3: (together := group(SYSTEM, [12] * 4))})
    assert [each.token_ids for each in together] == alone
    assert len(set(map(tuple, alone))) > 1


def test_each_distinct_beginning_is_computed_once_and_finished_rows_leave():
    scheduler, model = served(random_model("qwen2"))
    passes = passes_of(model)
    sequences = run(scheduler, {0: [each for last in range(3) for each in group([*SYSTEM, last], [3, 6, 6, 6] * 2)]})
    rows = [len({tuple(each.all_ids[: 26 + n]) for each in sequences if len(each.token_ids) > n}) for n in range(1, 6)]
    assert passes == [(1, 25), (3, 1), *((count, 1) for count in rows)]
    assert 3 < rows[0] < 24


def test_the_cache_is_seldom_moved():
    scheduler, model = served(random_model("qwen2"))
    addresses = []

    def note(_, __, inputs, ___):
        addresses.append(inputs[cache_keyword(type(model))].buffers.of(0, "keys", None).data_ptr())

    model.register_forward_hook(note, with_kwargs=True)
    run(scheduler, {0: group(SYSTEM * 8, [100])})
    assert sum(before != after for before, after in pairwise(addresses)) == 1


@pytest.mark.anyio
async def test_the_cache_takes_what_the_weights_and_a_pass_leave_of_the_share(monkeypatch, caplog):
    monkeypatch.setattr(budget, "_device_memory", lambda _: 10**9)
    model = random_model("qwen2")
    token_bytes, weights = 2 * 2 * 64 * 4, 4 * sum(each.numel() for each in model.parameters())
    half, most = (budget.cache_budget(model, share) * token_bytes for share in (0.5, 0.9))
    assert most - half == pytest.approx(0.4e9, abs=token_bytes)
    assert 0.4e9 < half < 0.5e9 - weights - 3 * budget.MAX_PREFILL_TOKENS * 192 * 4  # The MLP's three tensors.
    assert "leaves too little" not in caplog.text

    engine, passes = engine_on(model, gpu_share=0.001), passes_of(model)
    assert "leaves too little for a cache" in caplog.text
    monkeypatch.setattr(engine, "_eos_ids", frozenset(range(VOCAB_SIZE)))  # Each answer may be long, and is not.
    await asyncio.gather(*(engine.generate([first], Sampling(max_tokens=495)) for first in range(20)))
    assert passes == [(16, 1), (4, 1)]


def test_rows_are_truncated_together_as_transformers_truncates_each(monkeypatch):
    monkeypatch.setattr("grpo_trainer.engines.embedded.sampler.LOGITS_PER_TRUNCATION", 5 * VOCAB_SIZE)
    limits = product([0.0, 0.02, 1.0], [-1, 1, 40, 999], [1.0, 0.9, 0.3, 1e-9], [0.0, 1.0])
    samplings = [Sampling(min_p=a, top_k=b, top_p=c, temperature=d) for a, b, c, d in limits]
    logits = torch.randn(len(samplings), VOCAB_SIZE, generator=torch.Generator().manual_seed(0)) * 2
    expected = []
    for row, each in zip(logits.split(1), samplings, strict=True):
        top_k = each.top_k if each.top_k > 0 else VOCAB_SIZE
        for warper in (MinPLogitsWarper(each.min_p), TopKLogitsWarper(top_k), TopPLogitsWarper(each.top_p)):
            row = warper(None, row) if each.temperature else row
        expected.append(row.clone())
    truncate(logits, samplings)
    assert torch.equal(logits, torch.cat(expected))


def test_truncation_reads_no_value_and_so_never_waits_for_a_gpu():
    logits = torch.empty(3, VOCAB_SIZE, device="meta")  # Reading a value of this would raise.
    with torch.profiler.profile() as profile:
        truncate(logits, [Sampling(min_p=0.1, top_k=5, top_p=0.5)] * 3)
    assert sum(each.name == "aten::sort" and not each.cpu_parent for each in profile.events()) == 1


def test_the_engine_does_not_let_cudnn_attend():
    torch.backends.cuda.enable_cudnn_sdp(True)
    engine_on(random_model("qwen2"))
    assert not torch.backends.cuda.cudnn_sdp_enabled()


def test_a_draw_inverts_the_exact_distribution():
    probs = (torch.randn(1000, generator=torch.Generator().manual_seed(0)) * 2).softmax(0)
    probs[:300] = probs[700:] = probs[400:420] = 0
    edges = probs.double().cumsum(0) / probs.double().sum()
    uniforms = [(at + 0.5) / 2000 for at in range(2000)]
    expected = torch.searchsorted(edges, torch.tensor(uniforms, dtype=torch.float64), right=True).tolist()
    assert draw(probs.repeat(2002, 1), [0.0, *uniforms, 1 - 2**-53]).tolist() == [300, *expected, 699]


def test_a_token_too_rare_for_a_float32_sum_can_be_drawn():
    probs = torch.zeros(1, 1024)
    probs[0, 0], probs[0, 900] = 1, 1e-9
    assert draw(probs, [1 - 5e-10]).tolist() == [900]


@pytest.mark.anyio
async def test_requests_that_come_moments_apart_share_a_prefill(monkeypatch):
    monkeypatch.setattr("grpo_trainer.engines.embedded.engine.ARRIVAL_GAP_SECONDS", 0.2)
    engine = engine_on(model := random_model("qwen2"))
    passes = passes_of(model)

    async def ask(number):
        await asyncio.sleep(0.02 * number)
        await engine.generate([number, 1, 2], Sampling(n=2, max_tokens=1))

    await asyncio.gather(*map(ask, range(3)))
    assert passes == [(3, 3)]


@pytest.mark.anyio
async def test_a_probe_takes_one_forward_pass_and_samples_as_any_request_does():
    engine = engine_on(model := random_model("qwen2"))
    passes = passes_of(model)
    probe = await engine.generate(SYSTEM, Sampling(n=3, seed=1, max_tokens=1, prompt_logprobs=0))
    assert passes == [(1, len(SYSTEM))]
    longer = await engine.generate(SYSTEM, Sampling(n=3, seed=1, max_tokens=2, prompt_logprobs=0))
    assert probe.prompt_logprobs == longer.prompt_logprobs
    for short, long in zip(probe.completions, longer.completions, strict=True):
        assert short.logprobs == [pytest.approx(long.logprobs[0], abs=1e-5)]


@pytest.mark.anyio
async def test_a_probe_does_not_queue_behind_waiting_answers(monkeypatch):
    monkeypatch.setattr("grpo_trainer.engines.embedded.scheduler.MAX_ROWS", 2)
    engine = engine_on(model := random_model("qwen2"))
    passes, long = passes_of(model), Sampling(max_tokens=400, ignore_eos=True)
    answers = [asyncio.create_task(engine.generate([first], long)) for first in range(8)]
    while not passes:
        await asyncio.sleep(0.001)
    await engine.generate(SYSTEM, Sampling(max_tokens=1, prompt_logprobs=0))
    assert not any(each.done() for each in answers)
    for each in answers:
        each.cancel()


@pytest.mark.anyio
async def test_a_probe_of_broken_weights_is_refused_with_the_cause():
    engine = engine_on(model := random_model("qwen2"))
    model.model.norm.weight.fill_(torch.nan)
    with raising("engine_failed", Refused, naming="not finite"):
        await engine.generate(SYSTEM, Sampling(max_tokens=1, prompt_logprobs=0))


@pytest.fixture
def traces(monkeypatch):
    """On a CPU a trace stands for a CUDA graph. It too freezes the Python, and keeps the tensors that it saw."""
    made = []

    def record(step):
        step()
        made.append(make_fx(step)())
        return made[-1]

    def graphs_for(model, buffers):
        return Graphs(model, buffers, lambda: record)

    monkeypatch.setattr("grpo_trainer.engines.embedded.batch.graphs_for", graphs_for)
    monkeypatch.setattr("grpo_trainer.engines.embedded.graphs.MIN_COLUMNS", 32)
    return made


def test_replayed_steps_have_the_plain_logprobs_and_see_new_weights(traces, caplog):
    scheduler, own = served(model := random_model("gemma3"))
    assert largest_gap(model, run(scheduler, traffic())) < 2e-5
    scheduler.forget_cache()
    for each in (model, own):
        each.model.layers[0].self_attn.v_proj.weight.data.neg_()
    before, passes = len(traces), passes_of(own)
    assert largest_gap(model, run(scheduler, {0: group(SYSTEM, [6])})) < 2e-5
    assert len(passes) == 1 + 2 * (len(traces) - before) < 6
    assert "CUDA graphs" not in caplog.text


def test_graphs_outlive_a_pause_and_what_broken_weights_left_in_the_cache(traces):
    scheduler, own = served(model := random_model("qwen2"))
    run(scheduler, {0: group(SYSTEM, [3])})
    weight = own.model.layers[0].self_attn.v_proj.weight
    kept = weight.clone()
    weight.fill_(torch.nan)
    with pytest.raises(FloatingPointError):
        run(scheduler, {0: group(SYSTEM, [3])})
    scheduler.forget_cache()
    scheduler.waiting.clear()
    weight.copy_(kept)
    assert largest_gap(model, run(scheduler, {0: group([1, 2], [3])})) < 2e-5
    assert len(traces) == 1


@pytest.mark.anyio
async def test_graphs_do_not_outlive_a_sleep_which_moves_the_weights(traces):
    engine = engine_on(random_model("qwen2"))
    sampling = Sampling(max_tokens=3, temperature=0)
    before = await engine.generate(SYSTEM, sampling)
    await engine.sleep(1)
    await engine.wake_weights()
    await engine.resume(None)
    assert await engine.generate(SYSTEM, sampling) == before
    assert len(traces) == 2


def test_at_the_budget_rows_are_traded_for_columns_and_no_graph_is_lost(traces, monkeypatch):
    monkeypatch.setattr("grpo_trainer.engines.embedded.scheduler.cache_budget", lambda *_: 300)
    scheduler, own = served(model := random_model("qwen2", num_hidden_layers=1))
    capacities = []

    def note(_, __, inputs):
        capacities.append(inputs[cache_keyword(type(own))].buffers.capacity)

    def many_short_then_few_long():
        short = [each for first in range(9) for each in group([first], [2 + first // 8])]
        return run(scheduler, {0: short + group(SYSTEM * 4, [3]) + group(SYSTEM * 3, [3])})

    own.register_forward_pre_hook(note, with_kwargs=True)
    assert largest_gap(model, many_short_then_few_long()) < 2e-5
    many_short_then_few_long()
    before = len(traces)
    assert largest_gap(model, many_short_then_few_long()) < 2e-5
    assert len(traces) == before > 1
    assert max(capacities) == 300


def test_no_graph_is_tried_with_the_eager_kernel():
    assert can_be_captured(served(random_model("qwen2"))[1])
    assert not can_be_captured(served(random_model("qwen2", attn_implementation="eager"))[1])


def test_rows_with_an_adapter_are_not_replayed(traces):
    scheduler, own = served(random_model("qwen2"))
    adapter = {own.model.layers[0].self_attn.v_proj: (torch.ones(1, 128), torch.ones(64, 1))}
    run(scheduler, {0: group(SYSTEM, [3], adapter=adapter)})
    assert not traces


def test_a_model_that_cannot_be_recorded_decodes_without_graphs_and_says_so_once(traces, caplog):
    scheduler, own = served(model := random_model("qwen2"))
    own.model.norm.register_forward_hook(lambda _, __, output: output if output.isfinite().all() else None)
    assert largest_gap(model, run(scheduler, {0: group(SYSTEM, [5, 5])})) < 2e-5
    assert caplog.text.count("CUDA graphs do not suit this model") == 1
