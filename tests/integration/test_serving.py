"""Both engines answer the same routes, with the log-probs of the distribution that they sampled."""

from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import requests
import torch

from grpo_trainer.doctor.tiny import EOS, byte_tokenizer
from tests.support.models import MAX_LEN, SECOND_EOS, VOCAB_SIZE, gap, load, plain_logprobs

PROMPT = list(range(40, 70))


@pytest.mark.parametrize("temperature", [0.5, 1.0, 1.5])
def test_logprobs_are_those_of_plain_transformers_at_the_same_temperature(any_server, temperature):
    model = load(any_server.model)
    for route in (any_server.generate, any_server.complete):
        choices, _ = route(PROMPT, n=4, max_tokens=12, temperature=temperature)
        assert max(gap(model, PROMPT, ids, logprobs, temperature) for ids, logprobs in choices) < 1e-4


def test_the_model_folders_sampling_defaults_are_ignored(server):
    model = load(server.model)
    for route in (server.generate, server.complete):
        choices, _ = route(PROMPT, n=8, max_tokens=12, ignore_eos=True)
        assert len({tuple(ids) for ids, _ in choices}) == 8
        assert max(gap(model, PROMPT, ids, logprobs) for ids, logprobs in choices) < 1e-4


def test_requests_of_many_lengths_share_batches_without_touching_each_other(any_server):
    model = load(any_server.model)
    prompts = [[(7 * length + at) % 250 for at in range(length)] for length in range(1, 200, 9)]
    with ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(lambda ids: any_server.generate(ids, n=2, max_tokens=5 + len(ids) % 23), prompts))
    for prompt, (choices, _) in zip(prompts, replies, strict=True):
        assert max(gap(model, prompt, ids, logprobs) for ids, logprobs in choices) < 1e-4


def test_a_seed_repeats_a_group_whose_members_differ(server):
    def sampled(seed):
        return [tuple(ids) for ids, _ in server.generate(PROMPT, n=4, seed=seed, ignore_eos=True)[0]]

    assert sampled(5) == sampled(5) != sampled(1000)
    assert len(set(sampled(5))) == 4


@pytest.mark.parametrize(
    "sampling",
    [
        {"top_k": 5},
        {"top_p": 0.3, "temperature": 0.7},
        {"min_p": 0.4},
        {"repetition_penalty": 1.5},
        {"logit_bias": {"3": 4.0}, "min_tokens": 1},
        {"temperature": 0},
    ],
    ids=lambda sampling: next(iter(sampling)),
)
def test_the_embedded_engine_shapes_the_distribution_as_vllm_does(shared_server, sampling):
    def likeliest(engine):
        _, reply = shared_server(engine, "llama").generate(PROMPT, max_tokens=1, **sampling | {"logprobs": 20})
        kept = [item for item in reply["logprobs"][0][0][0].items() if item[1] > -9999]
        return dict(sorted(kept, key=lambda item: -item[1])[:20])

    assert likeliest("transformers") == pytest.approx(likeliest("vllm"), abs=1e-4)


@pytest.mark.parametrize(
    "sampling",
    [
        {"frequency_penalty": 1.0, "presence_penalty": 0.5, "logit_bias": {"33": 9.0}},
        {"stop": "BB", "logit_bias": {"33": 100}},
        {"stop": ["BB"], "logit_bias": {"33": 100}, "include_stop_str_in_output": True},
        {"stop": "BB", "logit_bias": {"33": 100}, "min_tokens": 4},
        {"stop_token_ids": [33], "logit_bias": {"33": 100}},
        {"logit_bias": {str(EOS): 100, "33": 50}, "min_tokens": 3},
    ],
)
def test_the_embedded_engine_ends_an_answer_as_vllm_does(shared_server, sampling):
    ours, theirs = (
        shared_server(engine, "llama").generate(PROMPT, temperature=0, max_tokens=10, **sampling)[1]
        for engine in ("transformers", "vllm")
    )
    for key in ("token_ids", "text", "finish_reasons"):
        assert ours[key] == theirs[key]


@pytest.mark.parametrize("eos", [EOS, SECOND_EOS])
def test_every_end_of_text_token_stops_an_answer_and_stays_in_its_ids(server, eos):
    _, reply = server.generate(PROMPT, logit_bias={eos: 100})
    assert (reply["token_ids"], reply["finish_reasons"]) == ([[eos]], ["stop"])


def test_an_id_that_the_tokenizer_lacks_is_sampled_and_read_back(server):
    [(ids, _)], _ = server.generate(PROMPT, max_tokens=2, logit_bias={VOCAB_SIZE - 1: 100})
    assert ids == [VOCAB_SIZE - 1] * 2
    assert server.generate(PROMPT + ids, max_tokens=1)[1]["prompt_token_ids"] == PROMPT + ids


