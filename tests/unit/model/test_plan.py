"""The memory plan's choices. tests/integration/test_plan_trace.py holds its figures against the trainer's own code."""

import dataclasses
import functools
import itertools
import shlex

import pytest
import torch

from grpo_trainer.config.files import save_config
from grpo_trainer.config.flags import parse
from grpo_trainer.config.roles import RunConfig, ServeConfig, TrainConfig
from grpo_trainer.engines import main as serving
from grpo_trainer.errors import UserError
from grpo_trainer.launcher import memory_plan as memory
from grpo_trainer.launcher.layout import lay_out
from grpo_trainer.launcher.role_configs import role_configs, role_variables
from grpo_trainer.model.loading import meta_model
from grpo_trainer.model.plan import needs
from grpo_trainer.model.plan.facts import GB, Gpu, Survey
from grpo_trainer.model.plan.serving import share_by_hand
from grpo_trainer.model.plan.survey import shape_of
from grpo_trainer.model.plan.trainer import fit_trainer, room_of
from tests.support.models import FAMILIES
from tests.support.shapes import save_config_of

LORA = "--weight-bridge-mode lora_only"
QLORA = f"{LORA} --load-in-4bit"


@pytest.fixture(scope="module")
def shape(tmp_path_factory):
    @functools.cache
    def shape(size):
        return shape_of(meta_model(save_config_of(f"Qwen2.5-{size}", tmp_path_factory.mktemp("shape")), torch.bfloat16))

    return shape


@functools.cache
def config_from(flags, config_type=RunConfig):
    return parse(config_type, "grpo-run", ["--model", "m", "--engine", "vllm", *shlex.split(flags)])


@pytest.fixture
def planned(shape, monkeypatch):
    """As grpo-run plans on a machine with such GPUs. Only the look at the GPUs is replaced."""

    def planned(size, gigabytes, flags="", gpus=1, used=0):
        gpu = Gpu(int(gigabytes * GB), int((gigabytes - used) * GB))
        monkeypatch.setattr(memory, "survey", lambda _, names, *__: Survey(shape(size), [gpu] * len(names)))
        return memory.plan_for(config := config_from(flags), lay_out(config, list(map(str, range(gpus)))))

    return planned


@pytest.mark.parametrize(
    ("size", "billions"), [("0.5B", 0.49), ("1.5B", 1.54), ("3B", 3.09), ("7B", 7.62), ("14B", 14.77)]
)
def test_the_shapes_have_the_published_numbers_of_parameters(shape, size, billions):
    assert shape(size).parameters / 1e9 == pytest.approx(billions, abs=0.006)


@pytest.mark.parametrize("family", [*FAMILIES, "mamba"])
def test_every_family_has_a_shape(model_folder, family):
    model = meta_model(model_folder(family), torch.float32)
    found = shape_of(model)
    assert (found.parameters, found.layers, found.packs) == (model.num_parameters(), 2, True)
    assert found.rearranged_by_vllm == (family == "qwen3_moe")
    assert needs.Trainer(found, config_from(""), 4).stepping(100, False)["activations and buffers"] > 0


@pytest.mark.parametrize(
    ("size", "gigabytes", "flags"), [("1.5B", 12, LORA), ("0.5B", 16, ""), ("7B", 24, LORA), ("14B", 48, LORA)]
)
def test_what_should_fit_does_with_one_copy_and_a_cache_for_a_group(planned, shape, size, gigabytes, flags):
    plan, model = planned(size, gigabytes, flags).plan, shape(size)
    assert plan.fits and plan.shares_weights and not plan.colocate
    assert plan.server_bytes + plan.trainer.needed <= gigabytes * GB
    cache = 8 * 2048 * model.layers * 2 * model.key_heads * model.head_size * 2
    assert plan.share * gigabytes * GB > 2 * model.parameters + cache
    assert plan.trainer.parts["weights"] == 0


def test_speed_is_given_up_only_as_memory_runs_short(planned):
    plans = [planned("1.5B", each).plan for each in (80, 42, 36, 33.5, 24)]
    chosen = [
        (each.fits, each.trainer.micro_batch_tokens, each.trainer.gradient_checkpointing, each.colocate)
        for each in plans
    ]
    assert chosen[0] == (True, 4096, False, False)
    assert chosen[1] == (True, 2048, False, False)
    assert [each[::3] for each in chosen[2:]] == [(True, False), (True, True), (False, False)]
    assert chosen[2][2] and plans[3].share == 0.8


