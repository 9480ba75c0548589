"""The release's samples, and the one private name that these tests need. Only this file may follow the code."""

import tarfile
from pathlib import Path

import pytest

from grpo_trainer.cli.commands import COMMANDS
from grpo_trainer.config.files import plain_values
from grpo_trainer.config.flags import parse

RELEASE = Path(__file__).with_name("0.1.0")


@pytest.fixture
def samples(tmp_path):
    """Unpacked into the folder that `start` runs commands in."""
    with tarfile.open(RELEASE / "samples.tar.xz") as archive:
        archive.extractall(tmp_path, filter="tar")
    return tmp_path


@pytest.fixture
def settings_of():
    """From a command and its words, to the value of each flag."""
    return lambda command, words: plain_values(
        parse(COMMANDS[command.removeprefix("grpo-")].config_type, command, words)
    )
