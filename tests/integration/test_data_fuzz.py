"""No spoilt data file gets a traceback, or takes much memory or time."""

import json
import subprocess
import sys

import pytest

from tests.support.roles import ROOT


@pytest.mark.parametrize(("seed", "count"), [(0, 400), pytest.param(1, 6000, marks=pytest.mark.slow)])
def test_a_spoilt_file_loads_or_is_refused_by_name(seed, count):
    command = [sys.executable, "-m", "tests.support.data_fuzz", str(seed), str(count)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    outcomes = json.loads(done.stdout)
    assert outcomes["loaded"] > count / 10 and outcomes.keys() >= {"data_malformed", "chat_malformed", "cell_empty"}
