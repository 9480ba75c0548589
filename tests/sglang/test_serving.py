"""SGLang answers as the other engines do, and opens nothing of its own."""

import psutil
import pytest
import torch

from grpo_trainer.doctor.tiny import EOS
from tests.integration import test_serving as shared
from tests.integration.test_serving import PROMPT
from tests.support.models import MAX_LEN, VOCAB_SIZE, load
from tests.support.roles import running

test_logprobs = shared.test_logprobs_are_those_of_plain_transformers_at_the_same_temperature
test_no_hidden_defaults = shared.test_the_model_folders_sampling_defaults_are_ignored
test_many_lengths = shared.test_requests_of_many_lengths_share_batches_without_touching_each_other
test_seeds = shared.test_a_seed_repeats_a_group_whose_members_differ
test_end_of_text = shared.test_every_end_of_text_token_stops_an_answer_and_stays_in_its_ids
test_ids_beyond_the_tokenizer = shared.test_an_id_that_the_tokenizer_lacks_is_sampled_and_read_back
test_scoring = shared.test_a_prompt_is_scored
test_chat = shared.test_the_openai_client_chats_through_the_chat_template
test_bad_requests = shared.test_a_bad_request_is_refused_by_name_and_harms_nothing


@pytest.mark.parametrize(
    "sampling",
    [
        {"top_k": 5},
        {"top_k": 1},
        {"top_p": 0.3, "temperature": 0.7},
        {"min_p": 0.4},
        {"min_p": 0.1, "top_k": 15, "top_p": 0.8},
        {"logit_bias": {"3": 4.0}, "min_tokens": 1},
        {"temperature": 0},
    ],
    ids=str,
)
def test_logprobs_are_those_of_the_distribution_that_was_sampled(server, embedded_server, sampling):
    def likeliest(server):
        _, reply = server.generate(PROMPT, max_tokens=1, logprobs=20, **sampling)
        kept = [item for item in reply["logprobs"][0][0][0].items() if item[1] > -9999]
        return dict(sorted(kept, key=lambda item: -item[1])[:20])

    assert likeliest(server) == pytest.approx(likeliest(embedded_server), abs=1e-4)


def test_tokens_are_drawn_as_often_as_their_logprobs_say(server):
    """Given the distribution of each token, its place in the cumulative one is uniform."""
    model, places = load(server.model), []
    for ids, _ in server.generate(PROMPT, n=32, max_tokens=32, seed=0, ignore_eos=True)[0]:
        probs = model(torch.tensor([PROMPT + ids])).logits[0, len(PROMPT) - 1 : -1].detach().softmax(-1)
        places.append((probs.cumsum(-1) - probs / 2)[range(len(ids)), ids])
    places = torch.stack(places)
    assert (places.flatten().sort().values - torch.linspace(0, 1, places.numel())).abs().max() < 0.06
    assert min(places.std(0).min(), places.std(1).min()) > 0.15  # Neither samples nor positions share their draws.


@pytest.mark.parametrize(
    "sampling",
    [
        {"frequency_penalty": 1.0, "presence_penalty": 0.5, "logit_bias": {"33": 9.0}},
        {"stop": "BB", "logit_bias": {"33": 100}},
        {"stop": ["BB"], "logit_bias": {"33": 100}, "include_stop_str_in_output": True},
        {"stop_token_ids": [33], "logit_bias": {"33": 100}},
        {"logit_bias": {str(EOS): 100, "33": 50}, "min_tokens": 3},
    ],
    ids=str,
)
def test_an_answer_ends_as_on_the_embedded_engine(server, embedded_server, sampling):
    ours, theirs = (
        each.generate(PROMPT, temperature=0, max_tokens=10, **sampling)[1] for each in (server, embedded_server)
    )
    for key in ("token_ids", "text", "finish_reasons"):
        assert ours[key] == theirs[key]


def test_an_answer_is_cut_to_the_context(server):
    [(ids, _)], reply = server.generate([5] * (MAX_LEN - 6), max_tokens=100, ignore_eos=True)
    assert (len(ids), reply["finish_reasons"]) == (6, ["length"])


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ({"prompt": [5] * (MAX_LEN - 5)}, str(MAX_LEN - 6)),
        ({"prompt": [5], "repetition_penalty": 3}, "repetition_penalty"),
        ({"prompt": [5], "ignore_eos": True, "stop_token_ids": [VOCAB_SIZE - 1]}, "stop_token_ids"),
    ],
)
def test_what_only_sglang_cannot_do_is_refused_by_name(server, body, named):
    response = server.request("POST", "/generate", body)
    assert (response.status_code, named in response.text) == (400, True)


def test_a_caller_that_hangs_up_frees_its_place(start, model_folder):
    flags = {"max_running_requests": 1, "log_level": "info"}
    server = start("grpo-serve", model=model_folder("qwen2"), engine="sglang", **flags).ready()
    with server.generating(PROMPT, n=64, max_tokens=None, ignore_eos=True):
        server.until_it_says("Decode batch")
    server.generate(PROMPT, max_tokens=1)
    assert server.output.count("Prefill batch") < 16

    children = psutil.Process(server.process.pid).children(recursive=True)
    server.process.terminate()
    server.succeeds(20)
    server.until(lambda: not running(children))


def test_only_our_routes_are_open_and_only_on_loopback(server):
    for path in ("/update_weights_from_disk", "/update_weights_from_tensor", "/load_lora_adapter", "/pause_generation"):
        assert server.request("POST", path, {}).status_code == 404
    assert listening_addresses(server) == {"127.0.0.1"}


def listening_addresses(server):
    front = psutil.Process(server.process.pid)
    sockets = [each for process in (front, *front.children(recursive=True)) for each in process.net_connections()]
    return {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN}


@pytest.mark.parametrize(
    ("flag", "named"),
    [
        ("--nccl-port=20000", "every interface"),
        ('--preferred-sampling-params={"top_k": 1}', "hidden defaults"),
        ("--no-such-flag", "SGLang refuses the flags"),
        ("--max-model-len=4096", "SGLang refuses the flags"),
        ("--enable-sleep-mode", "does not sleep"),
    ],
)
def test_flags_that_cannot_work_are_refused(start, model_folder, flag, named):
    assert named in start("grpo-serve", flag, model=model_folder("llama"), engine="sglang").refusal()
