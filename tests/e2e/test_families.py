"""Every family on every bridge: after three steps on its own samples, the server computes what the checkpoint does.

scripts/families_table.py makes the table in docs/tested.md from these tests' results.
"""

import random
import re
from statistics import fmean, median

import pytest
import torch

from grpo_trainer.errors import Refused, UserError, is_unsupported
from grpo_trainer.trainer.learner import Learner
from grpo_trainer.wire.atropos import PostedGroup
from tests.support.errors import raising
from tests.support.learning import config_of, samples_of
from tests.support.models import FAMILIES, RECENT_FAMILIES, load, plain_logprobs
from tests.support.roles import Server, fault_switch, read_metrics, with_torchvision
from tests.support.training import BRIDGES, ENVIRONMENTS, SAMPLING, SMALL_STEPS, bridge_to, update
from vllm_patching.versions import installed_version

PROMPT = [at % 250 for at in range(100)]  # Longer than the windows, and than a block of the prefix cache.
KINDS = ("lora", "single-copy", "lora-single-copy", "broadcast")  # The first two meet the weights as they were loaded.
HYBRIDS = ("qwen3_5", "qwen3_5_text", "qwen3_5_moe")  # On a CPU, vLLM has only bfloat16 kernels for them.
WITH_EXPERTS = ("qwen3_moe", "qwen3_5_moe", "gpt_oss", "deepseek_v3")
REARRANGED = (*WITH_EXPERTS, "gpt2", "gemma4_31b")
ALL = list(FAMILIES | RECENT_FAMILIES)


def case(engine, family):
    marks = [pytest.mark.xdist_group(f"{engine}-{family}"), pytest.mark.slow]
    return pytest.param((engine, family), marks=marks, id=f"{engine}-{family}")


CASES = [case("vllm", each) for each in ALL] + [case("transformers", each) for each in ALL if each not in HYBRIDS]


@pytest.fixture(scope="module", params=CASES)
def served(request, tmp_path_factory, model_folder):
    """One server for all the bridges of a family."""
    (engine, family), folder = request.param, tmp_path_factory.mktemp("serve")
    flags = {} if request.param == ("vllm", "gpt2") else {"enable_lora": True, "max_lora_rank": 16}
    server = Server(folder, model_folder(family), engine, env=with_torchvision(fault_switch(folder / "fault")), **flags)
    server.family, server.fault = family, folder / "fault"
    try:
        yield server.ready()
    finally:
        server.stop()


def train(server, bridge, kind):
    """Three steps, each on a group that the server has just sampled, with random rewards."""
    config, rng = config_of(lr=3e-3 if "lora" in kind else 1e-3, **BRIDGES[kind]), random.Random(0)
    learner = Learner.create(bridge.model, config)
    for step in (1, 2, 3):
        answers, _ = server.generate(PROMPT, n=4, max_tokens=8, ignore_eos=True, seed=step)
        group = PostedGroup(
            tokens=[PROMPT + ids for ids, _ in answers],
            masks=[[-100] * len(PROMPT) + ids for ids, _ in answers],
            scores=[rng.random() for _ in answers],
            inference_logprobs=[[1.0] * len(PROMPT) + logprobs for _, logprobs in answers],
            weight_version=bridge.version,
        )
        stats = learner.forward_backward(*samples_of([group], config, learner), step)
        assert stats.grad_norm > 0 and not stats.skipped
        with bridge.updating():
            learner.optimizer_step()


@torch.no_grad()
def gaps(model, answers):
    """For each sampled token, how far the server's log-prob is from the model's."""
    each_answer = [plain_logprobs(model, PROMPT, ids) - torch.tensor(logprobs) for ids, logprobs in answers]
    return torch.cat(each_answer).abs().tolist()


def expected_remedy(server, kind):
    """None where the bridge must work. Each bridge that is named here works for that family, by this same test."""
    if server.engine == "vllm" and server.family == "gpt2" and kind != "broadcast":
        return "--use-shared-memory"
    if server.engine == "vllm" and server.family in REARRANGED:
        return {"single-copy": "--use-shared-memory", "lora-single-copy": "--no-single-copy"}.get(kind)
    return None


def targets_that_the_refusal_names(server, kind):
    with raising("checksum_differs", Refused) as refusal, bridge_to(server, kind):
        pass
    return tuple(re.search("--lora-target-modules (.*),", refusal.value.remedy)[1].split())


def assert_refused_unharmed(server, kind, remedy):
    before, _ = server.generate(PROMPT, max_tokens=4, seed=0)
    with pytest.raises((UserError, Refused)) as refusal, bridge_to(server, kind):
        pass
    print(refusal.value)
    assert is_unsupported(refusal.value) and remedy in refusal.value.remedy
    [(ids, logprobs)], _ = server.generate(PROMPT, max_tokens=4, seed=0)
    assert (ids, logprobs) == (before[0][0], pytest.approx(before[0][1], abs=0.05))
    return refusal.value


