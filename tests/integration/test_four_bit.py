"""A real server and a trainer on one 4-bit base, against plain transformers, bitsandbytes and peft."""

import json

import pytest
import torch
from transformers import AutoTokenizer

from grpo_trainer.bridge.trainer.probe import Probe
from grpo_trainer.bridge.trainer.servers import Servers
from grpo_trainer.config.roles import MergeConfig
from grpo_trainer.config.training import LoraOptions
from grpo_trainer.distributed.ranks import Ranks
from grpo_trainer.model.four_bit import four_bit_layers
from grpo_trainer.model.merge import merge
from grpo_trainer.model.model import Model
from grpo_trainer.model.spec import ModelSpec
from grpo_trainer.trainer.learner import Learner
from tests.support.errors import raising
from tests.support.four_bit import SAVED, is_in_shared_file, plain_four_bit, save_in_four_bits
from tests.support.learning import VERSION, config_of, distance, step_groups
from tests.support.models import gap, load, save_random_model
from tests.support.quantised import save_fp8, save_mxfp4
from tests.support.ranks import fill_adapter, gradient_of
from tests.support.roles import Server, read_metrics, with_torchvision
from tests.support.streams import PROMPT
from tests.support.training import ENVIRONMENTS, SAMPLING, SMALL_STEPS, bridge_to, update
from tests.unit.trainer.test_gradients import naive_gradient

ENGINES = ["transformers", pytest.param("vllm", marks=pytest.mark.slow)]
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
FOUR = {"load_in_4bit": True}


@pytest.fixture(scope="module", params=ENGINES)
def four_bit_server(request, tmp_path_factory, model_folder):
    server = Server(tmp_path_factory.mktemp("serve"), model_folder("qwen2"), request.param, enable_lora=True, **FOUR)
    try:
        yield server.ready()
    finally:
        server.stop()


def assert_serves_what_peft_computes(server, bridge, folder, tolerance=1e-4):
    update(bridge)
    bridge.model.save(folder)
    [(ids, logprobs)], _ = server.generate(PROMPT, max_tokens=16, ignore_eos=True)
    assert gap(plain_four_bit(server.model, folder), PROMPT, ids, logprobs) < tolerance
    assert gap(plain_four_bit(server.model), PROMPT, ids, logprobs) > 0.1


def test_a_fresh_server_and_a_trainer_with_its_own_copy_have_equal_bytes(four_bit_server, tmp_path):
    with bridge_to(four_bit_server, "lora", **FOUR) as bridge:
        [link], sums = bridge._servers.links, bridge._base_checksums
        assert link.pristine and not any(map(is_in_shared_file, bridge.model.base_tensors.values()))
        assert_serves_what_peft_computes(four_bit_server, bridge, tmp_path)
        for name in ("model.layers.1.self_attn.v_proj.weight", "model.layers.1.mlp.up_proj.scales"):
            with raising("weights_differ", Exception, naming=name):
                link.verify(sums | {name: (sums[name][0], sums[name][1] + 1)})


def test_the_packed_bytes_and_the_scales_are_the_servers_own_memory(four_bit_server, tmp_path):
    with bridge_to(four_bit_server, "lora-auto", **FOUR) as bridge:
        assert all(map(is_in_shared_file, bridge.model.base_tensors.values()))
        assert_serves_what_peft_computes(four_bit_server, bridge, tmp_path)
        layer = list(four_bit_layers(bridge.model.module).values())[-2]
        for tensor in (layer.weight.data, layer.scales):  # The server computes from whatever the trainer writes there.
            with bridge.updating():
                tensor.copy_(tensor.flip(0))
            assert bridge.take_report().probe_gap < 1e-4
        [(ids, logprobs)], _ = four_bit_server.generate([7, *PROMPT])
        assert gap(plain_four_bit(four_bit_server.model, tmp_path), [7, *PROMPT], ids, logprobs) > 0.1


