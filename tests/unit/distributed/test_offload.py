"""Moving tensors to the host and back."""

import torch

from grpo_trainer.distributed import offload as parking


def test_parking_reuses_its_memory_and_gives_every_byte_back(monkeypatch):
    monkeypatch.setattr(parking, "SLAB_BYTES", 64)
    tensors = [torch.randn(size).to(dtype) for size in (1, 16, 45, 7) for dtype in (torch.bfloat16, torch.float32)]
    lot, slabs = parking.Offload(lambda: [*tensors, tensors[3][2:]]), []
    for _ in range(2):
        expected = [each.add_(1).clone() for each in tensors]
        lot.park("cpu")
        assert not any(each.untyped_storage().nbytes() for each in tensors)
        slabs.append([each.data_ptr() for each in lot._slabs])
        lot.fetch()
        assert all(map(torch.equal, tensors, expected))
    assert slabs[0] == slabs[1] and len(slabs[0]) == -(-6 * 69 // 64)
