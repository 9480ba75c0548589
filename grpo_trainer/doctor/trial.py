"""One bridge's trial. The judge is plain transformers, loaded from disk, and none of the bridge's own proofs."""

import gc
import statistics
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import peft
import torch
from torch import Tensor
from transformers import PreTrainedModel

from grpo_trainer.base.devices import default_device, release_cached_gpu_memory
from grpo_trainer.bridge.trainer.bridge import Bridge, SyncReport
from grpo_trainer.bridge.trainer.factory import open_bridge
from grpo_trainer.bridge.trainer.probe import PROBE_TEXT, tolerance
from grpo_trainer.config.roles import TrainConfig
from grpo_trainer.distributed.fsdp import local
from grpo_trainer.model.four_bit_loading import load_dequantised
from grpo_trainer.model.loading import load_model
from grpo_trainer.model.model import Model
from grpo_trainer.net.client import Client
from grpo_trainer.wire.generation import GenerateReply
from grpo_trainer.wire.weights import WEIGHTS_PATH, ServerInfo

UPDATES = 2
# Long enough to fill blocks of a prefix cache, which must not outlive an update.
REQUEST = {"prompt": " ".join([PROBE_TEXT] * 3), "n": 2, "max_tokens": 24, "ignore_eos": True}


@dataclass(frozen=True)
class Figures:
    """What a bridge's trial has measured."""

    gap: float
    """The mean difference between the server's log-probs and those of the saved checkpoint."""
    moved: float
    """The same for the base model."""
    allowed_gap: float
    sync: SyncReport

    @property
    def fault(self) -> str | None:
        if not self.gap <= self.allowed_gap:
            return f"The server's log-probs differ from the checkpoint's by {self.gap:.2g}, over {self.allowed_gap:g}."
        if not self.moved > 2 * self.gap:
            return "The server's log-probs are hardly nearer to the checkpoint's than to the base model's."
        return None


def run_trial(config: TrainConfig) -> Figures:
    """Update a server through the config's bridge, and compare what it then serves with a saved checkpoint."""
    server = Client("grpo-serve", config.server_urls[0])
    with TemporaryDirectory(dir=config.records.save_path) as saved:
        with open_bridge(config) as bridge:
            served = server.call("GET", WEIGHTS_PATH, reply_type=ServerInfo).served
            sync, reply = _update_and_sample(
                bridge, server, 1 if config.bridge.weight_bridge_mode == "none" else UPDATES
            )
            with bridge.on_device():
                bridge.model.save(Path(saved))
                device, spec = bridge.model.module.device, bridge.model.spec
        del bridge  # A GPU may have no room for another copy.
        gc.collect()
        release_cached_gpu_memory()

        dtype, where = getattr(torch, served.dtype), device if device.type == "cuda" else default_device()
        model = load_dequantised(spec, where)
        moved = _mean_gap(model, reply)
        if config.uses_lora:
            model = peft.PeftModel.from_pretrained(model, saved).eval()
        else:
            del model
            model = load_model(saved, dtype, where, config.trust_remote_code)
        return Figures(_mean_gap(model, reply), moved, tolerance(served, device), sync)


def _disturb(model: Model) -> None:
    torch.manual_seed(int(model.ranks.all_gather(torch.randint(2**31, ()))[0]))  # Every rank has a copy of an adapter.
    for part in (local(each) for each in model.module.parameters() if each.requires_grad):
        size = 0.1 * float(part.std()) if part.numel() > 1 else 0.0
        part.add_(torch.randn_like(part), alpha=size or 0.03)  # A new adapter's B is zero, and would prove nothing.


def _update_and_sample(bridge: Bridge, server: Client, updates: int) -> tuple[SyncReport, GenerateReply]:
    for _ in range(updates):
        server.call("POST", "/generate", REQUEST)
        bridge.take_turn()
        with bridge.updating():
            bridge.model.ranks.run(_disturb, bridge.model)
    return bridge.take_report(), server.call("POST", "/generate", REQUEST, GenerateReply)


@torch.no_grad()
def _mean_gap(model: PreTrainedModel, reply: GenerateReply) -> float:
    gaps: list[float] = []
    for answer, served in zip(reply.token_ids, reply.logprobs, strict=True):
        ids = torch.tensor([reply.prompt_token_ids + answer], device=model.device)
        own: Tensor = model(ids).logits[0, -len(answer) - 1 : -1].float().log_softmax(-1).cpu()
        gaps += [abs(float(own[at, token]) - served[at][0][token]) for at, token in enumerate(answer)]
    return statistics.fmean(gaps)