@pytest.mark.parametrize("kind", ["lora", "lora-single-copy"])
def test_the_next_trainer_mends_a_base_that_an_earlier_one_has_changed(four_bit_server, tmp_path, kind):
    with bridge_to(four_bit_server, "lora-single-copy", **FOUR) as bridge:
        for layer in four_bit_layers(bridge.model.module).values():
            layer.weight.data[:50], layer.scales[:5] = 0, 1
    with bridge_to(four_bit_server, kind, **FOUR) as bridge:
        assert_serves_what_peft_computes(four_bit_server, bridge, tmp_path)


@pytest.mark.parametrize("kind", ["lora-auto", "broadcast"])
def test_a_trainer_without_the_flag_is_refused(four_bit_server, kind):
    with raising("quantisation_differs", naming="--load-in-4bit"), bridge_to(four_bit_server, kind):
        pass


def test_with_a_16_bit_server_the_trainer_is_refused_and_the_probe_alone_fails_too(embedded_server):
    with raising("quantisation_differs"), bridge_to(embedded_server, "lora-auto", **FOUR):
        pass
    servers = Servers(config_of(vllm_port=embedded_server.port), False)
    servers.lone_link().wait_for(embedded_server.model)
    with raising("probe_failed"):
        Probe(Model.load(ModelSpec(embedded_server.model, lora=LoraOptions(), **FOUR), Ranks())).check(servers)


@pytest.mark.slow
def test_in_bfloat16_the_probe_tells_a_real_models_4_bits_from_its_16(start):
    model = Model.load(ModelSpec(SMOLLM, "bfloat16", LoraOptions(), **FOUR), Ranks())

    def probe(**flags):
        server = start("grpo-serve", model=SMOLLM, engine="vllm", dtype="bfloat16", max_model_len=128, **flags).ready()
        servers = Servers(config_of(vllm_port=server.port), False)
        servers.lone_link().wait_for(SMOLLM)
        return Probe(model).check(servers)

    print(f"a 4-bit server's gap is {probe(**FOUR):.3f}")
    with raising("probe_failed") as caught:
        probe()
    print(caught.value)


@pytest.mark.slow
@pytest.mark.usefixtures("followers_find_the_tests")
def test_two_ranks_each_hold_the_base_and_give_the_gradient_of_peft(four_bit_server, tmp_path):
    with bridge_to(four_bit_server, "lora-auto", trainer_procs=2, save_path=tmp_path, **FOUR) as bridge:
        model = bridge.model
        with bridge.updating():
            model.ranks.run(fill_adapter, model.module)
        model.save(tmp_path)
        groups = step_groups(plain := plain_four_bit(four_bit_server.model, tmp_path))
        ours, _, _ = gradient_of(Learner.create(model, config_of(weight_bridge_mode="lora_only")), groups, VERSION)
        assert model.ranks.size == 2 and distance(ours, naive_gradient(plain, groups)) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["transformers", "vllm"])
