"""The environment's groups of flags."""

import math
from dataclasses import dataclass
from typing import Any, Literal
from urllib.parse import urlsplit

from tyro.conf import Suppress

from grpo_trainer.config.agents import AgentOptions
from grpo_trainer.config.checks import flag, in_range, is_url, json_object, require
from grpo_trainer.config.options import CodeOptions, ImageOptions, Options
from grpo_trainer.config.prompts import PromptOptions, TemplateOptions
from grpo_trainer.errors import UserError
from grpo_trainer.wire.generation import MIN_TEMPERATURE


@dataclass(frozen=True, kw_only=True)
class GraderOptions(Options):
    """The rewards."""

    reward: tuple[str, ...] = ()
    """Graders to add up, in place of the environment's: gsm8k, last_number, math, exact, format, length,
    overlong, FILE.py:FUNCTION, model:NAME, judge:RUBRIC_FILE, or a URL. The first says whether a held-out answer is
    correct."""
    reward_weights: tuple[float, ...] = ()
    """One for each. By default 1."""
    grader_workers: int = 4
    """The most processes that grade at once, and the most requests in flight to a reward service or a judge."""
    grader_timeout: float = 20.0
    """Seconds after which a grader's process is ended, and its episode has failed."""
    judge_url: str | None = None
    """The OpenAI endpoint of judge:RUBRIC_FILE, such as http://127.0.0.1:8000/v1. Its key is in JUDGE_API_KEY."""
    judge_model: str | None = None
    """The model that judges, as that endpoint names it."""
    trust_remote_code: Suppress[bool] = False
    """The command's flag of this name, for a reward model."""
    env_args: Suppress[str | None] = None
    """The command's flag of this name, for an environment's own grader."""

    def __post_init__(self) -> None:
        super().__post_init__()
        in_range(self, "grader_workers", low=1, high=1024)
        in_range(self, "grader_timeout", low=0, above=True)
        require(
            len(set(self.reward)) == len(self.reward),
            "--reward names a grader twice",
            "use --reward-weights",
            code="flag_repeated",
        )
        require(
            len(self.reward_weights) in (0, len(self.reward)) and all(map(math.isfinite, self.reward_weights)),
            f"--reward-weights needs a finite number for each of the {len(self.reward)} graders of --reward.",
            code="flag_invalid",
        )
        for spec in self.reward:
            if "://" in spec:
                is_url("reward", spec)
        if self.judge_url is not None:
            is_url("judge_url", self.judge_url, "JUDGE_API_KEY")
        has_judge = any(spec.startswith("judge:") for spec in self.reward)
        for name in ("judge_url", "judge_model"):
            if has_judge:
                require(
                    bool(getattr(self, name)), f"A judge needs {flag(name)}", "it has no default", code="flag_missing"
                )
            elif getattr(self, name) is not None:
                raise UserError(f"{flag(name)} has no judge", "add --reward judge:RUBRIC_FILE", code="flags_conflict")

    @property
    def weighted_rewards(self) -> dict[str, float]:
        return dict(zip(self.reward, self.reward_weights or [1.0] * len(self.reward), strict=True))


@dataclass(frozen=True, kw_only=True)
class DataOptions(Options):
    """The problems."""

    data: str | None = None
    """A JSONL, JSON, CSV, TSV or Parquet file; a folder with train and test files; a hub NAME or NAME:SUBSET; or
    the URL of grpo-data."""
    data_encoding: str | None = None
    """Of a text file that is neither UTF-8 nor UTF-16, such as cp1252."""
    eval_data: str | None = None
    """Held-out problems, likewise. By default the test or validation split of --data."""
    eval_fraction: float | None = None
    """The share of --data to hold out instead. Without a split it defaults to a tenth, up to 500 problems."""
    prompt_column: str | None = None
    """By default a usual name, such as prompt or question."""
    answer_column: str | None = None
    """By default a usual name, such as answer or solution. A dot reaches into an object."""

    def __post_init__(self) -> None:
        super().__post_init__()
        in_range(self, "eval_fraction", low=0, high=0.9)
        if self.data_url:
            is_url("data", self.data_url)
            require(
                urlsplit(self.data_url).path in ("", "/"),
                "A URL in --data names a grpo-data service, and has no path",
                "download the file, and give that",
                code="flag_invalid",
            )
            for name in ("data_encoding", "eval_data", "eval_fraction", "prompt_column", "answer_column"):
                require(
                    getattr(self, name) is None,
                    f"--data is a service, so give {flag(name)} to grpo-data.",
                    code="flags_conflict",
                )

    @property
    def data_url(self) -> str | None:
        return self.data if self.data and "://" in self.data else None


