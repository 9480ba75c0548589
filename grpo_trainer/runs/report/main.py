"""grpo-report, and the report that a run leaves at its end."""

import logging
import os
from contextlib import suppress
from pathlib import Path

from grpo_trainer.config.report import ReportConfig
from grpo_trainer.errors import UserError
from grpo_trainer.runs.report.records import METRICS, read_run

log = logging.getLogger(__name__)

FILE_NAME = "report.html"


def main(config: ReportConfig) -> None:
    given = (each.parent if each.name == METRICS else each for each in config.runs)
    folders = list({each.resolve(): each for each in given}.values())
    output = config.output or (folders[0] if len(folders) == 1 else Path()) / FILE_NAME
    print(_draw(folders, output / FILE_NAME if output.is_dir() else output))


def write_report(run_dir: Path) -> None:
    """Never raises, as a run's result is worth more than its picture."""
    try:
        log.info("the report is in %s", _draw([run_dir], run_dir / FILE_NAME))
    except Exception as error:
        cause = str(error) if isinstance(error, UserError) else repr(error)
        log.warning("there is no new report; try grpo-report %s. The cause: %s", run_dir, cause)


def _draw(folders: list[Path], output: Path) -> Path:
    try:
        runs = [read_run(folder, name) for folder, name in zip(folders, _names(folders), strict=True)]
        from grpo_trainer.runs.report.page import render

        page = render(runs)
    except OSError as error:
        raise UserError(
            f"Cannot read {error.filename} ({error.strerror})", "check its permissions", code="file_unreadable"
        ) from None
    partial = output.with_name(f".{output.name}.{os.getpid()}.partial")
    try:  # A browser may be reloading it.
        partial.write_text(page, encoding="utf-8")
        partial.replace(output)
    except OSError as error:
        with suppress(OSError):
            partial.unlink()
        raise UserError(
            f"Cannot write {output} ({error.strerror})", "choose another file with --output", code="write_failed"
        ) from None
    return output


def _names(folders: list[Path]) -> list[str]:
    """As much of each path's end as tells them apart."""
    paths = [Path(os.path.abspath(each)).parts for each in folders]
    depths = range(1, max(map(len, paths)))
    depth = next((depth for depth in depths if len({each[-depth:] for each in paths}) == len(paths)), 0)
    return [str(Path(*each[-depth:])) for each in paths]
