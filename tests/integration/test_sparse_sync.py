"""Sparse sync, against a full one."""

import logging
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import save_file

from grpo_trainer.bridge.common.checksums import bits_of
from grpo_trainer.bridge.server.engine_model import apply_delta
from grpo_trainer.bridge.trainer.sparse import ChangeTracker
from grpo_trainer.distributed.ranks import Ranks
from tests.support.models import gap
from tests.support.ranks import change_a_few
from tests.support.streams import PROMPT
from tests.support.training import begin_write, bridge_to, update


@given(
    st.integers(0, 999),
    st.sampled_from([1, 2, 4]),
    st.sampled_from([0, 1]),
    st.sampled_from([torch.bfloat16, torch.float32]),
)
def test_a_delta_restores_every_bit_in_every_worker(tmp_path_factory, seed, workers, axis, dtype):
    torch.manual_seed(seed)
    layer, path = torch.nn.Linear(40, 24, dtype=dtype).requires_grad_(False), tmp_path_factory.getbasetemp() / "delta"
    layer.bias[0] = 0.0
    parts = [{"weight": each.clone(), "bias": layer.bias.clone()} for each in layer.weight.chunk(workers, axis)]
    changes = ChangeTracker(SimpleNamespace(ranks=Ranks(), base_tensors=dict(layer.named_parameters())))
    layer.weight[torch.rand(24, 40) < 0.01 * (seed % 4)] = torch.nan
    layer.bias[0] = -0.0
    save_file(changes.take(), path)
    for rank, (views, expected) in enumerate(zip(parts, layer.weight.chunk(workers, axis), strict=True)):
        apply_delta(path, views, {"weight": (24, 40), "bias": (24,)}, rank, workers)
        assert torch.equal(bits_of(views["weight"]), bits_of(expected)) and views["bias"][0].signbit()
    assert changes.take() == {}


def sparse_update(bridge):
    begin_write(bridge)
    bridge.model.ranks.run(change_a_few, bridge.model.module)
    return bridge.publish()


@pytest.mark.parametrize("engine", ["transformers", "vllm"])
def test_few_changes_travel_alone_and_many_in_full(faulty_server, engine, caplog):
    caplog.set_level(logging.INFO)
    server = faulty_server(engine)
    with bridge_to(server, "broadcast", sparse_sync=True) as bridge:
        size = sum(each.nbytes for each in bridge.model.module.parameters())
        for change, sparse in ((sparse_update, True), (update, False), (sparse_update, True)):
            server.generate(PROMPT)
            assert (change(bridge).sent_bytes < size / 10) == sparse
            [(ids, logprobs)], _ = server.generate(PROMPT)
            assert gap(bridge.model.module, PROMPT, ids, logprobs) < 1e-4
    assert caplog.text.count("fell back to a full sync, as the changes are over 25%") == 1


def test_a_delta_that_misses_a_change_is_caught_and_followed_by_a_full_sync(embedded_server, caplog):
    with bridge_to(embedded_server, "broadcast", sparse_sync=True) as bridge:
        change_a_few(bridge.model.module)
        bridge._sparse._changes.take()  # Lost on its way.
        assert sparse_update(bridge).sent_bytes > sum(each.nbytes for each in bridge.model.module.parameters())
        [(ids, logprobs)], _ = embedded_server.generate(PROMPT)
        assert gap(bridge.model.module, PROMPT, ids, logprobs) < 1e-4 and "is not the trainer's" in caplog.text


@pytest.mark.usefixtures("followers_find_the_tests")
def test_each_rank_sends_its_own_changes(embedded_server, tmp_path):
    with bridge_to(embedded_server, "broadcast", sparse_sync=True, trainer_procs=2, save_path=tmp_path) as bridge:
        report = sparse_update(bridge)
        assert 0 < report.sent_bytes < sum(each.numel() for each in bridge.model.module.parameters()) * 4 / 10
        assert report.probe_gap < 1e-4
