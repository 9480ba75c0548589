"""What a checkpoint says of itself. It is read without torch, so that a resume that cannot work fails at once."""

import secrets
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import msgspec

from grpo_trainer.base.model_files import canonical_name, fingerprint
from grpo_trainer.config.checks import flag
from grpo_trainer.config.roles import RunConfig, TrainConfig
from grpo_trainer.errors import UserError
from grpo_trainer.wire.episodes import Group
from grpo_trainer.wire.problems import DataPosition, record_indices
from grpo_trainer.wire.weights import WeightVersion

FORMAT_VERSION = 1
ABOUT_FILE = "grpo_trainer.json"
_LORA_SETTINGS = ("lora_r", "lora_alpha", "lora_target_modules", "lora_layer_indices")


class Progress(msgspec.Struct, kw_only=True):
    """How far a run has come. It is stored with each checkpoint."""

    format_version: int
    base_model: str
    base_fingerprint: str
    settings: dict[str, Any]
    """Those that give the stored tensors their meaning."""
    seed: int
    run_id: str
    step: Annotated[int, msgspec.Meta(ge=0)] = 0
    weight_version: WeightVersion | None = None
    """None for weights between two published versions."""
    resumes_as: Annotated[int, msgspec.Meta(ge=0)] = 0
    """The number that a resumed run gives these weights."""
    loss_scale: float = 1.0
    dropped_groups: int = 0
    data_positions: list[DataPosition] = []
    file_sizes: dict[str, int] = {}

    @classmethod
    def at_start(cls, config: TrainConfig) -> "Progress":
        return cls(
            format_version=FORMAT_VERSION,
            base_model=canonical_name(config.model_name),
            base_fingerprint=fingerprint(config.model_name),
            settings=_settings(config),
            seed=secrets.randbits(48) if config.seed is None else config.seed,
            run_id=secrets.token_hex(8),
        )

    def advance(self, step: int, groups: list[Group], dropped_groups: int) -> None:
        """Note that a step has trained on these groups."""
        self.step, self.dropped_groups = step, dropped_groups
        for group in groups:
            if group.data_indices and not group.replayed:
                record_indices(self.data_positions, group.env_name or "", group.data_indices)


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint that a run can go on from."""

    folder: Path
    progress: Progress


def read_checkpoint(folder: Path, config: TrainConfig | RunConfig) -> Checkpoint:
    """Fails unless it is whole, and a run with this config can go on from it."""

    def refusal(
        cause: str, remedy: str = "if it is damaged, move it away, so that the one before is the newest"
    ) -> UserError:
        return UserError(f"Cannot resume from {folder}: {cause}", remedy, code="cannot_resume")

    try:
        fields = msgspec.json.decode((folder / ABOUT_FILE).read_bytes(), type=dict[str, Any])
        if (version := fields.get("format_version")) != FORMAT_VERSION:
            raise refusal(f"it has format {version}, and this release reads {FORMAT_VERSION}", "upgrade it")
        progress = msgspec.convert(fields, Progress)
        for name, size_bytes in progress.file_sizes.items():
            if (found := (folder / name).stat().st_size) != size_bytes:
                raise refusal(f"{name} has {found} bytes of {size_bytes}")
    except OSError as error:
        raise refusal(f"{Path(error.filename).name} cannot be read ({error.strerror})") from None
    except (msgspec.MsgspecError, UnicodeDecodeError) as error:
        raise refusal(f"its {ABOUT_FILE} is damaged ({error})") from None

    if progress.base_fingerprint != fingerprint(config.model_name):
        raise refusal(f"its run began from other weights, those of '{progress.base_model}'", "give them as --model")
    for name, value in _settings(config).items():
        if (stored := progress.settings.get(name)) != value:
            if name == "lora":
                raise refusal(f"it was trained {'with' if stored else 'without'} LoRA", "change --weight-bridge-mode")
            raise refusal(f"its {flag(name)} was {stored}, not {value}", "give the same")
    branches = folder.absolute().parent.resolve() != config.records.save_path.resolve()
    if progress.step + branches > config.training_steps:
        raise refusal(f"it is at step {progress.step}", "raise --training-steps")
    progress.base_model = canonical_name(config.model_name)
    if branches:
        progress.run_id = secrets.token_hex(8)
    if (seed := config.flag_values()["seed"]) not in (None, progress.seed):
        progress.seed, progress.data_positions = seed, []
    return Checkpoint(folder, progress)


def _settings(config: TrainConfig | RunConfig) -> dict[str, Any]:
    names = ("optimizer", "train_layer_indices", *(_LORA_SETTINGS if config.uses_lora else ()))
    values = {"lora": config.uses_lora} | {name: config.flag_values()[name] for name in names}
    return msgspec.json.decode(msgspec.json.encode(values))
