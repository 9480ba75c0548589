"""A model's files: saved from any number of ranks, and compared or loaded a few megabytes at a time."""

import json
import logging
import math
import shutil
from collections.abc import Iterator, Mapping
from itertools import chain
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import AutoTokenizer, PreTrainedModel

from grpo_trainer.base.adapter_files import copy_own_files
from grpo_trainer.base.model_files import PROCESSOR_TEMPLATE_FILE, find_file
from grpo_trainer.distributed.fsdp import full_tensor, local, shard_offset
from grpo_trainer.distributed.ranks import Ranks
from grpo_trainer.errors import UserError
from grpo_trainer.model.layout import StoredLayout, window
from grpo_trainer.model.loading import distinct_tensors, load_model
from grpo_trainer.model.spec import ModelSpec
from grpo_trainer.model.wrappers import PROCESSOR_FILES, is_wrapped

log = logging.getLogger(__name__)

Part = tuple[Tensor, tuple[int, ...]]
"""A live tensor, and where in the stored one it begins."""
FILE_BYTES = 2 * 10**9


def load_into(model: PreTrainedModel, model_name: str, trust_remote_code: bool = False) -> None:
    """Fill this rank's shards from the files of a model of the same shape."""
    StoredWeights(model_name, model, shards_of(model), trust_remote_code).restore()


def shards_of(model: nn.Module) -> dict[str, Part]:
    return {name: (local(each), shard_offset(each)) for name, each in distinct_tensors(model).items()}