def test_a_saved_checkpoint_is_shared_without_the_flag(start, model_folder, tmp_path, engine):
    settings = SAVED["double-quantised-with-a-layer-left-out"]
    folder = save_in_four_bits(model_folder("llama"), tmp_path / "nf4", **settings)
    server = start("grpo-serve", model=folder, engine=engine, enable_lora=True).ready()
    with raising("model_quantised", naming="lora_only"), bridge_to(server, "auto"):
        pass
    with bridge_to(server, "lora-auto") as bridge:
        assert all(map(is_in_shared_file, bridge.model.base_tensors.values()))
        assert_serves_what_peft_computes(server, bridge, tmp_path / "adapter")


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma3_wrapped", "gemma4", "qwen3_5"])
def test_a_wrapped_model_shares_its_4_bit_base_with_vllm_and_merges(start, model_folder, tmp_path, family):
    flags = {"engine": "vllm", "enable_lora": True, "env": with_torchvision()} | FOUR
    server = start("grpo-serve", model=model_folder(family), **flags).ready()
    with bridge_to(server, "lora-single-copy", **FOUR) as bridge:
        update(bridge, 0.05)
        bridge.model.save(tmp_path / "adapter")
        [(ids, logprobs)], _ = server.generate(PROMPT, max_tokens=16, ignore_eos=True)
    merge(MergeConfig(adapter=tmp_path / "adapter", output=tmp_path / "merged"))
    own, on_16_bits = (gap(load(tmp_path / each), PROMPT, ids, logprobs) for each in ("merged", "adapter"))
    print(f"{family}: {own:.1e} from the merged model, {on_16_bits:.1e} from the adapter on 16 bits")
    assert own < (on_16_bits / 3 if family == "qwen3_5" else 1e-3)  # vLLM computes that one only in bfloat16.


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fp8", "mxfp4"])
def test_an_adapter_on_a_dequantised_checkpoint_is_served_and_merges(start, tmp_path, method):
    folder = save_fp8(tmp_path / "model") if method == "fp8" else save_mxfp4(tmp_path / "model")[0]
    server = start("grpo-serve", model=folder, engine="transformers", enable_lora=True).ready()
    with bridge_to(server, "lora-auto") as bridge:
        update(bridge)
        bridge.model.save(tmp_path / "adapter")
        [(ids, logprobs)], _ = server.generate(PROMPT, max_tokens=16, ignore_eos=True)
    merge(MergeConfig(adapter=tmp_path / "adapter", output=tmp_path / "merged"))
    assert gap(load(tmp_path / "merged"), PROMPT, ids, logprobs) < 1e-4 < 0.1 < gap(load(folder), PROMPT, ids, logprobs)


@pytest.mark.slow
def test_at_tensor_parallel_2_the_trainer_has_an_equal_copy(start, tmp_path):
    folder = save_random_model(tmp_path / "model", "llama", intermediate_size=256)
    server = start("grpo-serve", model=folder, engine="vllm", enable_lora=True, tensor_parallel_size=2, **FOUR).ready()
    with bridge_to(server, "lora-auto", **FOUR) as bridge:
        assert bridge._sender and bridge.model.ranks.size == 1
        assert_serves_what_peft_computes(server, bridge, tmp_path / "adapter")


@pytest.mark.slow
def test_a_whole_run_resumes_and_grpo_eval_scores_its_adapter_on_the_4_bit_base(start, model_folder, tmp_path):
    flags = {"engine": "transformers", "weight_bridge_mode": "lora_only", "training_steps": 2} | SMALL_STEPS | SAMPLING
    start("grpo-run", "--env", f"{ENVIRONMENTS}:Noisy", model=model_folder("qwen2"), **flags | FOUR).succeeds()
    start("grpo-run", resume=True, save_path="run", training_steps=3).succeeds()
    steps, _ = read_metrics(tmp_path / "run")
    assert len(steps) == 3 and all(each["train/grad_norm"] > 0 and each["sync/probe_gap"] < 1e-4 for each in steps)

    adapter = tmp_path / "run/adapter_step_3"
    texts = {
        name: greedy_text(model, adapter)
        for name, model in {"4": plain_four_bit(model_folder("qwen2"), adapter), "16": load(adapter)}.items()
    }
    assert texts["4"] != texts["16"]
    (tmp_path / "rows.jsonl").write_text(json.dumps({"prompt": "Count.", "answer": texts["4"].encode().hex()}))
    (tmp_path / "same.py").write_text("def same(completion, answer):\n    return completion.encode().hex() == answer\n")
    task = {"data": "rows.jsonl", "eval_data": "rows.jsonl", "reward": "same.py:same", "prompt_format": "raw"}
    for undone, accuracy in (([], "1.000"), (["--no-load-in-4bit"], "0.000")):
        scoring = start("grpo-eval", *undone, model=adapter, engine="transformers", max_new_tokens=24, **task)
        scoring.succeeds()
        assert f"accuracy {accuracy}" in scoring.output


def greedy_text(model, folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    ids = torch.tensor([tokenizer.encode("Count.")])
    answer = model.generate(ids, max_new_tokens=24, do_sample=False, repetition_penalty=1.0)[0, ids.shape[1] :]
    # An engine holds back a last character whose bytes are not all there.
    return tokenizer.decode(answer, skip_special_tokens=True).rstrip("\N{REPLACEMENT CHARACTER}")
