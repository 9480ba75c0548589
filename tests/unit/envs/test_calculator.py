"""The calculator's arithmetic."""

from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from grpo_trainer.envs.calculator import calculate

NUMBERS = st.integers(0, 99).map(lambda each: (str(each), Fraction(each)))


def combined(parts):
    def join(left, sign, right):
        values = {"+": left[1] + right[1], "-": left[1] - right[1], "*": left[1] * right[1]}
        return f"({left[0]} {sign} {right[0]})", values[sign]

    return st.builds(join, parts, st.sampled_from("+-*"), parts)


@given(st.recursive(NUMBERS, combined, max_leaves=12))
def test_the_calculator_is_exact(case):
    assert calculate(case[0]) == str(case[1])


@pytest.mark.parametrize(
    ("expression", "value"),
    [("2 + 3 * 4", "14"), ("-(1 - 4) / 2", "1.5"), ("(0.1 + 0.2) * 10", "3"), ("1/3", "0.3333333333"), ("1/0", "error")]
    + [
        (each, "error") for each in ("__import__('os')", "9**9**9", "7//2", "()", "...", "1 2", "", "(" * 199, "(1)(2)")
    ],
)
def test_the_calculator_does_arithmetic_and_nothing_else(expression, value):
    assert calculate(expression).partition(":")[0] == value


@given(st.text("0123456789+-*/(). ", max_size=220))
def test_no_expression_makes_the_calculator_fail(expression):
    assert calculate(expression)
