"""How grpo-run divides the GPUs and the cores between its roles."""

import pytest

from grpo_trainer.config.flags import parse
from grpo_trainer.config.roles import RunConfig
from grpo_trainer.errors import UserError
from grpo_trainer.launcher.layout import lay_out
from grpo_trainer.launcher.role_configs import role_configs, role_variables


@pytest.mark.parametrize(
    ("flags", "keeps"), [("", True), ("--trainer-procs 2", False), ("--single-copy --tensor-parallel-size 2", False)]
)
def test_on_a_cpu_only_a_lone_rank_is_told_to_keep_freed_memory(flags, keeps):
    config = parse(RunConfig, "grpo-run", ["--model", "m", "--engine", "vllm", *flags.split()])
    assert ("MALLOC_MMAP_THRESHOLD_" in role_variables(config, lay_out(config, []))["train"]) == keeps


def planned(*flags, gpus=8):
    """A share of None is left to the memory plan."""
    config = parse(RunConfig, "grpo-run", ["--model", "m", "--engine", "vllm", *flags])
    layout = lay_out(config, list(map(str, range(gpus))))
    servers = [each for role, each in role_configs(config, layout).items() if role.startswith("serve")]
    shares = {each.serving.gpu_memory_utilization for each in servers}
    return (
        [each.serving.vllm_gpu for each in servers],
        role_variables(config, layout)["train"]["CUDA_VISIBLE_DEVICES"],
        shares,
    )


@pytest.mark.parametrize(
    ("flags", "gpus", "expected"),
    [
        ("", 1, (["0"], "0", {None})),
        ("--num-servers 2 --tensor-parallel-size 2", 8, (["0,1", "2,3"], "4,5,6,7", {0.8})),
        ("--weight-bridge-mode lora_only --tensor-parallel-size 2", 2, (["0,1"], "0,1", {None})),
        ("--trainer-procs 2", 8, (["0"], "1,2", {0.8})),
        ("--single-copy --tensor-parallel-size 2", 8, (["0,1"], "0,1", {None})),
        ("--colocate --num-servers 4", 4, (["0", "1", "2", "3"], "0,1,2,3", {None})),
        ("--trainer-gpus 0,1 --num-servers 2", 4, (["2", "3"], "0,1", {0.8})),
        ("--vllm-gpu 3", 4, (["3"], "0,1,2", {0.8})),
    ],
)
def test_the_gpus_are_split_between_the_servers_and_the_trainer(flags, gpus, expected):
    assert planned(*flags.split(), gpus=gpus) == expected


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--num-servers 5 --tensor-parallel-size 2", "need 10 GPU"),
        ("--num-servers 7 --trainer-procs 2", "--trainer-procs 2 needs"),
        ("--single-copy --num-servers 2", "have one server"),
        ("--colocate --vllm-gpu 0 --trainer-gpus 1", "leave out --trainer-gpus"),
    ],
)
def test_a_layout_that_cannot_work_is_refused(flags, named):
    with pytest.raises(UserError, match=named):
        planned(*flags.split())


@pytest.mark.parametrize("trusted", [False, True])
def test_an_extra_environment_trusts_a_models_code_as_the_run_does(tmp_path, trusted):
    (extra := tmp_path / "extra.yaml").write_text("env: arithmetic")
    config = RunConfig.from_flags(model_name="m", extra_envs=(extra,), trust_remote_code=trusted)
    roles = role_configs(config, lay_out(config, []))
    assert roles["env-2"].trust_remote_code == roles["env"].trust_remote_code == trusted
