import json

import pandas
import pytest
from datasets import Dataset

from grpo_trainer.config.tasks import TaskOptions
from grpo_trainer.envs.task import load_task

WRITERS = {
    "jsonl": lambda rows, path: path.write_text("".join(json.dumps(row) + "\n" for row in rows)),
    "parquet": lambda rows, path: Dataset.from_list(rows).to_parquet(path),
    "datasets.jsonl": lambda rows, path: Dataset.from_list(rows).to_json(path),
    "datasets.csv": lambda rows, path: Dataset.from_list(rows).to_csv(path),
    "pandas.csv": lambda rows, path: pandas.DataFrame(rows).to_csv(path, index=False),
    "text.parquet": lambda rows, path: pandas.DataFrame(rows).astype(str).to_parquet(path),
}


@pytest.fixture
def task(tmp_path):
    """Loads a file with this content."""

    def task(name, content, **flags):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_task(TaskOptions.from_flags(data=str(tmp_path / name), **flags))

    return task


@pytest.fixture
def saved(tmp_path):
    """Loads rows, as one of the WRITERS saves them."""

    def saved(rows, writer="jsonl", **flags):
        WRITERS[writer](rows, path := tmp_path / f"rows.{writer}")
        return load_task(TaskOptions.from_flags(data=str(path), **flags))

    return saved


@pytest.fixture
def warned(caplog):
    """Gives the warnings so far, as one text."""
    return lambda: "\n".join(each.getMessage() for each in caplog.records if each.levelname == "WARNING")
