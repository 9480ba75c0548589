"""A user's file, however it was saved, gives the same problems, or an error with the row and the cause."""

import asyncio
import csv
import io
import json
import shutil

import pytest
from datasets import Dataset, load_dataset
from hypothesis import given
from hypothesis import strategies as st

from grpo_trainer.config.tasks import TaskOptions
from grpo_trainer.envs import Problem
from grpo_trainer.envs.producer import OwnOrder
from grpo_trainer.envs.task import load_task
from grpo_trainer.errors import UserError

CLEAN = 'question,answer,level\n"Bond, who?",007,a\n"Say ""é"",\ntwice; ok",1.10,b\n'
EXPECTED = [Problem("Bond, who?", "007", {"level": "a"}), Problem('Say "é",\ntwice; ok', "1.10", {"level": "b"})]
RECORDS = [{"question": each.prompt, "answer": each.answer, **each.columns} for each in EXPECTED]
LINES = "".join(json.dumps(each) + "\n" for each in RECORDS)
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "1 + 1?"}]


def delimited(delimiter, rows=None):
    rows = rows or [RECORDS[0].keys(), *(each.values() for each in RECORDS)]
    csv.writer(text := io.StringIO(), delimiter=delimiter).writerows(rows)
    return text.getvalue()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", CLEAN),
        ("A.CSV", CLEAN.replace("\n", "\r\n").encode("utf-8-sig")),
        ("a.csv", CLEAN.replace("\n", "\r")),
        ("a.csv", delimited(";")),
        ("a.csv", "sep=;\n" + delimited(";")),
        ("a.tsv", delimited("\t").encode("utf-16")),
        ("a.csv", CLEAN.replace("question,answer,level", " Question , ANSWER,Level,,")),
        ("a.csv", "Questions, for class 3, spring, 2026\n,,\n\n" + CLEAN),
        ("a.csv", "Question\n" + CLEAN.replace(",a\n", ",a\n\n,,\nquestion,answer,level\n") + " \n"),
        ("a.csv", f"```csv\n{CLEAN}```\n"),
        ("a.jsonl", LINES),
        ("a.jsonl", ("\n" + LINES.replace('"1.10"', "1.10").replace("\n", "\r\n\r\n")).encode("utf-8-sig")),
        ("a.jsonl", LINES.replace("question", "Question", 1)),
        ("a.json", LINES),
        ("a.json", json.dumps({"conversations": RECORDS})),
        ("a.json", json.dumps(RECORDS, indent=2)),
        ("a.json", json.dumps({"version": 1, "data": RECORDS})),
    ],
    ids=lambda each: repr(each)[:24],
)
def test_every_way_to_save_it_gives_the_same_problems(task, name, content):
    found = [(each.prompt, each.answer, each.columns["level"]) for each in task(name, content).train]
    assert found == [(each.prompt, each.answer, each.columns["level"]) for each in EXPECTED]


TEXT = st.text(' ab,;"\n\té0', min_size=1).map(str.strip).filter(bool)


@given(st.lists(st.tuples(TEXT, TEXT), min_size=1, max_size=8), st.sampled_from(",;\t"))
def test_what_a_csv_writer_writes_is_read_back(tmp_path_factory, rows, delimiter):
    path = tmp_path_factory.getbasetemp() / "written.csv"
    path.write_text(delimited(delimiter, [("prompt", "answer"), *rows]))
    assert [(each.prompt, each.answer) for each in load_task(TaskOptions.from_flags(data=str(path))).train] == rows


