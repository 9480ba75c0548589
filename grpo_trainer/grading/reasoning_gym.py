"""reasoning-gym's tasks and their own graders."""

import ast
import difflib
from collections.abc import Callable
from typing import Any

import msgspec

from grpo_trainer.errors import UserError

LARGEST_SIZE = 10**7
"""An epoch's order is shuffled whole."""
Entry = dict[str, Any]
"""One of a task's problems: `question`, `answer` and `metadata`."""


def open_dataset(name: str, settings: dict[str, Any]) -> Any:
    """The package's generator of a task's entries."""
    try:
        from reasoning_gym.composite import DatasetSpec
        from reasoning_gym.factory import DATASETS, create_dataset
    except ImportError as error:
        raise UserError(
            f"reasoning-gym is not installed ({error})", "run pip install reasoning-gym", code="not_installed"
        ) from None
    if name not in DATASETS:
        closest = difflib.get_close_matches(name, DATASETS, 5, cutoff=0)
        raise UserError(
            f"reasoning-gym has no task '{name}'", f"the closest are {', '.join(closest)}", code="flag_invalid"
        )
    try:
        if type(size := settings["size"]) is not int or size > LARGEST_SIZE:
            raise ValueError(f"size must be a whole number up to {LARGEST_SIZE}")
        if name == "composite":
            parts = [DatasetSpec(**{"weight": 1, "config": {}} | each) for each in settings.get("datasets", ())]
            settings = settings | {"datasets": parts}
        return create_dataset(name, **settings)
    except (AssertionError, TypeError, ValueError) as error:
        raise UserError(
            f"reasoning-gym's {name} refuses --env-args ({error})",
            f"it takes {', '.join(DATASETS[name][1].__dataclass_fields__)}",
            code="env_args_invalid",
        ) from None


def columns_of(entry: Entry) -> dict[str, Any]:
    """An entry as a problem's columns: `metadata` for users' graders, and `entry` for the task's own.

    That one is a Python literal. JSON would make lists of tuples, and ARC's grader would then pass no answer.
    """
    literal = _literal(entry)
    return {"metadata": msgspec.json.decode(msgspec.json.encode(literal["metadata"])), "entry": repr(literal)}


def load_scorer(name: str, settings: dict[str, Any]) -> Callable[..., float]:
    """The task's grader, as a reward function."""
    dataset = open_dataset(name, settings | {"seed": 0, "size": 10})  # Some tasks make all their entries at once.
    from reasoning_gym.utils import extract_answer

    def score(completion: str, entry: str) -> float:
        tagged, problem = extract_answer(completion), ast.literal_eval(entry)
        try:
            return dataset.score_answer(completion.strip() if tagged is None else tagged, problem)
        except Exception:
            # Some graders raise on an answer that they cannot parse, and a run of such failures would end the training.
            # So it counts as no answer. A grader that is broken raises on that too, or is noticed by the trial.
            return dataset.score_answer(None, problem)

    return score


def _literal(value: Any) -> Any:
    if isinstance(value, dict):
        return {_literal(key): _literal(each) for key, each in value.items()}
    if type(value) in (list, tuple, set):
        return type(value)(map(_literal, value))
    return value.tolist() if hasattr(value, "tolist") else msgspec.to_builtins(value, enc_hook=str)
