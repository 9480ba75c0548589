"""SFT in one process: its gradient, its samples, and the loop without a server."""

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoTokenizer

from grpo_trainer.config.flags import parse_words
from grpo_trainer.config.roles import RunConfig
from grpo_trainer.config.sft import check_flags_for_servers
from grpo_trainer.launcher.layout import lay_out
from grpo_trainer.launcher.role_configs import role_configs, with_steps_for_epochs
from grpo_trainer.runs.report.findings import findings
from grpo_trainer.runs.report.main import write_report
from grpo_trainer.runs.report.records import read_run
from grpo_trainer.trainer import demonstrations
from grpo_trainer.trainer.demonstrations import Demonstrations
from grpo_trainer.trainer.loop import train_steps
from grpo_trainer.trainer.sft_source import dry_run
from grpo_trainer.trainer.training import open_training
from tests.support.demonstrations import CHATS, chat, ids_and_labels, loss_by_hand, records_of, sft_config, write_rows
from tests.support.errors import raising
from tests.support.learning import config_of, distance, gradient
from tests.support.models import MAX_LEN, load
from tests.support.ranks import gradient_of_samples

ROWS = [{"messages": each} for each in CHATS]
FORGETFUL = (
    "{% for m in messages %}<s>{{ m.content if loop.last else m.content.split('|')[-1] }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>{% endif %}"
)
"""It drops what an earlier turn has before a bar, as many templates drop reasoning."""


@pytest.fixture
def configure(model_folder, tmp_path):
    return lambda rows=ROWS, **flags: sft_config(model_folder("llama"), tmp_path, rows, **flags)


def train(config):
    with open_training(config) as training:
        train_steps(training)
    return records_of(config.records.save_path)


def texts_of(config, row=0):
    """Each sample's whole text, and its trained text."""
    data = Demonstrations(config)
    samples, decode = data.episode(data.train[row]).samples, data.template.decode
    return [(decode(each.tokens), decode(each.tokens[each.positions])) for each in samples]


@pytest.mark.parametrize(("aggregation", "budget"), [("token", 1000), ("token", 60), ("sequence", 1000)])
def test_the_packed_gradient_equals_one_by_hand(configure, aggregation, budget):
    flags = {"loss_aggregation": aggregation, "micro_batch_tokens": budget, "max_grad_norm": 1e9}
    with open_training(config := configure(**flags)) as (_, source, algorithm, learner, _, _):
        samples = algorithm.prepare(source.next_batch(1), learner)
        assert 1 <= len(learner._policy.split(samples, budget)) < len(samples)
        ours, stats = gradient_of_samples(learner, samples, algorithm.loss)
    (loss := loss_by_hand(plain := load(config.model_name), CHATS, aggregation)).backward()
    print(f"off by {(off := distance(ours, gradient(plain))):.1e}")
    assert off < 1e-5 and stats.loss == pytest.approx(loss.item(), rel=1e-6)


def test_a_chat_of_several_turns_is_one_sample_that_trains_the_assistants_tokens(configure):
    data = Demonstrations(config := configure())
    [sample] = data.episode(data.train[3]).samples
    ids, labels = ids_and_labels(config.model_name, CHATS[3])
    assert sample.tokens.tolist() == ids
    assert sample.positions.tolist() == [at for at, label in enumerate(labels) if label != -100]


def test_a_template_that_rewrites_history_gives_each_turn_the_prompt_that_it_would_have(configure):
    config = configure([{"messages": chat("Q", "hm|A", "R", "B", "S", "so|C")}], chat_template=FORGETFUL)
    assert texts_of(config) == [
        ("<s>Q</s><s>hm|A</s>", "hm|A</s>"),
        ("<s>Q</s><s>A</s><s>R</s><s>B</s><s>S</s><s>so|C</s>", "B</s>so|C</s>"),
    ]