@dataclass(frozen=True, kw_only=True)
class SamplingOptions(Options):
    """How completions are sampled."""

    max_new_tokens: int = 256
    """The longest answer, or turn."""
    temperature: float = 1.0
    """It travels with each group, so that the trainer applies it too."""
    top_p: float = 1.0
    """Sample only from the likeliest tokens, whose probabilities add up to this. The trainer cuts likewise."""
    top_k: int = 0
    """Sample only from so many of the likeliest tokens; 0 is all. The trainer cuts likewise."""
    seed: int | None = None
    """Fixes the order of the prompts, and the random numbers. By default they differ from run to run. grpo-data
    has a seed of its own."""

    def __post_init__(self) -> None:
        super().__post_init__()
        in_range(self, "max_new_tokens", low=1)
        in_range(self, "temperature", low=MIN_TEMPERATURE)
        in_range(self, "top_p", low=0, high=1, above=True)
        in_range(self, "top_k", low=0)
        in_range(self, "seed", low=-(2**62), high=2**62)


@dataclass(frozen=True, kw_only=True)
class TaskOptions(ImageOptions, CodeOptions):
    env: str | None = None
    """arithmetic, gsm8k, dataset, calculator, shapes, FILE.py:CLASS, reasoning-gym:NAME, openenv:URL or
    verifiers:ID. By default dataset with --data, and else arithmetic."""
    env_args: str | None = None
    """A JSON object: keyword arguments for your class, or the settings of another package's environment."""
    system_prompt: str | None = None
    """It goes before every prompt, in place of any other."""
    max_prompt_tokens: int | None = None
    """Longer prompts are counted and passed over, as are those that leave no room for an answer."""
    eval_limit: int | None = None
    """Evaluate on only the first so many held-out problems. 0 evaluates on none."""
    tools: tuple[str, ...] = ()
    """What the model may call: FILE.py for its public functions, FILE.py:NAME for one function or a list, FILE.json
    for JSON schemas. They run with your rights."""
    max_turns: int = 4
    """The most turns of the model's in one episode. For an agent or verifiers, where every call is one, the
    default is 64."""
    tool_timeout: float = 300.0
    """Seconds after which a tool, a reset or a step that has not returned fails its episode, as does an agent that
    neither calls the model nor ends."""
    agents: AgentOptions = AgentOptions()
    dataset: DataOptions = DataOptions()
    prompts: PromptOptions = PromptOptions()
    template: TemplateOptions = TemplateOptions()
    graders: GraderOptions = GraderOptions()
    sampling: SamplingOptions = SamplingOptions()

    def __post_init__(self) -> None:
        super().__post_init__()
        in_range(self, "max_prompt_tokens", "max_turns", low=1)
        in_range(self, "eval_limit", low=0)
        in_range(self, "tool_timeout", low=0, above=True)
        require(
            self.system_prompt is None or not self.agents.has_agent,
            "An agent writes its own messages, so --system-prompt has no place in them",
            "put the text into the agent",
            code="flags_conflict",
        )
        require(
            not (self.tools and self.agents.has_agent),
            "An agent runs its own tools, so --tools has no place beside it",
            "choose one",
            code="flags_conflict",
        )
        self.environment_arguments()
        if self.environment.startswith("openenv:"):
            is_url("env", self.environment.removeprefix("openenv:"), None)

    def environment_arguments(self) -> dict[str, Any]:
        """What --env-args holds."""
        return json_object("env_args", self.env_args, '{"max_digits": 2}')

    @property
    def needs_reward(self) -> bool:
        """False if the trainer learns without one."""
        return True

    @property
    def environment(self) -> str:
        return self.env or ("dataset" if self.dataset.data else "arithmetic")


@dataclass(frozen=True, kw_only=True)
class GroupOptions(TaskOptions):
    group_size: int = 8
    """Answers sampled for each prompt. 1 is for an algorithm that needs no group's baseline, such as ppo."""
    weight: float = 1.0
    """This environment's share of the batches, against the other environments' weights."""
    dynamic_sampling: bool = False
    """Replace a tied group with one for the next prompt."""
    max_resamples: int = 8
    """How often, before a tied group is posted after all."""
    prompt_selection: Literal["uniform", "informative"] = "uniform"
    """informative learns from each problem's history which will tie, and from the second epoch on samples those less
    often. The training reward is then no measure of progress."""
    dry_run: bool = False
    """Print a few prompts, answers and rewards, and train nothing."""

    def __post_init__(self) -> None:
        super().__post_init__()
        in_range(self, "group_size", low=1, high=1024)
        require(
            self.group_size > 1 or not self.dynamic_sampling,
            "--dynamic-sampling would replace every group of --group-size 1, as each is tied",
            "leave it out",
            code="flags_conflict",
        )
        require(
            self.group_size > 1 or not self.selects_prompts,
            "--prompt-selection informative would find every problem tied, with --group-size 1",
            "leave it out",
            code="flags_conflict",
        )
        in_range(self, "weight", low=0.01, high=1e9)
        in_range(self, "max_resamples", low=1)

    @property
    def selects_prompts(self) -> bool:
        return self.prompt_selection == "informative"