@pytest.mark.parametrize(
    ("name", "content", "flags", "named"),
    [
        ("a.csv", CLEAN + "One, two?,3,c\n", {}, "line 5: it has 4 cells, and the header 3"),
        ("a.csv", CLEAN + '"Open,3,c\nNext,4,d\n', {}, "line 5: its quotes do not pair up"),
        ("a.csv", CLEAN + "Why?,,c\n", {}, "line 5: its answer is empty"),
        ("a.csv", CLEAN.encode("cp1252"), {}, "line 3: it is not UTF-8"),
        ("a.csv", "question,answer,Answer\na,1,2\n", {}, "line 1: two columns are called 'answer'"),
        ("a.csv", "frage,antwort\na,1\n", {}, "of 'frage', 'antwort', none is a usual prompt"),
        ("a.csv", "question,antwort\na,1\n", {}, "name it with --answer-column"),
        ("a.csv", CLEAN, {"answer_column": "gold"}, "no column 'gold', only 'question'"),
        ("a.csv", 'question,answer\na,1\nb,"2,5"\n', {"reward": ("gsm8k",)}, "line 3: the answer '2,5' is no number"),
        ("a.csv", "question,answer\n", {}, "holds no problems"),
        ("a.jsonl", LINES + '{"question": "cut', {}, "line 3: it is not valid JSON"),
        ("a.jsonl", LINES + '\n{"question": "a", "answer": null}', {}, "line 4: its answer is empty"),
        ("a.jsonl", LINES + '{"question": "a", "answer": NaN}', {}, "line 3: its answer is empty"),
        ("a.jsonl", '{"prompt": [{"from": "human"}], "answer": 1}', {}, "its prompt is no chat"),
        ("a.jsonl", '{"instruction": "Add.", "input": "1, 2", "output": 3}', {}, "split into instruction and input"),
        ("a.csv", "prompt,answer\n" + "a,1\n" * 20 + "b,1/2", {}, "line 22: no grader is the obvious one"),
        ("a.jsonl", '{"prompt": "a", "answer": ["x", "y"]}', {}, "line 1: no grader is the obvious one"),
        ("a.jsonl", '{"prompt": "a"}\n{"prompt": "a", "answer": 1}', {}, "line 1: its answer is empty"),
        ("a.json", '["a"]', {}, "row 1: it is no object"),
        ("a.parquet", "PAR1", {}, "as Parquet"),
        ("a.docx", "", {}, "Cannot tell the format"),
        ("a.xlsx", "", {}, "save its sheet as CSV"),
        ("a.csv", CLEAN.encode("cp1252"), {}, "--data-encoding"),
        ("a.csv", CLEAN.encode("cp1252"), {"data_encoding": "ascii"}, "line 3: it is not ascii"),
        ("a.csv", CLEAN, {"data_encoding": "ansi-ish"}, "no encoding of text files"),
        ("a.csv", CLEAN, {"data_encoding": "base64"}, "no encoding of text files"),
        ("a.csv", CLEAN, {"env": "arithmetic"}, "has problems of its own"),
    ],
    ids=lambda each: repr(each)[:24],
)
def test_a_fault_is_named_with_its_row(task, name, content, flags, named):
    with pytest.raises(UserError, match=named):
        task(name, content, **flags)


@pytest.mark.parametrize("holder", ["reward_model", "reward_spec"])
def test_parquet_as_verl_and_skyrl_prepare_it(tmp_path, holder):
    row = {"data_source": "sums", "prompt": CHAT, holder: {"ground_truth": "02"}, "extra_info": {"answer": "long"}}
    Dataset.from_list([row]).to_parquet(tmp_path / "train.parquet")
    [problem] = load_task(TaskOptions.from_flags(data=str(tmp_path / "train.parquet"))).train
    assert (problem.prompt, problem.answer, problem.columns["extra_info"]) == (CHAT, "02", {"answer": "long"})


def test_chats_and_columns_by_flag(task):
    whole = json.dumps({"messages": [*CHAT, {"role": "assistant", "content": "2"}], "weight": 0.5})
    assert task("a.jsonl", whole).train == [Problem(CHAT, "2", json.loads(whole))]
    content = delimited(",", [("My Chat", "gold"), (json.dumps(CHAT), "2")])
    [problem] = task("a.csv", content, prompt_column="my chat", answer_column="gold").train
    assert (problem.prompt, problem.answer) == (CHAT, "2")


@pytest.mark.parametrize(
    ("answers", "grader"),
    [
        (["1", "2.5"], "last_number"),
        (["1", "007"], "exact"),
        (["yes", "1"], "exact"),
        (["3 May", "5 pm"], "exact"),
        (["So.\n#### 3"], "last_number"),
    ],
)
def test_without_a_reward_the_answers_choose_the_grader(task, answers, grader):
    assert task("a.csv", delimited(",", [("prompt", "answer"), *enumerate(answers)])).graders == {grader: 1}


