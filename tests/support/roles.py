"""The installed commands as real processes, and a plain HTTP client for them."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path

import psutil
import pytest
import requests

from grpo_trainer.net.ports import free_ports

ROOT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent
DEADLINE_SECONDS = 300  # Only a hang reaches it.


def require(found, what):
    if not found:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"This test needs {what}.")


def words(**flags):
    listed = []
    for name, value in flags.items():
        flag = f"--{'no-' if value is False else ''}{name.replace('_', '-')}"
        listed += [flag] if isinstance(value, bool) else [flag, str(value)]
    return listed


class Role:
    newest = None

    def __init__(self, folder, command, *arguments, env=None, **flags):
        folder.mkdir(parents=True, exist_ok=True)
        self.log_path = folder / f"{Path(command).name}-{time.monotonic_ns()}.log"
        with open(self.log_path, "wb") as log:
            self.process = subprocess.Popen(
                [BIN / command, *arguments, *words(**flags)],
                cwd=folder,
                env=os.environ | (env or {}),
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        Role.newest = self

    @property
    def output(self):
        return self.log_path.read_text(errors="replace")

    def wait(self, seconds=DEADLINE_SECONDS):
        return self.process.wait(seconds)

    def succeeds(self, seconds=DEADLINE_SECONDS):
        assert self.wait(seconds) == 0, self.output

    def refusal(self):
        """Its one-sentence error."""
        assert self.wait() in (2, 75), self.output
        # vLLM 0.35 logs a traceback of its own for an optional module that is missing.
        assert "Traceback" not in self.output.replace("but failed to import\nTraceback", "")
        [line] = [line for line in self.output.splitlines() if ": error: " in line]
        return line

    def until(self, condition):
        deadline = time.monotonic() + DEADLINE_SECONDS
        while not (result := condition()):
            assert self.process.poll() is None or condition(), self.output
            assert time.monotonic() < deadline, self.output
            time.sleep(0.05)
        return result

    def until_it_says(self, text):
        self.until(lambda: text in self.output)

    def stop(self):
        if self.process.poll() is None:
            self.process.terminate()
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(20)
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()


class Service(Role):
    def __init__(self, folder, command, *arguments, port=None, **flags):
        self.port = port or free_ports(1)[0]
        self.url = f"http://127.0.0.1:{self.port}"
        super().__init__(folder, command, *arguments, port=self.port, **flags)

    def ready(self, path="/health"):
        def healthy():
            with suppress(requests.ConnectionError):
                return requests.get(self.url + path).ok

        self.until(healthy)
        return self

    def request(self, method, path, body=None):
        return requests.request(method, self.url + path, json=body, timeout=DEADLINE_SECONDS)

    def get(self, path, body=None):
        return _json(self.request("GET", path, body))

    def post(self, path, body=None):
        return _json(self.request("POST", path, body))


class Server(Service):
    def __init__(self, folder, model, engine, *arguments, **flags):
        self.model, self.engine = model, engine
        if engine == "vllm":
            flags["enable_prompt_tokens_details"] = True
        self.temporary = Path(tempfile.mkdtemp())  # Short, as vLLM puts its sockets there.
        flags["env"] = {"TMPDIR": str(self.temporary)} | flags.get("env", {})
        super().__init__(folder, "grpo-serve", *arguments, model=model, engine=engine, **flags)

    def stop(self):
        super().stop()
        shutil.rmtree(self.temporary, ignore_errors=True)

    @contextmanager
    def generating(self, prompt, **sampling):
        """Keeps a request open, and hangs up at the end."""
        with closing(HTTPConnection("127.0.0.1", self.port)) as connection:
            connection.request("POST", "/generate", json.dumps({"prompt": prompt, **sampling}))
            yield

    def generate(self, prompt, **sampling):
        """Each choice's ids and log-probs, read as Atropos reads them, and the whole reply."""
        reply = self.post("/generate", {"prompt": {"prompt_token_ids": prompt}, "logprobs": 0, **sampling})
        firsts = [[next(iter(position[0].items())) for position in choice] for choice in reply["logprobs"]]
        return [([int(token) for token, _ in each], [value for _, value in each]) for each in firsts], reply

    def complete(self, prompt, **sampling):
        request = {"model": self.model, "prompt": prompt, "logprobs": 0, "return_token_ids": True, **sampling}
        reply = self.post("/v1/completions", request)
        return [(each["token_ids"], each["logprobs"]["token_logprobs"]) for each in reply["choices"]], reply


class UnstartedServer(Server):
    """A client for the server that a trainer will start."""

    def __init__(self, model, engine):
        self.model, self.engine, [self.port] = model, engine, free_ports(1)
        self.url = f"http://127.0.0.1:{self.port}"

    def listens(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0


def fault_switch(path, rank=0):
    """The variables that give a server the fault that is written to `path`."""
    folders = os.pathsep.join(filter(None, (str(Path(__file__).with_name("faults")), os.environ.get("PYTHONPATH"))))
    return {"PYTHONPATH": folders, "GRPO_TEST_FAULT": str(path), "GRPO_TEST_FAULTY_RANK": str(rank)}


def with_torchvision(variables=None):
    """The variables, and the path on which scripts/venv.sh has put torchvision. vLLM imports it for a wrapped model."""
    variables = variables or {}
    folders = variables.get("PYTHONPATH", os.environ.get("PYTHONPATH")), str(Path(sys.prefix, "vision"))
    return variables | {"PYTHONPATH": os.pathsep.join(filter(None, folders))}


def running(processes):
    def runs(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return [process for process in processes if runs(process)]


def read_metrics(run_dir):
    """The step lines and the evaluation lines."""
    lines = [json.loads(line) for line in (Path(run_dir) / "metrics.jsonl").read_text().splitlines()]
    return [line for line in lines if "reward/mean" in line], [line for line in lines if "eval/accuracy" in line]


def _json(response):
    assert response.ok, response.text
    return response.json() if response.content else None