GIVEN = {
    "--gpu-memory-utilization 0.3": ("gpu_memory_utilization", 0.3),
    "--micro-batch-tokens 3000": ("micro_batch_tokens", 3000),
    "--gradient-checkpointing": ("gradient_checkpointing", True),
    "--no-gradient-checkpointing": ("gradient_checkpointing", False),
    "--colocate": ("colocate", True),
    "--no-colocate": ("colocate", False),
    "--single-copy": ("colocate", False),
}


@pytest.mark.parametrize("flags", GIVEN)
def test_a_given_flag_stands_and_reaches_the_roles_with_nothing_else_changed(planned, flags):
    name, value = GIVEN[flags]
    for gigabytes in (8, 33.5, 36, 80):
        found = planned("1.5B", gigabytes, flags)
        assert found.plan.flags[name] == value
        layout = lay_out(found.config, ["0"])
        before, after = (role_configs(found.config, layout, plan) for plan in (None, found.plan))
        assert after["serve"].serving.gpu_memory_utilization == found.plan.share
        assert after["serve"].serving.enable_sleep_mode == after["train"].bridge.colocate == found.plan.colocate
        was, now = before["train"].flag_values(), after["train"].flag_values()
        changed = {name for name, value in now.items() if value != was[name]}
        assert changed <= {"micro_batch_tokens", "gradient_checkpointing", "colocate", "vllm_port", "atropos_url"}
        assert now | found.plan.trainer.flags == now


@pytest.mark.parametrize("flags", ["", "--no-gradient-checkpointing --no-single-copy", "--colocate"])
def test_a_stored_config_keeps_what_was_given_apart_from_what_was_left_open(tmp_path, flags):
    save_config(config := config_from(flags), tmp_path / "config.yaml")
    assert parse(RunConfig, "grpo-run", ["--config", str(tmp_path / "config.yaml")]) == config
    assert (config.gradient_checkpointing is None) == ("checkpointing" not in flags)


def test_whatever_fits_leaves_a_groups_cache_and_stays_within_the_free_memory(planned):
    bridges = ["", LORA, "--use-shared-memory", "--weight-bridge-mode none", f"{LORA} --no-single-copy"]
    others = ["", "--seq-len 8192 --group-size 16", "--offload-optimizer --kl-coef 0.1", "--max-model-len 32768"]
    outcomes = set()
    for size, bridge, other in itertools.product(["0.5B", "7B"], bridges, others):
        plans = [planned(size, gigabytes, f"{bridge} {other}", used=1.5) for gigabytes in (8, 16, 24, 48, 80, 141)]
        fits = [each.plan.fits for each in plans]
        assert sorted(fits) == fits  # A larger GPU never fits less.
        outcomes |= set(fits)
        for found in (each for each in plans if each.plan.fits):
            plan, config = found.plan, found.config
            assert plan.cache_tokens >= max(config.group_size * config.seq_len, config.serving.max_model_len or 0)
            together = max if plan.colocate else sum
            assert together([plan.server_bytes, plan.trainer.needed]) <= plan.placement.gpu.free
    assert outcomes == {True, False}


@pytest.mark.parametrize(
    ("size", "gigabytes", "flags", "change", "changed_flags"),
    [
        ("7B", 24, f"{LORA} --no-gradient-checkpointing", "without --no-gradient-checkpointing", LORA),
        ("7B", 24, f"{LORA} --no-single-copy", "without --no-single-copy", LORA),
        ("7B", 24, f"{LORA} --gpu-memory-utilization 0.35", "without --gpu-memory-utilization", LORA),
        ("1.5B", 24, "", "with --offload-optimizer", "--offload-optimizer"),
        ("7B", 16, f"{QLORA} --seq-len 8192", "with --seq-len 4096", f"{QLORA} --seq-len 4096"),
        ("7B", 16, LORA, "with --load-in-4bit", QLORA),
        ("14B", 24, "", f"with {QLORA}", QLORA),
    ],
)
def test_where_nothing_fits_it_names_a_change_that_does(planned, size, gigabytes, flags, change, changed_flags):
    found = planned(size, gigabytes, flags)
    assert (found.plan.fits, found.remedy()) == (False, f"it would fit {change}")
    assert planned(size, gigabytes, changed_flags).plan.fits


