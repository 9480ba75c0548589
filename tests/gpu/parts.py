"""The parts of scripts/test_gpu.sh. Each has a time limit, and their outcomes gather in one summary."""

import argparse
import json
import signal
import subprocess
import sys
import time
from collections import Counter
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from xml.etree import ElementTree

import psutil

LIMIT_SECONDS = 490
GRACE_SECONDS = 30
"""For an interrupted part to stop its servers. With the limit, it stays under nine minutes."""

_PYTEST = [sys.executable, "-m", "pytest", "--verbose", "--tb=short", "--durations=5", "-o", "junit_family=xunit1"]
_DESCRIBE_MACHINE = "from tests.gpu.machine import describe; print(describe())"
NO_GPU = "no GPU is visible"


@dataclass(frozen=True)
class Part:
    about: str
    command: list[str]
    on_gpu: list[str] = field(default_factory=list)
    """More arguments, where there is a GPU."""
    on_cpu: list[str] = field(default_factory=list)
    skipped_on_cpu: str | None = None
    figures_from: str | None = None
    """Its output goes into the summary from this text on."""


# The most valuable come first.
PARTS = {
    "sharing": Part("Single-copy over CUDA IPC, a whole run, and its resume", [*_PYTEST, "tests/gpu/test_cuda_ipc.py"]),
    "training": Part(
        "LoRA, float16, offload, a resume, recovery from out-of-memory, and the plan against the peak",
        [*_PYTEST, "tests/gpu/test_training.py", "tests/gpu/test_memory.py"],
    ),
    "doctor": Part(
        "grpo-doctor, on every bridge",
        [sys.executable, "-m", "grpo_trainer.cli", "doctor", "--engine", "transformers"],
        figures_from="Python ",
    ),
    "benchmark": Part(
        "The trainer's speed and memory, a whole loop, and each bridge's pause",
        [sys.executable, "benchmarks/gpu.py", "--gradient-checkpointing"],
        on_cpu=["--tiny"],
        skipped_on_cpu="the real shape, as a CPU has time only for a tiny one",
        figures_from="Measured on ",
    ),
    "kernels": Part(
        "CUDA graphs, FlexAttention and fused layers, against the plain paths",
        [*_PYTEST, "tests/gpu/test_speed.py"],
        on_gpu=["--numprocesses", "4"],  # Most of its time goes into compiling.
    ),
    "bridges": Part(
        "Updates under load, flat memory over ten syncs, and NCCL where there are several GPUs",
        [*_PYTEST, "tests/gpu/test_bridges.py"],
    ),
}


@dataclass
class Outcome:
    result: str
    started: str
    seconds: int = 0
    counts: str = ""
    failures: list[str] = field(default_factory=list)
    skips: list[str] = field(default_factory=list)
    figures: str = ""


class Summary:
    """The outcomes in a folder. Those of earlier calls stay, unless they are from another machine."""

    def __init__(self, folder, machine):
        folder.mkdir(parents=True, exist_ok=True)
        self.path, self._stored, self._machine = folder / "summary.md", folder / "outcomes.json", machine
        earlier = json.loads(self._stored.read_text()) if self._stored.exists() else {}
        outcomes = earlier["outcomes"] if earlier.get("machine") == machine else {}
        self._outcomes = {name: Outcome(**fields) for name, fields in outcomes.items()}

    def record(self, name, outcome):
        self._outcomes[name] = outcome
        outcomes = {name: asdict(each) for name, each in self._outcomes.items()}
        self._stored.write_text(json.dumps({"machine": self._machine, "outcomes": outcomes}, indent=1))
        self.path.write_text("\n".join(self._lines()) + "\n")

    def _lines(self):
        yield from ("# GPU tests", "", *(f"- {line}" for line in self._machine.splitlines()), "")
        yield from ("| Part | Outcome | Tests | Seconds | Started |", "|---|---|---|---|---|")
        for name in PARTS:
            each = self._outcomes.get(name, Outcome("not run", ""))
            yield f"| {name} | {each.result} | {each.counts} | {each.seconds or ''} | {each.started} |"
        for name in filter(self._outcomes.__contains__, PARTS):
            each = self._outcomes[name]
            yield from ("", f"## {name}", "", f"{PARTS[name].about}. Its output is in {name}.log.", "")
            yield from (f"- FAILED: {line}" for line in each.failures)
            yield from (f"- Skipped: {line}" for line in each.skips)
            if each.figures:
                yield from ("", "```", each.figures, "```")


