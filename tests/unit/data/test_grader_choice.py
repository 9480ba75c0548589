"""The usual layouts of data sets get a grader that pays a right completion, and odd rows are named."""

import csv
import io

import pytest

from grpo_trainer.grading.graders import BUILT_IN
from tests.support.errors import raising
from tests.support.roles import ROOT

MATHS = [("Halve 1.", r"\frac{1}{2}", "0.5"), ("Add 30 and 4.", "34", "34"), ("Solve x^2 < 4.", "(-2, 2)", "(-2,2)")]
WHOLE = [("Add 30 and 4.", "34", "34"), ("Take 9 from 2.", "-7", "-7")]
DAPO = "Solve this. End with a line of the form Answer: $Answer, where $Answer is your result.\n\n"
BOXED, STATED = "So it is $\\boxed{{{}}}$.", "Let me see.\n\nAnswer: {}"


def chat(question, *answer):
    return [
        {"role": role, "content": text} for role, text in zip(("user", "assistant"), (question, *answer), strict=False)
    ]


def verl(question, answer):
    truth = {"style": "rule", "ground_truth": answer}
    return {"data_source": "own", "prompt": chat(question), "reward_model": truth, "extra_info": {"index": 0}}


LAYOUTS = {
    "MATH": (lambda q, a: {"problem": q, "level": "Level 1", "solution": BOXED.format(a)}, MATHS, BOXED, "math"),
    "MATH-500": (lambda q, a: {"problem": q, "solution": "Work.", "answer": a, "level": 1}, MATHS, BOXED, "math"),
    "DAPO-Math": (lambda q, a: verl(DAPO + q, a), WHOLE, STATED, "math"),
    "DAPO-Math, with formulas": (lambda q, a: verl(DAPO + q, a), MATHS, STATED, "math"),
    "DAPO-Math, processed": (
        lambda q, a: verl(q, a) | {"prompt": q, "solution": a, "source_prompt": chat(DAPO + q)},
        *(WHOLE, STATED, "last_number"),
    ),
    "NuminaMath": (
        lambda q, a: {"source": "own", "problem": q, "solution": BOXED.format(a), "messages": chat(q, BOXED.format(a))},
        *(MATHS, BOXED, "math"),
    ),
    "ShareGPT": (
        lambda q, a: {"conversations": [{"from": "human", "value": q}, {"from": "gpt", "value": BOXED.format(a)}]},
        *(MATHS, BOXED, "math"),
    ),
    "verl": (lambda q, a: verl(q + ' Answer after "####".', a), WHOLE, "So.\n#### {}", "last_number"),
}


def table(answers, delimiter=","):
    rows = [("question", "answer"), *((f"Q{at}", each) for at, each in enumerate(answers))]
    csv.writer(text := io.StringIO(), delimiter=delimiter).writerows(rows)
    return text.getvalue()


