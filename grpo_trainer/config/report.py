"""The flags of grpo-report."""

from dataclasses import dataclass
from pathlib import Path

from tyro.conf import Positional

from grpo_trainer.config.checks import require
from grpo_trainer.config.options import Options


@dataclass(frozen=True, kw_only=True)
class ReportConfig(Options):
    """Draw one run, or compare several, in an HTML file that works offline. A run need not have finished."""

    runs: Positional[tuple[Path, ...]] = ()
    """Run directories, as --save-path named them."""
    output: Path | None = None
    """The file to write. By default report.html: in the run directory, or for several runs, in this folder."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            bool(self.runs),
            "There is no run to draw",
            "name its directory, as in: grpo-report runs/sums",
            code="flag_missing",
        )
