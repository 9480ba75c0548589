"""The flags of --algorithm distill: what is refused, what the roles get, and what the plan counts."""

import pytest

from grpo_trainer.config.paths import sources_of
from grpo_trainer.config.roles import EnvConfig, RunConfig, TrainConfig
from grpo_trainer.envs.task import load_task
from grpo_trainer.launcher.role_configs import env_configs
from grpo_trainer.model.loading import meta_model
from grpo_trainer.model.plan.needs import Trainer
from grpo_trainer.model.plan.survey import shape_of
from tests.support.errors import raising
from tests.support.learning import weights
from tests.support.models import load, save_random_model

DISTILL = {"model_name": "student", "algorithm": "distill", "teacher": "teacher"}
URL = "http://127.0.0.1:9002"


@pytest.mark.parametrize(
    ("kind", "flags", "code", "naming"),
    [
        (TrainConfig, {"teacher": None}, "flag_missing", "--teacher"),
        (TrainConfig, {"algorithm": "grpo"}, "flags_conflict", "--teacher"),
        (TrainConfig, {"advantage": "mine.py:advantage"}, "flags_conflict", "--advantage"),
        (TrainConfig, {"advantage_scale": "std"}, "flags_conflict", "--advantage-scale"),
        (TrainConfig, {"teacher": "ftp://127.0.0.1"}, "flag_invalid", "--teacher"),
        (TrainConfig, {"teacher": "127.0.0.1:9100"}, "flag_invalid", "http://"),
        (TrainConfig, {"teacher": "http://me:secret@127.0.0.1"}, "password_in_url", "--teacher"),
        (TrainConfig, {"teacher": URL, "temperature": 0.7}, "flags_conflict", "--temperature"),
        (RunConfig, {"teacher": URL, "temperature": 0.7}, "flags_conflict", "--temperature"),
        (RunConfig, {"dynamic_sampling": True}, "flags_conflict", "--dynamic-sampling"),
        (RunConfig, {"replay_fraction": 0.5}, "flags_conflict", "--replay-fraction"),
    ],
)
def test_flags_that_do_not_suit_distillation_are_refused(kind, flags, code, naming):
    with raising(code, naming=naming):
        kind.from_flags(**DISTILL | flags)


def test_every_environment_of_a_distilling_run_does_without_a_grader(tmp_path):
    (data := tmp_path / "prompts.csv").write_text("prompt\n" + "".join(f"Say {each}.\n" for each in range(20)))
    (extra := tmp_path / "extra.yaml").write_text(f"data: {data}\n")
    config = RunConfig.from_flags(**DISTILL, data=str(data), extra_envs=(extra,), group_size=1, temperature=0.7)
    envs = env_configs(config, vllm_port=9001, atropos_url="http://127.0.0.1:8000")
    assert [load_task(each).has_rewards for each in envs.values()] == [False, False]
    assert load_task(EnvConfig.from_flags(algorithm="distill", env="arithmetic")).has_rewards
    with raising("column_missing"):
        load_task(EnvConfig.from_flags(data=str(data)))


def test_a_resume_can_tell_that_the_teacher_has_changed(tmp_path):
    config = TrainConfig.from_flags(**DISTILL | {"teacher": save_random_model(tmp_path, "llama")})
    [before] = sources_of(config)["--teacher"]
    save_random_model(tmp_path, "llama", seed=1)
    assert sources_of(config)["--teacher"][0].fingerprint != before.fingerprint and before.path == str(tmp_path)


@pytest.mark.parametrize(
    ("family", "mode", "ranks", "copies"),
    [
        ("mistral", "shared_vllm", 1, 1),
        ("mistral", "shared_vllm", 2, 0.5),
        ("mistral", "lora_only", 1, 1),
        ("llama", "shared_vllm", 1, 1),
        ("llama", "lora_only", 1, 0),
    ],
)
def test_the_plan_counts_a_teacher_unless_it_is_the_adapters_base(model_folder, family, mode, ranks, copies):
    def measure(name):
        return shape_of(meta_model(name, load(name).dtype))

    student, teacher = model_folder("llama"), model_folder(family)
    config = TrainConfig.from_flags(**DISTILL | {"model_name": student, "teacher": teacher}, weight_bridge_mode=mode)
    shapes = measure(student), measure(student).taught_by(teacher, student, measure)
    alone, taught = (sum(Trainer(each, config, 4, ranks).resting().values()) for each in shapes)
    assert taught - alone == copies * weights(load(teacher)).nbytes