class StoredWeights:
    """A model's files, beside the live tensors that they are compared with or loaded into."""

    def __init__(
        self, model_name: str, model: PreTrainedModel, parts: Mapping[str, Part], trust_remote_code: bool = False
    ) -> None:
        self._trust_remote_code = trust_remote_code
        self._model_name = model_name
        self._dtype = model.dtype
        self._parts = parts
        self._layout = StoredLayout(model_name, model)
        self._dtypes = {name: each.dtype for name, each in model.state_dict().items()}
        self._absent = [name for name in parts if not self._layout.holds(name)]

    def verify(self) -> None:
        """Equal shapes would hide a swap of K and V, or another checkpoint in the same folder."""
        if self._absent:
            log.warning("%d tensors are in no safetensors file, so go uncompared", len(self._absent))
        for name, live, stored in self._chunks():
            if not torch.equal(live, stored.to(live)):
                raise UserError(
                    f"The server's {name} differs from the files of '{self._model_name}'",
                    "start the server again; if that does not help, grpo-doctor says which bridges work for this model",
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
            loaded = load_model(self._model_name, self._dtype, "cpu", self._trust_remote_code, towers=True).state_dict()
            for name in self._absent:
                live, start = self._parts[name]
                live.copy_(loaded[name][window(start, live.shape)])

    def _chunks(self) -> Iterator[tuple[str, Tensor, Tensor]]:
        """The stored values have the model's dtype, though an engine may hold a tensor in a wider one."""
        for name, (part, start) in self._parts.items():
            if self._layout.holds(name):
                for live, stored in self._layout.chunks(name, part, start):
                    yield name, live, stored.to(self._dtypes[name])


def save_model(model: PreTrainedModel, spec: ModelSpec, ranks: Ranks, folder: Path) -> None:
    """Save a model with its tokenizer, for plain transformers and vLLM; or an adapter, for peft."""
    if hasattr(model, "active_peft_config"):
        model.save_pretrained(folder, save_embedding_layers=False)
    elif ranks.size > 1 or is_wrapped(model.config):
        _save_like_base(model, spec.name, ranks, folder)
    else:
        model.save_pretrained(folder, max_shard_size=FILE_BYTES)  # From a GPU, one file at a time is copied out.
    AutoTokenizer.from_pretrained(spec.tokenizer, trust_remote_code=spec.trust_remote_code).save_pretrained(folder)
    for weights in folder.glob("*.safetensors"):  # safetensors writes them for their owner alone, whatever the umask.
        shutil.copymode(folder / "tokenizer_config.json", weights)
    for name in ("generation_config.json", *(PROCESSOR_FILES if is_wrapped(model.config) else ())):
        _copy_file(spec.name, name, folder)
    if spec.adapter:
        copy_own_files(spec.adapter, folder)
        _uncover_own_template(spec, folder)


def _uncover_own_template(spec: ModelSpec, folder: Path) -> None:
    """If an adapter has brought another template, remove the base's, which a processor would read in its place."""
    if (folder / PROCESSOR_TEMPLATE_FILE).exists():
        own, base = (
            AutoTokenizer.from_pretrained(each, trust_remote_code=spec.trust_remote_code).chat_template
            for each in (folder, spec.name)
        )
        if own != base:
            (folder / PROCESSOR_TEMPLATE_FILE).unlink()


def _copy_file(base: str, name: str, folder: Path) -> None:
    """Not every model has each such file, so no checkpoint is lost for want of one."""
    try:
        if path := find_file(base, name):
            shutil.copyfile(path, folder / name)
    except UserError:
        log.warning("the hub cannot be asked for the %s of %s, so none is copied", name, base)


def _save_like_base(model: PreTrainedModel, base: str, ranks: Ranks, folder: Path) -> None:
    """Write the tensors as the base's files have them. A wrapper's towers are copied from those files.

    The leader holds one file at a time, which is no more than a rank's share of the model, or one tensor.
    """
    layout = StoredLayout(base, model)
    sizes = {name: each.numel() * each.element_size() for name, each in distinct_tensors(model).items()}
    own = _in_files(sizes, min(FILE_BYTES, sum(sizes.values()) // ranks.size))
    unloaded = layout.unloaded_keys() if is_wrapped(model.config) else []
    if quantised := [key for key in unloaded if key.endswith((".absmax", "_scale_inv"))]:
        raise UserError(
            f"A tower of '{base}' is quantised ({quantised[0]}), so it does not fit into a plain checkpoint",
            "give its 16-bit checkpoint as --model",
            code="model_quantised",
        )
    copied = _in_files({key: 4 * math.prod(layout.shapes[key]) for key in unloaded}, FILE_BYTES)
    contents = chain(
        (layout.as_stored(ranks.run(_gather, model, ranks, names)) for names in own),
        ({key: layout.tensor(key) for key in keys} for keys in copied),
    )
    model.config.architectures = [type(model).__name__.removeprefix("FSDP")]
    model.config.dtype = model.dtype
    model.config.save_pretrained(folder)
    index: dict[str, str] = {}
    total, count = 0, len(own) + len(copied)
    for number in range(1, count + 1):
        file = f"model-{number:05}-of-{count:05}.safetensors"
        written = _write(next(contents), folder / file)
        index, total = index | dict.fromkeys(written, file), total + sum(written.values())
    about = {"metadata": {"total_size": total}, "weight_map": index}
    (folder / "model.safetensors.index.json").write_text(json.dumps(about, indent=2))


def _in_files(sizes: Mapping[str, int], most: int) -> list[list[str]]:
    files: list[list[str]] = []
    for name, size in sizes.items():
        if not files or size + sum(sizes[each] for each in files[-1]) > most:
            files.append([])
        files[-1].append(name)
    return files


def _gather(model: PreTrainedModel, ranks: Ranks, names: list[str]) -> dict[str, Tensor]:
    tensors, gathered = distinct_tensors(model), {}
    for name in names:
        tensor = full_tensor(tensors[name])
        if ranks.rank == 0:
            gathered[name] = tensor.cpu()
    return gathered


def _write(tensors: dict[str, Tensor], path: Path) -> dict[str, int]:
    """Returns the bytes of each tensor."""
    # Experts that are split apart would share their memory, which safetensors refuses.
    own = {
        key: each if each.nbytes == each.untyped_storage().nbytes() else each.clone() for key, each in tensors.items()
    }
    save_file({key: each.contiguous() for key, each in own.items()}, path, {"format": "pt"})
    return {key: each.nbytes for key, each in own.items()}
