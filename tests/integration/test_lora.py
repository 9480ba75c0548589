"""Adapters: swapped under load, refused when they would do nothing, and merged."""

import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from grpo_trainer.bridge.trainer import lora
from grpo_trainer.config.checks import layer_indices
from grpo_trainer.config.roles import MergeConfig
from grpo_trainer.errors import Refused, UserError
from grpo_trainer.model.merge import main as merge
from tests.support.errors import raising
from tests.support.models import gap, load, save_random_model
from tests.support.streams import PROMPT, assert_no_mixed_versions, update_under_load
from tests.support.training import bridge_to, update


def private_bytes(server):
    root = psutil.Process(server.process.pid)
    return sum(each.memory_full_info().uss for each in (root, *root.children(recursive=True)))


def stored_adapters(server):
    return list(server.temporary.glob("grpo-adapters-*/*/adapter_model.safetensors"))


@pytest.mark.slow
@pytest.mark.parametrize("server", ["transformers", "vllm"], indirect=True)
def test_twenty_swaps_under_load_fail_nothing_keep_nothing_and_leave_the_base_alone(server):
    with bridge_to(server, "lora-single-copy", lora_r=256) as bridge:
        update_under_load(server, bridge, updates=4)  # The allocators reach their working size.
        before, counts = private_bytes(server), []
        answers, versions = update_under_load(server, bridge, 20, lambda: counts.append(len(stored_adapters(server))))
        server.until(lambda: len(stored_adapters(server)) == 1)
        grown, size = private_bytes(server) - before, stored_adapters(server)[0].stat().st_size
        base = {
            name.replace(".base_layer", ""): each
            for name, each in bridge.model.module.base_model.model.state_dict().items()
        }
    print(f"{len(answers)} requests; at most {max(counts)} adapters of {size} bytes stored; memory grew by {grown}")

    assert_no_mixed_versions(answers, versions, spanning=False)
    assert len({stated["number"] for _, stated, _ in answers if stated}) > 10
    assert max(counts) <= 12 and grown < 10 * size
    for name, tensor in load(server.model).state_dict().items():  # These are the server's own bytes.
        assert torch.equal(base[name], tensor), name


def test_an_adapter_that_matches_no_layer_is_not_acknowledged(server, monkeypatch):
    with bridge_to(server, "lora") as bridge:
        update(bridge)
        tensors = lora.served_tensors(bridge.model.module)
        renamed = {key.replace(".layers.1.", ".blocks.1."): each for key, each in tensors.items()}
        monkeypatch.setattr(lora, "served_tensors", lambda _: renamed)
        with raising("checksum_differs", Refused, naming=r"blocks\.1"):
            update(bridge)
    assert server.generate(PROMPT)[1]["weight_version"]["number"] == 1


def test_only_the_chosen_modules_and_layers_are_adapted(server, tmp_path):
    choice = {"lora_target_modules": ("v_proj", "up_proj"), "lora_layer_indices": "1", "lora_r": 5, "lora_alpha": 7}
    with bridge_to(server, "lora", **choice) as bridge:
        update(bridge, 0.1)
        trained = {
            name.split("layers.")[1][:-22]
            for name, each in bridge.model.module.named_parameters()
            if each.requires_grad
        }
        bridge.model.save(tmp_path)
    assert trained == {"1.self_attn.v_proj", "1.mlp.up_proj"}
    [(ids, logprobs)], _ = server.complete(PROMPT, ignore_eos=True)
    assert gap(load(tmp_path), PROMPT, ids, logprobs) < 1e-4 < gap(load(server.model), PROMPT, ids, logprobs)


def test_a_base_that_an_earlier_trainer_changed_is_put_back(server):
    with bridge_to(server) as bridge:
        update(bridge)
    with bridge_to(server, "lora", weight_bridge_mode="lora_restart"):
        [(ids, logprobs)], _ = server.generate(PROMPT)
    assert gap(load(server.model), PROMPT, ids, logprobs) < 1e-4


@pytest.mark.parametrize(
    ("family", "flags", "named"),
    [
        ("qwen2", {}, "start it with --enable-lora"),
        ("llama", {"lora_r": 257}, "start it with --max-lora-rank 257"),
        ("llama", {"lora_target_modules": ("q_proj", "vproj")}, "cannot change 'vproj'"),
        ("llama", {"lora_layer_indices": "1-2"}, "within 0-1"),
    ],
)
def test_an_adapter_that_vllm_cannot_take_is_refused_at_once(shared_server, family, flags, named):
    with pytest.raises(UserError, match=named), bridge_to(shared_server("vllm", family), "lora", **flags):
        pass


@given(st.lists(st.tuples(st.integers(0, 40), st.integers(0, 5)), min_size=1))
def test_layer_lists_mean_their_ranges(spans):
    text = ", ".join(f"{first}-{first + more}" if more else str(first) for first, more in spans)
    assert layer_indices("flag", text) == {first + at for first, more in spans for at in range(more + 1)}


@pytest.fixture
def adapter(embedded_server, tmp_path):
    with bridge_to(embedded_server, "lora") as bridge:
        update(bridge)
        bridge.model.save(tmp_path / "adapter")
    return tmp_path / "adapter"


def test_a_merged_adapter_is_a_plain_model_that_computes_what_was_served(adapter, embedded_server, start, tmp_path):
    start("grpo-merge", adapter=adapter, output="merged").succeeds()
    [(ids, logprobs)], _ = embedded_server.generate(PROMPT, ignore_eos=True)
    assert not (tmp_path / "merged/adapter_config.json").exists()
    assert gap(load(tmp_path / "merged"), PROMPT, ids, logprobs) < 1e-4
    assert gap(load(embedded_server.model), PROMPT, ids, logprobs) > 0.01


@pytest.mark.parametrize("other", [{"num_hidden_layers": 1}, {"hidden_size": 64}])
def test_an_adapter_is_not_merged_into_another_base(adapter, tmp_path, other):
    base = save_random_model(tmp_path / "other", "llama", **other)
    with raising("adapter_base_differs", naming="its own base.* --model"):
        merge(MergeConfig(adapter=adapter, output=tmp_path / "merged", model_name=base))
    assert not (tmp_path / "merged").exists()
