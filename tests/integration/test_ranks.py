"""A trainer of several ranks, against one of a single process."""

import json
import pickle
import random
from pathlib import Path

import msgspec
import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from grpo_trainer.algorithms.algorithm import Loss
from grpo_trainer.bridge.common.shared_memory import offset_of_shard
from grpo_trainer.distributed.ranks import Ranks
from grpo_trainer.distributed.startup import start_ranks
from grpo_trainer.errors import PeerFailure
from grpo_trainer.model.base import load_base
from grpo_trainer.model.model import Model
from grpo_trainer.model.packing import packs_of, share_of
from grpo_trainer.model.spec import ModelSpec
from grpo_trainer.runs.checkpoints import Progress, read_checkpoint
from grpo_trainer.trainer.checkpoint import restore, save_checkpoint
from grpo_trainer.trainer.learner import Learner
from grpo_trainer.trainer.loop import train_steps
from grpo_trainer.wire.episodes import Sample
from tests.e2e.test_conformance import assert_serves, train_and_check
from tests.support import teaching
from tests.support.adapters import save_adapter
from tests.support.errors import raising
from tests.support.learning import VERSION, config_of, distance, learn, sampled_group, step_groups, weights
from tests.support.models import FAMILIES, RECENT_FAMILIES, load
from tests.support.ppo import FLAGS as PPO_FLAGS
from tests.support.ppo import assert_as_by_hand, head_of, ppo_groups
from tests.support.ranks import (
    addresses_of,
    bytes_held,
    fill_adapter,
    gradient_of,
    gradient_of_parts,
    take_no_shortcuts,
    weights_of,
)
from tests.support.roles import ROOT, read_metrics, running
from tests.support.streams import PROMPT
from tests.support.training import ENVIRONMENTS, SAMPLING, SMALL_STEPS, bridge_to, start_env, start_trainer, training

pytestmark = pytest.mark.usefixtures("followers_find_the_tests")


def learner_for(ranks, folder, dtype="float32", **flags):
    config = config_of(**{"model_name": folder, "seq_len": 40, "max_grad_norm": 1e9, "lr": 1e-3} | flags)
    return Learner.create(Model.load(ModelSpec(folder, dtype), ranks), config)


def assert_same_gradient(sharded, single, groups):
    ours, norm, stats = gradient_of(sharded, groups, VERSION)
    expected, _, alone_stats = gradient_of(single, groups, VERSION)
    print(f"off by {distance(ours, expected):.1e}, at a norm of {norm:.3g}")
    assert distance(ours, expected) < 1e-5 and norm == pytest.approx(float(expected.double().norm()), rel=1e-4)
    figures = [
        {name: value or 0 for name, value in vars(each).items() if name not in ("seconds", "metric_sums")}
        | each.metric_sums
        for each in (stats, alone_stats)
    ]
    assert figures[0] == pytest.approx(figures[1], rel=1e-3, abs=1e-5)


