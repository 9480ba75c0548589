"""Whether grpo-api's memory and the time of a post stay flat while its queue grows, and what a drained queue leaves."""

import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

import msgspec
import psutil
import requests
import tyro

from grpo_trainer.base.processes import Child, stop
from grpo_trainer.net.client import Client
from grpo_trainer.net.ports import LOOPBACK, free_ports
from grpo_trainer.wire.atropos import MASKED, NO_LOGPROB, PostedGroup
from grpo_trainer.wire.rollouts import Registration

GROUPS_A_BATCH = 8


def random_group(sequences: int, tokens: int) -> PostedGroup:
    rng, prompt = random.Random(0), tokens // 4
    rows = [[rng.randrange(49_152) for _ in range(tokens)] for _ in range(sequences)]
    logprobs = [[NO_LOGPROB] * prompt + [-rng.random() for _ in row[prompt:]] for row in rows]
    return PostedGroup(rows, [[MASKED] * prompt + row[prompt:] for row in rows], [rng.random() for _ in rows], logprobs)


def measure(api: Client, server: psutil.Process, state: Path, group: PostedGroup, groups: int) -> None:
    def megabytes_on_disk() -> float:
        return sum(path.stat().st_size for path in state.iterdir()) / 1e6

    run = Registration(batch_size=GROUPS_A_BATCH * len(group.tokens), max_token_len=-1, vocab_size=49_152)
    api.call_patiently("POST", "/register", run)
    session, seconds, memory = requests.Session(), [], []
    session.trust_env = False
    for number in range(groups):
        group.scores[0] = number  # No two are equal, so none is taken for a retry.
        body = msgspec.json.encode(group)
        began = time.perf_counter()
        session.post(f"{api.url}/scored_data", data=body).raise_for_status()
        seconds.append(time.perf_counter() - began)
        memory.append(server.memory_info().rss / 1e6)

    tenth = groups // 10
    first, last = (statistics.median(part) * 1000 for part in (seconds[:tenth], seconds[-tenth:]))
    print(f"queued       {api.call('GET', '/status')['queue_size']} groups, {megabytes_on_disk():.0f} MB on disk")
    print(f"median post  {first:.2f} ms in the first tenth, {last:.2f} ms in the last: {last / first:.2f}x")
    first, last = memory[tenth], memory[-1]
    print(f"memory       {first:.1f} MB after a tenth, {last:.1f} MB at the end: {last / first:.2f}x")
    while api.call("GET", "/batch")["batch"]:
        pass
    print(f"drained      {megabytes_on_disk():.0f} MB on disk, {server.memory_info().rss / 1e6:.1f} MB of memory")


def main(groups: int = 10_000, sequences: int = 8, tokens: int = 1024) -> None:
    [port] = free_ports(1)
    with tempfile.TemporaryDirectory() as folder:
        state = Path(folder, "state")
        command = [sys.executable, "-m", "grpo_trainer.cli", "api", f"--port={port}", f"--state-dir={state}"]
        child = Child([*command, f"--max-queued-groups={groups}"], Path(folder, "api.log"))
        try:
            api = Client("grpo-api", f"http://{LOOPBACK}:{port}")
            measure(api, psutil.Process(child.pid), state, random_group(sequences, tokens), groups)
        finally:
            stop([child])


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
