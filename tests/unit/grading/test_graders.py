"""The built-in graders on hard cases, and the rules that find an answer."""

from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from grpo_trainer.grading.answers import last_number, marked_number
from grpo_trainer.grading.graders import BUILT_IN


@pytest.mark.parametrize(
    ("completion", "answer", "reward"),
    [
        ("#### 18", "18", 1),
        ("so\n####18", "It is 9 * 2.\n#### 18", 1),
        (r"\boxed{18}", "18", 1),
        ("She makes 18 dollars, and then", "18", 0),
        (r"\boxed{17}, no: \boxed{18}", "18", 1),
        (r"\boxed{18}, no: \boxed{17}", "18", 0),
        (r"\boxed{18} #### 17", "18", 0),
        (r"\boxed{1} \boxed{8}", "18", 0),
        (r"\boxed{18} and \boxed{1", "18", 1),
        (r"\boxed{18} or \boxed{x}", "18", 0),
        (r"\boxed{17, 18}", "18", 0),
        (r"\boxed{18 or 19}", "18", 0),
        (r"\boxed{}", "0", 0),
        ("#### 1,234", "1234", 1),
        ("#### 1234", "1,234", 1),
        (r"\boxed{1{,}234}", "1234", 1),
        (r"\boxed{1\,234}", "1234", 1),
        ("#### 1,23", "1", 0),
        ("#### 1 234", "1", 0),
        ("#### -5", "-5", 1),
        ("#### 5", "-5", 0),
        ("#### -5", "5", 0),
        ("#### \u22125", "-5", 1),
        ("#### -$5", "-5", 1),
        ("#### $18.00", "18", 1),
        (r"$\boxed{\$18}$", "18", 1),
        (r"\boxed{18 \text{ dollars}}", "18", 1),
        (r"\boxed{25\%}", "25", 1),
        ("#### **18**.", "18", 1),
        ("#### .5", "0.5", 1),
        ("#### 18.0000001", "18", 0),
        ("#### 9007199254740993", "9007199254740992", 0),
        ("#### 180", "18", 0),
        ("#### 18/2", "18", 0),
        ("#### 18 + 1", "18", 0),
        ("#### 18e3", "18", 0),
        ("#### 18 million", "18", 0),
        (r"\boxed{18^2}", "18", 0),
        (r"\boxed{\frac{1}{8}}", "18", 0),
        (r"\boxed{{1}{8}}", "18", 0),
        (r"\boxed{18\pi}", "18", 0),
        ("#### 18\n#### Check\nThat took 3 steps. " + "And so on. " * 999, "18", 1),
        (r"<answer>\boxed{18}", "18", 1),
        ("\\boxed{18}\n#### 1. Check", "18", 1),
        ("#### 1. Find the cost", "1", 0),
        ("#### 18 or 19", "18", 0),
        ("", "18", 0),
    ],
    ids=lambda each: str(each)[:24],
)
def test_gsm8k(completion, answer, reward):
    assert BUILT_IN["gsm8k"](completion, answer) == reward


@pytest.mark.parametrize(
    ("completion", "answer", "reward"),
    [
        (r"\boxed{0.5}", r"\frac{1}{2}", 1),
        (r"\boxed{2\sqrt{2}}", r"$\sqrt{8}$", 1),
        (r"\boxed{(x+1)^2}", r"So it is \boxed{x^2+2x+1}.", 1),
        ("#### 18", "18", 1),
        (r"\boxed{17}, no: \boxed{18}", "18", 1),
        (r"\boxed{18}, no: \boxed{17}", "18", 0),
        ("\\boxed{5}\n#### Check", "5", 1),
        ("An unfinished sentence with 18 and", "18", 0),
        ("Answer: 17\nNo.\n**Final answer:** $\\frac{36}{2}$.", "18", 1),
        ("Answer: 18\nNo.\nAnswer: 17", "18", 0),
        ("\\boxed{17}\nAnswer: 18", "18", 0),
        (r"\boxed{1}", "It is twice 1.", None),
        (r"\boxed{2^{-98}}", "2^{-99}", 0),
        (r"\boxed{0.0000001}", "0.0000002", 0),
        (r"\boxed{\frac{1}{2^{99}}}", "2^{-99}", 1),
        (r"\boxed{(1, 2)}", "1 < x < 2", 1),  # It takes an interval for an inequality, and not the other way round.
        (r"\boxed{1 < x < 2}", "(1, 2)", 0),
        (r"\boxed{\frac{(}}", "3", 0),
    ],
)
def test_math(completion, answer, reward):
    assert BUILT_IN["math"](completion, answer) == reward


@pytest.mark.parametrize(
    ("completion", "reward"),
    [
        *((each, 1) for each in ("12", "5 + 7 = 12.", "It is **12**!", "12.0", "19-12", "11,12", "so...12")),
        *((each, 0) for each in ("12, or else 13", "112", "1,012", "0.12", ".12", "12.5", "-12", "-$12", "twelve", "")),
    ],
)
def test_last_number(completion, reward):
    assert BUILT_IN["last_number"](completion, "12") == reward


def test_exact_format_and_length():
    assert [BUILT_IN["exact"](each, "007") for each in (" 007\n", r"So \boxed{007}.", "7", "a 007")] == [1, 1, 0, 0]
    assert [BUILT_IN["format"](each) for each in ("#### 3", r"\boxed{x}", "3", "#### Steps", r"\boxed{}")] == [
        1,
        1,
        0,
        0,
        0,
    ]
    assert BUILT_IN["length"]("a" * 250) == -0.25


@pytest.mark.parametrize("name", ["gsm8k", "last_number"])
def test_a_reference_that_is_no_number_is_an_error_and_no_wrong_answer(name):
    with pytest.raises(ValueError, match="is no number"):
        BUILT_IN[name]("#### 3", "three")


@given(st.text(), st.integers(-(10**9), 10**9), st.sampled_from(["{}", "{:,}"]), st.sampled_from(["", ".", ", yes"]))
def test_a_number_is_found_after_any_text(before, number, form, after):
    written = form.format(number)
    assert last_number(f"{before} {written}{after}") == Decimal(number)
    assert (
        marked_number(f"{before}\n#### {written}{after}")
        == marked_number(f"{before}\\boxed{{{written}}}{after}")
        == number
    )


@given(
    st.lists(st.sampled_from(["\\boxed{", "}", "{", "####", "-", "$", ",", ".", "1", "000", " ", "\n", "\\", "x", "٣"]))
)
def test_no_text_makes_a_grader_fail(pieces):
    for name in ("gsm8k", "last_number", "exact"):
        assert BUILT_IN[name]("".join(pieces), "1") in (0, 1)
