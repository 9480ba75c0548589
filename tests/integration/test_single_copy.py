"""The trainer's tensors are the server's, and an attach that cannot prove it fails."""

import copy
import shutil
import subprocess
import sys
from pathlib import Path

import msgspec
import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from grpo_trainer.bridge.trainer import single_copy as manifest
from grpo_trainer.bridge.trainer.servers import ServerLink, Servers
from grpo_trainer.errors import Refused, UserError
from tests.support.errors import raising
from tests.support.learning import config_of, probe_of
from tests.support.models import gap, load, save_random_model
from tests.support.roles import ROOT
from tests.support.training import begin_write, bridge_to, nudge

PROMPT = list(range(40, 70))
LAYER = "model.layers.1"


def shared_files(pid):
    """The kernel's own record: address range to inode, for each shared mapping of the weights."""
    rows = [line.split() for line in Path(f"/proc/{pid}/maps").read_text().splitlines() if "grpo-weights" in line]
    return {range(*(int(end, 16) for end in row[0].split("-"))): row[4] for row in rows if row[1] == "rw-s"}


def tamper(monkeypatch, change):
    """Let `change` edit the manifest on its way to the trainer."""
    ask = ServerLink.ask

    def tampered(link, action, *arguments):
        reply = ask(link, action, *arguments)
        if action == "export":
            change(reply[0].tensors)
        return reply

    monkeypatch.setattr(ServerLink, "ask", tampered)


def test_every_parameter_lies_in_a_file_that_the_server_maps(any_server):
    with bridge_to(any_server) as bridge:
        ours = shared_files("self")
        homes = {
            next((inode for span, inode in ours.items() if parameter.data_ptr() in span), None)
            for parameter in bridge.model.module.parameters()
        }
    root = psutil.Process(any_server.process.pid)
    theirs = {inode for each in (root, *root.children(recursive=True)) for inode in shared_files(each.pid).values()}
    assert len(theirs) == 1
    assert homes == theirs


def test_the_attached_model_equals_the_checkpoint(any_server):
    plain = load(any_server.model)
    with bridge_to(any_server) as bridge:
        torch.testing.assert_close(bridge.model.module.state_dict(), plain.state_dict(), rtol=0, atol=0)
        torch.testing.assert_close(
            dict(bridge.model.module.named_buffers()), dict(plain.named_buffers()), rtol=0, atol=0
        )
        tied = bridge.model.module.lm_head.weight is bridge.model.module.model.embed_tokens.weight
    assert tied == plain.config.tie_word_embeddings


def test_a_write_to_any_one_tensor_reaches_the_servers_logits(any_server):
    with bridge_to(any_server) as bridge:
        for name, parameter in bridge.model.module.named_parameters():
            before = copy.deepcopy(bridge.model.module)
            begin_write(bridge)
            nudge(parameter, 0.05)
            assert bridge.publish().sent_bytes == 0
            [(ids, logprobs)], _ = any_server.generate(PROMPT, max_tokens=8, ignore_eos=True)
            assert gap(bridge.model.module, PROMPT, ids, logprobs) < 1e-4 < gap(before, PROMPT, ids, logprobs), name


