"""Buckets, checksums, and the form in which an engine gets its tensors."""

import math
from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from grpo_trainer.base.devices import nccl_cumem
from grpo_trainer.bridge.common.checksums import checksums, mismatches
from grpo_trainer.bridge.common.transport import plan_buckets
from grpo_trainer.bridge.server.receiver import require_fit
from grpo_trainer.model.loading import MetaModel, distinct_tensors, meta_model
from grpo_trainer.wire.transfers import OpenGroup
from grpo_trainer.wire.weights import WorkerInfo
from tests.support.errors import raising
from tests.support.models import FAMILIES, load


@given(
    st.lists(st.tuples(st.sampled_from(["float32", "bfloat16"]), st.lists(st.integers(1, 9), max_size=3)), min_size=1),
    st.integers(0, 2000),
)
def test_buckets_hold_every_tensor_once_in_order_and_apart(tensors, size):
    names, (dtypes, shapes) = list(map(str, range(len(tensors)))), zip(*tensors, strict=True)
    buckets = plan_buckets(OpenGroup("a", "host", 1, 2, "gloo", names, dtypes, shapes, bucket_bytes=size))
    assert [slot.name for bucket in buckets for slot in bucket.slots] == names
    for bucket in buckets:
        assert bucket.size_bytes <= size or len(bucket.slots) == 1
        assert all(left.end_bytes <= right.offset_bytes for left, right in pairwise(bucket.slots))
        for slot in bucket.slots:
            assert slot.view(torch.empty(bucket.size_bytes, dtype=torch.uint8)).numel() == math.prod(slot.shape)


@given(st.integers(0, 999), st.sampled_from([1, 2, 4]), st.sampled_from([0, 1, None]), st.integers(0, 15))
def test_checksums_add_up_over_shards_and_see_the_least_change(seed, workers, axis, cell):
    whole = torch.randn(8, 8, generator=torch.Generator().manual_seed(seed)).bfloat16()
    shards = [each.clone() for each in ([whole] * workers if axis is None else whole.chunk(workers, axis))]
    assert mismatches(checksums({"w": whole}), [checksums({"w": each}) for each in shards]) == []
    shards[-1].view(torch.int16).view(-1)[cell] += 1
    assert mismatches(checksums({"w": whole}), [checksums({"w": each}) for each in shards]) == ["w"]


@pytest.mark.parametrize("family", FAMILIES)
def test_an_engines_loader_gets_the_tensors_of_the_models_files(model_folder, family):
    folder = model_folder(family)
    sent = distinct_tensors(load(folder))
    given_to_loader = dict(MetaModel(meta_model(str(folder), torch.float32)).as_stored(sent.items()))
    torch.testing.assert_close(given_to_loader, load_file(f"{folder}/model.safetensors"), rtol=0, atol=0)


def test_a_trainer_and_a_server_that_disagree_on_nccl_cumem_are_refused_before_a_collective(monkeypatch):
    gpu = torch.device("cuda")
    monkeypatch.delenv("NCCL_CUMEM_ENABLE", raising=False)
    group = OpenGroup("a", "host", 1, 2, "nccl", [], [], [], nccl_cumem=nccl_cumem(gpu))
    monkeypatch.setenv("NCCL_CUMEM_ENABLE", "1")
    require_fit(group, [WorkerInfo("GPU-0", None, nccl_cumem(gpu))])
    monkeypatch.setenv("NCCL_CUMEM_ENABLE", "0")
    with raising("nccl_differs", naming="Only the server has NCCL_CUMEM_ENABLE=0"):
        require_fit(group, [WorkerInfo("GPU-0", None, nccl_cumem(gpu))])
