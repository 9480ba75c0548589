"""Agents that call the endpoint with the standard library alone, which loads quickly. It is also a command."""

import json
import os
import signal
import subprocess
import sys
import time
import zlib
from pathlib import Path
from urllib.request import Request, urlopen

CALLS_IN_THIS_PROCESS = []


def ask(*texts):
    """The endpoint is the one in the environment's variables."""
    roles = ("user", "assistant") * len(texts)
    messages = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]
    body = json.dumps({"model": os.environ["OPENAI_MODEL"], "messages": messages}).encode()
    headers = {"Authorization": f"Bearer {os.environ['OPENAI_API_KEY']}"}
    with urlopen(Request(f"{os.environ['OPENAI_BASE_URL']}/chat/completions", body, headers)) as reply:
        CALLS_IN_THIS_PROCESS.append(texts)
        return json.load(reply)["choices"][0]["message"]["content"]


def noise(completion):
    return zlib.crc32(completion.encode()) / 2**32


def text_length(completion):
    return len(completion)


def two_calls(prompt):
    first = ask(prompt)
    return noise(prompt + first + ask(prompt, first, "More."))  # Of two empty replies alone it would be 0.


async def echo(prompt, answer, level, base_url, api_key, model):
    ask(prompt)
    given = [os.environ[f"OPENAI_{name}"] for name in ("BASE_URL", "API_KEY", "MODEL")] == [base_url, api_key, model]
    return json.dumps([prompt, answer, level, given, len(CALLS_IN_THIS_PROCESS), "GRPO_TOKEN" in os.environ])


def as_told(prompt, returns):
    ask(prompt)
    return returns


def needs_more(prompt, database):
    pass


def _leave_processes(folder):
    """A child, and a daemon in a session of its own whose parent has gone."""
    child = subprocess.Popen(["sleep", "600"]).pid
    orphan = subprocess.check_output(["setsid", "sh", "-c", "sleep 600 >/dev/null 2>&1 & echo $!"])
    (partial := Path(folder, f"{os.getpid()}.partial")).write_text(f"{os.getpid()} {child} {int(orphan)}")
    partial.rename(partial.with_suffix(".pids"))


def _spin():
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    while True:
        print("x" * 1000)


def _pester():
    while True:
        try:
            ask("Again.")
        except OSError:
            time.sleep(0.05)


FAULTS = {
    "none": lambda: 1.0,
    "raises": lambda: 1 / 0,
    "exits": lambda: os._exit(3),
    "is killed": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "sleeps": lambda: time.sleep(600),
    "spins": _spin,
    "pesters": _pester,
    "forgets": lambda: None,
    "nan": lambda: float("nan"),
}


def faulty(prompt, fault, folder):
    if fault == "never calls":
        return 1.0
    ask(prompt)
    _leave_processes(folder)
    return FAULTS[fault]()


def in_a_crowd(prompt, folder, size):
    """It goes on only once `size` agents run at once. Every tenth to arrive then crashes or hangs."""
    with open(Path(folder, "arrived"), "ab", buffering=0) as arrived:
        arrived.write(b".")
        number = arrived.tell()
    Path(folder, f"{os.getpid()}.pids").write_text(str(os.getpid()))
    reward = two_calls(prompt)
    while Path(folder, "arrived").stat().st_size < size:
        time.sleep(0.5)
    if number % 10 == 0 and number <= size:
        return FAULTS[("raises", "sleeps", "is killed", "sleeps", "exits")[number // 10 % 5]]()
    return reward


if __name__ == "__main__":
    problem = json.load(sys.stdin)
    print("Working on", problem["prompt"])
    if "returns" in problem:
        ask(problem["prompt"])
        print(json.dumps(problem["returns"]))
    else:
        print(json.dumps({"reward": faulty(problem["prompt"], problem["fault"], problem["folder"])}))
