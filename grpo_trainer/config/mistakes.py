"""Finds the flag that a user meant."""

import difflib
from collections.abc import Iterable

from grpo_trainer.config.fields import flags_of, passes_flags_on
from grpo_trainer.config.options import Options
from grpo_trainer.errors import UserError

_ELSEWHERE = {
    "--learning-rate": "--lr",
    "--steps": "--training-steps",
    "--max-steps": "--training-steps",
    "--num-train-epochs": "--epochs",
    "--output-dir": "--save-path",
    "--dataset": "--data",
    "--train-dataset": "--data",
    "--reward-funcs": "--reward",
    "--num-generations": "--group-size",
    "--max-completion-length": "--max-new-tokens",
    "--lora": "--weight-bridge-mode lora_only",
    "--use-peft": "--weight-bridge-mode lora_only",
    "--lora-rank": "--lora-r",
}
"""What other trainers call our flags."""
_VLLMS_OWN = ("--ubatch-size",)
"""Those that only look mistyped."""
_LIKE, _VERY_LIKE = 0.78, 0.87


def refuse_mistyped(config_type: type[Options], command: str, words: Iterable[str], place: str = "") -> None:
    """A flag that is not ours may be vLLM's, so where those are passed on, it has to be very like one of ours."""
    known = [*_names(config_type), *_VLLMS_OWN]
    for name in (word.partition("=")[0] for word in words if word.startswith("--")):
        if name.replace("_", "-") not in known and (
            meant := closest_flag(config_type, name, may_be_vllms=passes_flags_on(config_type))
        ):
            raise UserError(f"{place}{command} has no flag {name}", f"did you mean {meant}?", code="flag_unknown")


def closest_flag(config_type: type[Options], name: str, may_be_vllms: bool = False) -> str | None:
    """The flag that a mistyped name was most likely meant to be."""
    known, name = _names(config_type), name.lower().replace("_", "-")
    if _ELSEWHERE.get(name, "").partition(" ")[0] in known:
        return _ELSEWHERE[name]
    # In a short name, two swapped letters cost more likeness than the cutoff allows.
    swapped = [each for each in known if sorted(each) == sorted(name)]
    close = swapped or difflib.get_close_matches(name, known, n=1, cutoff=_VERY_LIKE if may_be_vllms else _LIKE)
    return close[0] if close else None


def _names(config_type: type[Options]) -> list[str]:
    flags = flags_of(config_type)
    undoing = [f"--no-{name[2:]}" for each in flags if each.type is bool for name in each.names]
    return [*(name for each in flags for name in each.names), *undoing, "--config", "--help", "--version"]