@pytest.mark.xdist_group("ranks")
class TestTwoRanks:
    @pytest.fixture(scope="class", autouse=True)
    @staticmethod
    def ranks(tmp_path_factory):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("PYTHONPATH", str(ROOT))
            with start_ranks(
                ranks := Ranks(),
                [torch.device("cpu")] * 2,
                config_of(save_path=tmp_path_factory.mktemp("ranks"), stall_timeout=60),
            ):
                yield ranks

    def test_a_gradient_that_is_added_up_from_parts_is_that_of_one_rank(self, ranks, model_folder):
        groups = step_groups(load(folder := model_folder("llama")))
        ours, _ = gradient_of_parts(learner_for(ranks, folder), groups, [[2], [1]], VERSION)
        assert distance(ours, gradient_of(learner_for(Ranks(), folder), groups, VERSION)[0]) < 1e-5

    @pytest.mark.parametrize(
        ("family", "flags"),
        [
            ("llama", {}),
            (
                "qwen2",
                {
                    "kl_coef": 0.1,
                    "entropy_coef": 0.01,
                    "objective": "grpo",
                    "gradient_checkpointing": True,
                    "seq_len": 25,
                },
            ),
            ("qwen2", {"train_layer_indices": "1"}),
            ("llama", {"objective": "dppo", "advantage": "batch", "clip_eps": 1e-3}),
            *(pytest.param(each, {}, marks=pytest.mark.slow) for each in list(FAMILIES | RECENT_FAMILIES)[2:]),
        ],
    )
    def test_two_ranks_give_the_one_process_gradient(self, ranks, model_folder, family, flags):
        folder = model_folder(family)
        sharded, groups = learner_for(ranks, folder, **flags), step_groups(load(folder))
        groups[1].generation_params["top_p"] = 0.8
        single = learner_for(Ranks(), folder, **flags)
        assert sharded._policy.packs == single._policy.packs
        assert_same_gradient(sharded, single, groups)

    def test_quantised_files_are_refused(self, ranks, model_folder, tmp_path):
        config = json.loads(Path(model_folder("llama"), "config.json").read_text())
        (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": "fp8"}}))
        with raising("model_quantised"):
            load_base(ModelSpec(str(tmp_path)), ranks)

    def test_the_gradient_is_the_same_without_packing_or_chunks(self, ranks, model_folder):
        sharded, groups = learner_for(ranks, folder := model_folder("llama")), step_groups(load(folder))
        sharded.model.ranks.run(take_no_shortcuts, sharded)
        single = learner_for(Ranks(), folder)
        assert_same_gradient(sharded, single, groups)

    def test_the_gradient_is_the_same_when_a_rank_has_nothing_to_train_on(self, ranks, model_folder):
        folder = model_folder("qwen2")
        group = sampled_group(load(folder), random.Random(0), [0.0, 1.0], noise=0.1)
        group.overrides = [{"set_advantage_to_zero": True}]
        single = learner_for(Ranks(), folder)
        assert_same_gradient(learner_for(ranks, folder), single, [group])

    @pytest.mark.parametrize("groups", [slice(None), slice(1)], ids=["packed", "a rank without samples"])
    def test_ppos_gradients_are_those_by_hand(self, ranks, model_folder, groups):
        model = load(folder := model_folder("llama"))
        assert_as_by_hand(learner_for(ranks, folder, **PPO_FLAGS), model, ppo_groups(model)[groups])

    @pytest.mark.parametrize("is_adapter", [False, pytest.param(True, marks=pytest.mark.slow)])
    def test_distillations_gradient_is_that_by_hand(self, ranks, model_folder, tmp_path, is_adapter):
        student, teacher = model_folder("qwen2"), model_folder("llama")
        if is_adapter:
            save_adapter(tmp_path, teacher, tokenizer=False)
            teacher = tmp_path
        learner = teaching.student_of(student, teacher, ranks, micro_batch_tokens=90)
        teaching.assert_as_by_hand(learner, load(student), load(teacher))
        teachers_bytes = bytes_held(learner) - bytes_held(learner_for(ranks, student))
        assert is_adapter or teachers_bytes == pytest.approx(weights(load(teacher)).nbytes / 2, rel=0.02)

    def test_every_rank_has_the_same_critic_through_a_warm_up_and_a_resume(self, ranks, model_folder, tmp_path):
        folder, flags = model_folder("llama"), PPO_FLAGS | {"critic_warmup_steps": 1}
        config, groups = config_of(model_name=folder, save_path=tmp_path, **flags), ppo_groups(load(folder))
        first, resumed, single = (learner_for(each, folder, **flags) for each in (ranks, ranks, Ranks()))
        learn(first, 1, groups)
        save_checkpoint(first, Progress.at_start(config), tmp_path / "step_1")
        ranks.run(restore, resumed, read_checkpoint(tmp_path / "step_1", config))
        for learner, step in ((resumed, 2), (single, 1), (single, 2)):
            learn(learner, step, groups)
        heads = ranks.run_and_gather(head_of, resumed)
        assert torch.equal(*heads) and distance(heads[0], head_of(single)) < 1e-3

    @pytest.mark.parametrize("saved_by", [1, 2])
    @pytest.mark.parametrize(
        ("family", "dtype"), [("llama", "float32"), ("qwen2", "bfloat16"), ("qwen3_moe", "float32")]
    )
    def test_a_checkpoint_resumes_on_another_number(
        self, ranks, model_folder, tmp_path, monkeypatch, saved_by, family, dtype
    ):
        folder, path = model_folder(family), tmp_path / "step_2"
        config = config_of(model_name=folder, save_path=tmp_path)
        batches = [step_groups(load(folder), seed=seed) for seed in range(3)]

        def first_part(ranks):
            learner = learner_for(ranks, folder, dtype)
            for step in (1, 2):
                learn(learner, step, batches[step - 1])
            save_checkpoint(learner, msgspec.structs.replace(Progress.at_start(config), step=2), path)
            return finished(learner)

        def second_part(ranks):
            learner = learner_for(ranks, folder, dtype)
            learner.model.ranks.run(restore, learner, read_checkpoint(path, config))
            return finished(learner)

        def finished(learner):
            before = learner.model.ranks.run(weights_of, learner.model.module).float()
            learn(learner, 3, batches[2])
            return before, learner.model.ranks.run(weights_of, learner.model.module).float() - before

        if saved_by == 2:
            whole = first_part(ranks)
            with monkeypatch.context() as patch:
                for name in ("load", "loads"):
                    patch.setattr(pickle, name, None)
                resumed = second_part(Ranks())
        else:
            whole, resumed = first_part(Ranks()), second_part(ranks)
        plain = torch.cat([each.detach().flatten() for each in load(path).parameters()])
        assert torch.equal(whole[0], resumed[0]) and torch.equal(whole[0], plain)
        print(f"the next update is off by {distance(resumed[1], whole[1]):.1e}")
        assert distance(resumed[1], whole[1]) < (1e-3 if dtype == "float32" else 0.2)
        assert {each.suffix for each in (path / "training_state").iterdir()} == {".safetensors", ".json"}
        assert len(list(path.glob("training_state/shard-*"))) == saved_by

    def test_a_failed_pause_leaves_the_weights_and_the_ranks_in_step(self, ranks, model_folder):
        def lose_the_server():
            raise PeerFailure("gone", code="test")

        learner, groups = learner_for(ranks, model_folder("llama")), step_groups(load(model_folder("llama")))
        before = ranks.run(weights_of, learner.model.module)
        with pytest.raises(PeerFailure, match="gone"):
            learn(learner, 1, groups, None, lose_the_server)
        assert torch.equal(ranks.run(weights_of, learner.model.module), before)

    def test_a_loss_that_only_the_leader_has_defined_reaches_every_rank(self, ranks, model_folder):
        class Likelihood(Loss):
            def __call__(self, tokens):
                return -tokens.logprobs.sum(), {"own/logprob": tokens.logprobs}

        samples = [Sample([first, 5, 6, 7], [2, 3]) for first in range(4)]
        found = [
            learner_for(each, model_folder("llama")).forward_backward(samples, Likelihood(), 1)
            for each in (ranks, Ranks())
        ]
        assert found[0].grad_norm == pytest.approx(found[1].grad_norm, rel=1e-4)
        assert found[0].loss_metrics == pytest.approx({"own/logprob": -found[1].loss / 8}, rel=1e-4)

    def test_a_change_to_the_loss_reaches_every_rank(self, ranks, model_folder):
        class Scaled(Loss):
            def __call__(self, tokens):
                return -self.coefficient * tokens.logprobs.sum(), {}

        learner, loss, norms = learner_for(ranks, model_folder("llama")), Scaled(), []
        for loss.coefficient in (1.0, 1.0, 3.0, 0.0):
            samples = [Sample([first, 5, 6, 7], [2, 3]) for first in range(4)]
            norms.append(learner.forward_backward(samples, loss, 1).grad_norm)
        assert norms[0] > 0 and norms == pytest.approx([norms[0], norms[0], 3 * norms[0], 0], rel=1e-4)

    def test_a_module_that_the_ranks_did_not_create_is_refused_as_an_argument(self, ranks):
        with pytest.raises(TypeError, match=r"Ranks\.create"):
            ranks.run(weights_of, torch.nn.Linear(1, 1))
        assert ranks.run_and_gather(getattr, ranks, "rank") == [0, 1]


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(1, 30)), max_size=40), st.integers(2, 5))
def test_ranks_get_each_sample_once_and_about_equal_shares(shapes, size):
    samples = [
        Sample([prompt] * 10 + [at + 9] * length, list(range(10, 10 + length)))
        for at, (prompt, length) in enumerate(shapes)
    ]
    shares = [share_of(samples, rank, size) for rank in range(size)]
    assert sorted(id(each) for share in shares for each in share) == sorted(map(id, samples))
    tokens = [sum(len(pack.tokens) for pack in packs_of(share, 10**6)) for share in shares]
    assert max(tokens) - min(tokens) <= 2 * 40 + 10