def test_where_no_flag_helps_it_names_the_smallest_gpu(planned):
    sizes = [int(each.split()[0]) for each in planned("14B", 12).remedy().split("one of ")[1:]]
    for size, flags in zip(sizes, (LORA, QLORA), strict=True):
        assert [planned("14B", each, flags).plan.fits for each in (size - 1, size)] == [False, True]


@pytest.mark.parametrize(("size", "gigabytes"), [("3B", 8), ("7B", 16), ("14B", 24), ("32B", 40)])
def test_a_4_bit_base_fits_where_16_bits_do_not(planned, size, gigabytes):
    plan = planned(size, gigabytes, QLORA).plan
    assert plan.fits and plan.shares_weights and plan.server_bytes + plan.trainer.needed <= gigabytes * GB
    assert not planned(size, gigabytes, LORA).plan.fits


def test_vllm_gets_a_smaller_batch_only_where_nothing_else_fits_and_none_is_given(planned):
    for gigabytes, flags, expected in [
        (7.7, "", ("--max-num-seqs=64",)),
        (12, "", ()),
        (8, "--max-num-seqs 32", ("--max-num-seqs", "32")),
    ]:
        found = planned("3B", gigabytes, f"{QLORA} {flags}")
        server = role_configs(found.config, lay_out(found.config, ["0"]), found.plan)["serve"]
        assert found.plan.fits and server.load_in_4bit and server.serving.vllm_args == expected
    assert not planned("3B", 7.7, f"{QLORA} --max-num-seqs 256").plan.fits


def test_every_rank_holds_a_whole_4_bit_base_and_a_dequantised_fp8_one_in_16_bits(planned, shape, tmp_path):
    plan = planned("7B", 24, QLORA, gpus=3).plan
    assert (plan.placement.ranks, plan.trainer.parts["weights"]) == (2, plan.weight_bytes)
    folder = save_config_of("Qwen2.5-7B", tmp_path, quantization_config={"quant_method": "fp8"})
    fp8 = shape_of(meta_model(folder, torch.bfloat16))
    assert needs.Trainer(fp8, config_from(LORA), 2).resting()["weights"] == 2 * shape("7B").parameters
    assert fp8.weight_bytes(2) < 1.3 * fp8.parameters


def test_the_host_and_the_disk_only_warn_and_count_every_rank(planned):
    flags = "--single-copy --tensor-parallel-size 2 --offload-optimizer --training-steps 9000 --checkpoint-interval 1"
    found = planned("14B", 80, f"{flags} --keep-checkpoints 0", gpus=2)
    assert found.plan.fits and found.plan.host_bytes / GB == pytest.approx(16 * 14.77, rel=0.05)
    assert found.plan.disk_bytes / GB == pytest.approx(9000 * 14 * 14.77, rel=0.01)
    assert "checkpoints may take" in found.warnings()[-1]
    huge = dataclasses.replace(found, plan=dataclasses.replace(found.plan, host_bytes=10**15))
    assert "host's memory" in huge.warnings()[0]
    assert planned("0.5B", 16, LORA).plan.disk_bytes < GB
    assert planned("7B", 80, "--training-steps 100").plan.disk_bytes / GB == pytest.approx(426, abs=1)


def test_a_server_on_a_gpu_of_its_own_takes_most_of_it(planned):
    found = planned("1.5B", 80, "--num-servers 2", gpus=4)
    roles = role_configs(found.config, lay_out(found.config, list("0123")), found.plan)
    assert [roles[each].serving.gpu_memory_utilization for each in ("serve", "serve-2")] == [0.8, 0.8]
    assert (found.plan.placement.ranks, found.plan.shares_weights) == (2, False)