@pytest.mark.parametrize(
    ("row", "flags", "expected"),
    [
        ({"prompt": "Q", "completion": "A"}, {"system_prompt": "S"}, ("<s>S</s><s>Q</s><s>A</s>", "A</s>")),
        ({"prompt": "Sky: ", "completion": " blue"}, {"prompt_format": "raw"}, ("Sky:  blue</s>", " blue</s>")),
        ({"prompt": "<s>Q</s><s>", "completion": "A</s>"}, {}, ("<s>Q</s><s>A</s>", "A</s>")),
        ({"prompt": chat("Q", "A"), "completion": "B"}, {"prompt_format": "continue"}, ("<s>Q</s><s>AB</s>", "B</s>")),
    ],
    ids=["system prompt", "raw", "already templated", "continue"],
)
def test_the_flags_of_a_prompt_apply_as_in_an_environment(configure, row, flags, expected):
    assert texts_of(configure([row], **flags)) == [expected]


def test_a_rows_tools_stand_in_place_of_the_flags_and_results_are_not_trained(configure, tmp_path):
    (tools := tmp_path / "tools.py").write_text('def by_flag(x: int):\n    """Does."""\n')
    call = {"role": "assistant", "tool_calls": [{"type": "function", "function": {"name": "f", "arguments": {"x": 1}}}]}
    messages = [*chat("Q"), call, {"role": "tool", "content": "RESULT"}, {"role": "assistant", "content": "A"}]
    rows = [{"messages": messages}, {"messages": messages, "tools": [{"name": "of_row"}]}]
    config = configure(rows, tools=(str(tools),), chat_template="add-tools")
    [(flagged, trained)], [(own, _)] = texts_of(config), texts_of(config, 1)
    assert "by_flag" in flagged and "RESULT" in flagged and "of_row" in own and "by_flag" not in own
    assert trained == '<tool_call>\n{"name": "f", "arguments": {"x": 1}}\n</tool_call></s>A</s>'
    with raising("tools_unsupported"):
        Demonstrations(config.with_flags(chat_template=None))
    with raising("chat_refused", naming="rows.jsonl, line 1"):
        Demonstrations(config.with_flags(chat_template=None, tools=())).check()


def test_a_row_that_is_too_long_is_counted_and_never_cut(configure, caplog):
    rows = [{"prompt": "Q", "completion": "A" * count} for count in (5, 6, 5)]  # Four more tokens make the turns.
    steps = train(configure(rows, seq_len=10, training_steps=4, gradient_accumulation_steps=2))
    assert [each["train/tokens"] for each in steps] == [12] * 4
    assert sum(each["data/too_long"] for each in steps) in (3, 4) and "rows.jsonl, line 2" in caplog.text
    with raising("prompt_too_long", naming="--seq-len"):
        Demonstrations(configure(rows, seq_len=9)).check()


def test_a_row_must_fit_the_models_context_too(configure, caplog):
    rows = [{"prompt": "Q", "completion": "A" * count} for count in (MAX_LEN - 5, MAX_LEN - 4)]
    [episode] = Demonstrations(configure(rows, seq_len=2 * MAX_LEN)).check()
    assert len(episode.samples[0].tokens) == MAX_LEN and f"over the model's context of {MAX_LEN}" in caplog.text


def test_without_a_server_an_unknown_flag_is_refused_by_its_name():
    config = parse_words(RunConfig, "grpo-run", ["--model", "m", "--algorithm", "sft", "--packing"])
    with raising("flag_unknown", naming="--packing"):
        check_flags_for_servers(config, "--reward")


