"""Groups a second through grpo-api, beside Atropos's in-memory server; then the trainer's time from a reply to packs.

The client is the same for both, and stays out of the figure: it encodes and checks the groups outside the timed part.
It asks for no compression of replies, which would slow only Atropos's server.
"""

import gzip
import random
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from http.client import HTTPConnection
from pathlib import Path
from statistics import median
from typing import NamedTuple

import msgspec
import psutil
import tyro

from grpo_trainer.base.processes import Child, stop
from grpo_trainer.config.roles import TrainConfig
from grpo_trainer.model.packing import packs_of
from grpo_trainer.net.client import Client
from grpo_trainer.net.ports import LOOPBACK, free_ports
from grpo_trainer.trainer.metrics import rollout_metrics
from grpo_trainer.wire.atropos import MASKED, NO_LOGPROB, BatchReply, PostedGroup, to_group
from grpo_trainer.wire.rollouts import Registration
from grpo_trainer.wire.weights import WeightVersion

GROUP_SIZE = 8
BATCHES = (8, 80)
"""In groups."""
VOCABULARY = 49_152
OURS, THEIRS = "grpo-api", "Atropos"
COMMANDS = {OURS: ["grpo_trainer.cli", "api"], THEIRS: ["atroposlib.cli.run_api"]}


class Cost(NamedTuple):
    """Of one group, in and out."""

    in_seconds: float
    out_seconds: float
    cpu_seconds: float

    @property
    def seconds(self) -> float:
        return self.in_seconds + self.out_seconds