@pytest.mark.parametrize(
    ("size", "gigabytes", "server_flags", "trainer_flags", "shares_weights"),
    [
        ("0.5B", 16, "", "--single-copy", True),
        ("0.5B", 24, "", "--use-shared-memory", False),
        ("1.5B", 40, "", "--single-copy", True),
        ("1.5B", 80, "", "--use-shared-memory --kl-coef 0.1 --seq-len 4096", False),
        ("0.5B", 8, "--enable-lora", LORA, True),
        ("1.5B", 12, "--enable-lora", LORA, True),
        ("7B", 24, "--enable-lora", LORA, True),
        ("14B", 48, "--enable-lora", f"{LORA} --lora-r 32", True),
    ],
)
def test_roles_started_by_hand_fit_together(shape, size, gigabytes, server_flags, trainer_flags, shares_weights):
    gpu, server = Gpu(gigabytes * GB, gigabytes * GB), config_from(server_flags, ServeConfig)
    share, _ = share_by_hand(server, "vllm", shape(size), gpu)
    assert share * gpu.total > 2 * shape(size).parameters + 8 * 2048 * needs.cache_bytes_a_token(shape(size), 2)

    config = config_from(f"--weight-bridge-mode shared_vllm {trainer_flags}", TrainConfig)
    outside = needs.CONTEXT_BYTES + (0 if shares_weights else needs.receive_buffer(shape(size), 2, config))
    idle = Gpu(gpu.total, int(gpu.total * (1 - share)) + GB)  # The server is not using its headroom just now.
    room = room_of(idle, [share], outside)
    plan = fit_trainer(needs.Trainer(shape(size), config, 2, shares_weights=shares_weights), room.at_once)
    assert plan.needed + share * gpu.total + outside <= gpu.total
    assert sum(plan.parts.values()) < room.allocator_share * gpu.total < (1 - share) * gpu.total - outside


def test_a_4_bit_server_that_is_started_by_hand_leaves_room_for_a_lora_trainer(shape):
    share, trainer = share_by_hand(
        config_from("--load-in-4bit", ServeConfig), "vllm", shape("7B"), Gpu(16 * GB, 16 * GB)
    )
    assert trainer == "a LoRA trainer" and 0.5 < share < 0.75


@pytest.mark.parametrize(
    ("flags", "has_bfloat16", "dtype"),
    [
        ("", True, "bfloat16"),
        ("", False, "float16"),
        ("--dtype half", True, "float16"),
        ("--dtype float32", False, "float32"),
    ],
)
def test_a_server_gets_a_share_and_a_dtype_that_its_gpu_has(shape, monkeypatch, flags, has_bfloat16, dtype):
    monkeypatch.setattr(serving, "survey", lambda *_: Survey(shape("0.5B"), [Gpu(16 * GB, 16 * GB, has_bfloat16)]))
    fitted = serving.fitted_to_gpu(config_from(flags, ServeConfig), "vllm")
    assert fitted.serving.dtype_on("cuda") == dtype and 0.1 < fitted.serving.gpu_memory_utilization < 0.5
    for more, share in {"--gpu-memory-utilization 0.7": 0.7, "--host 0.0.0.0": 0.8}.items():
        assert (
            serving.fitted_to_gpu(config_from(f"{flags} {more}", ServeConfig), "vllm").serving.gpu_memory_utilization
            == share
        )


@pytest.mark.parametrize(("gpus", "trainer", "reward_model"), [(1, "0", ""), (2, "1", ""), (4, "1,2", "3")])
def test_a_reward_model_keeps_off_the_planned_gpus(gpus, trainer, reward_model):
    config = config_from("--reward model:judge")
    found = role_variables(config, lay_out(config, list(map(str, range(gpus)))))
    assert [found[role]["CUDA_VISIBLE_DEVICES"] for role in ("train", "env")] == [trainer, reward_model]


def test_one_lora_rate_stands_unless_another_is_given():
    assert [config_from(each).optimization.lr for each in ("", LORA, f"{LORA} --lr 1e-5")] == [1e-5, 3e-5, 1e-5]


@pytest.mark.parametrize("flags", ["--json", "--gpu-memory-gb 24", "--plan --gpu-memory-gb 0"])
def test_the_plans_flags_are_refused_where_they_would_do_nothing(flags):
    with pytest.raises(UserError, match="--gpu-memory-gb"):
        config_from(flags)


def test_a_critic_adds_its_curvature_and_its_copies_of_the_hidden_states(shape):
    plain, ppo = (needs.Trainer(shape("7B"), config_from(each), 2) for each in ("", "--algorithm ppo"))
    assert ppo.stepping(4096, False) == plain.stepping(4096, False) | {"critic": 4 * (3584**2 + 2 * 4096 * 3584)}
