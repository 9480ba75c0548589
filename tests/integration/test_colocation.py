"""A server that sleeps while the trainer steps."""

import psutil
import pytest
import torch

from grpo_trainer.bridge.trainer import placement
from grpo_trainer.bridge.trainer.servers import ServerLink
from grpo_trainer.errors import Refused
from tests.support.errors import raising
from tests.support.models import gap, load, save_random_model
from tests.support.streams import PROMPT, assert_no_mixed_versions, assert_torn_until_mended, update_under_load
from tests.support.training import bridge_to, update


@pytest.mark.slow
def test_a_sleeping_server_has_released_its_weights_and_its_cache(start, tmp_path):
    sizes = {"hidden_size": 1024, "intermediate_size": 2048, "num_hidden_layers": 6, "num_key_value_heads": 4}
    folder = save_random_model(tmp_path / "large", "llama", **sizes, head_dim=512)
    server = start("grpo-serve", model=folder, engine="transformers").ready()
    weights = (tmp_path / "large/model.safetensors").stat().st_size
    cache = 8 * len(PROMPT) * 2 * 6 * 4 * 512 * 4

    def resident():
        return psutil.Process(server.process.pid).memory_info().rss

    with bridge_to(server, "colocated", sync_bucket_mb=4) as bridge:
        server.generate(PROMPT, max_tokens=2)
        idle = resident()
        with server.generating(PROMPT, n=8, max_tokens=300, ignore_eos=True):
            server.until(lambda: resident() > idle + cache)
            busy = resident()
            bridge.take_turn()
            asleep = resident()
            assert server.get("/is_sleeping") == {"is_sleeping": True}
            bridge.publish()
    print(f"weights {weights}, cache {cache}; resident: idle {idle}, busy {busy}, asleep {asleep}")
    assert asleep < idle - 0.9 * weights


def test_answers_in_flight_outlast_the_sleep(embedded_server):
    with bridge_to(embedded_server, "colocated") as bridge:
        assert_no_mixed_versions(*update_under_load(embedded_server, bridge))


def test_a_skipped_step_wakes_the_server_with_the_same_version(embedded_server):
    with bridge_to(embedded_server, "colocated") as bridge:
        update(bridge)
        bridge.take_turn()
        bridge.publish()
        [(ids, logprobs)], reply = embedded_server.generate(PROMPT)
        assert (reply["weight_version"]["number"], gap(bridge.model.module, PROMPT, ids, logprobs) < 1e-4) == (1, True)


def test_a_light_sleep_keeps_the_weights_and_a_deep_one_needs_a_sync(embedded_server):
    embedded_server.post("/sleep?level=1")
    embedded_server.post("/wake_up")
    [(ids, logprobs)], _ = embedded_server.generate(PROMPT)
    assert gap(load(embedded_server.model), PROMPT, ids, logprobs) < 1e-4

    for mender in ("colocated", "single-copy", "lora"):
        embedded_server.post("/sleep?level=2")
        embedded_server.post("/wake_up")
        assert_torn_until_mended(embedded_server, mender)


def test_sleep_is_refused_while_the_weights_are_shared(server):
    with bridge_to(server) as bridge:
        reply = server.request("POST", "/sleep", {"level": 2, "attempt": bridge.version.attempt})
        assert (reply.status_code, "shares its weights" in reply.text) == (409, True)


def test_vllm_on_a_cpu_says_that_it_cannot_sleep_and_goes_on_serving(shared_server):
    server = shared_server("vllm", "llama")
    with raising("cannot_sleep", Refused), bridge_to(server, "colocated"):
        pass
    server.generate(PROMPT)


def test_without_room_the_weights_are_parked_before_the_first_publish_wakes_the_cache(embedded_server, monkeypatch):
    fit, publish, held = placement.fit_to_devices, ServerLink.publish, []

    def with_no_room(*arguments):
        return fit(*arguments)._replace(must_offload=True)

    def watched_publish(link, version):
        held.append(sum(each.untyped_storage().nbytes() for each in models[0].parameters()))
        return publish(link, version)

    models = [load(embedded_server.model).to(torch.float64).float()]  # In memory of its own, as on a GPU.
    monkeypatch.setattr("grpo_trainer.model.model.load_base", lambda *_: models[0])
    monkeypatch.setattr(placement, "fit_to_devices", with_no_room)
    monkeypatch.setattr(ServerLink, "publish", watched_publish)
    with bridge_to(embedded_server, "colocated") as bridge:
        update(bridge)
        [(ids, logprobs)], _ = embedded_server.generate(PROMPT)
        with bridge.on_device():
            assert (
                gap(bridge.model.module, PROMPT, ids, logprobs)
                < 1e-4
                < gap(load(embedded_server.model), PROMPT, ids, logprobs)
            )
    assert held == [0, 0, 0]
