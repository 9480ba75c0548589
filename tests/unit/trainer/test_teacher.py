"""Distillation from a teacher that the trainer holds, against plain transformers."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

from grpo_trainer.runs.progress import progress_line
from tests.support.adapters import save_adapter
from tests.support.errors import raising
from tests.support.learning import VERSION, distance, gradient, learn, sampled_group, samples_of, step_groups, weights
from tests.support.models import load, save_random_model
from tests.support.ranks import bytes_held, fill_adapter, gradient_of
from tests.support.teaching import advantages_of, assert_as_by_hand, sampler_logprobs, student_of, token_logprobs
from tests.unit.trainer.test_truncation import group_of, sampled

LORA = {"weight_bridge_mode": "lora_only"}


@pytest.fixture(scope="module")
def student(model_folder):
    return model_folder("llama")


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    """Of another architecture, and with an embedding that is padded less."""
    return save_random_model(tmp_path_factory.mktemp("teacher"), "mistral", seed=1, vocab_size=272)


@pytest.fixture(scope="module")
def groups(student):
    return step_groups(load(student))


def assert_taught_by(model, learner, groups):
    expected = token_logprobs(model, groups).detach() - sampler_logprobs(groups)
    torch.testing.assert_close(advantages_of(learner, groups), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("micro_batch_tokens", [1, 90, 10_000], ids=["alone", "small_packs", "one_pack"])
def test_the_gradient_and_the_kl_equal_those_by_hand(student, teacher, micro_batch_tokens):
    learner = student_of(student, teacher, micro_batch_tokens=micro_batch_tokens)
    assert learner._policy.packs and learner._frozen["teacher"].scorer.packs
    assert_as_by_hand(learner, load(student), load(teacher))


@pytest.mark.parametrize("settings", [{"top_p": 0.8}, {"top_k": 7, "temperature": 0.7}])
def test_under_a_cut_the_student_is_cut_and_the_teacher_is_not(student, model_folder, settings):
    torch.manual_seed(0)
    model, teacher = load(student), model_folder("qwen2")
    answers = [sampled(model, settings, length) for length in (3, 5)]
    groups, own = [group_of(answers, settings)], torch.cat([logprobs for _, logprobs in answers])
    whole = token_logprobs(load(teacher), groups, settings.get("temperature", 1.0))
    (-((whole - own).detach() * own).mean()).backward()
    assert distance(gradient_of(student_of(student, teacher), groups, VERSION)[0], gradient(model)) < 1e-5


def test_episodes_without_a_reward_are_taught_like_any_others(student, teacher, caplog):
    groups = step_groups(load(student))
    groups[0].overrides = [{"unscored": True, "set_advantage_to_zero": True}] * 4
    assert_taught_by(load(teacher), student_of(student, teacher), groups)
    assert "has sent advantages" not in caplog.text


def test_an_environments_advantages_are_replaced_with_a_warning(student, teacher, caplog):
    groups = step_groups(load(student))
    groups[0].advantages = [[5.0] * len(each) for each in groups[0].tokens]
    assert_taught_by(load(teacher), student_of(student, teacher), groups)
    assert "has sent advantages" in caplog.text


def test_a_student_that_is_its_own_teacher_has_no_kl_and_does_not_move(student):
    learner, groups = student_of(student, student, lr=1e-3), step_groups(load(student), noise=0)
    before = weights(learner.model.module)
    metrics = learn(learner, 1, groups, VERSION)
    assert abs(metrics["distill/kl"]) < 1e-6 and metrics["train/skipped"] == "agrees"
    assert torch.equal(weights(learner.model.module), before)
    line = progress_line(metrics | {"step": 1, "weight_version": 0, "time/step": 1, "queue/dropped": 0}, 1)
    assert "teacher KL 0.0000" in line and "agrees" in line


def test_tied_groups_teach_and_the_teacher_stays_as_it_was(student, teacher, caplog):
    learner = student_of(student, teacher, lr=1e-3)
    groups = [sampled_group(load(student), random.Random(0), [0.0] * 4)]
    before = weights(learner.model.module)
    assert [learn(learner, step, groups)["train/skipped"] for step in range(1, 7)] == [None] * 6
    assert not torch.equal(weights(learner.model.module), before) and "equal rewards" not in caplog.text
    assert_taught_by(load(teacher), learner, groups)


def test_under_lora_the_runs_own_base_teaches_without_a_copy(student, teacher, groups, monkeypatch):
    monkeypatch.chdir(Path(student).parent)
    learner = student_of(student, f"./{Path(student).name}", **LORA)
    fill_adapter(learner.model.module)
    assert_taught_by(load(student), learner, groups)
    assert bytes_held(student_of(student, teacher, **LORA)) - bytes_held(learner) == weights(load(teacher)).nbytes
    assert gradient_of(learner, groups, VERSION)[1] > 0  # The adapter is on again.


@pytest.mark.parametrize(
    ("model", "teaching", "copies"), [("base", "adapter", 1), ("adapter", "adapter", 0), ("adapter", "base", 0)]
)
def test_an_adapter_can_be_the_teacher_or_the_start(student, groups, tmp_path, model, teaching, copies):
    save_adapter(tmp_path, student, tokenizer=False)
    folders = {"base": student, "adapter": str(tmp_path)}
    learner = student_of(folders[model], folders[teaching], **LORA)
    fill_adapter(learner.model.module)
    assert_taught_by(load(folders[teaching]), learner, groups)
    assert bytes_held(learner) // weights(load(student)).nbytes == 1 + copies


def test_a_token_beyond_the_teachers_embedding_ends_what_is_learned_from_its_sample(student, teacher, caplog):
    learner, group = student_of(student, teacher), sampled_group(load(student), random.Random(3), [0.0])
    whole = advantages_of(learner, [group])
    group.tokens[0][-3] = group.masks[0][-3] = 290
    torch.testing.assert_close(advantages_of(learner, [group]), torch.cat([whole[:-3], torch.zeros(3)]))
    assert len(whole) > 3 and "ids below 272" in caplog.text
    assert np.isfinite(learn(learner, 1, [group])["distill/kl"])


def test_a_vocabulary_of_the_same_size_with_two_ids_swapped_is_refused(student, tmp_path):
    path = Path(save_random_model(tmp_path, "llama"), "tokenizer.json")
    vocabulary = (tokenizer := json.loads(path.read_text()))["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    path.write_text(json.dumps(tokenizer))
    assert len(AutoTokenizer.from_pretrained(tmp_path)) == len(AutoTokenizer.from_pretrained(student))
    with raising("vocabulary_differs", naming="2 token.*'a'"):
        student_of(student, tmp_path)


def test_a_teacher_whose_context_is_too_short_is_refused(student, tmp_path):
    with raising("teacher_context_short", naming="--seq-len 32"):
        student_of(student, save_random_model(tmp_path, "mistral", max_position_embeddings=32))


def test_a_teacher_whose_logprobs_are_not_numbers_ends_the_run(student, teacher, groups):
    learner = student_of(student, teacher)
    learner._frozen["teacher"].scorer.model.model.norm.weight.fill_(torch.nan)
    with raising("teacher_not_finite"):
        samples_of(groups, learner._options, learner)
