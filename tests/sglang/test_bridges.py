"""Every bridge that SGLang has, on the real engine."""

import re

import pytest

from grpo_trainer.errors import Refused, UserError
from tests.e2e.test_conformance import PROMPT, assert_serves, train_and_check
from tests.integration.test_sparse_sync import sparse_update
from tests.sglang.test_serving import listening_addresses
from tests.support.models import gap, load, save_random_model
from tests.support.roles import read_metrics
from tests.support.streams import assert_no_mixed_versions, update_under_load
from tests.support.training import ENVIRONMENTS, SAMPLING, SMALL_STEPS, bridge_to, update

CHANGES = {
    "mistral": {"sliding_window": None},  # SGLang ignores it.
    "gpt2": {"num_key_value_heads": 4},  # SGLang sizes its cache by it.
}


def test_sglang_serves_the_checkpoint_after_broadcasts(any_server, start, api, tmp_path):
    metrics = train_and_check(any_server, "broadcast", start, api, tmp_path / "run")
    assert [each["weight_version"] for each in metrics] == [1, 2, 3]
    assert_serves(any_server, tmp_path / "run/step_3")  # Also once the trainer has gone.


def test_sglang_serves_the_adapter(server, start, api, tmp_path):
    train_and_check(server, "lora", start, api, tmp_path / "run")
    assert_serves(server, tmp_path / "run/adapter_step_3")
    server.until(lambda: len(list(server.temporary.glob("grpo-adapters-*/*/*.safetensors"))) == 1)


def test_sglang_serves_the_checkpoint_after_a_restart(unstarted_server, start, api, tmp_path):
    server = unstarted_server("sglang", "qwen2")
    metrics = train_and_check(server, "restart", start, api, tmp_path / "run", vllm_restart_interval=3, engine="sglang")
    assert [each["weight_version"] for each in metrics] == [0, 0, 1]
    assert not server.listens()


def test_two_workers_take_a_broadcast_and_an_adapter(start, model_folder, tmp_path):
    flags = {"tensor_parallel_size": 2, "enable_lora": True}
    server = start("grpo-serve", model=model_folder("qwen2"), engine="sglang", **flags).ready()
    for kind in ("broadcast", "lora"):
        assert_takes_updates(server, kind, tmp_path)
    assert listening_addresses(server) == {"127.0.0.1"}


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3", "granite", "phi3", "olmo2", "qwen3_moe", *CHANGES])
def test_broadcast_across_architectures(family, start, tmp_path):
    model = save_random_model(tmp_path / "model", family, **CHANGES.get(family, {}))
    assert_takes_updates(start("grpo-serve", model=model, engine="sglang").ready(), "broadcast", tmp_path)


def assert_takes_updates(server, kind, folder, **flags):
    with bridge_to(server, kind, **flags) as bridge:
        for _ in range(2):
            server.generate(PROMPT)
            update(bridge)
        bridge.model.save(folder / kind)
    assert_serves(server, folder / kind)


@pytest.mark.parametrize("kind", ["broadcast", "lora"])
def test_no_token_mixes_versions_under_load(server, kind):
    with bridge_to(server, kind) as bridge:
        assert_no_mixed_versions(*update_under_load(server, bridge), spanning=kind == "broadcast")


@pytest.mark.parametrize(
    ("kind", "reason"),
    [("single-copy", "cannot share"), ("lora-single-copy", "cannot share"), ("colocated", "does not sleep")],
)
def test_a_bridge_that_it_lacks_is_refused_with_the_reason(server, kind, reason):
    with pytest.raises((Refused, UserError), match=f"SGLang.*{reason}"), bridge_to(server, kind) as bridge:
        update(bridge)
    [(ids, logprobs)], _ = server.generate(PROMPT)
    assert gap(load(server.model), PROMPT, ids, logprobs) < 1e-4


def test_the_default_bridge_falls_back_to_broadcast(server, tmp_path):
    assert_takes_updates(server, "auto", tmp_path)


@pytest.mark.parametrize("targets", ["q_proj,gate_proj", "k_proj,v_proj,up_proj"])
def test_an_adapter_may_leave_out_parts_of_a_fused_layer(server, targets, tmp_path):
    assert_takes_updates(server, "lora", tmp_path, lora_target_modules=(targets,))


def test_an_adapter_for_layers_that_sglang_does_not_adapt_is_refused(start, model_folder):
    flags = {"enable_lora": True, "lora_target_modules": "o_proj"}
    server = start("grpo-serve", model=model_folder("qwen2"), engine="sglang", **flags).ready()
    with pytest.raises(Refused, match=r"refuses the adapter.*incompatible"), bridge_to(server, "lora"):
        pass
    assert server.generate(PROMPT)[0]


def test_a_run_goes_through_the_router_to_two_servers(start, model_folder, tmp_path):
    flags = {
        "model": model_folder("qwen2"),
        "engine": "sglang",
        "num_servers": 2,
        "training_steps": 4,
        "max_staleness": 0,
    }
    run = start(
        "grpo-run",
        "--env",
        f"{ENVIRONMENTS}:Noisy",
        **flags | SAMPLING | SMALL_STEPS | {"gradient_accumulation_steps": 8},
    )
    run.succeeds()
    gaps = [each["policy/logprob_gap_max"] for each in read_metrics(tmp_path / "run")[0]]
    answered = [int(each) for each in re.findall(r"(\d+) by http", (tmp_path / "run/logs/router.log").read_text())]
    print(f"gaps {gaps}; answered by each server: {answered}")
    assert len(gaps) == 4 and max(gaps) < 1e-3 and len(answered) == 2 and min(answered) > 0


def test_sparse_sync_falls_back_to_a_full_one(server, caplog):
    with bridge_to(server, "broadcast", sparse_sync=True) as bridge:
        report = sparse_update(bridge)
    assert report.probe_gap < 1e-4 and "fell back to a full sync" in caplog.text
