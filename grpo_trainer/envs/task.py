"""Puts together what the flags ask for: an environment, its problems, and its graders."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

import msgspec

from grpo_trainer.base.user_code import load_name
from grpo_trainer.config.tasks import TaskOptions
from grpo_trainer.data.images import IMAGES_FOUND
from grpo_trainer.data.sources import has_images
from grpo_trainer.data.tables import LazyList
from grpo_trainer.envs.adapters.adapter import Adapter
from grpo_trainer.envs.adapters.openenv import OpenEnv
from grpo_trainer.envs.adapters.reasoning_gym import ReasoningGym
from grpo_trainer.envs.adapters.verifiers import Verifiers
from grpo_trainer.envs.arithmetic import Arithmetic
from grpo_trainer.envs.base import Environment, MultiTurnEnvironment
from grpo_trainer.envs.calculator import Calculator
from grpo_trainer.envs.dataset import Dataset, Gsm8k, no_answer_column
from grpo_trainer.envs.prompts import PROBLEMS_CHECKED
from grpo_trainer.envs.shapes import Shapes
from grpo_trainer.errors import UserError
from grpo_trainer.grading.graders import BUILT_IN as GRADERS
from grpo_trainer.grading.graders import COMPARING
from grpo_trainer.grading.references import References, require_answers
from grpo_trainer.grading.specs import ENVIRONMENT
from grpo_trainer.net.client import Client
from grpo_trainer.wire.problems import DatasetInfo, Problem

BUILT_IN: dict[str, Callable[..., Environment]] = {
    "arithmetic": Arithmetic,
    "calculator": Calculator,
    "dataset": Dataset,
    "gsm8k": Gsm8k,
    "shapes": Shapes,
}
ADAPTERS: dict[str, Callable[[str, TaskOptions], Environment]] = {
    "openenv": OpenEnv,
    "reasoning-gym": ReasoningGym,
    "verifiers": Verifiers,
}
"""Others' environments, by what --env has before its colon."""
GENERATED_CHECKED = 4
WITH_IMAGES_CHECKED = 20


@dataclass(frozen=True)
class Task:
    """An environment with its problems and its graders."""

    name: str
    environment: Environment
    train: Sequence[Problem]
    """A file's problems are made as they are asked for. With a service, there is only one example."""
    held_out: list[Problem]
    graders: dict[str, float]
    """Their weights. The first says whether an answer is correct."""
    service: DatasetInfo | None = None
    """What grpo-data says of the problems that it holds."""
    column_uses: dict[str, str] = field(default_factory=dict)
    """What each of a file's columns is used as, or "" if it is only offered to graders."""
    has_rewards: bool = True
    """False if no grader, step or agent can give one. Such a task is only for a teacher, and is not evaluated."""

    @property
    def train_count(self) -> int:
        return self.service.count if self.service else len(self.train)

    @property
    def is_generated(self) -> bool:
        """True if each training problem is made when it is asked for, which may take a second."""
        return isinstance(self.environment, ReasoningGym)

    def first_problems(self, is_held_out: bool = False) -> Iterator[Problem]:
        """Those that are looked at before any is posed."""
        most = GENERATED_CHECKED if self.is_generated and not is_held_out else PROBLEMS_CHECKED
        with_images = 0
        for problem in islice(self.held_out if is_held_out else self.train, most):
            yield problem
            if (with_images := with_images + bool(problem.image_urls)) == WITH_IMAGES_CHECKED:
                return

    def place(self, index: int, is_held_out: bool) -> str:
        """Names one of the problems, for a message."""
        if isinstance(self.environment, Dataset):
            return self.environment.place(index, is_held_out)
        return f"{self.name}, {'held-out ' * is_held_out}problem {index + 1}"


def load_task(options: TaskOptions, graded: bool = True, sees_images: Callable[[], bool] = lambda: False) -> Task:
    """Unless `graded`, it may be left without a grader. `sees_images` is asked if data has some and no flag says."""
    try:
        return _load_task(options, graded)
    except UserError as error:
        if error.code != IMAGES_FOUND:
            raise
    return _load_task(options.with_flags(images=sees_images()), graded)


def task_has_images(options: TaskOptions) -> bool:
    """True if a vision model would be shown images in the task's problems. Others' environments are not asked."""
    if options.dataset.data and not options.dataset.data_url:
        return has_images(options.dataset, options.prompts.prompt_format == "continue")
    if options.environment.partition(":")[0] in (*ADAPTERS, "gsm8k"):
        return False
    return any(each.image_urls for each in load_task(options, graded=False).first_problems())


