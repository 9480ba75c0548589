"""Single-copy: the trainer's parameters are views of the server's tensors, so the optimizer's step is the write."""

import logging
import math
from contextlib import suppress

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from grpo_trainer.base.devices import release_freed_memory, synchronize
from grpo_trainer.bridge.common.checksums import read_sentinels, sentinel_cells
from grpo_trainer.bridge.common.shared_memory import Shape, is_shard_of, offset_of_shard, open_block, shard_axis
from grpo_trainer.bridge.trainer.bridge import Bridge
from grpo_trainer.bridge.trainer.probe import DOCTOR_REMEDY
from grpo_trainer.bridge.trainer.quantised import require_shareable
from grpo_trainer.bridge.trainer.servers import ServerLink, Servers
from grpo_trainer.distributed.fsdp import full_tensor, shard
from grpo_trainer.distributed.ranks import Ranks
from grpo_trainer.errors import Refused, Unsupported, UserError, listed
from grpo_trainer.model.base import meta_model_of
from grpo_trainer.model.four_bit_loading import FourBitWeights
from grpo_trainer.model.layout import window
from grpo_trainer.model.loading import distinct_tensors
from grpo_trainer.model.model import Model
from grpo_trainer.model.spec import ModelSpec
from grpo_trainer.model.storage import StoredWeights, shards_of
from grpo_trainer.wire.weights import WEIGHTS_PATH, Claim, Manifest, Sentinels, TensorPlace

log = logging.getLogger(__name__)


class SharedStorage:
    """The server's tensors, mapped by every rank, as the storage of a base model."""

    def __init__(self, link: ServerLink, spec: ModelSpec, ranks: Ranks) -> None:
        """Whatever can be refused is refused here, which leaves the server as it was."""
        self._link, self._spec, self._ranks = link, spec, ranks
        require_shareable(spec, len(link.workers))
        self.attachment = ranks.create(Attachment, spec, ranks, link.ask("export", list[Manifest]))
        if link.pristine:
            ranks.run(self.attachment.verify)

    def prove(self) -> None:
        """Give the tensors the values of the model's files, and prove that both sides see one memory.

        The server is left paused, for the bridge's first publish.
        """
        link, ranks, attachment = self._link, self._ranks, self.attachment
        link.pause()
        if not link.pristine:
            log.warning(
                "an earlier trainer may have changed the server's weights; restoring them from %s", self._spec.name
            )
        ranks.run(attachment.load, not link.pristine)
        written = ranks.run_and_gather(attachment.mark)
        try:
            seen = link.ask("sentinels", list[Sentinels])
        finally:
            ranks.run(attachment.unmark)
        require_seen(written, seen)
        parameters = list(attachment.module.parameters())
        log.info(
            "single-copy: mapped %d parameters (%.0f MB, %s, %s) of %d worker(s); the server saw the sentinels",
            *(len(parameters), sum(each.numel() * each.element_size() for each in parameters) / 1e6),
            *(link.served.dtype, attachment.module.device, len(seen)),
        )


class SingleCopyBridge(Bridge):
    """Sends nothing: the optimizer writes into the server's memory, inside the pause."""

    writes_in_place = True

    def __init__(self, servers: Servers, model: Model, storage: SharedStorage) -> None:
        super().__init__(servers, model)
        self._attachment = storage.attachment

    def open(self) -> None:
        """Publish the shared weights as version 0."""
        super().open()
        release_freed_memory()

    def holds_weights(self) -> bool:
        """A CPU's shared file lives while anyone maps it. A GPU's allocation ends with the process that made it."""
        if not super().holds_weights() or self.model.module.device.type != "cuda":
            return super().holds_weights()
        with suppress(UserError, Refused):
            self._servers.links[0].post(f"{WEIGHTS_PATH}/heartbeat", Claim(self._servers.attempt), timeout=5)
            return True
        return False

    def _deliver(self) -> int:
        self.model.ranks.run(self._attachment.complete_write)
        return 0


def require_seen(written: list[Sentinels], seen: list[Sentinels]) -> None:
    """Each worker must have read the marks of the rank beside it."""
    for marks, read in zip(written, seen, strict=True):
        for name, values in read.items():
            if values != marks[name]:
                raise UserError(
                    f"The server did not see a write to {name}, so it holds a copy of its own",
                    DOCTOR_REMEDY,
                    code="sentinel_unseen",
                )