def test_a_file_in_another_encoding_loads_once_that_is_named(task):
    assert task("a.csv", CLEAN.encode("cp1252"), data_encoding="cp1252").train == task("b.csv", CLEAN).train


def test_a_small_number_keeps_its_digits(task):
    assert task("a.jsonl", '{"prompt": "a", "answer": 0.00000001}').train[0].answer == "0.00000001"


def test_the_held_out_split_is_the_same_each_time_and_shares_no_prompt(task, tmp_path):
    rows = [(f"Q{number % 100}", number) for number in range(200)]
    first, second = (task("a.csv", delimited(",", [("prompt", "answer"), *each])) for each in (rows, rows[::-1]))
    assert (len(first.train), len(first.held_out), first.held_out) == (180, 20, second.held_out[::-1])
    assert not {each.prompt for each in first.train} & {each.prompt for each in first.held_out}
    given_apart = task("b.jsonl", LINES, eval_data=str(tmp_path / "a.csv"), eval_limit=7, reward=("exact",))
    assert (len(given_apart.train), len(given_apart.held_out)) == (2, 7)


def test_gsm8k_asks_the_hub_for_its_main_subset(tmp_path, monkeypatch):
    """`datasets` reads a folder with the hub's layout by the same code as a repository."""
    for subset, split, number in (
        ("main", "train", 1),
        ("main", "test", 2),
        ("socratic", "train", 3),
        ("socratic", "test", 4),
    ):
        (folder := tmp_path / "openai/gsm8k" / subset).mkdir(parents=True, exist_ok=True)
        rows = [{"question": "How many?", "answer": f"So.\n#### {number},000"}]
        Dataset.from_list(rows).to_parquet(folder / f"{split}-00000-of-00001.parquet")
    card = "".join(f"- config_name: {each}\n  data_dir: {each}\n" for each in ("main", "socratic"))
    (tmp_path / "openai/gsm8k/README.md").write_text(f"---\nconfigs:\n{card}---\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    task = load_task(TaskOptions.from_flags(env="gsm8k"))
    assert [each.answer for each in task.train + task.held_out] == ["1000", "2000"]
    assert task.graders == {"gsm8k": 1, "last_number": 0} and "####" in task.train[0].prompt


@pytest.fixture
def sums(tmp_path, monkeypatch):
    """A data set in the hub's layout. Once its folder is gone, its name is that of one on the hub, out of reach."""
    (tmp_path / "sums/data").mkdir(parents=True)
    for split in ("train", "validation", "test", "unlabelled"):
        rows = Dataset.from_list([{"question": "Which split?", "answer": split}])
        rows.to_parquet(tmp_path / f"sums/data/{split}-00000-of-00001.parquet")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    return tmp_path / "sums"


def answers_of(**flags):
    task = load_task(TaskOptions.from_flags(**flags))
    return [each.answer for each in task.train + task.held_out]


def test_splits_that_are_not_used_are_not_read(sums, tmp_path):
    for split in ("validation", "unlabelled"):
        (sums / f"data/{split}-00000-of-00001.parquet").write_text("unreadable")
    assert answers_of(data="sums") == ["train", "test"]
    (sums / "data/train-00000-of-00001.parquet").write_text("unreadable")
    (tmp_path / "own.csv").write_text("question,answer\nWhich file?,own\n")
    assert answers_of(data="own.csv", eval_data="sums") == ["own", "test"]


def test_reading_some_splits_leaves_other_programs_the_whole(sums):
    answers_of(data="sums")
    assert len(load_dataset("sums")) == 4


@pytest.mark.parametrize("fetch", [lambda: answers_of(data="sums"), lambda: load_dataset("sums")], ids=["ours", "its"])
def test_a_data_set_that_was_fetched_once_loads_offline(sums, fetch):
    fetch()
    shutil.rmtree(sums)
    assert answers_of(data="sums") == ["train", "test"]


def test_each_epoch_has_every_problem_once_in_an_order_that_the_seed_fixes():
    def drawn(seed):
        order = OwnOrder(list(range(30)), seed)
        return [[asyncio.run(order.draw())[1] for _ in range(30)] for _ in range(2)]

    first, second = drawn(1)
    assert sorted(first) == sorted(second) == list(range(30)) and first != second
    assert drawn(1) == [first, second] != drawn(2)
