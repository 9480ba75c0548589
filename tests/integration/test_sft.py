"""SFT against TRL's trainer, on two ranks, and as whole runs."""

import pytest
from datasets import Dataset
from trl import SFTConfig, SFTTrainer

import grpo_trainer
from grpo_trainer.trainer.demonstrations import Demonstrations
from grpo_trainer.trainer.loop import train_steps
from grpo_trainer.trainer.training import open_training
from tests.support.demonstrations import CHATS, chat, loss_by_hand, records_of, sft_config, write_rows
from tests.support.learning import distance, gradient
from tests.support.models import load
from tests.support.ranks import gradient_of_samples
from tests.support.roles import ROOT, Role

ROWS = [{"messages": each} for each in CHATS]
ECHOES = [{"messages": chat(f"Say {number}.", "ok")} for number in range(40)]


def test_the_losses_of_three_steps_equal_those_of_trls_trainer(model_folder, tmp_path):
    config = sft_config(model_folder("llama"), tmp_path, ROWS, training_steps=3, lr=1e-3)
    with open_training(config) as training:
        train_steps(training)
    rows = []
    for sample in (each for episode in Demonstrations(config).check() for each in episode.samples):
        ids = sample.tokens.tolist()
        rows.append(
            {"input_ids": ids, "labels": [each if at in sample.positions else -100 for at, each in enumerate(ids)]}
        )
    settings = {"max_steps": 3, "learning_rate": 1e-3, "lr_scheduler_type": "constant", "logging_steps": 1}
    settings |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 3, "save_strategy": "no"}
    arguments = SFTConfig(str(tmp_path / "trl"), use_cpu=True, bf16=False, report_to="none", **settings)
    (trainer := SFTTrainer(config.model_name, arguments, train_dataset=Dataset.from_list(rows))).train()
    theirs = [each["loss"] for each in trainer.state.log_history if "loss" in each]
    ours = [each["policy/loss"] for each in records_of(tmp_path / "run")]
    assert ours == pytest.approx(theirs, rel=1e-5) and ours[2] < 0.99 * ours[0]


@pytest.mark.usefixtures("followers_find_the_tests")
def test_two_ranks_give_the_gradient_and_the_held_out_loss_by_hand(model_folder, tmp_path):
    held_out = write_rows(tmp_path / "held_out.jsonl", ROWS[:1])  # One rank has none of it.
    flags = {"trainer_procs": 2, "max_grad_norm": 1e9, "eval_data": held_out, "training_steps": 1}
    with open_training(config := sft_config(model_folder("qwen2"), tmp_path, ROWS, **flags)) as training:
        _, source, algorithm, learner, _, run = training
        assert learner.model.ranks.size == 2 and learner._policy.packs
        run.evaluate_if_due()
        ours, _ = gradient_of_samples(learner, algorithm.prepare(source.next_batch(1), learner), algorithm.loss)
    loss_by_hand(plain := load(config.model_name), CHATS).backward()
    print(f"off by {(off := distance(ours, gradient(plain))):.1e}")
    assert off < 1e-5
    assert records_of(tmp_path / "run")[0]["eval/loss"] == pytest.approx(loss_by_hand(plain, CHATS[:1]).item())


@pytest.mark.slow
def test_with_a_grader_a_server_evaluates_and_the_output_starts_the_next_run(model_folder, tmp_path):
    small = {
        "batch_size": 1,
        "gradient_accumulation_steps": 4,
        "engine": "transformers",
        "max_new_tokens": 4,
        "seed": 0,
    }
    flags = small | {"algorithm": "sft", "lr": 1e-2, "training_steps": 25, "chat_template": "add-tools"}
    sft = grpo_trainer.train(
        model_folder("llama"), ECHOES, "exact", eval_fraction=0.3, save_path=tmp_path / "sft", **flags
    )
    assert [each["eval/accuracy"] for each in sft.evaluations] == [0, 1] and sft.verdict["finding"] == "better"
    assert not any(each["queue/dropped"] for each in sft.steps)

    def tool(number: int) -> int:
        """Only a template with tools could offer it."""
        return number

    flags = small | {"group_size": 4, "training_steps": 1, "tools": [tool], "eval_limit": 0}
    assert grpo_trainer.train(sft.checkpoint, ECHOES, "exact", save_path=tmp_path / "grpo", **flags).steps


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "flags"), [("grpo-run", {"load_in_4bit": True}), ("grpo-train", {"trainer_procs": 2})]
)
def test_the_commands_train_and_resume_alone_and_grpo_goes_on(model_folder, tmp_path, command, flags):
    flags = flags | {"algorithm": "sft", "data": write_rows(tmp_path / "rows.jsonl", ECHOES), "lr": 1e-2}
    flags |= {"model": model_folder("llama"), "batch_size": 1, "gradient_accumulation_steps": 12, "epochs": 1}
    Role(tmp_path, command, save_path="run", **flags).succeeds()
    Role(tmp_path, command, save_path="run", resume=True, epochs=2).succeeds()
    records = records_of(tmp_path / "run")
    assert [each["step"] for each in records if "policy/loss" in each] == [1, 2, 3, 4, 5, 6]
    losses = [each["eval/loss"] for each in records if "eval/loss" in each]
    assert losses == sorted(losses, reverse=True) and len(set(losses)) == 3
    assert not {"serve.log", "api.log", "env.log"} & {each.name for each in tmp_path.glob("run/logs/*")}
    [output] = tmp_path.glob("run/*step_6")
    small = {"engine": "transformers", "max_new_tokens": 4, "training_steps": 1, "eval_limit": 0, "batch_size": 1}
    after = grpo_trainer.train(
        output, ECHOES, "exact", gradient_accumulation_steps=8, save_path=tmp_path / "b", **small
    )
    assert after.steps[0]["policy/logprob_gap_max"] < 1e-2


@pytest.mark.slow
def test_the_recipe_teaches_a_small_model_to_multiply_with_a_tool(tmp_path):
    recipe = Role(tmp_path, "python", ROOT / "scripts/sft_then_grpo.py", save_path="run")
    recipe.succeeds(3600)
    sft, grpo = (
        [each["eval/accuracy"] for each in records_of(tmp_path / "run" / stage) if "eval/accuracy" in each]
        for stage in ("sft", "grpo")
    )
    assert sft[0] < 0.05 and grpo[-1] > 0.7