class Attachment:
    """One rank's base model, built on the tensors of the server's worker beside it."""

    def __init__(self, spec: ModelSpec, ranks: Ranks, manifests: list[Manifest]) -> None:
        rank, workers = ranks.rank, len(manifests)
        self.module = meta_model_of(spec)
        self._views = mapped_views(self.module, manifests[rank], cut=workers > 1)
        self._device = next(iter(self._views.values())).device
        shapes = {name: tuple(each.shape) for name, each in distinct_tensors(self.module).items()}
        offsets = {
            name: offset_of_shard(each, tuple(self._views[name].shape), rank, workers) for name, each in shapes.items()
        }
        self._stored = (FourBitWeights if spec.four_bit_kind else StoredWeights)(
            spec.name,
            self.module,
            {name: (self._views[name], offsets[name]) for name in shapes},
            spec.trust_remote_code,
        )
        self._spec = spec
        self._mirrored: dict[str, Shape] = {}
        """What FSDP cannot cut as the server does: norms, repeated KV heads, a padded vocabulary."""
        if workers == 1:
            self._adopt_whole()
        else:
            axes = {name: _even_axis(each, tuple(self._views[name].shape), workers) for name, each in shapes.items()}
            agreed = ranks.all_gather(axes)
            even = {
                name: axis
                for name, axis in axes.items()
                if axis is not None and all(each[name] == axis for each in agreed)
            }
            shard(self.module, ranks, {name: (axis, self._views[name]) for name, axis in even.items()})
            self._mirrored = {name: offsets[name] for name in shapes if name not in even}

    def verify(self) -> None:
        """Refuse shared tensors that differ from the model's files."""
        self._stored.verify()

    def load(self, also_the_servers: bool) -> None:
        """Read the model's files into the rank's own tensors, and if asked into those that it shares."""
        if also_the_servers:
            self._stored.restore()
        own = {name: part for name, part in shards_of(self.module).items() if name in self._mirrored}
        StoredWeights(self._spec.name, self.module, own, self._spec.trust_remote_code).restore()
        self._tensors = distinct_tensors(self.module)  # Before an adapter renames them.

    def complete_write(self) -> None:
        """Every worker gets a mirrored tensor from the same gathered values, so their copies stay identical."""
        for name, offset in self._mirrored.items():
            self._views[name].copy_(full_tensor(self._tensors[name])[window(offset, self._views[name].shape)])
        synchronize(self._device)

    def mark(self) -> Sentinels:
        """Write marks through the model's own tensors, for the paused server to read."""
        own = {
            id(self._views[name]): part
            for name, (part, _) in shards_of(self.module).items()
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
        """Put back the values that `mark` has replaced."""
        for cell, original in self._originals:
            cell.copy_(original)
        synchronize(self._device)

    def _adopt_whole(self) -> None:
        made: dict[int, Tensor] = {}
        for name, meta in self.module.state_dict(keep_vars=True).items():
            view = self._views[name]
            made.setdefault(
                id(view), nn.Parameter(view, meta.requires_grad) if isinstance(meta, nn.Parameter) else view
            )
            module, _, attribute = name.rpartition(".")
            setattr(self.module.get_submodule(module), attribute, made[id(view)])
        for buffer in self.module.buffers():
            buffer.data = buffer.to(self._device)


def _even_axis(shape: Shape, part: Shape, workers: int) -> int | None:
    axis = shard_axis(shape, part)
    return axis if axis is not None and part[axis] * workers == shape[axis] else None


def mapped_views(model: PreTrainedModel, manifest: Manifest, cut: bool = False) -> dict[str, Tensor]:
    """The worker's tensor for each of the model's names; if `cut`, it may be a part. Tied names have the same."""
    own: dict[str, Tensor] = model.state_dict(keep_vars=True)
    tied: dict[int, list[str]] = {}
    for name, tensor in own.items():
        tied.setdefault(id(tensor), []).append(name)
    places = _match(list(tied.values()), own, manifest.tensors, cut)

    blocks = [open_block(block) for block in manifest.blocks]
    _require_sound(dict(zip((names[0] for names in tied.values()), places, strict=True)), blocks, own)
    views = [_view(blocks[place.block], place) for place in places]
    return {name: view for names, view in zip(tied.values(), views, strict=True) for name in names}


def _match(
    tied: list[list[str]], own: dict[str, Tensor], served: dict[str, TensorPlace], cut: bool
) -> list[TensorPlace]:
    """The place of each set of tied names. The server need list only one name of a set."""
    missing = [names[0] for names in tied if not any(name in served for name in names)]
    unknown = [name for name in served if name not in own]
    if missing or unknown:
        faults = [f"the server lacks {listed(missing)}"] if missing else []
        faults += [f"the trainer's model lacks {listed(unknown)}"] if unknown else []
        raise Unsupported(f"Cannot share the weights, as {' and '.join(faults)}", code="tensors_unmatched")

    owners: dict[TensorPlace, str] = {}
    for names in tied:
        place, *others = {served[name] for name in names if name in served}
        if others:
            raise Unsupported(f"The model ties {listed(names)}, but the server holds them apart", code="ties_differ")
        if place in owners:
            raise Unsupported(
                f"The server ties {owners[place]} to {names[0]}, but the model does not", code="ties_differ"
            )
        if place.shape != (shape := tuple(own[names[0]].shape)) and not (cut and is_shard_of(shape, place.shape)):
            raise Unsupported(
                f"{names[0]} has shape {place.shape} on the server and {shape} in the model",
                code="shape_differs",
            )
        owners[place] = names[0]
    return list(owners)


def _require_sound(places: dict[str, TensorPlace], blocks: list[Tensor], own: dict[str, Tensor]) -> None:
    """Each tensor lies whole in a block, apart from the others, and holds the kind of number that the model expects."""
    last_end = (-1, 0)
    for name, place in sorted(places.items(), key=lambda each: (each[1].block, each[1].offset_bytes)):
        dtype = vars(torch).get(place.dtype)
        if not (isinstance(dtype, torch.dtype) and dtype.is_floating_point == own[name].is_floating_point()):
            raise Unsupported(
                f"{name} is {place.dtype} on the server and {own[name].dtype} in the model",
                code="dtype_differs",
            )
        start, end = place.offset_bytes, place.offset_bytes + math.prod(place.shape) * dtype.itemsize
        inside = 0 <= place.block < len(blocks) and 0 <= start <= end <= len(blocks[place.block])
        if not inside or start % dtype.itemsize or (place.block, start) < last_end:
            raise Unsupported(
                f"The server places {name} outside its memory, or over another tensor", code="manifest_unsound"
            )
        last_end = place.block, end


def _view(block: Tensor, place: TensorPlace) -> Tensor:
    dtype: torch.dtype = getattr(torch, place.dtype)
    size_bytes = math.prod(place.shape) * dtype.itemsize
    view = block[place.offset_bytes : place.offset_bytes + size_bytes].view(dtype).view(place.shape)
    # DLPack gives the same memory a storage of its own; else saving would take neighbours for ties, and clone them.
    return torch.from_dlpack(view)
