"""Builds the trainer's model on the server's memory: each rank's shards are the tensors of the worker beside it."""

import torch
from torch import Tensor, nn

from grpo_trainer.bridge.export import read_sentinels, sentinel_cells
from grpo_trainer.bridge.manifest import mapped_views
from grpo_trainer.bridge.memory import synchronize
from grpo_trainer.bridge.parts import Shape, corner_of_part, cut_axis
from grpo_trainer.models.loading import distinct_tensors, weightless_model
from grpo_trainer.ranks import team
from grpo_trainer.ranks.sharding import shard, whole
from grpo_trainer.ranks.stored import StoredWeights, shards_of, window
from grpo_trainer.wire.weights import Manifest, Sentinels


class Attachment:
    def __init__(self, model_name: str, dtype: str, manifests: list[Manifest]) -> None:
        rank, workers = team.current.rank, len(manifests)
        self.model = weightless_model(model_name, getattr(torch, dtype))
        self._views = mapped_views(self.model, manifests[rank], cut=workers > 1)
        self._device = next(iter(self._views.values())).device
        shapes = {name: tuple(each.shape) for name, each in distinct_tensors(self.model).items()}
        corners = {
            name: corner_of_part(each, tuple(self._views[name].shape), rank, workers) for name, each in shapes.items()
        }
        self._stored = StoredWeights(
            model_name, self.model, {name: (self._views[name], corners[name]) for name in shapes}
        )
        self._model_name = model_name
        self._mirrored: dict[str, Shape] = {}
        """What FSDP cannot cut as the server does: norms, repeated KV heads, a padded vocabulary."""
        if workers == 1:
            self._adopt_whole()
        else:
            axes = {name: _even_axis(each, tuple(self._views[name].shape), workers) for name, each in shapes.items()}
            agreed = team.collect(axes)
            even = {
                name: axis
                for name, axis in axes.items()
                if axis is not None and all(each[name] == axis for each in agreed)
            }
            shard(self.model, {name: (axis, self._views[name]) for name, axis in even.items()})
            self._mirrored = {name: corners[name] for name in shapes if name not in even}

    def verify(self) -> None:
        self._stored.verify()

    def load(self, also_the_servers: bool) -> None:
        if also_the_servers:
            self._stored.restore()
        own = {name: part for name, part in shards_of(self.model).items() if name in self._mirrored}
        StoredWeights(self._model_name, self.model, own).restore()
        self._tensors = distinct_tensors(self.model)  # Before an adapter renames them.

    def complete_write(self) -> None:
        """Every worker gets a mirrored tensor from the same gathered values, so their copies stay identical."""
        for name, corner in self._mirrored.items():
            self._views[name].copy_(whole(self._tensors[name])[window(corner, self._views[name].shape)])
        synchronize(self._device)

    def mark(self) -> Sentinels:
        """Write marks through the model's own tensors, for the paused server to read."""
        own = {
            id(self._views[name]): part
            for name, (part, _) in shards_of(self.model).items()
            if name not in self._mirrored
        }
        tensors = {name: own.get(id(view), view) for name, view in self._views.items()}
        cells = [sentinel_cells(each) for each in {id(each): each for each in tensors.values()}.values()]
        self._originals = [(each, each.clone()) for each in cells]
        for each in cells:
            marks = torch.randint(8, 120, each.shape, device=self._device).to(each.dtype)  # Exact in any dtype.
            each.copy_(marks + (marks == each))
        synchronize(self._device)
        return read_sentinels(tensors)

    def unmark(self) -> None:
        for cell, original in self._originals:
            cell.copy_(original)
        synchronize(self._device)

    def _adopt_whole(self) -> None:
        made: dict[int, Tensor] = {}
        for name, outline in self.model.state_dict(keep_vars=True).items():
            view = self._views[name]
            made.setdefault(id(view), nn.Parameter(view) if isinstance(outline, nn.Parameter) else view)
            module, _, attribute = name.rpartition(".")
            setattr(self.model.get_submodule(module), attribute, made[id(view)])
        for buffer in self.model.buffers():
            buffer.data = buffer.to(self._device)


def _even_axis(shape: Shape, part: Shape, workers: int) -> int | None:
    axis = cut_axis(shape, part)
    return axis if axis is not None and part[axis] * workers == shape[axis] else None
