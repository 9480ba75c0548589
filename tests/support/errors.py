"""Expects an error by its code, so that its words may change."""

from contextlib import contextmanager

import pytest

from grpo_trainer.errors import UserError


@contextmanager
def raising(code, kind=UserError, naming=None):
    """`naming` is a pattern for what the message must point to: a flag, a file, a line or a tensor."""
    with pytest.raises(kind, match=naming) as raised:
        yield raised
    assert raised.value.code == code, raised.value
