"""A pytest plugin that points atroposlib's own HTTP tests at grpo-api, on the port in GRPO_TEST_PORT."""

import os
import subprocess
import sys

import requests

PORT = os.environ["GRPO_TEST_PORT"]
URL = f"http://127.0.0.1:{PORT}"

_start, _request = subprocess.Popen.__init__, requests.Session.request


def start(self, args, *others, **options):
    if "atroposlib.cli.run_api" in args:
        args = [sys.executable, "-m", "grpo_trainer.cli", "api", "--port", PORT]
    _start(self, args, *others, **options)


def request(self, method, url, *others, **options):
    assert url.startswith("http://localhost:8000")
    reply = _request(self, method, url.replace("http://localhost:8000", URL), *others, **options)
    assert _request(self, "GET", URL).json() == {"message": "grpo-api"}
    return reply


subprocess.Popen.__init__, requests.Session.request = start, request
