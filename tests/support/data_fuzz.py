"""Loads seeded, spoilt data files under a cap on memory and time: `python -m tests.support.data_fuzz SEED COUNT`.

Anything but problems that can be sent on, or a UserError, ends it with a traceback. It prints how each load ended.
"""

import csv
import io
import json
import logging
import random
import resource
import signal
import sys
from collections import Counter
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec
import pyarrow
import pyarrow.parquet

from grpo_trainer.config.tasks import TaskOptions
from grpo_trainer.envs.task import load_task
from grpo_trainer.errors import UserError
from tests.support.fuzz import mutated

MEMORY_BYTES, CPU_SECONDS_A_FILE = 2 * 2**30, 10
CALL = {"name": "add", "arguments": {"a": 1}}
CHAT = [
    {"role": "System", "content": [{"type": "text", "text": "Add."}]},
    {"role": "assistant", "content": None, "tool_calls": [{"type": "function", "function": CALL}]},
    {"role": "assistant", "content": [{"type": "text", "text": "2"}]},
]
TURNS = [{"from": "human", "value": "a"}, {"from": "function_call", "value": json.dumps(CALL)}]
ROWS = [
    {"question": "Halve 5.", "answer": "2,5", "Test Cases": [1, 0.5]},
    {"problem": "Halve 1.", "solution": r"It is \boxed{\frac{1}{2}}.", "image": "a.png"},
    {"prompt": [{"role": "user", "content": "a"}], "reward_model": {"ground_truth": 1}, "extra_info": {"index": 1}},
    {"messages": CHAT, "tools": [{"name": "add", "parameters": {}}], "chat_template_kwargs": {"a": 1}},
    {"conversations": [*TURNS, {"from": "gpt", "value": "1"}], "system": "a", "tools": json.dumps([CALL])},
    {"nums": [1, 2], "target": 3},
]
PIECES = [
    *(b"\\ud83d", b"9" * 5000, b"1e400", b"1e-99999999999999999999", b"NaN", b"[" * 5000, b'{"a":' * 5000, b"\xff"),
    *(b"\0", b"\n", b'"', b"'", b",", b";", b"\\", b" " * 50_000, b"a " * 25_000, b"1," * 25_000, b"dtype=" * 5000),
    *(b"[{" * 5000, b"\\boxed{" * 500, b"\\N{x}", b"Total", b"\xef\xbb\xbf"),
]
FLAGS = [{}, {}, {"reward": ("length",)}, {"reward": ("math",)}, {"env": "gsm8k"}, {"prompt_format": "continue"}]


def spoilt_file(rng):
    """A suffix, and contents in which values or bytes are odd."""
    rows = [rng.choice(ROWS)] * rng.randint(1, 3)
    for _ in range(rng.randint(0, 2)):
        at = rng.randrange(len(rows))
        rows[at] = mutated(rows[at], rng)
    suffix = rng.choices([".jsonl", ".json", ".csv", ".parquet"], [4, 2, 4, 1])[0]
    content = (json.dumps(rows) if suffix == ".json" else "\n".join(map(json.dumps, rows))).encode()
    objects = [each for each in rows if isinstance(each, dict)]
    if suffix == ".csv" and objects:
        table = [objects[0].keys(), *(each.values() for each in objects)]
        csv.writer(text := io.StringIO(), delimiter=rng.choice(",;")).writerows(table)
        content = text.getvalue().encode(errors="backslashreplace")
    if suffix == ".parquet":
        with suppress(pyarrow.ArrowException, ValueError, TypeError, OverflowError):  # Not all rows have a schema.
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist(objects), file := io.BytesIO())
            content = file.getvalue()
    if rng.random() < 0.5:
        at = rng.randrange(len(content))
        content = content[:at] + rng.choice(PIECES) + content[at + rng.choice([0, 0, 1, 2, 10**9]) :]
    return suffix, content


def outcome(path, flags):
    try:
        task = load_task(TaskOptions.from_flags(data=str(path), **flags))
    except UserError as error:
        assert str(path) in str(error), error
        return error.code
    msgspec.json.decode(msgspec.json.encode([*task.train, *task.held_out]))
    return "loaded"


def main(seed, count):
    logging.disable(logging.CRITICAL)
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    rng, outcomes = random.Random(seed), Counter()
    with TemporaryDirectory() as folder:
        for number in range(count):
            (suffix, content), flags = spoilt_file(rng), rng.choice(FLAGS)
            (path := Path(folder, f"data{suffix}")).write_bytes(content)
            print(number, suffix, flags, f"{content!r:.600}", file=sys.stderr)
            signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS_A_FILE)  # Its signal ends the process.
            outcomes[outcome(path, flags)] += 1
    print(json.dumps(outcomes))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