def random_group(tokens: int, rng: random.Random) -> PostedGroup:
    """A quarter of each sequence is the group's prompt."""
    prompt = rng.choices(range(VOCABULARY), k=tokens // 4)
    answers = [rng.choices(range(VOCABULARY), k=tokens - len(prompt)) for _ in range(GROUP_SIZE)]
    return PostedGroup(
        tokens=[prompt + each for each in answers],
        masks=[[MASKED] * len(prompt) + each for each in answers],
        scores=[rng.random() for _ in answers],
        inference_logprobs=[[NO_LOGPROB] * len(prompt) + [-rng.expovariate(1) for _ in each] for each in answers],
    )


class Server:
    def __init__(self, port: int, pid: int) -> None:
        self._port = port
        self._process = psutil.Process(pid)
        self._client = Client("the API", f"http://{LOOPBACK}:{port}")
        self._client.call_patiently("GET", "/")

    def begin_run(self, groups_a_batch: int) -> None:
        """The vocabulary's size turns on all of grpo-api's checks."""
        run = Registration(batch_size=groups_a_batch * GROUP_SIZE, max_token_len=2**20, vocab_size=VOCABULARY)
        run.wandb_group = run.wandb_project = ""
        self._connection = HTTPConnection(LOOPBACK, self._port)
        self._call("GET", "/reset_data")
        self._call("POST", "/register", msgspec.json.encode(run))

    def pass_batch(self, groups: list[PostedGroup], bodies: list[bytes], encoding: str) -> Cost:
        self._connection.close()  # It may have been idle for longer than the server allows.
        cpu_before, began = self._cpu_seconds(), time.perf_counter()
        for body in bodies:
            self._call("POST", "/scored_data", body, encoding)
        posted = time.perf_counter()
        reply = self._call("GET", "/batch")
        fetched, cpu_seconds = time.perf_counter(), self._cpu_seconds() - cpu_before
        if sorted(map(_content, _groups_in(reply))) != sorted(map(_content, groups)):
            raise SystemExit("The batch is not what was posted.")
        return Cost(*(each / len(groups) for each in (posted - began, fetched - posted, cpu_seconds)))

    def _call(self, method: str, path: str, body: bytes | None = None, encoding: str = "identity") -> bytes:
        self._connection.request(method, path, body, {"Content-Type": "application/json", "Content-Encoding": encoding})
        reply = self._connection.getresponse()
        if reply.status != 200:
            raise SystemExit(f"{path} answered {reply.status}: {reply.read()[:300]!r}")
        return reply.read()

    def _cpu_seconds(self) -> float:
        """In nanoseconds from the scheduler, since psutil's figure moves in steps of 10 ms."""
        threads = Path(f"/proc/{self._process.pid}/task").glob("*/schedstat")
        return sum(int(each.read_text().split()[0]) for each in threads) / 1e9


def _groups_in(reply: bytes) -> Iterator[PostedGroup]:
    texts = msgspec.json.decode(reply, type=BatchReply).batch or []
    return (msgspec.json.decode(text, type=PostedGroup) for text in texts)


def _content(group: PostedGroup) -> tuple[object, ...]:
    return group.scores, group.tokens, group.masks, group.inference_logprobs


@contextmanager
def servers() -> Iterator[dict[str, Server]]:
    ports, children = dict(zip(COMMANDS, free_ports(2), strict=True)), {}
    with tempfile.TemporaryDirectory() as folder:
        try:
            for name, command in COMMANDS.items():
                flags = [
                    f"--host={LOOPBACK}",
                    f"--port={ports[name]}",
                    *[f"--state-dir={folder}/state"] * (name == OURS),
                ]
                children[name] = Child([sys.executable, "-m", *command, *flags], Path(folder, f"{name}.log"))
            yield {name: Server(ports[name], child.pid) for name, child in children.items()}
        finally:
            stop(children.values())


def compare_servers(groups: list[PostedGroup], rounds: int, gzipped: bool) -> None:
    costs: dict[tuple[str, int], list[Cost]] = defaultdict(list)
    with servers() as running:
        for number in range(rounds + 1):
            for size in BATCHES:
                bodies = [msgspec.json.encode(each) for each in groups[:size]]
                bodies = [gzip.compress(each, 1) for each in bodies] if gzipped else bodies
                for name in sorted(running, reverse=bool(number % 2)):
                    running[name].begin_run(size)
                    costs[name, size].append(
                        running[name].pass_batch(groups[:size], bodies, "gzip" if gzipped else "identity")
                    )
    # The first round warms up.
    usual = {key: Cost(*map(median, zip(*each[1:], strict=True))) for key, each in costs.items()}
    print(f"{'server':10}{'groups a batch':>16}{'groups a second':>18}   ms a group:   in     out     CPU")
    for (name, size), cost in sorted(usual.items()):
        print(f"{name:10}{size:16}{1 / cost.seconds:18.0f}{'':10}", *(f"{each * 1000:7.2f}" for each in cost))
    for size in BATCHES:
        ours, theirs = usual[OURS, size], usual[THEIRS, size]
        speed, cpu = theirs.seconds / ours.seconds, ours.cpu_seconds / theirs.cpu_seconds
        print(f"{size} groups a batch: {speed:.2f}x Atropos's groups a second, on {cpu:.2f}x its CPU time")
    for name in COMMANDS:
        small, large = (usual[name, size].seconds * size for size in BATCHES)
        print(f"ten times the batch takes {name} {large / small:.1f}x the time")


def trainer_stages(reply: bytes, config: TrainConfig) -> dict[str, float]:
    """CPU seconds."""
    marks = [time.process_time()]
    groups = list(map(to_group, _groups_in(reply)))
    marks.append(time.process_time())
    rollout_metrics(groups, WeightVersion("benchmark", 0))
    marks.append(time.process_time())
    samples = [sample for group in groups for episode in group.episodes for sample in episode.samples]
    packs = packs_of(samples, config.token_budget)
    for pack in packs:
        _ = pack.tokens, pack.positions, pack.ends, pack.predictors  # They are made at each use.
    marks.append(time.process_time())
    assert sum(len(each.samples) for each in packs) == len(groups) * GROUP_SIZE
    stages = {name: marks[at + 1] - marks[at] for at, name in enumerate(("decode", "report", "packs"))}
    return stages | {"all": marks[-1] - marks[0]}


def time_trainer(groups: list[PostedGroup], rounds: int) -> None:
    config = TrainConfig.from_flags(model_name="unused", seq_len=len(groups[0].tokens[0]), batch_size=GROUP_SIZE)
    replies = [msgspec.json.encode({"batch": groups[:size]}) for size in BATCHES]
    runs = [[trainer_stages(reply, config) for reply in replies] for _ in range(rounds)]
    print(f"\n{'trainer, CPU ms':16}", *(f"{size * GROUP_SIZE:6} sequences" for size in BATCHES), "  growth")
    for stage in runs[0][0]:
        small, large = (median(each[stage] for each in column) * 1000 for column in zip(*runs, strict=True))
        print(f"{stage:16} {small:16.1f} {large:16.1f} {large / small:7.1f}x")


def main(tokens: int = 1024, rounds: int = 7, gzipped: bool = False, api: bool = True, trainer: bool = True) -> None:
    rng = random.Random(0)
    groups = [random_group(tokens, rng) for _ in range(max(BATCHES))]
    if api:
        compare_servers(groups, rounds, gzipped)
    if trainer:
        time_trainer(groups, rounds)


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