@pytest.mark.parametrize(
    ("whole", "parts", "starts"),
    [
        (256, [64] * 4, [0, 64, 128, 192]),
        (64, [32] * 4, [0, 0, 32, 32]),  # Two KV heads for four workers.
        (300, [80, 80, 80, 60], [0, 80, 160, 240]),  # A vocabulary that is padded to 320.
        (300, [160, 140], [0, 160]),
        (128, [128, 128], [0, 0]),
    ],
)
def test_a_workers_part_is_found_from_its_shape(whole, parts, starts):
    assert [offset_of_shard((7, whole), (7, each), rank, len(parts))[1] for rank, each in enumerate(parts)] == starts


def test_on_vllm_at_tensor_parallel_2_the_shards_are_the_workers_tensors(faulty_server, start, api, tmp_path):
    server = faulty_server("vllm")
    start_env(start, server, api.url)
    flags = {"training_steps": 3, "max_staleness": 0, "max_grad_norm": 1e9, "seq_len": 60}
    with training(server, api.url, tmp_path / "run", **flags) as trainer:
        single = learner_for(Ranks(), server.model, seq_len=60)
        assert_same_gradient(trainer.learner, single, step_groups(load(server.model)))
        train_steps(trainer)
        shared = [
            range(*(int(end, 16) for end in each.addr.split("-")))
            for each in psutil.Process().memory_maps(False)
            if "grpo-weights" in each.path
        ]
        private = {
            name
            for name, at in addresses_of(trainer.bridge.model.module).items()
            if not any(at in each for each in shared)
        }
        assert all("norm" in name or "embed" in name or "lm_head" in name for name in private) and shared
    assert_serves(server, tmp_path / "run/step_3")
    steps, _ = read_metrics(tmp_path / "run")
    assert {each["sync/bytes"] for each in steps} == {0}
    assert max(each["policy/logprob_gap_max"] for each in steps) < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "flags"), [("qwen2", {}), ("gemma", {}), ("llama", {"weight_bridge_mode": "lora_only"})]
)
def test_grpo_run_shares_one_copy_at_tensor_parallel_2(start, model_folder, tmp_path, family, flags):
    """Gemma's lone KV head is on both workers."""
    usual = {"model": model_folder(family), "engine": "vllm", "tensor_parallel_size": 2, "single_copy": True}
    usual |= {
        "env": f"{ENVIRONMENTS}:Noisy",
        "training_steps": 4,
        "max_staleness": 0,
        "weight_bridge_mode": "shared_vllm",
    }
    env = usual.pop("env")
    start("grpo-run", "--env", env, **usual | SAMPLING | SMALL_STEPS | flags).succeeds()
    steps, _ = read_metrics(tmp_path / "run")
    print("largest gap", largest := max(each["policy/logprob_gap_max"] for each in steps))
    assert largest < 1e-3 and (flags or {each["sync/bytes"] for each in steps} == {0})
    trained, base = (
        load(each)(torch.tensor([PROMPT])).logits for each in (*tmp_path.glob("run/*step_4"), usual["model"])
    )
    assert (trained - base).abs().max() > 0.02