@pytest.mark.parametrize("writer", ["jsonl", "parquet", "datasets.csv"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_usual_layout_loads_with_no_flag_and_pays_only_right_completions(saved, warned, layout, writer):
    row, cases, completion, grader = LAYOUTS[layout]
    task = saved([row(question, answer) for question, answer, _ in cases], writer)
    assert task.graders == {grader: 1} and (not warned() or writer == "datasets.csv")
    for problem, (question, _, right) in zip(task.train, cases, strict=True):
        assert question in problem.messages[-1]["content"]
        assert [BUILT_IN[grader](completion.format(each), problem.answer) for each in (right, "5")] == [1, 0]


@pytest.mark.parametrize("writer", ["jsonl", "parquet", "datasets.csv"])
@pytest.mark.parametrize("extra", [{}, verl("Make 14 of 2, 3, 4.", {"target": 14, "numbers": [2, 3, 4]})])
def test_countdown_needs_a_reward_and_the_manuals_pays_only_right_completions(saved, writer, extra):
    rows = [{"target": 14, "nums": [2, 3, 4]} | extra]
    with raising("no_grader", naming="Countdown"):
        saved(rows, writer)
    [problem] = saved(rows, writer, reward=("countdown.py:reward",)).train
    assert "14" in str(problem.prompt) and "2, 3, 4" in str(problem.prompt)
    exec((ROOT / "docs/data.md").read_text().split("```python\n")[1].split("```")[0], names := {})
    expressions = ("2 * (3 + 4)", "14", "2 + 3 + 4", "2 / (3 - 3)", "2 ** 3 ** 4", "2 (3 + 4)", "")
    rewards = [names["reward"](f"<answer>{each}</answer>", **problem.columns) for each in expressions]
    assert rewards == [1, 0, 0, 0, 0, 0, 0]


@pytest.mark.parametrize("boxed_rows", [1, 20])
def test_a_proof_among_boxed_solutions_is_named_and_left_unscored(saved, warned, boxed_rows):
    rows = [{"problem": f"Halve {at}.", "solution": BOXED.format(r"\frac{1}{2}")} for at in range(boxed_rows)]
    task = saved([*rows, {"problem": "Prove that 2 is even.", "solution": "It is twice 1."}], eval_fraction=0)
    assert task.graders == {"math": 1} and f"line {boxed_rows + 1}: the answer 'It is twice 1.'" in warned()
    assert [BUILT_IN["math"](r"\boxed{0.5}", task.train[at].answer) for at in (0, -1)] == [1, None]


@pytest.mark.parametrize(
    ("answers", "grader"),
    [
        (["6+9i", "p - q", "3/4"], "math"),
        (["Paris", "Lima", "Rome", "1/2"], "exact"),
        (["2024-01-05", "01/02/2024", "555-1234", "12:30", "A-1", r"C:\Users\ann", "n/a", "b+"], "exact"),
    ],
)
def test_formulas_choose_math_and_codes_do_not(task, warned, answers, grader):
    assert task("a.csv", table(answers)).graders == {grader: 1} and not warned()


def test_a_few_formulas_among_numbers_choose_math_and_are_named(task, warned):
    answers = ["1"] * 60 + [r"\sqrt{2}", "x^2+1", "even", "[-2, 7]"]
    assert task("a.csv", table(answers)).graders == {"math": 1} and "line 62" in warned()


@pytest.mark.parametrize(
    ("answers", "code"),
    [(["7", each], "no_grader") for each in ("n/a", "#DIV/0!", "NaN")]
    + [(["7", "8", each], "no_grader") for each in ("about 9", "2,5", "009")]
    + [(["7", "(7)"], "number_ambiguous")],
)
def test_one_odd_row_is_refused_by_name(task, answers, code):
    with raising(code, naming=f"line {len(answers) + 1}"):
        task("a.csv", table(answers))


@pytest.mark.parametrize(("odd", "grader"), [(["1/2"], "math"), (["yes", "no"], "exact")])
def test_the_few_rows_that_decide_the_grader_of_a_small_file_are_named(task, warned, odd, grader):
    assert task("a.csv", table(["7", "8", *odd])).graders == {grader: 1} and "line 4" in warned()


@pytest.mark.parametrize(
    ("delimiter", "answers", "read"),
    [
        (";", ["7", "2,5"], ["7", "2.5"]),
        (";", ["1", "7.000", "2,5", "1,250", "0"], ["1", "7000", "2.5", "1.250", "0"]),
        ("\t", ["1", "1\u00a0234,5 €"], ["1", "1234.5"]),
        (",", ["1", "1.234,5", "7.000"], ["1", "1234.5", "7000"]),
        (",", ["1", "7-"], ["1", "-7"]),
        (",", ["1", "1.2E+03", "5e-1", "1'234"], ["1", "1200", "0.5", "1234"]),
    ],
)
def test_a_number_in_another_form_is_read_rightly_and_named(task, warned, delimiter, answers, read):
    found = task("a.csv", table(answers, delimiter))
    assert ([each.answer for each in found.train], found.graders) == (read, {"last_number": 1})
    assert "line 3" in warned()
    assert [each.answer for each in task("a.csv", table(answers, delimiter), reward=("exact",)).train] == answers


@pytest.mark.parametrize(("delimiter", "answers"), [(",", ["7.000", "1,234"]), (";", ["3.142", "2.5"])])
def test_a_decimal_point_is_taken_where_nothing_speaks_against_it(task, warned, delimiter, answers):
    assert [each.answer for each in task("a.csv", table(answers, delimiter)).train] == answers and not warned()


@pytest.mark.parametrize("answer", ["7.000", "7,000"])
def test_a_number_with_two_readings_stops_the_run_unless_the_reward_is_given(task, warned, answer):
    with raising("number_ambiguous", naming="line 3"):
        task("a.csv", table(["7", answer], ";"))
    assert task("a.csv", table(["7", answer], ";"), reward=("last_number",)).train[1].answer == answer
    assert "line 3" in warned()


@pytest.mark.parametrize("totals", [",Total,15", "TOTAL:,,15", ",Summe,"])
def test_a_closing_row_of_totals_is_left_out_and_named(task, warned, totals):
    found = task("a.csv", f"id,question,answer,points\n1,a,7,1\n2,Total of 4 and 4?,8,1\n{totals},2\n")
    assert [each.answer for each in found.train] == ["7", "8"] and "line 4: it is a row of totals" in warned()


def test_a_word_for_total_is_a_problem_like_any_other(task, warned):
    assert len(task("a.csv", "question,answer\nhouse,Haus\ntotal,gesamt\n").train) == 2 and not warned()


def test_one_odd_number_does_not_decide_how_many_others_are_read(saved):
    with raising("number_ambiguous", naming="line 1"):
        saved([{"prompt": each, "answer": each} for each in ("1.141", "2.718", "3.142", "1.234,5")])


def test_a_solutions_final_number_is_read_as_its_files_other_numbers_are(task, warned):
    found = task("a.csv", "question;answer\nA;So #### 7.000\nB;2,5\nTotal (2 rows);7002,5\n")
    assert [each.answer for each in found.train] == ["7000", "2.5"] and "row of totals" in warned()


def test_a_few_formulas_that_decide_the_grader_are_named(saved, warned):
    found = saved([{"prompt": f"Q{at}", "answer": f"{at}/7" if at in (4, 5) else at} for at in range(40)])
    assert list(found.graders) == ["math"] and "line 5 and 1 more" in warned()