def run_part(part, log, has_gpu, limit_seconds):
    command, report = part.command + (part.on_gpu if has_gpu else part.on_cpu), log.with_suffix(".xml")
    outcome, began = Outcome("", _now()), time.monotonic()
    status = _run_within([*command, *([f"--junitxml={report}"] if "pytest" in command else [])], log, limit_seconds)
    outcome.seconds = round(time.monotonic() - began)
    outcome.result = {0: "passed", None: f"FAILED: cut off after {limit_seconds} s"}.get(status, "FAILED")
    output = log.read_text(errors="replace")
    if report.exists():
        _read_tests(report, outcome)
        report.unlink()
    if status != 0 and not outcome.failures:
        outcome.failures.append(output.strip().rpartition("\n")[2][:300] or f"exit status {status}")
    if part.skipped_on_cpu and not has_gpu:
        outcome.skips.append(part.skipped_on_cpu)
    if part.figures_from and part.figures_from in output:
        outcome.figures = output[output.rindex(part.figures_from) :].partition("```")[0].strip()[:3000]
    return outcome


def _run_within(command, log, limit_seconds):
    """The command's exit status, or None if it was cut off."""
    with open(log, "wb") as file:
        process = psutil.Popen(command, stdin=subprocess.DEVNULL, stdout=file, stderr=subprocess.STDOUT)
    with suppress(psutil.TimeoutExpired):
        return process.wait(limit_seconds)
    # A test's servers have process groups of their own, and one that survived would keep its memory on the GPU.
    family = [process, *process.children(recursive=True)]
    process.send_signal(signal.SIGINT)  # pytest then reports the tests that it has finished.
    with suppress(psutil.TimeoutExpired):
        process.wait(GRACE_SECONDS)
    for member in family:
        with suppress(psutil.NoSuchProcess):
            member.kill()
    return None


def _read_tests(report, outcome):
    counts, skipped, figures = Counter(), {}, []
    for case in ElementTree.parse(report).iterfind(".//testcase[@name]"):
        name = case.get("name")
        figures += [f"{each.get('name')}: {each.get('value')}" for each in case.iter("property")]
        if faults := [*case.iter("failure"), *case.iter("error")]:
            counts["failed"] += 1
            outcome.failures.append(f"`{name}`: {' '.join(faults[0].get('message', '').split())[:300]}")
        elif (skip := case.find("skipped")) is not None:
            counts["skipped"] += 1
            skipped.setdefault(skip.get("message"), Counter())[name.partition("[")[0]] += 1
        else:
            counts["passed"] += 1
    for reason, names in skipped.items():
        outcome.skips.append(f"{reason}: " + ", ".join(f"`{name}` ({count})" for name, count in names.items()))
    outcome.counts = ", ".join(f"{counts[kind]} {kind}" for kind in ("passed", "failed", "skipped") if counts[kind])
    outcome.figures = "\n".join(figures)


def _now():
    return time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime())


def run_parts(names, folder, machine, limit_seconds=LIMIT_SECONDS):
    """Run each part, whatever became of the one before. Returns whether all of them passed."""
    summary, results = Summary(folder, machine), []
    for name in names:
        print(f"{name}: running", flush=True)
        summary.record(name, Outcome("FAILED: did not end", _now()))  # This stays if the whole call is killed.
        outcome = run_part(PARTS[name], folder / f"{name}.log", NO_GPU not in machine, limit_seconds)
        summary.record(name, outcome)
        results.append(outcome.result)
        print(f"{name}: {outcome.result}, in {outcome.seconds} s", flush=True)
    print(f"\n{summary.path.read_text()}\nThis summary is in {summary.path}.")
    return set(results) == {"passed"}


def main():
    parser = argparse.ArgumentParser(
        "scripts/test_gpu.sh",
        description="Exits 1 if a part of this call failed. With --prepare alone, it only gathers the wheels.",
        epilog="parts:\n" + "\n".join(f"  {name:<11}{part.about}" for name, part in PARTS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help="by default, all")
    parser.add_argument("--results", type=Path, default="gpu-results", help="the folder of the summary and the logs")
    parser.add_argument("--limit-seconds", type=int, default=LIMIT_SECONDS, help="when a part is cut off")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part '{min(unknown)}'; choose from {', '.join(PARTS)}")
    # In a process of its own, since asking CUDA takes memory on the GPU for as long as the asker lives.
    machine = subprocess.check_output([sys.executable, "-c", _DESCRIBE_MACHINE], text=True).strip()
    sys.exit(not run_parts(options.parts or list(PARTS), options.results, machine, options.limit_seconds))


if __name__ == "__main__":
    main()
