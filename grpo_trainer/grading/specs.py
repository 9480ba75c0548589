"""The ways that --reward names a grader."""

from pathlib import Path

from grpo_trainer.base.model_files import require_model
from grpo_trainer.errors import UserError
from grpo_trainer.grading.graders import BUILT_IN

MODEL = "model:"
ENVIRONMENT = "environment:"
"""Private: the reward method of the class that --env names."""
REFERENCE_GRADERS = ("gsm8k", "last_number", "math", "exact")
"""The built-in ones that compare a completion with the reference answer."""


def is_url(spec: str) -> bool:
    return spec.startswith(("http://", "https://"))


def label(spec: str) -> str:
    """Its name in the metrics."""
    return "service" if is_url(spec) else "model" if spec.startswith(MODEL) else spec.rpartition(":")[2]


def require_grader(spec: str) -> None:
    """What can be checked without loading it."""
    file = spec.removeprefix(ENVIRONMENT).rpartition(":")[0]
    if spec.startswith(MODEL):
        require_model(spec.removeprefix(MODEL))
    elif not (spec in BUILT_IN or is_url(spec) or file.endswith(".py")):
        raise UserError(
            f"--reward is '{spec}'",
            f"give {', '.join(BUILT_IN)}, FILE.py:FUNCTION, model:NAME, or a URL",
            code="flag_invalid",
        )
    elif file.endswith(".py") and not Path(file).is_file():
        raise UserError(f"There is no file {file}", "check the path given to --reward", code="file_missing")
