"""What each shipped recipe and config really starts, found by running it with stand-ins for the commands.

A stand-in records its arguments and then sleeps, so no role starts, and nothing is downloaded.
"""

import functools
import os
import re
import shutil
import signal
import subprocess
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import yaml

from grpo_trainer.cli.commands import COMMANDS
from grpo_trainer.config.derived import part
from grpo_trainer.config.engines import EngineOptions
from grpo_trainer.config.flags import parse
from grpo_trainer.config.roles import RunConfig, ServeConfig, TrainConfig
from grpo_trainer.config.sft import DemonstrationOptions
from grpo_trainer.config.tasks import DataOptions
from grpo_trainer.launcher.layout import lay_out
from grpo_trainer.net.ports import free_ports
from tests.support.roles import BIN, DEADLINE_SECONDS, ROOT


def is_recipe(path):
    """Every job group and every executable script, but for those that run the tests."""
    return path.suffix == ".yaml" or (os.access(path, os.X_OK) and path.suffix == ".sh" and path.stem[:4] != "test")


SCRIPTS = sorted(f"scripts/{each.name}" for each in (ROOT / "scripts").iterdir() if is_recipe(each))
RECIPES = SCRIPTS + sorted(f"configs/{each.name}" for each in (ROOT / "configs").iterdir())
"""Paths from the root of the checkout."""

ROLE = """
printf '%s\\0' "${0##*/}" "${CUDA_VISIBLE_DEVICES-}" "${TORCHRUN_RANKS-}" "${SRUN_FLAGS-}" "$PWD" "$@" >"$CALLS/.$$"
mv "$CALLS/.$$" "$CALLS/$$" && exec sleep 600
"""
STAND_INS = dict.fromkeys((each.name for each in COMMANDS.values()), ROLE) | {
    "torchrun": """
while [ "$1" != --no-python ]; do
    case $1 in --nnodes) nodes=$2 ;; --nproc-per-node) each=$2 ;; esac
    shift
done
TORCHRUN_RANKS=$((nodes * each)) exec "${@:2}"
""",
    "srun": 'while [[ $1 != grpo-* && $1 != torchrun ]]; do export SRUN_FLAGS+=" $1"; shift; done; exec "$@"',
    "scontrol": 'seq -f node-%g "$SLURM_JOB_NUM_NODES"',
    "openssl": "echo 0123456789abcdef",
    "curl": """
case ${*: -1} in
*/catalogue) printf '{"count": 7473}' ;;
*/servers) printf '["http://rollout-0:9001"]' ;;
esac
[[ $* != *--write-out* ]] || printf '\\n200'
""",
}


@dataclass(frozen=True)
class Call:
    command: str
    visible_gpus: str
    torchrun_ranks: str
    srun_flags: str
    folder: str
    words: list[str]

    @functools.cached_property
    def config(self):
        return parse(COMMANDS[self.command.removeprefix("grpo-")].config_type, self.command, self.words)


@dataclass(frozen=True)
class Recipe:
    path: str
    model_name: str
    train: TrainConfig
    serve: ServeConfig | None
    """None where the trainer starts the server, from its own flags."""
    run: RunConfig | None
    """For a recipe that is one grpo-run. `train` and `serve` are then its parts, before the plan's choices."""
    ranks: int
    gpus: int
    card_gb: int
    """The recipe's opening comment names these two, as in "8 GPUs of 80 GB"."""


@functools.cache
def recipe(path):
    """One of RECIPES, as it is shipped."""
    gpus, card_gb = map(int, re.search(r"(\d+) GPUs? of (\d+) GB", header(path)).groups())
    calls = calls_of(path) if path in SCRIPTS else {}
    if trainer := calls.get("grpo-train"):
        run, train, serve = None, trainer.config, calls["grpo-serve"].config if "grpo-serve" in calls else None
        ranks = int(trainer.torchrun_ranks or len(trainer.visible_gpus.split(",")))
    else:
        run = calls["grpo-run"].config if calls else parse(RunConfig, "grpo-run", ["--config", str(ROOT / path)])
        others = vars(EngineOptions()) | vars(DemonstrationOptions()) | vars(DataOptions())
        train = part(TrainConfig, run, **others, atropos_url="http://127.0.0.1:8000", vllm_port=9001)
        serve = part(
            ServeConfig, run, enable_lora=run.uses_lora, max_lora_rank=run.lora.lora_r if run.uses_lora else None
        )
        ranks = len(lay_out(run, [str(each) for each in range(gpus)]).trainer)
    return Recipe(path, train.model_name, train, serve, run, ranks, gpus, card_gb)


