"""The readers of posted groups, from the API's route to the trainer's samples, under a fuzzer."""

import json
import subprocess
import sys

import pytest

from tests.support.roles import ROOT


@pytest.mark.parametrize("count", [4000, pytest.param(100_000, marks=pytest.mark.slow)])
def test_a_spoilt_group_is_refused_with_a_code_or_can_be_trained_on(tmp_path, count):
    command = [sys.executable, "-m", "tests.support.posted_fuzzer", tmp_path, str(count), "0"]
    ended = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr[-3000:]
    counts = json.loads(ended.stdout)
    assert min(counts[kind] for kind in ("200", "400", "422", "read")) > count / 50, counts
