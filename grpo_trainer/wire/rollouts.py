"""The messages of the rollout API. Fields that Atropos lacks are optional."""

from typing import Annotated

from msgspec import Meta, Struct

from grpo_trainer.wire import limits
from grpo_trainer.wire.problems import DataPosition
from grpo_trainer.wire.ties import DataName, TieHistory
from grpo_trainer.wire.weights import WeightVersion

LONG_POLL_SECONDS = 2.0

API_NAME = "grpo-api"
"""The message at `/`, which tells our API from Atropos's."""

_Count = Annotated[int, Meta(ge=1, lt=2**31)]
_Index = Annotated[int, Meta(ge=0, lt=2**31)]


class Registration(Struct, kw_only=True):
    """A trainer's settings."""

    batch_size: Annotated[int, Meta(ge=1, le=limits.SEQUENCES_A_STEP)]
    """Episodes a step."""
    max_token_len: int
    wandb_group: str | None = None
    wandb_project: str | None = None
    checkpoint_dir: str = ""
    save_checkpoint_interval: int = -1
    starting_step: _Index = 0
    num_steps: int = -1
    weight_version: WeightVersion | None = None
    """None for a trainer that publishes no versions; it loses nothing to staleness."""
    max_staleness: _Index = 1
    steps_per_publish: _Count = 1
    vocab_size: _Count | None = None
    """Where given, the API refuses every group that our trainer could not learn from."""
    min_envs: _Count = 1
    data_positions: list[DataPosition] = []
    """Where the environments of a resumed run go on."""
    tie_histories: dict[str, TieHistory] = {}
    """Which of their problems had tied by then."""
    only_evaluates: bool = False
    """True for a trainer that takes no batches, as under SFT. Environments then get no room."""
    takes_images: bool = False
    """True for a trainer that gets a group's images by reference, and fetches each from /image."""


class ImageRequest(Struct):
    reference: str


class Greeting(Struct):
    message: str


class RunInfo(Struct):
    """Both are -1 until a trainer registers."""

    batch_size: int
    max_token_len: int


class QueueStatus(Struct):
    """Counts are in groups: accepted = trained + queued + the sum of dropped."""

    current_step: int
    queue_size: int
    """Those that wait for a batch. `queued` adds those in batches that are not yet acknowledged."""
    weight_version: WeightVersion | None
    finished: bool
    accepted: int
    trained: int
    queued: int
    dropped: dict[str, int]
    version_estimated: int
    duplicates: int
    replayed: int
    environments: list[str]


class BatchRequest(Struct):
    wait: bool = False
    """Hold the request for a moment if there is no batch yet."""
    attempt: str | None = None
    """Where given, the request is refused once another trainer has registered."""
    step: _Index | None = None
    """Where given, the batch is kept until it is acknowledged, and asking again gives the same one."""
    start: _Index | None = None
    """Where given, the reply is one page of the step's batch: a few megabytes of groups, from this one on."""
    preview: _Index | None = None
    """Where given, a reply without a batch has a page of the groups that wait for one, from this one on."""


class Acknowledgement(Struct):
    step: _Index
    """The batches up to this step have been trained on."""
    attempt: str | None = None


class EnvRegistration(Struct):
    """What an environment tells the rollout API of itself."""

    group_size: Annotated[int, Meta(ge=1, le=limits.SEQUENCES_A_GROUP)]
    max_token_length: int = -1
    desired_name: Annotated[str, Meta(max_length=4096)] | None = None
    weight: Annotated[float, Meta(ge=-1e9, le=1e9)] = 1.0
    min_batch_allocation: Annotated[float, Meta(ge=0, le=1)] | None = None
    evaluates: bool = False
    instance: str | None = None
    """A restarted environment gives the same, and so takes its own place at once."""


class EnvAdmission(Struct, omit_defaults=True):
    """The answer to a registration. It has no `env_id` until there is a trainer."""

    status: str
    env_id: int | None = None
    wandb_name: str | None = None
    checkpoint_dir: str | None = None
    starting_step: int | None = None
    checkpoint_interval: int | None = None
    num_steps: int | None = None


class EnvReference(Struct):
    env_id: int


class EnvStatus(Struct):
    """The figures from which an Atropos environment works out how much to sample."""

    current_step: int
    queue_size: int
    self_queue_size: int
    max_group_size: int
    unallocated_fraction: float
    env_weight: float


class ReserveRequest(Struct):
    """Asks for room in the queue. It is also an environment's heartbeat."""

    env_id: int
    holding: list[str]
    """The groups that it is still working on. Any other reservation of its own is given back."""
    limit: Annotated[int, Meta(ge=0, le=limits.SEQUENCES_A_STEP)]
    """How many more it can take."""
    evaluating: str | None = None
    """The evaluation that it is working on."""
    attempt: str | None = None
    """The trainer that it last worked for."""
    seed: int | None = None
    """Of its order of problems."""
    shares_order: bool = False
    """True if the replicas of this environment share one grpo-data order."""
    selects_from: DataName | None = None
    """Under --prompt-selection informative: the problems whose histories it wants with its room."""


class Reservation(Struct):
    """The work that the rollout API gives an environment."""

    group_ids: list[str]
    max_token_len: int
    attempt: str | None = None
    """The server must hold this trainer's weights."""
    evaluation_id: str | None = None
    """Set when the trainer waits for an evaluation that this environment has not begun."""
    finished: bool = False
    data_position: DataPosition | None = None
    """For an environment that is new to a resumed trainer."""
    version_number: int = 0
    """A server with older weights must not answer."""
    step: int = 0
    """How many steps the trainer has finished."""
    tie_history: TieHistory | None = None
    """With `group_ids`, for an environment that has asked for it."""


class EvaluationRequest(Struct):
    evaluation_id: str


class ProblemResult(Struct, omit_defaults=True):
    """How one held-out problem went."""

    id: Annotated[str, Meta(max_length=200)]
    """The same in every evaluation that poses this problem, and grades it in this way."""
    scores: Annotated[list[Annotated[float, Meta(ge=-1e30, le=1e30)] | None], Meta(min_length=1)]
    """The first grader's, for each episode. None for one that was broken off, or that it did not apply to."""
    failed: _Index = 0
    """In how many of the episodes a tool or a grader failed."""
    prompt: str | None = None
    reference: str | None = None
    answer: str | None = None
    """The three are for display, and may be shortened or left out. The answer is that of the first episode."""
    cut_off: bool = False
    """True if a limit of length or of turns ended that episode."""
    thumbnails: list[str] = []
    """Small copies of its first images, as data: URLs."""

    @property
    def correct(self) -> int:
        """How many of the episodes were correct."""
        return sum((score or 0) >= 1 for score in self.scores)


class EvaluationResult(Struct):
    """One environment's score on its held-out problems."""

    env_id: int
    evaluation_id: str
    correct: Annotated[int, Meta(ge=0)]
    total: _Count
    """Of the problems that the first grader applied to."""
    env_name: str = ""
    part_means: dict[str, float] = {}
    grader_errors: _Index = 0
    failed: _Index = 0
    """How many episodes were broken off, and so count as wrong."""
    problems: list[ProblemResult] = []
    """Without them, the environment has no part in the verdict."""
    flags: dict[str, str] = {}
    """Those that shape its answers. The verdict names any that has changed."""


class EvaluationReply(Struct):
    results: list[EvaluationResult] | None
    """None while some are awaited; empty if no environment evaluates."""
    waiting_for: str | None = None