def header(path):
    """The file's opening comment, on one line."""
    return " ".join(re.match(r"(#.*\n)+", (ROOT / path).read_text())[0].replace("#", " ").split())


def calls_of(path, *arguments, folder=None, **variables):
    """The commands that one of SCRIPTS starts, by name. It runs in `folder`; a cluster job, in its checkout."""
    with tempfile.TemporaryDirectory() as temporary:
        checkout = _checkout(Path(temporary))
        vllm_port, api_port = free_ports(2)
        usual = {"PATH": f"{checkout}/bin:{BIN}:/usr/bin:/bin", "HOME": checkout, "CALLS": checkout / "calls"}
        usual |= {"VLLM_PORT": vllm_port, "API_PORT": api_port, "SAVE_PATH": checkout / "run", "PYTHON": "false"}
        on_cluster = path.endswith(("slurm.sh", ".yaml"))
        with open(checkout / "output", "wb") as output:
            shells = [
                subprocess.Popen(
                    command,
                    cwd=checkout if on_cluster else folder or checkout,
                    env={name: str(value) for name, value in (usual | own | variables).items()},
                    stdout=output,
                    stderr=output,
                    start_new_session=True,
                )
                for command, own in _launches(checkout, path, arguments)
            ]
        try:
            deadline = time.monotonic() + DEADLINE_SECONDS
            while not _complete(calls := _recorded(checkout / "calls"), on_cluster):
                waiting = time.monotonic() < deadline and all(each.poll() is None for each in shells)
                assert waiting, (checkout / "output").read_text()
                time.sleep(0.01)
            return calls
        finally:
            for shell in shells:
                with suppress(ProcessLookupError):
                    os.killpg(shell.pid, signal.SIGKILL)
                shell.wait()


def _checkout(folder):
    """A copy of the scripts, with the stand-ins, and a quickstart environment whose installer does nothing."""
    shutil.copytree(ROOT / "scripts", folder / "scripts")
    for name in ("requirements.txt", "pyproject.toml"):
        shutil.copy(ROOT / name, folder)
    (folder / "calls").mkdir()
    installed = {"grpo-run": ROLE, "python": "", "pip": ""}
    for place, scripts in {"bin": STAND_INS, ".venv-quickstart/bin": installed}.items():
        (folder / place).mkdir(parents=True)
        for name, text in scripts.items():
            (folder / place / name).write_text(f"#!/bin/bash\n{text}")
            (folder / place / name).chmod(0o755)
    return folder


def _launches(checkout, path, arguments):
    """A command for each kind of node, with the variables that its scheduler or its user would set."""
    script, text = checkout / path, (ROOT / path).read_text()
    if path.endswith(".yaml"):
        group, *tasks = yaml.safe_load_all(text)
        return [(["bash", "-c", task["run"]], task["envs"] | _skypilots_variables(group, task)) for task in tasks]
    if nodes := re.search(r"^#SBATCH.* --nodes=(\d+)", text, re.M):
        return [([script, *arguments], {"SLURM_JOB_ID": 1, "SLURM_JOB_NUM_NODES": nodes[1]})]
    if "multi_node.sh" in text:
        count = int(re.search(r"(\d+) trainer node", header(path))[1])
        hosts = {"SERVER_HOSTS": "server", "TRAINER_HOSTS": " ".join(f"trainer-{at}" for at in range(count))}
        return [([script, "serve"], hosts | {"SERVERS_A_NODE": 1}), ([script, "train", "0", *arguments], hosts)]
    return [([script, *arguments], {})]


def _skypilots_variables(group, task):
    return {
        "SKYPILOT_JOBGROUP_NAME": group["name"],
        "SKYPILOT_NODE_RANK": 0,
        "SKYPILOT_NUM_NODES": task.get("num_nodes", 1),
        "SKYPILOT_NUM_GPUS_PER_NODE": task["resources"].get("accelerators", "none:0").partition(":")[2],
    }


def _recorded(folder):
    records = [each.read_text().split("\0")[:-1] for each in folder.glob("[0-9]*")]
    return {each[0]: Call(*each[:5], words=each[5:]) for each in records}


def _complete(calls, on_cluster):
    wanted = {"grpo-train", "grpo-env", "grpo-api"} | ({"grpo-data", "grpo-reward"} if on_cluster else set())
    served = "grpo-serve" in calls or ("grpo-train" in calls and "--vllm-restart-interval" in calls["grpo-train"].words)
    return "grpo-run" in calls or (wanted <= set(calls) and served)
