"""A resume and a report read only a few lines of a run's records."""

import json

import psutil
from hypothesis import given
from hypothesis import strategies as st

from grpo_trainer.runs import lines
from grpo_trainer.runs.directory import RunDirectory
from grpo_trainer.runs.report.groups import read_groups
from grpo_trainer.runs.report.records import Run
from tests.support.learning import config_of


@given(st.lists(st.sampled_from([b"\n", b"a", b"b" * (lines.BLOCK_BYTES - 1)]), max_size=8).map(b"".join))
def test_lines_from_the_end_are_the_files_lines(tmp_path_factory, content):
    (path := tmp_path_factory.getbasetemp() / "lines").write_bytes(content)
    found = list(lines.lines_from_end(path))
    assert [line for line, _ in reversed(found)] == content.splitlines(keepends=True)
    assert all(content[:end].endswith(line) for line, end in found)


def test_a_rewind_and_a_report_read_a_small_part_of_the_samples(tmp_path):
    chat = [{"role": "assistant", "content": "a" * 20_000}]
    records = [json.dumps({"step": step, "scores": [1], "messages": [chat]}) + "\n" for step in range(1, 1001)]
    (tmp_path / "samples.jsonl").write_text("".join(records) + '{"step": 10')
    before = psutil.Process().io_counters().read_chars
    RunDirectory(config_of(save_path=tmp_path)).rewind(998)
    groups = read_groups(Run(tmp_path, "run"))
    assert psutil.Process().io_counters().read_chars - before < sum(map(len, records)) / 10
    assert [round(each.step, -2) for each in groups] == [0, 200, 400, 600, 800, 1000] and groups[-1].step == 998
    assert (tmp_path / "samples.jsonl").read_text() == "".join(records[:998])
    assert (tmp_path / "samples.abandoned.jsonl").read_text() == "".join(records[998:]) + '{"step": 10\n'
