"""Which base and which layers an adapter gets when the flags leave that open, and the dtype that it trains in."""

import pytest

from grpo_trainer.errors import UserError
from tests.support.models import gap, load
from tests.support.streams import PROMPT
from tests.support.training import bridge_to, update


def assert_serves_the_adapter(server, bridge):
    update(bridge)
    [(ids, logprobs)], _ = server.generate(PROMPT)
    assert gap(bridge.model.module, PROMPT, ids, logprobs) < 1e-4 < gap(load(server.model), PROMPT, ids, logprobs)


def test_the_base_is_shared_by_default(server):
    with bridge_to(server, "lora-auto") as bridge:
        assert_serves_the_adapter(server, bridge)
        with open("/proc/self/maps") as maps:
            spans = [line.split()[0].split("-") for line in maps if "memfd:grpo-weights-" in line]
        for frozen in (each for each in bridge.model.module.parameters() if not each.requires_grad):
            assert any(int(low, 16) <= frozen.data_ptr() < int(high, 16) for low, high in spans)


def test_a_base_that_cannot_be_shared_is_loaded_again_with_a_warning(embedded_server, monkeypatch):
    def unreachable(_):
        raise UserError("The trainer and the server cannot reach each other's memory; run them as the same user.")

    warnings = []
    monkeypatch.setattr("grpo_trainer.bridge.trainer.single_copy.open_block", unreachable)
    monkeypatch.setattr(
        "grpo_trainer.bridge.trainer.factory.log.warning", lambda form, *values: warnings.append(form % values)
    )
    with bridge_to(embedded_server, "lora-auto") as bridge:
        assert_serves_the_adapter(embedded_server, bridge)
    assert len(warnings) == 1 and "loads a base of its own" in warnings[0] and "cannot reach" in warnings[0]
    with pytest.raises(UserError, match="cannot reach"), bridge_to(embedded_server, "lora-single-copy"):
        pass


@pytest.mark.slow
def test_at_tensor_parallel_2_a_rank_shares_each_workers_part(start, model_folder):
    flags = {"model": model_folder("qwen2"), "engine": "vllm", "tensor_parallel_size": 2, "enable_lora": True}
    with bridge_to(start("grpo-serve", **flags).ready(), "lora-auto") as bridge:
        assert (bridge.model.ranks.size, bridge._sender) == (2, None)
