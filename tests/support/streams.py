"""Updates under a stream of requests, checked against a plain copy of every version."""

import copy
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import torch

from tests.support.models import gap, load, plain_logprobs
from tests.support.training import bridge_to, nudge

PROMPT = [at % 250 for at in range(150)]  # Longer than a block of vLLM's prefix cache.


def update_under_load(server, bridge, updates=6, after_each=lambda: None):
    """Returns the answers as (choices, stated version, the versions that it may have met), and each version's model."""
    versions, answers, done = {bridge.version.number: copy.deepcopy(bridge.model.module)}, [], threading.Event()

    def stream(route, length):
        while not done.is_set():
            oldest = bridge.version.number
            choices, reply = route(PROMPT, n=2, max_tokens=length, ignore_eos=True)
            answers.append((choices, reply.get("weight_version"), range(oldest, max(list(versions)) + 1)))

    with ThreadPoolExecutor() as pool:
        streams = [pool.submit(stream, route, n) for route in (server.generate, server.complete) for n in (3, 120)]
        try:
            for _ in range(updates):
                seen = len(answers)
                server.until(lambda: len(answers) >= seen + 2 or any(each.done() for each in streams))  # noqa: B023
                bridge.take_turn()
                with bridge.updating():
                    trained = [each for each in bridge.model.module.parameters() if each.requires_grad]
                    for parameter in trained:  # Slowly, so that a careless reader would see a mix.
                        nudge(parameter)
                        time.sleep(0.005)
                    versions[bridge.version.number + 1] = copy.deepcopy(bridge.model.module)
                after_each()
        finally:
            done.set()
        for each in streams:
            each.result()  # Raises if any request failed.
    return answers, versions


@torch.no_grad()
def versions_of_tokens(versions, ids, logprobs, tolerance):
    """For each token, the versions that give its log-prob from a fresh forward pass over the whole sequence."""
    gaps = {number: plain_logprobs(model, PROMPT, ids) - torch.tensor(logprobs) for number, model in versions.items()}
    return [{number for number in gaps if abs(gaps[number][at]) < tolerance} for at in range(len(ids))]


def assert_no_mixed_versions(answers, versions, tolerance=1e-4, spanning=True):
    """An answer keeps its adapter, so under LoRA none spans two versions."""
    spans = 0
    for choices, stated, possible in answers:
        first_tokens = set()
        for ids, logprobs in choices:
            matches = versions_of_tokens({each: versions[each] for each in possible}, ids, logprobs, tolerance)
            assert all(matches), "a token came from no single version"
            first_tokens |= matches[0]
            spans += max(matches[0]) < min(matches[-1])
        assert stated is None or stated["number"] in first_tokens
    assert any(len(possible) > 1 for _, _, possible in answers), "no answer was in flight during an update"
    assert bool(spans) == spanning


def assert_torn_until_mended(server, kind="single-copy"):
    for method, path in (("GET", "/health"), ("POST", "/generate"), ("POST", "/v1/completions")):
        response = server.request(method, path, {"prompt": PROMPT})
        assert (response.status_code, "torn" in response.text) == (503, True)
    with bridge_to(server, kind):
        [(ids, logprobs)], _ = server.generate(PROMPT)
    assert gap(load(server.model), PROMPT, ids, logprobs) < 1e-4
