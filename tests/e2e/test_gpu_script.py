"""How scripts/test_gpu.sh runs its parts and sums them up. The parts themselves are in tests/gpu."""

import re

import psutil
import pytest

from tests.gpu import parts
from tests.gpu.parts import NO_GPU, PARTS, Part, run_parts
from tests.support.roles import ROOT, running

SOME_TESTS = """
import pytest

def test_good(record_property):
    record_property("peak", "3 MB")

def test_bad():
    assert 1 == 2

@pytest.mark.parametrize("size", [1, 2])
def test_left_out(size):
    pytest.skip("needs a GPU")
"""
HANGS_WITH_A_SERVER = "setsid sleep 600 & echo $!; exec sleep 600"


@pytest.fixture
def summary(tmp_path, monkeypatch):
    (tmp_path / "test_some.py").write_text(SOME_TESTS)
    made_up = {
        "tests": Part("Tests", [*PARTS["kernels"].command[:-1], str(tmp_path / "test_some.py")]),
        "figures": Part("Figures", ["echo", "noise; speed:"], ["fast"], ["slow"], "the real shape", "speed"),
        "hangs": Part("A hang", ["sh", "-c", HANGS_WITH_A_SERVER]),
    }
    monkeypatch.setattr(parts, "PARTS", made_up)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")  # For speed.
    return (tmp_path / "summary.md").read_text


def test_the_parts_go_on_after_a_failure_and_the_summary_names_what_failed_and_was_skipped(summary, tmp_path):
    assert not run_parts(["tests", "figures"], tmp_path, NO_GPU)
    for expected in (
        "| tests | FAILED | 1 passed, 1 failed, 2 skipped |",
        "| figures | passed |",
        "| hangs | not run |",
        "- FAILED: `test_bad`: assert 1 == 2",
        "- Skipped: needs a GPU: `test_left_out` (2)",
        "- Skipped: the real shape",
        "```\npeak: 3 MB\n```",
        "```\nspeed: slow\n```",
    ):
        assert expected in summary()


def test_a_part_that_hangs_is_cut_off_with_its_servers_and_outcomes_gather_for_one_machine(summary, tmp_path):
    assert not run_parts(["hangs"], tmp_path, "a GPU", limit_seconds=2)
    server = int((tmp_path / "hangs.log").read_text().split()[0])
    left = [each for each in psutil.process_iter() if each.pid == server]
    psutil.wait_procs(running(left), timeout=10)
    assert not running(left)

    assert run_parts(["figures"], tmp_path, "a GPU")
    assert "| hangs | FAILED: cut off after 2 s |" in summary() and "speed: fast" in summary()
    assert run_parts(["figures"], tmp_path, "another GPU")
    assert "| hangs | not run |" in summary()


def test_every_file_of_gpu_tests_is_in_one_part():
    named = [word for part in PARTS.values() for word in part.command if re.match(r"tests/gpu/test_", word)]
    root = ROOT
    assert sorted(named) == sorted(str(each.relative_to(root)) for each in root.glob("tests/gpu/test_*.py"))
