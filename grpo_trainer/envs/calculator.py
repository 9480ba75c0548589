"""Arithmetic with a tool: the example of a multi-turn environment."""

import ast
import operator
import random
import re
from fractions import Fraction

from grpo_trainer.envs.base import MultiTurnEnvironment, Step
from grpo_trainer.grading.answers import marked_number
from grpo_trainer.wire.problems import Messages, Problem

LONGEST_EXPRESSION = 200
HELD_OUT = 100
OPENING: Messages = [
    {"role": "system", "content": "Call the calculator with <calc>EXPRESSION</calc>. End with #### and the number."},
    {"role": "user", "content": "What is 12 * 34 + 5?"},
    {"role": "assistant", "content": "<calc>12 * 34 + 5</calc>"},
    {"role": "user", "content": "Result: 413"},
    {"role": "assistant", "content": "#### 413"},
]
_CALL = re.compile(r"<calc>((?:(?!<calc>).)*?)</calc>", re.DOTALL)
_BINARY = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}


class Calculator(MultiTurnEnvironment):
    """Arithmetic that the model may hand to a calculator."""

    graders = ("gsm8k",)
    stop = ("</calc>",)

    def __init__(self) -> None:
        numbers = random.Random(0).sample(range(90**3), 2000 + HELD_OUT)
        terms = [(10 + each % 90, 10 + each // 90 % 90, 10 + each // 8100) for each in numbers]
        self._problems = [Problem(f"What is {a} * {b} + {c}?", str(a * b + c)) for a, b, c in terms]

    def train_problems(self) -> list[Problem]:
        return self._problems[HELD_OUT:]

    def eval_problems(self) -> list[Problem]:
        return self._problems[:HELD_OUT]

    def reset(self, problem: Problem) -> Messages:
        return [*OPENING, *problem.messages]

    def step(self, completion: str) -> Step:
        if call := _CALL.search(completion):
            return Step(f"Result: {calculate(call[1])}")
        return Step(None if marked_number(completion) is not None else "Call the calculator, or end with ####.")


def calculate(expression: str) -> str:
    """The value, or what is wrong. The text is parsed, and never run."""
    text = expression.strip()
    if len(text) > LONGEST_EXPRESSION or not re.fullmatch(r"[-+*/(). 0-9]+", text):
        return f"error: use numbers, + - * / and brackets, in up to {LONGEST_EXPRESSION} characters"
    try:
        value = _value(ast.parse(text, mode="eval").body, text)
    except ZeroDivisionError:
        return "error: division by zero"
    except (SyntaxError, ValueError):
        return "error: that is no expression"
    return str(value) if value.denominator == 1 else f"{float(value):.10g}"


def _value(node: ast.expr, text: str) -> Fraction:
    match node:
        case ast.Constant(value=int() | float()):
            return Fraction(text[node.col_offset : node.end_col_offset])  # From the digits, so that 0.1 is exact.
        case ast.UnaryOp(op=ast.USub() | ast.UAdd() as sign, operand=operand):
            return _value(operand, text) * (-1 if isinstance(sign, ast.USub) else 1)
        case ast.BinOp(left=left, op=op, right=right) if type(op) in _BINARY:
            return _BINARY[type(op)](_value(left, text), _value(right, text))
    raise ValueError