@torch.no_grad()
def assert_each_kind_of_layer_is_adapted(server, bridge):
    """One ignored layer among many could hide in bfloat16's noise, so each kind in turn makes all the change."""
    base, module = load(server.model), bridge.model.module
    ups = [(name.split(".")[-4], each) for name, each in module.named_parameters() if ".lora_B." in name]
    for chosen in dict(ups):
        with bridge.updating():
            for kind, up in ups:
                up.normal_(std=0.5 * (kind == chosen))
        answers, _ = server.generate(PROMPT, max_tokens=12, ignore_eos=True, seed=0)
        assert median(gaps(base, answers)) > 3 * median(gaps(module, answers)), chosen


def assert_a_withheld_expert_is_named(server, bridge):
    server.fault.write_text("withhold layers.1.mlp.experts.2.down_proj" + ".weight" * (server.family != "gpt_oss"))
    try:
        with raising(
            "checksum_differs", Refused, naming=r"of \S*layers\.1\.mlp\.experts\.down_proj \(expert 2 of \d\) is"
        ):
            update(bridge)
    finally:
        server.fault.unlink()


@pytest.mark.parametrize("kind", KINDS)
def test_a_bridge_serves_the_checkpoint_or_names_one_that_does(served, kind, tmp_path, request):
    dtype = served.get("/v1/weights")["served"]["dtype"]
    assert dtype == ("bfloat16" if served.family in HYBRIDS else "float32")
    engine = f"vLLM {installed_version().rpartition('.')[0]}" if served.engine == "vllm" else "Embedded"
    results = request.node.user_properties
    results += {"engine": engine, "family": served.family, "dtype": dtype, "bridge": kind}.items()
    if remedy := expected_remedy(served, kind):
        assert_refused_unharmed(served, kind, remedy)
        return

    flags = {}
    if (engine, served.family) == ("vLLM 0.35", "phi3") and "lora" in kind:  # It has no LoRA for qkv_proj there.
        flags["lora_target_modules"] = targets_that_the_refusal_names(served, kind)
        results.append(("proviso", "Named targets"))
    torch.manual_seed(0)  # For a new adapter.
    with bridge_to(served, kind, **flags) as bridge:
        train(served, bridge, kind)
        bridge.model.save(tmp_path / "saved")
        answers, _ = served.generate(PROMPT, n=4, max_tokens=16, ignore_eos=True, seed=0)
        # In bfloat16, rounding sends a few tokens to other experts, and those are far off with equal weights.
        rounded = median if served.family in WITH_EXPERTS else fmean
        measure, allowed = (max, 1e-3) if dtype == "float32" else (rounded, 0.02)
        gap, from_base = (measure(gaps(load(each), answers)) for each in (tmp_path / "saved", served.model))
        print(f"{engine}, {served.family}, {kind}: gap {gap:.1e}, from the base {from_base:.1e}")
        results += {"gap": gap, "from_base": from_base}.items()
        assert gap < allowed and from_base > max(10 * gap, 0.02)
        if kind == "lora" and dtype == "bfloat16":
            assert_each_kind_of_layer_is_adapted(served, bridge)
        if kind == "broadcast" and served.engine == "vllm" and served.family in WITH_EXPERTS:
            assert_a_withheld_expert_is_named(served, bridge)


@pytest.mark.slow
def test_vllm_says_so_if_it_has_no_lora_for_a_model(start, model_folder):
    server = start("grpo-serve", model=model_folder("gpt2"), engine="vllm", enable_lora=True)
    assert server.wait() == 2 and "error: vLLM has no LoRA for GPT2LMHeadModel; " in server.output


@pytest.mark.slow
def test_two_workers_refuse_to_share_a_hybrid_model_and_name_a_bridge_that_serves_it(start, model_folder, tmp_path):
    """Each worker has a piece of the queries, the keys and the values of in_proj_qkv, which is no slice of it."""
    flags = {"engine": "vllm", "tensor_parallel_size": 2, "env": with_torchvision()}
    server = start("grpo-serve", model=model_folder("qwen3_5"), **flags).ready()
    refusal = assert_refused_unharmed(server, "single-copy", "--use-shared-memory")
    assert refusal.code == "layout_rearranged" and "several pieces" in refusal.cause
    with bridge_to(server, "broadcast") as bridge:
        update(bridge)
        bridge.model.save(tmp_path / "saved")
        answers, _ = server.generate(PROMPT, n=2, max_tokens=16, ignore_eos=True, seed=0)
    gap, from_base = (fmean(gaps(load(each), answers)) for each in (tmp_path / "saved", server.model))
    print(f"gap {gap:.1e}, from the base {from_base:.1e}")
    assert gap < 0.02 and from_base > 10 * gap


@pytest.mark.slow
def test_a_whole_run_on_vllm_trains_a_wrapped_hybrid_model_in_one_copy(start, model_folder, tmp_path):
    flags = SAMPLING | SMALL_STEPS | {"model": model_folder("qwen3_5"), "engine": "vllm", "training_steps": 3}
    start("grpo-run", "--env", f"{ENVIRONMENTS}:Noisy", env=with_torchvision(), **flags).succeeds()
    steps, _ = read_metrics(tmp_path / "run")
    assert [(each["weight_version"], each["sync/bytes"]) for each in steps] == [(1, 0), (2, 0), (3, 0)]
    assert type(load(tmp_path / "run/step_3")).__name__ == "Qwen3_5ForConditionalGeneration"