def test_an_answer_is_cut_to_the_context(server):
    [(ids, _)], reply = server.generate([5] * (MAX_LEN - 3), max_tokens=100, ignore_eos=True)
    assert (len(ids), reply["finish_reasons"]) == (3, ["length"])


def test_a_prompt_is_scored(server):
    _, reply = server.generate(PROMPT, prompt_logprobs=2, max_tokens=1, temperature=0)
    first, *scored = reply["prompt_logprobs"]
    served = torch.tensor([at[str(token)] for token, at in zip(PROMPT[1:], scored, strict=True)])
    assert first is None
    assert {len(at) for at in scored} <= {2, 3}
    assert torch.allclose(served, plain_logprobs(load(server.model), PROMPT[:1], PROMPT[1:]), atol=1e-4)


def test_the_openai_client_chats_through_the_chat_template(server):
    messages = [{"role": "user", "content": "Hello"}]
    reply = openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused").chat.completions.create(
        model=server.model, messages=messages, max_tokens=6, logprobs=True, extra_body={"return_token_ids": True}
    )
    prompt = byte_tokenizer().encode("<s>Hello</s><s>")
    [choice] = reply.choices
    assert reply.prompt_token_ids == server.post("/tokenize", {"messages": messages})["tokens"] == prompt
    assert gap(load(server.model), prompt, choice.token_ids, [at.logprob for at in choice.logprobs.content]) < 1e-4


@pytest.mark.anyio
async def test_atropos_own_client_samples_and_scores(server):
    from atroposlib.envs.server_handling.managed_server import ManagedServer
    from atroposlib.envs.server_handling.server_baseline import APIServerConfig
    from atroposlib.envs.server_handling.vllm_server import VLLMServer

    client = VLLMServer(APIServerConfig(base_url=f"{server.url}/v1", model_name=server.model, api_key="x"))
    managed = ManagedServer(client, tokenizer=client.tokenizer)
    await managed.completion(prompt="Hello there", n=3, max_tokens=8, temperature=1.0)

    scored = await client.get_logprobs(input_ids=PROMPT, top_k=2)
    served = torch.tensor([at[0] for at in scored["prompt_topk_logprobs"][1:]])
    assert [at[0] for at in scored["prompt_topk_token_ids"][1:]] == PROMPT[1:]
    assert torch.allclose(served, plain_logprobs(load(server.model), PROMPT[:1], PROMPT[1:]), atol=1e-4)

    nodes = managed.get_state()["nodes"]
    assert len(nodes) == 3
    for node in nodes:
        start = node.masked_tokens.count(-100)
        assert gap(load(server.model), node.tokens[:start], node.tokens[start:], node.logprobs[start:]) < 1e-4


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ({"prompt": [1], "repetition_penalty": 1e308}, "repetition_penalty"),
        ({}, "prompt"),
        ({"prompt": []}, "0 tokens"),
        ({"prompt": [VOCAB_SIZE]}, "token id"),
        ({"prompt": [-1]}, "token id"),
        ({"prompt": [1] * MAX_LEN}, f"{MAX_LEN} tokens"),
        ({"prompt": [1], "temperature": -1}, "temperature"),
        ({"prompt": [1], "max_token": 5}, "max_token"),
        ({"prompt": [1], "logit_bias": {"9999": 1}}, "logit_bias"),
        ({"prompt": [1], "stream": True}, "stream"),
    ],
)
def test_a_bad_request_is_refused_by_name_and_harms_nothing(server, body, named):
    response = server.request("POST", "/generate", body)
    assert 400 <= response.status_code < 500
    assert named in response.json()["error"]["message"]
    assert server.generate(PROMPT)[0]


def test_vllms_development_routes_stay_closed(shared_server):
    server = shared_server("vllm", "llama")
    for path in ("/collective_rpc", "/pause", "/update_weights"):
        assert requests.post(server.url + path, json={}).status_code == 404


def test_vllm_outlives_seeded_prompts_that_it_computes_in_parts(shared_server):
    server = shared_server("vllm", "qwen2")
    prompts = [[first] * 450 for first in range(24)]  # Together they are over the budget of one forward pass.
    choices, _ = server.complete(prompts, seed=1, max_tokens=2, ignore_eos=True)
    assert max(gap(load(server.model), prompt, *each) for prompt, each in zip(prompts, choices, strict=True)) < 1e-4


def test_a_server_says_that_its_bridge_waits_and_then_that_it_is_ready(server):
    ready = f"{'Uvicorn running' if server.engine == 'vllm' else 'listening'} on {server.url}"
    server.until_it_says(ready)
    before_any_trainer = server.output.partition(" attached")[0]
    assert "worker 0: the weight-updater thread is up" in before_any_trainer
    assert "the weight bridge is ready" in before_any_trainer.partition(ready)[0]