@pytest.mark.parametrize(
    ("kind", "flags"),
    [("lora", {"kl_coef": 0.1}), pytest.param("restart", {"engine": "transformers"}, marks=pytest.mark.slow)],
)
def test_other_bridges_take_several_ranks(embedded_server, unstarted_server, start, api, tmp_path, kind, flags):
    server = unstarted_server("transformers", "qwen2") if kind == "restart" else embedded_server
    train_and_check(server, kind, start, api, tmp_path / "run", trainer_procs=2, **flags)


@pytest.mark.slow
def test_an_adapters_gradient_is_that_of_one_process(embedded_server, tmp_path):
    groups, gradients = step_groups(load(embedded_server.model)), []
    for count in (1, 2):
        with bridge_to(embedded_server, "lora", trainer_procs=count, save_path=tmp_path) as bridge:
            bridge.model.ranks.run(fill_adapter, bridge.model.module)
            learner = Learner.create(
                bridge.model, config_of(weight_bridge_mode="lora_only", seq_len=40, max_grad_norm=1e9)
            )
            gradients.append(gradient_of(learner, groups, VERSION))
    assert distance(gradients[1][0], gradients[0][0]) < 1e-5 and gradients[1][1] == pytest.approx(
        gradients[0][1], rel=1e-4
    )


@pytest.mark.slow
def test_a_signal_saves_and_a_lost_rank_is_named(embedded_server, start, api, tmp_path):
    def trainer_past(step):
        trainer = start_trainer(
            start, embedded_server, api.url, "broadcast", trainer_procs=2, training_steps=9999, resume=True
        )
        trainer.until_it_says(f"step {step:>4}/")
        return trainer, psutil.Process(trainer.process.pid).children(recursive=True)

    start_env(start, embedded_server, api.url)
    trainer, children = trainer_past(2)
    listening = [
        each
        for one in (psutil.Process(trainer.process.pid), *children)
        for each in one.net_connections()
        if each.status == "LISTEN"
    ]
    assert listening and {each.laddr.ip for each in listening} == {"127.0.0.1"}
    trainer.process.terminate()
    assert trainer.wait() == 143
    [checkpoint] = tmp_path.glob("run/step_*")
    trainer, more = trainer_past(int(checkpoint.name[5:]) + 1)
    more[0].kill()
    assert "grpo-train-rank-1 was ended by a signal" in trainer.refusal() and trainer.wait() == 75
    psutil.wait_procs(children + more, timeout=15)
    assert not running(children + more)


def test_an_optimizer_that_cannot_be_cut_is_refused(embedded_server, start, api):
    trainer = start_trainer(start, embedded_server, api.url, "broadcast", trainer_procs=2, optimizer="adafactor")
    assert "--optimizer adamw, or --trainer-procs 1" in trainer.refusal()