@pytest.mark.slow
def test_attaching_adds_under_a_tenth_of_the_model_to_private_memory(start, tmp_path):
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 8}
    folder = save_random_model(tmp_path / "large", "llama", **sizes)
    server = start("grpo-serve", model=folder, engine="transformers").ready()
    benchmark = [sys.executable, ROOT / "benchmarks/attach_memory.py", "--as-json"]
    output = subprocess.check_output([*benchmark, "--model", folder, "--vllm-port", str(server.port)])
    shares = msgspec.json.decode(output)
    assert shares["attach_peak"] < 0.1
    assert shares["plain_load"] > 0.9  # The same gauge does see a private copy.


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda tensors: tensors.pop(f"{LAYER}.self_attn.k_proj.weight"), f"lacks {LAYER}.self_attn.k_proj.weight"),
        (
            lambda tensors: tensors.update(renamed=tensors.pop(f"{LAYER}.mlp.up_proj.weight")),
            f"server lacks {LAYER}.mlp.up_proj.weight and the trainer's model lacks renamed",
        ),
        (lambda tensors: tensors.update(extra=tensors["model.norm.weight"]), "lacks extra"),
        (
            lambda tensors: tensors.update(
                {"model.norm.weight": msgspec.structs.replace(tensors["model.norm.weight"], shape=(64,))}
            ),
            "model.norm.weight has shape",
        ),
        (lambda tensors: tensors.update({"lm_head.weight": tensors["model.norm.weight"]}), "lm_head.weight"),
        (
            lambda tensors: tensors.update({"model.norm.weight": tensors[f"{LAYER}.input_layernorm.weight"]}),
            "to model.norm.weight",
        ),
    ],
    ids=["dropped", "renamed", "extra", "reshaped", "untied", "tied"],
)
def test_a_wrong_manifest_fails_by_name_and_leaves_the_server_serving(server, monkeypatch, change, named):
    tamper(monkeypatch, change)
    with pytest.raises(UserError, match=named), bridge_to(server):
        pass
    [(ids, logprobs)], _ = server.generate(PROMPT)
    assert gap(load(server.model), PROMPT, ids, logprobs) < 1e-4


def test_swapped_tensors_of_one_shape_fail_by_name(server, monkeypatch):
    key, value = f"{LAYER}.self_attn.k_proj.weight", f"{LAYER}.self_attn.v_proj.weight"
    tamper(monkeypatch, lambda tensors: tensors.update({key: tensors[value], value: tensors[key]}))
    with raising("sentinel_unseen", naming=r"did not see a write to .*[kv]_proj"), bridge_to(server):
        pass


def test_the_sentinels_catch_a_trainer_that_got_a_copy(server, monkeypatch):
    open_block = manifest.open_block
    monkeypatch.setattr(manifest, "open_block", lambda block: open_block(block).clone())
    with raising("sentinel_unseen"), bridge_to(server):
        pass


def test_the_probe_catches_a_server_that_computes_from_other_weights(server):
    private = load(server.model)
    (servers := Servers(config_of(vllm_port=server.port), False)).lone_link().wait_for(server.model)
    probe = probe_of(private)
    assert probe.check(servers) < 1e-4
    nudge(private.model.layers[0].mlp.down_proj.weight, 0.002)
    with raising("probe_failed"):
        probe.check(servers)


def test_a_folder_that_changed_under_the_server_is_noticed(start, model_folder, tmp_path):
    folder = shutil.copytree(model_folder("qwen2"), tmp_path / "model")
    server = start("grpo-serve", model=str(folder), engine="transformers").ready()
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    tensors[f"{LAYER}.self_attn.v_proj.bias"][3] += 1e-3
    (folder / "model.safetensors").unlink()
    save_file(tensors, folder / "model.safetensors")
    with raising("weights_differ", naming=f"{LAYER}.self_attn.v_proj.bias differs"), bridge_to(server):
        pass


def test_a_new_trainer_starts_from_the_model_and_not_from_the_last_trainers_work(any_server):
    with bridge_to(any_server) as first:
        begin_write(first)
        for parameter in first.model.module.parameters():
            nudge(parameter)
        first.publish()
    with bridge_to(any_server) as second:
        [(ids, logprobs)], reply = any_server.generate(PROMPT)
    assert gap(load(any_server.model), PROMPT, ids, logprobs) < 1e-4
    assert reply["weight_version"] == {"attempt": second.version.attempt, "number": 0}
    assert second.version.attempt != first.version.attempt


def test_a_second_trainer_cannot_take_a_server_from_a_live_one(embedded_server):
    with bridge_to(embedded_server) as first:
        with raising("server_taken", Refused), bridge_to(embedded_server):
            pass
        begin_write(first)
        first.publish()
        assert embedded_server.get("/v1/weights")["weight_version"]["attempt"] == first.version.attempt


def test_a_server_can_be_told_not_to_share(start, model_folder):
    closed = {"VLLM_ENABLE_SHARED_WEIGHTS": "0"}
    server = start("grpo-serve", model=model_folder("llama"), engine="transformers", env=closed).ready()
    with raising("sharing_disabled", Refused, naming="VLLM_ENABLE_SHARED_WEIGHTS=0"), bridge_to(server):
        pass
