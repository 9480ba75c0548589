"""How reward functions are called, as the trial settles it. They run in this process."""

import asyncio
import functools
import json
from types import SimpleNamespace

import pytest

from grpo_trainer.errors import GraderBroken
from grpo_trainer.grading.calling import RewardFunction
from grpo_trainer.grading.graders import BUILT_IN
from grpo_trainer.grading.pool import LocalGrader
from grpo_trainer.grading.rubric import Part, Rubric
from grpo_trainer.grading.trial import request_for, try_graders
from grpo_trainer.wire.problems import Problem


def problem(answer, text=None, **columns):
    given = {} if isinstance(answer, str) else {"answer": answer}
    return Problem("Go.", text or (json.dumps(answer) if given else answer), columns, as_given=given)


def graded(function, asked, *texts, name="f", **context):
    loaded = RewardFunction(function, 10)

    async def run(_spec, convention, request):
        return await asyncio.to_thread(loaded.grade, request, convention)

    async def trial_and_score():
        rubric = Rubric(
            {name: Part(name, 1.0, LocalGrader(SimpleNamespace(run=run, signatures={0: loaded.signature}), 0))}
        )
        await try_graders(rubric, [asked])
        request = request_for(asked, [(text, list(text.encode())) for text in texts])
        for field, value in context.items():
            setattr(request, field, value)
        return (await rubric.score(request)).total

    return asyncio.run(trial_and_score())


def any_name(completions, answer, **_):
    return [float(any(name in text for name in names)) for text, names in zip(completions, answer, strict=True)]


def equals(convert):
    def reward(completions, answer, **_):
        return [float(convert(text) == gold) for text, gold in zip(completions, answer, strict=True)]

    return reward


def as_int(text):
    return int(text) if text.isdigit() else None


def reads_json(completions, answer, **_):
    return [float(text in json.loads(names)) for text, names in zip(completions, answer, strict=True)]


@pytest.mark.parametrize(
    ("function", "asked", "right", "wrong"),
    [
        (any_name, problem(["Sucre", "La Paz"]), "La Paz", "Answer: 7"),
        (equals(as_int), problem(7), "7", "8"),
        (equals(str), problem(7), "7", "8"),  # The first release gave text, and these two rely on that.
        (equals(str), problem(["7"], "7"), "7", "8"),
        (reads_json, problem(["Sucre", "La Paz"]), "La Paz", "L"),
        (lambda completion, answer: completion == answer, problem(7), "7", "8"),
        (lambda completions, answer: [c[0]["content"] == answer[0] for c in completions], problem("a"), "a", "b"),
        (lambda solution_str, ground_truth, **_: solution_str == ground_truth["is"], problem({"is": "a"}), "a", "b"),
    ],
)
def test_the_trial_finds_the_form_of_answer_under_which_a_function_works(function, asked, right, wrong, caplog):
    assert graded(function, asked, right, wrong).grades == [1, 0]
    assert "could not tell" not in caplog.text


def test_a_number_comes_as_text_with_a_warning_where_the_trial_cannot_tell_unless_an_annotation_does(caplog):
    def unsure(completions, answer):
        return [{str: 1, int: 2}[type(answer[0])] * (text == "?") for text in completions]

    def sure(completions, answer: list[int]):
        return unsure(completions, answer)

    assert graded(sure, problem(7), "?").grades == [2] and "could not tell" not in caplog.text
    assert graded(unsure, problem(7), "?").grades == [1] and "answer: list[int]" in caplog.text


def test_a_list_stays_one_with_a_warning_where_the_trial_cannot_tell_unless_an_annotation_does(caplog):
    def unsure(completions, answer):
        return [text == f"FINAL: {gold}" for text, gold in zip(completions, answer, strict=True)]

    def sure(completions, answer: list[str]):
        return unsure(completions, answer)

    assert graded(sure, problem(["a"], "a"), "FINAL: a").grades == [1] and "could not tell" not in caplog.text
    assert graded(unsure, problem(["a"], "a"), "FINAL: a").grades == [0] and "answer: list[str]" in caplog.text


def test_a_target_is_not_tried_as_an_answer(caplog):
    graded(lambda completion, nums, target: 0, problem("7", nums=[3, 4], target=7), "3 + 4")
    assert not caplog.records


class Counting:
    async def __call__(self, completion_ids, **_):
        return [len(each) for each in completion_ids]


@pytest.mark.parametrize(
    "function",
    [
        lambda completion_ids, **_: len(completion_ids),
        lambda completion_ids, **_: [len(each) for each in completion_ids],
        lambda **named: [len(each) for each in named["completions"]],
        lambda **named: len(named["completion"]),
        functools.partial(lambda scale, completions, **_: [scale * len(each) for each in completions], 1),
        Counting(),
    ],
)
def test_the_trial_finds_whether_a_function_takes_one_completion_or_a_group(function):
    assert graded(function, problem("a"), "a", "bcd").grades == [1, 3]


def test_a_function_that_works_in_no_way_is_refused_with_its_first_traceback():
    with pytest.raises(GraderBroken, match=r"(?s)Traceback.*self-test.*ZeroDivisionError"):
        graded(lambda **_: 1 / 0, problem("a"))


def test_trls_state_and_logs_and_null_answers():
    def reward(completions, answer, trainer_state, log_metric, log_extra):
        log_metric("count", len(completions))
        log_metric("spoilt", float("nan"))
        log_extra("upper", [each.upper() for each in completions[:1]])
        log_extra("upper", [object] * (len(completions) - 1))
        return [trainer_state.global_step / trainer_state.max_steps if trainer_state.global_step else None, *answer[1:]]

    found = graded(reward, problem(""), "a", "b", step=3, max_steps=4)
    assert (found.grades, found.metrics) == ([0.75, None], {"count": [2]})
    assert found.logged == {0: {"upper": "A"}, 1: {"upper": "<class 'object'>"}}


def test_verls_function_gets_its_arguments_and_may_return_a_dict():
    def compute_score(data_source, solution_str, ground_truth, extra_info=None):
        return {"score": (solution_str == ground_truth) * extra_info["worth"], "named": data_source == "s", "pred": "x"}

    found = graded(compute_score, problem("7", data_source="s", extra_info={"worth": 2}), "7", "8")
    assert (found.grades, found.metrics) == ([2, 0], {"named": [1, 1]})


@pytest.mark.parametrize(
    ("name", "function", "warning"),
    [
        ("exact", BUILT_IN["exact"], None),
        ("tags", lambda completion, answer: 2 * (f"<answer>{answer}</answer>" in completion), None),
        ("half", lambda completion, answer: (completion == answer) / 2, "full marks"),
        ("never", lambda completion, answer: completion == answer + "!", "full marks"),
        (
            "other",
            lambda completion, answer: ("<think>" in completion) / 4 + (f"={answer}" in completion),
            "full marks",
        ),
        ("think", lambda completions: [each.startswith("<think>") for each in completions], "format reward"),
        ("my_format", lambda completion: "<SOLUTION>" in completion, "format reward"),
        ("format", BUILT_IN["format"], "format reward"),
    ],
)
def test_a_first_grader_that_would_make_accuracy_mislead_gets_a_warning(name, function, warning, caplog):
    graded(function, problem("12"), "12", name=name)
    assert [warning in each.message for each in caplog.records] == ([True] if warning else [])
