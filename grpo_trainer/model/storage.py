"""A model's files: saved from any number of ranks, and compared or loaded a few megabytes at a time."""

import json
import logging
import math
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import AutoTokenizer, PreTrainedModel

from grpo_trainer.base.adapter_files import copy_own_files
from grpo_trainer.base.model_files import find_file, weight_files
from grpo_trainer.distributed.fsdp import full_tensor, local, shard_offset
from grpo_trainer.distributed.ranks import Ranks
from grpo_trainer.errors import UserError
from grpo_trainer.model.internals import in_stored_form
from grpo_trainer.model.loading import distinct_tensors, load_model
from grpo_trainer.model.spec import ModelSpec

log = logging.getLogger(__name__)


CHUNK_BYTES = 4 * 2**20

Part = tuple[Tensor, tuple[int, ...]]
"""A live tensor, and where in the stored one it begins."""
FILE_BYTES = 2 * 10**9


def load_into(model: PreTrainedModel, model_name: str, trust_remote_code: bool = False) -> None:
    """Fill this rank's shards from the files of a model of the same shape."""
    StoredWeights(model_name, model, shards_of(model), trust_remote_code).restore()


def shards_of(model: nn.Module) -> dict[str, Part]:
    return {name: (local(each), shard_offset(each)) for name, each in distinct_tensors(model).items()}


def window(start: Sequence[int], shape: Sequence[int]) -> tuple[slice, ...]:
    return tuple(slice(at, at + size) for at, size in zip(start, shape, strict=True))


class StoredWeights:
    """A model's files, beside the live tensors that they are compared with or loaded into."""

    def __init__(
        self, model_name: str, model: PreTrainedModel, parts: Mapping[str, Part], trust_remote_code: bool = False
    ) -> None:
        self._trust_remote_code = trust_remote_code
        self._model_name = model_name
        self._dtype = model.dtype
        self._parts = parts
        stored, tensors = _stored_tensors(model_name), model.state_dict(keep_vars=True)
        first_names: dict[int, str] = {}
        self._found: dict[str, tuple[Path, str]] = {}
        for name, tensor in tensors.items():
            first = first_names.setdefault(id(tensor), name)  # A tied tensor may be stored under either name.
            for key in (name, name.removeprefix(f"{model.base_model_prefix}.")):
                if first in parts and key in stored and stored[key][1] == list(tensor.shape):
                    self._found.setdefault(first, (stored[key][0], key))
        # Some files hold tensors that transformers renames or merges as it loads them.
        self._absent = [name for name in parts if name not in self._found]

    def verify(self) -> None:
        """Equal shapes would hide a swap of K and V, or another checkpoint in the same folder."""
        if self._absent:
            log.warning(
                "%d tensors are in no safetensors file under their own name, so go uncompared", len(self._absent)
            )
        for name, live, stored in self._chunks():
            if not torch.equal(live, stored.to(live)):
                raise UserError(
                    f"The server's {name} differs from the files of '{self._model_name}'",
                    "start the server again, or if it rearranges this model, use --use-shared-memory",
                    code="weights_differ",
                )

    def restore(self) -> None:
        for _, live, stored in self._chunks():
            live.copy_(stored)
        if self._absent:  # Only transformers' own loader can make these.
            if torch.distributed.is_initialized():
                log.warning(
                    "the files hold %s in another form, so each rank loads a full copy for a moment", self._absent[0]
                )
            loaded = load_model(self._model_name, self._dtype, "cpu", self._trust_remote_code).state_dict()
            for name in self._absent:
                live, start = self._parts[name]
                live.copy_(loaded[name][window(start, live.shape)])

    def _chunks(self) -> Iterator[tuple[str, Tensor, Tensor]]:
        for name, (path, key) in self._found.items():
            live, start = self._parts[name]
            rows = max(CHUNK_BYTES // (math.prod(live.shape[1:]) * live.element_size() or 1), 1)
            for first in range(0, len(live) if live.ndim else 1, rows):
                # Opened for each chunk, because the pages that were read stay mapped until the file is closed.
                with safe_open(path, "pt") as file:
                    if live.ndim:
                        chunk = live[first : first + rows]
                        yield name, chunk, file.get_slice(key)[window((start[0] + first, *start[1:]), chunk.shape)]
                    else:
                        yield name, live, file.get_tensor(key)


def _stored_tensors(model_name: str) -> dict[str, tuple[Path, list[int]]]:
    """Each one's file and shape."""
    stored: dict[str, tuple[Path, list[int]]] = {}
    for path in weight_files(model_name):
        with safe_open(path, "pt") as file:
            stored |= {key: (path, file.get_slice(key).get_shape()) for key in file.keys()}  # noqa: SIM118
    return stored


def save_model(model: PreTrainedModel, spec: ModelSpec, ranks: Ranks, folder: Path) -> None:
    """Save a model with its tokenizer, for plain transformers and vLLM; or an adapter, for peft."""
    if hasattr(model, "active_peft_config"):
        model.save_pretrained(folder, save_embedding_layers=False)
    elif ranks.size > 1:
        _save_from_shards(model, ranks, folder)
    else:
        model.save_pretrained(folder, max_shard_size=FILE_BYTES)  # From a GPU, one file at a time is copied out.
    AutoTokenizer.from_pretrained(spec.tokenizer, trust_remote_code=spec.trust_remote_code).save_pretrained(folder)
    _copy_generation_config(spec.name, folder)
    if spec.adapter:
        copy_own_files(spec.adapter, folder)


def _copy_generation_config(base: str, folder: Path) -> None:
    """It may name more end-of-text tokens. Not every model has one, so no checkpoint is lost for want of it."""
    try:
        if path := find_file(base, "generation_config.json"):
            shutil.copyfile(path, folder / path.name)
    except UserError:
        log.warning("the hub cannot be asked for the generation_config.json of %s, so none is copied", base)


def _save_from_shards(model: PreTrainedModel, ranks: Ranks, folder: Path) -> None:
    """The leader holds one file at a time, which is no more than a rank's share of the model, or one tensor."""
    sizes = {name: each.numel() * each.element_size() for name, each in distinct_tensors(model).items()}
    most = min(FILE_BYTES, sum(sizes.values()) // ranks.size)
    files: list[list[str]] = []
    for name, size in sizes.items():
        if not files or size + sum(sizes[each] for each in files[-1]) > most:
            files.append([])
        files[-1].append(name)
    model.config.architectures = [type(model).__name__.removeprefix("FSDP")]
    model.config.save_pretrained(folder)
    index: dict[str, str] = {}
    for number, names in enumerate(files, 1):
        file = f"model-{number:05}-of-{len(files):05}.safetensors"
        index |= dict.fromkeys(_write(model, ranks.run(_gather, model, ranks, names), folder / file), file)
    about = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": index}
    (folder / "model.safetensors.index.json").write_text(json.dumps(about, indent=2))


def _gather(model: PreTrainedModel, ranks: Ranks, names: list[str]) -> dict[str, Tensor]:
    tensors, gathered = distinct_tensors(model), {}
    for name in names:
        tensor = full_tensor(tensors[name])
        if ranks.rank == 0:
            gathered[name] = tensor.cpu()
    return gathered


def _write(model: PreTrainedModel, tensors: dict[str, Tensor], path: Path) -> list[str]:
    stored = in_stored_form(model, tensors)
    # Experts that are split apart would share their memory, which safetensors refuses.
    own: dict[str, Any] = {
        name: each if each is tensors.get(name) else each.clone().contiguous() for name, each in stored.items()
    }
    save_file(own, path, {"format": "pt"})
    return list(own)