def _load_task(options: TaskOptions, graded: bool) -> Task:
    if options.dataset.data_url:
        return _served_task(options, options.dataset.data_url)
    given, has_agent = options.environment, options.agents.has_agent
    graded = graded and options.needs_reward and not has_agent  # An agent may return its own reward.
    environment = _environment(given, options, graded)
    train, held_out = (_checked(each) for each in (environment.train_problems(), environment.eval_problems()))
    if not train:
        raise UserError(
            "The environment has no problems to train on", "make train_problems() return some", code="no_problems"
        )
    graders = options.graders.weighted_rewards or dict.fromkeys(environment.graders, 1.0)
    if not graders and type(environment).reward is not Environment.reward:
        graders = {ENVIRONMENT + given: 1.0}
    has_rewards = bool(graders) or has_agent or isinstance(environment, MultiTurnEnvironment | Adapter)
    if graded and not has_rewards:
        raise UserError(f"{given} has no grader", "define reward in it, or pass --reward", code="no_grader")
    graders |= {spec: 0.0 for spec in getattr(environment, "watched", ()) if spec not in graders}
    name = (
        _name_of(Path(options.dataset.data))
        if given == "dataset" and options.dataset.data
        else environment.task_name
        if isinstance(environment, Adapter)
        else given.rpartition(":")[2]
    )
    uses = environment.column_uses() if isinstance(environment, Dataset) else {}
    return Task(name, environment, train, list(held_out[: options.eval_limit]), graders, None, uses, has_rewards)


def _served_task(options: TaskOptions, url: str) -> Task:
    if options.environment not in ("dataset", "gsm8k"):
        raise UserError(
            f"{options.environment} has problems of its own", "for --data, pass --env dataset", code="flags_conflict"
        )
    _refuse_arguments(options)
    found: DatasetInfo = Client("grpo-data", url).call_patiently("GET", "/catalogue", reply_type=DatasetInfo)
    if options.environment not in ("dataset", found.env):
        raise UserError(
            f"grpo-data at {url} poses its problems as {found.env}",
            f"give it --env {options.env}",
            code="flags_conflict",
        )
    # A service may choose among our graders, and never a file to run.
    graders = options.graders.weighted_rewards or {
        name: weight for name, weight in found.graders.items() if name in GRADERS
    }
    has_rewards = bool(graders) or options.agents.has_agent
    if options.needs_reward and not has_rewards:
        raise UserError(
            f"No built-in grader suits the answers of grpo-data at {url}", "pass --reward", code="no_grader"
        )
    example, held_out = found.example, found.held_out
    answers = [each.answer for each in (example, *held_out)]
    if not any(answers) and graders.keys() & set(COMPARING):
        raise no_answer_column(f"a problem of {url}")
    require_answers(References(answers, lambda _: f"a problem of {url}"), set(graders))
    return Task(found.name, _Served(), [example], held_out[: options.eval_limit], graders, found, {}, has_rewards)


class _Served(Environment):
    def train_problems(self) -> Sequence[Problem]:
        return []


def _name_of(data: Path) -> str:
    return data.resolve().parent.name if data.stem.lower() == "train" else data.stem


def _environment(name: str, options: TaskOptions, graded: bool) -> Environment:
    kind, _, rest = name.partition(":")
    if kind in ADAPTERS and rest:
        _refuse_data(name, options)
        return ADAPTERS[kind](rest, options)
    found = BUILT_IN.get(name) or load_name(name, "--env", [*BUILT_IN, *(f"{each}:..." for each in ADAPTERS)])
    if not (inspect.isclass(found) and issubclass(found, Environment)):
        raise UserError(
            f"{name} is no subclass of grpo_trainer.envs.Environment", "check --env", code="not_an_environment"
        )
    if inspect.isabstract(found):
        raise UserError(
            f"{name} is incomplete",
            f"define {' and '.join(sorted(found.__abstractmethods__))} in it",
            code="not_an_environment",
        )
    if issubclass(found, Dataset):
        _refuse_arguments(options)
        return found(options, graded)
    _refuse_data(name, options)
    signature, arguments = inspect.signature(found), options.environment_arguments()
    try:
        signature.bind(**arguments)
    except TypeError as error:
        remedy = f"it takes {', '.join(signature.parameters) or 'no arguments'}"
        raise UserError(f"--env-args does not suit {name} ({error})", remedy, code="env_args_invalid") from None
    return found(**arguments)


def _refuse_arguments(options: TaskOptions) -> None:
    if options.environment_arguments():
        raise UserError(f"--env {options.environment} takes no --env-args", "leave them out", code="env_args_invalid")


def _refuse_data(name: str, options: TaskOptions) -> None:
    if options.dataset.data or options.dataset.eval_data:
        raise UserError(
            f"{name} has problems of its own",
            "for --data and --eval-data, pass --env dataset or gsm8k",
            code="flags_conflict",
        )


def _checked(problems: Sequence[Problem]) -> Sequence[Problem]:
    if isinstance(problems, LazyList):  # A file's rows have been checked.
        return problems
    listed = list(problems)
    for each in listed:
        if not isinstance(each, Problem):
            raise UserError(
                f"The environment gave {each!r:.60} as a problem",
                "wrap each in Problem(prompt, answer)",
                code="problem_invalid",
            )
        try:
            msgspec.json.encode(each)
        except (TypeError, ValueError, RecursionError) as error:
            raise UserError(
                f"A problem cannot be sent to a grader ({error})", "keep to JSON's values", code="problem_invalid"
            ) from None
    return listed
