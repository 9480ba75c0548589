"""Whether a resume's memory grows with the run: grpo-run goes on for one step, from two lengths of run.

One real step is trained. Its records are then repeated, with long answers, and its checkpoint gets the last number.
"""

import json
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from shutil import copytree, rmtree
from tempfile import TemporaryDirectory

import psutil
import tyro
from measuring import NEVER_TIED, SMOL

from grpo_trainer.runs.checkpoints import ABOUT_FILE
from grpo_trainer.runs.checksums import CHECKSUMS_FILE, write_checksums

ONE_SMALL_STEP = ["--training-steps=1", "--gradient-accumulation-steps=4", "--max-new-tokens=8", "--eval-limit=0"]
ANSWERS = 16


def peak_megabytes(*flags: str) -> dict[str, float]:
    """The highest resident memory of grpo-run, its report included, and of its trainer."""
    command, peaks = [sys.executable, "-m", "grpo_trainer.cli", "run", *flags], {}
    launcher = psutil.Popen(command, stdout=subprocess.DEVNULL)
    while launcher.poll() is None:
        with suppress(psutil.Error, OSError, IndexError):  # A process may end meanwhile.
            trainers = [each for each in launcher.children() if "train" in each.cmdline()]
            for name, process in zip(("grpo-run", "grpo-train"), (launcher, *trainers), strict=False):
                status = Path(f"/proc/{process.pid}/status").read_text()
                peaks[name] = int(status.split("VmHWM:")[1].split()[0]) * 1024 / 1e6
        time.sleep(0.05)
    if launcher.returncode:
        raise SystemExit(launcher.returncode)
    return peaks


def lengthen(run: Path, steps: int, characters: int) -> None:
    record = json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])
    chats = [[{"role": "user", "content": "Go on."}, {"role": "assistant", "content": "x" * characters}]] * ANSWERS
    sample = {"scores": list(range(ANSWERS)), "messages": chats}
    for name, fields in (("metrics.jsonl", record), ("samples.jsonl", sample)):
        with open(run / name, "w") as file:
            file.writelines(json.dumps(fields | {"step": step}) + "\n" for step in range(1, steps + 1))
    checkpoint = (run / "step_1").rename(run / f"step_{steps}")
    (checkpoint / ABOUT_FILE).write_text(
        json.dumps(json.loads((checkpoint / ABOUT_FILE).read_text()) | {"step": steps})
    )
    (checkpoint / CHECKSUMS_FILE).unlink()
    write_checksums(checkpoint, last=ABOUT_FILE)


def main(model: str = SMOL, steps: tuple[int, int] = (500, 5000), characters: int = 16_000) -> None:
    peaks = []
    with TemporaryDirectory() as folder:
        first, run = Path(folder, "first"), Path(folder, "run")
        flags = [f"--model={model}", "--engine=transformers", "--reward", NEVER_TIED, *ONE_SMALL_STEP]
        peak_megabytes(*flags, f"--save-path={first}")
        for count in steps:
            lengthen(copytree(first, run), count, characters)
            print(f"step {count}: samples.jsonl has {(run / 'samples.jsonl').stat().st_size / 1e6:,.0f} MB")
            peaks.append(peak_megabytes("--resume", f"--save-path={run}", f"--training-steps={count + 1}"))
            rmtree(run)
    for name, short in peaks[0].items():
        print(f"{name:<11} {short:.0f} MB, then {peaks[1][name]:.0f} MB: {peaks[1][name] / short:.2f}x")


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
