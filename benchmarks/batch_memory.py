"""A large batch, and a tenth of it: the memory and time of grpo-api and of the trainer, and whether /health answers.

The trainer's side runs from `next_batch` through `prepare` to every pack's arrays, with no model. Two batches are
queued: our trainer takes the first, and a plain JSON client the second. Memory is the growth of the peak RSS.
"""

import multiprocessing
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np
import psutil
import requests
import tyro

from grpo_trainer.algorithms.algorithm import Algorithm
from grpo_trainer.base.processes import Child, stop
from grpo_trainer.config.roles import TrainConfig
from grpo_trainer.model.packing import packs_of, share_of
from grpo_trainer.net.client import Client
from grpo_trainer.net.ports import LOOPBACK, free_ports
from grpo_trainer.net.waiting import FOR_EVER
from grpo_trainer.runs.checkpoints import Progress
from grpo_trainer.trainer.sources import open_source
from grpo_trainer.wire.atropos import to_posted
from grpo_trainer.wire.episodes import Episode, Group, Sample
from grpo_trainer.wire.weights import WeightVersion

VOCABULARY = 151_936
PROMPT_TOKENS = 200
VERSION = WeightVersion("benchmark", 0)


@dataclass
class Cost:
    """What one process took."""

    peak_bytes: int = 0
    cpu_seconds: float = 0.0
    health_seconds: float = 0.0
    """The slowest answer of /health meanwhile."""


def random_body(episodes: int, tokens: int) -> bytes:
    """A group as our environments post it, with four characters of text for each token. Its first id is 0."""
    rng = np.random.default_rng(0)
    prompt, positions = rng.integers(VOCABULARY, size=PROMPT_TOKENS), np.arange(PROMPT_TOKENS, tokens)
    prompt[0] = 0
    messages = [{"role": "assistant", "content": "abc " * tokens}]

    def sample() -> Sample:
        ids = np.concatenate([prompt, rng.integers(VOCABULARY, size=len(positions))])
        return Sample(ids, positions, {"sampler_logprobs": -rng.exponential(size=len(positions))}, version=VERSION)

    return msgspec.json.encode(to_posted(Group([Episode([sample()], rng.random(), messages) for _ in range(episodes)])))


@contextmanager
def measured(process: psutil.Process, url: str) -> Iterator[Cost]:
    cost, done = Cost(), threading.Event()

    def ask_for_health() -> None:
        while not done.wait(0.1):
            asked = time.monotonic()
            Client("grpo-api", url).call("GET", "/health")
            cost.health_seconds = max(cost.health_seconds, time.monotonic() - asked)

    with ThreadPoolExecutor(1) as thread, used_by(process, cost):
        asking = thread.submit(ask_for_health)
        try:
            yield cost
        finally:
            done.set()
        asking.result()


@contextmanager
def used_by(process: psutil.Process, cost: Cost) -> Iterator[None]:
    Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # The peak starts again from the present RSS.
    resident, began = process.memory_info().rss, sum(process.cpu_times()[:2])
    yield
    peak_kib = Path(f"/proc/{process.pid}/status").read_text().partition("VmHWM:")[2].split()[0]
    cost.peak_bytes, cost.cpu_seconds = int(peak_kib) * 1024 - resident, sum(process.cpu_times()[:2]) - began


def train(config: TrainConfig, takes_batch: bool) -> Cost:
    """Runs in a process of its own. Registering a second time changes nothing."""
    source, algorithm, cost = open_source(config, FOR_EVER), Algorithm(config.learning, config.seq_len), Cost()
    progress = Progress(format_version=0, base_model="", base_fingerprint="", settings={}, seed=0, run_id="")
    source.register(progress, VERSION, VOCABULARY)
    if takes_batch:
        with used_by(psutil.Process(), cost):
            groups = source.next_batch(1)
            samples = algorithm.prepare(groups, None)  # type: ignore[arg-type]  # Only a KL term needs a learner.
            packs = packs_of(share_of(samples, 0, 1), config.token_budget)
            laid_out = ((pack.tokens, pack.positions, pack.ends, pack.predictors) for pack in packs)
            trained_tokens = sum(len(predictors) for *_, predictors in laid_out)
        assert trained_tokens == config.episodes_per_step * (config.seq_len - PROMPT_TOKENS)
    return cost


def measure(url: str, api: psutil.Process, groups: int, episodes: int, tokens: int, posters: int) -> dict[str, Cost]:
    sizes = {"seq_len": tokens, "batch_size": episodes, "gradient_accumulation_steps": groups}
    config, costs = TrainConfig.from_flags(model_name="unused", atropos_url=url, **sizes), {}
    body, session = random_body(episodes, tokens), requests.Session()
    session.trust_env = False

    def post(number: int) -> None:
        own = body.replace(b"[0,", b"[%d," % number)  # A prompt of its own, or the groups would share one pack.
        Client("grpo-api", url).call("POST", "/scored_data", msgspec.Raw(own))

    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as trainer:
        trainer.submit(train, config, False).result()
        with measured(api, url) as costs["API, taking both batches"], ThreadPoolExecutor(posters) as threads:
            list(threads.map(post, range(2 * groups)))
        with measured(api, url) as costs["API, for our trainer"]:
            costs["trainer"] = trainer.submit(train, config, True).result()
    with measured(api, url) as costs["API, deleting that batch"]:
        Client("grpo-api", url).call("POST", "/acknowledge", {"step": 1})
    with measured(api, url) as costs["API, for a JSON client"], session.get(f"{url}/batch", stream=True) as reply:
        received_bytes = sum(map(len, reply.iter_content(2**20)))
    assert received_bytes > groups * len(body)
    return costs


def main(groups: int = 256, episodes: int = 16, tokens: int = 5120, posters: int = 32, replay: float = 0.0) -> None:
    """
    Args:
        posters: How many groups are posted at once.
        replay: The API's --replay-fraction.
    """
    costs = {}
    for count in (round(groups / 10), groups):
        [port] = free_ports(1)
        with tempfile.TemporaryDirectory() as folder:
            flags = [f"--port={port}", f"--state-dir={folder}/state", f"--replay-fraction={replay}"]
            api = Child([sys.executable, "-m", "grpo_trainer.cli", "api", *flags], Path(folder, "api.log"))
            try:
                url = f"http://{LOOPBACK}:{port}"
                costs[count] = measure(url, psutil.Process(api.pid), count, episodes, tokens, posters)
            finally:
                stop([api])
    print(f"{'':26}{'groups':>7}{'MB':>8}{'bytes a token':>15}{'CPU s':>8}{'/health, s':>12}")
    for name in costs[groups]:
        small, large = (each[name] for each in costs.values())
        for count, cost in zip(costs, (small, large), strict=True):
            figures = f"{cost.peak_bytes / 1e6:8.0f}{cost.peak_bytes / (count * episodes * tokens):15.1f}"
            health = f"{cost.health_seconds:12.2f}" if cost.health_seconds else ""
            print(f"{name:26}{count:7}{figures}{cost.cpu_seconds:8.2f}{health}")
        memory = large.peak_bytes / max(small.peak_bytes, 2**20)
        seconds = large.cpu_seconds / small.cpu_seconds
        print(f"{'':26}{'ratio':>7}{memory:8.1f}{'':15}{seconds:8.1f}")


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