def test_a_refused_row_that_the_check_did_not_see_costs_only_itself(configure, monkeypatch, caplog):
    monkeypatch.setattr(demonstrations, "ROWS_CHECKED", 1)
    calling = [*chat("Q"), {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": {}}}]}]
    steps = train(configure([ROWS[0], {"messages": calling}], training_steps=2, gradient_accumulation_steps=1))
    assert len(steps) == 2 and steps[-1]["queue/dropped"] >= 1 and "rows.jsonl, line 2" in caplog.text


@pytest.mark.parametrize("mode", ["none", "lora_only"])
def test_a_resumed_run_ends_with_the_weights_of_an_unbroken_one(configure, tmp_path, mode):
    flags = {"weight_bridge_mode": mode, "gradient_accumulation_steps": 2, "lr": 1e-2, "seed": 1, "seq_len": 38}
    whole = train(configure(training_steps=4, **flags))
    train(configure(training_steps=1, save_path=tmp_path / "broken", **flags))
    resumed = train(
        configure(training_steps=4, save_path=tmp_path / "broken", resume="newest", **flags | {"seed": None})
    )
    assert [each["policy/loss"] for each in resumed] == [each["policy/loss"] for each in whole]
    assert any(each["data/too_long"] for each in whole) and all(each["train/grad_norm"] > 0 for each in whole)
    ours, expected = (load_file(next(tmp_path.glob(f"{run}/*step_4/*.safetensors"))) for run in ("broken", "run"))
    assert all(torch.equal(ours[name], expected[name]) for name in expected)


def test_a_run_reports_the_held_out_loss_and_leaves_a_model_with_its_template(configure, tmp_path, caplog):
    held_out = [chat("Say a thing.", "A word"), chat("Count on.", "3 4", "More", "5")]
    file = write_rows(tmp_path / "held_out.jsonl", [{"messages": each} for each in held_out])
    config = configure(eval_data=file, chat_template=FORGETFUL, epochs=2.9, lr=1e-2)
    first, *steps, last = train(config)
    assert "WARNING" not in caplog.text
    assert [each["step"] for each in (first, *steps, last)] == [0, 1, 2, 2] and last["eval/prompts"] == 2
    for record, folder in ((first, config.model_name), (last, str(tmp_path / "run/step_2"))):
        assert record["eval/loss"] == pytest.approx(loss_by_hand(load(folder), held_out).item(), rel=1e-5)
    assert last["eval/loss"] < first["eval/loss"]
    assert AutoTokenizer.from_pretrained(tmp_path / "run/step_2").chat_template == FORGETFUL
    write_report(tmp_path / "run")
    page = (tmp_path / "run/report.html").read_text()
    assert f"{first['eval/loss']:.3f} → {last['eval/loss']:.3f}" in page and "<h2>Demonstrations" in page
    assert "Warnings" not in page and "mean reward" not in page


@pytest.mark.parametrize(("last", "is_told"), [(1.01, False), (1.5, True)])
def test_the_report_tells_of_a_held_out_loss_that_rose_again(tmp_path, last, is_told):
    records = [{"step": step, "eval/loss": loss, "eval/prompts": 9} for step, loss in enumerate((2.0, 1.0, last))]
    write_rows(tmp_path / "metrics.jsonl", records)
    assert any("rose from 1 at step 1" in each for each in findings(read_run(tmp_path, "run"))) == is_told


def test_a_dry_run_marks_the_trained_tokens(configure, capsys):
    dry_run(configure())
    assert "<s>Say a number.</s><s>⟦12345678</s>⟧<s>Another?</s><s>⟦Nine</s>⟧" in capsys.readouterr().out


@pytest.mark.parametrize("flags", [{"kl_coef": 0.1}, {"objective": "gspo"}, {"group_size": 4}, {"env": "gsm8k"}])
def test_a_flag_that_would_have_no_effect_is_refused(flags):
    with raising("flags_conflict", naming=next(iter(flags)).replace("_", "-")):
        RunConfig.from_flags(model_name="m", algorithm="sft", **flags)


def test_the_trainer_takes_data_only_under_sft():
    with raising("flag_unknown", naming="--data"):
        config_of(data="rows.jsonl")


def test_the_launcher_starts_a_server_only_for_a_grader(tmp_path):
    flags = {"data": write_rows(tmp_path / "rows.jsonl", ROWS), "batch_size": 1, "gradient_accumulation_steps": 3}
    config = with_steps_for_epochs(RunConfig.from_flags(model_name="m", algorithm="sft", epochs=2, **flags))
    [(name, trainer)] = role_configs(config, layout := lay_out(config, ["0", "1"])).items()
    assert (name, trainer.training_steps, trainer.has_servers, layout.trainer) == ("train", 3, False, ["0", "1"])
    graded = config.with_flags(reward=("exact",), engine="transformers")
    roles = role_configs(graded, lay_out(graded, []))
    assert list(roles) == ["serve", "api", "env", "train"] and roles["train"].has_servers
    held_out = write_rows(tmp_path / "problems.jsonl", [{"prompt": "Q", "answer": "1"}])
    roles = role_configs(graded := graded.with_flags(eval_data=held_out), lay_out(graded, []))
    assert (roles["env"].dataset.data, roles["train"].dataset.data) == (held_out, flags["data"])
