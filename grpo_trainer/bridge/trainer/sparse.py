"""Sparse sync: only the elements whose bits have changed travel, in a file that is staged before the pause."""

import logging

import numpy as np
import torch
from safetensors.torch import save

from grpo_trainer.bridge.common.checksums import bits_of
from grpo_trainer.bridge.trainer.servers import ServerLink, Servers
from grpo_trainer.distributed.fsdp import is_sharded, local, shard_offset
from grpo_trainer.model.model import Model
from grpo_trainer.wire.transfers import Checksums, Update
from grpo_trainer.wire.weights import WEIGHTS_PATH

log = logging.getLogger(__name__)

LARGEST_SHARE = 0.25
"""Of the model's bytes. A larger delta is not worth its detour through a file."""


class SparseSender:
    """Sends the servers a delta, and says which of them still need a full sync."""

    def __init__(self, servers: Servers, model: Model) -> None:
        self._servers, self._ranks = servers, model.ranks
        self._changes = self._ranks.create(ChangeTracker, model)
        self._in_step: list[ServerLink] = []
        """Those that got the last update."""
        self._staged: list[ServerLink] = []
        self._said: set[str] = set()

    def stage(self) -> int:
        """Returns the bytes sent."""
        parts, links = self._ranks.run_and_gather(self._changes.take), self._servers.links
        self._staged, self._in_step = [each for each in links if each in self._in_step], list(links)
        if self._staged and None in parts:
            self._say(f"the changes are over {LARGEST_SHARE:.0%} of the model's bytes")
            self._staged = []
        if not self._staged:
            return 0
        file = save({key: torch.from_numpy(each) for part in parts for key, each in (part or {}).items()})
        self._servers.each(lambda link: link.upload(file) if link in self._staged else None)
        return len(file) * len(self._staged)

    def apply(self, checksums: Checksums) -> list[ServerLink]:
        """Inside the pause. Returns the servers that still need a full sync."""

        def apply_on(link: ServerLink) -> ServerLink | None:
            if link not in self._staged:
                return link
            for cause in link.post(f"{WEIGHTS_PATH}/delta", Update(link.attempt, checksums), list[str]):
                self._say(f"{link.peer} says: {cause}")
                return link
            return None

        return list(filter(None, self._servers.each(apply_on)))

    def _say(self, cause: str) -> None:
        if cause not in self._said:
            log.warning("--sparse-sync fell back to a full sync, as %s", cause)
        self._said.add(cause)


class ChangeTracker:
    """Finds what has changed in one rank's shards. It keeps a copy of them, as last sent, on the CPU."""

    def __init__(self, model: Model) -> None:
        self._ranks = model.ranks
        leads = self._ranks.rank == 0
        self._tensors = {name: each for name, each in model.base_tensors.items() if leads or is_sharded(each)}
        self._sent = {name: bits_of(local(each)).to("cpu", copy=True) for name, each in self._tensors.items()}

    def take(self) -> dict[str, np.ndarray] | None:
        """For each tensor, the distances between its changed elements and their new bits. None if that is too much."""
        found: dict[str, np.ndarray] = {}
        room = LARGEST_SHARE * sum(each.nbytes for each in self._sent.values())
        for name, tensor in self._tensors.items():
            now, sent = bits_of(local(tensor)), self._sent[name]
            changed = (now != sent.to(now.device)).view(-1).nonzero().squeeze(1) if room >= 0 else None
            sent.copy_(now)
            if changed is not None and len(changed):
                start = shard_offset(tensor)[0] * tensor.stride(0) if tensor.ndim else 0  # Shards are whole rows.
                gaps = changed.diff(prepend=changed.new_tensor([-start])).cpu().numpy()
                key = f"{name}/{self._ranks.rank}"
                found[f"{key}/gaps"] = gaps.astype(np.min_scalar_type(gaps.max()))
                found[f"{key}/bits"] = now.view(-1)[changed].cpu().numpy()
                room -= found[f"{key}/gaps"].nbytes + found[f"{key}/bits"].nbytes
        return found if room >= 0 else None
