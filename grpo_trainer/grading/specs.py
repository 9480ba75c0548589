"""The ways that --reward names a grader."""

import json
from pathlib import Path

from grpo_trainer.base.model_files import require_model
from grpo_trainer.errors import UserError
from grpo_trainer.grading.graders import BUILT_IN

MODEL = "model:"
JUDGE = "judge:"
REASONING_GYM = "reasoning-gym:"
ENVIRONMENT = "environment:"
"""Private: the reward method of the class that --env names."""


def is_url(spec: str) -> bool:
    return spec.startswith(("http://", "https://"))


def label(spec: str) -> str:
    """Its name in the metrics."""
    if spec.startswith((MODEL, JUDGE)):
        return spec.partition(":")[0]
    return "service" if is_url(spec) else spec.rpartition(":")[2]


def read_rubric(spec: str) -> str:
    """The text of the file that judge:RUBRIC_FILE names."""
    path, remedy = spec.removeprefix(JUDGE), "give judge: a text file, in UTF-8, that says what a good episode is"
    try:
        content = Path(path).read_bytes()
        rubric = content.decode(json.detect_encoding(content)).replace("\r\n", "\n").replace("\r", "\n").strip()
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read the rubric '{path}' ({error})", remedy, code="file_unreadable") from None
    if not rubric or "\0" in rubric:
        raise UserError(f"The rubric {path} holds no text in UTF-8", remedy, code="file_unreadable")
    return rubric


def require_grader(spec: str) -> None:
    """What can be checked without loading it."""
    file = spec.removeprefix(ENVIRONMENT).rpartition(":")[0]
    if spec.startswith(MODEL):
        require_model(spec.removeprefix(MODEL))
    elif spec.startswith(JUDGE):
        read_rubric(spec)
    elif not (spec in BUILT_IN or is_url(spec) or spec.startswith(REASONING_GYM) or file.endswith(".py")):
        raise UserError(
            f"--reward is '{spec}'",
            f"give {', '.join(BUILT_IN)}, FILE.py:FUNCTION, model:NAME, judge:RUBRIC_FILE, or a URL",
            code="flag_invalid",
        )
    elif file.endswith(".py") and not Path(file).is_file():
        raise UserError(f"There is no file {file}", "check the path given to --reward", code="file_missing")
