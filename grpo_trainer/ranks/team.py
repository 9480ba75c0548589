"""The trainer's ranks. Rank 0 leads: it alone runs the loop and talks to other roles, and tells the rest what to run.

    learner = keep(Learner, config, model)    # Each rank makes its own.
    everywhere(learner.learn, step, groups)   # Each calls its own.

Alone, `everywhere`, `on_each` and `keep` are plain calls, so the trainer has one code path for any number of ranks.
"""

import io
import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from grpo_trainer.errors import PeerFailure, UserError
from grpo_trainer.launcher.processes import signals_deferred
from grpo_trainer.planning.trainer import TrainerPlan

Result = TypeVar("Result")


@dataclass
class Team:
    """The default process group is gloo's, and carries orders. `mesh` carries tensors."""

    rank: int = 0
    size: int = 1
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    mesh: DeviceMesh | None = None
    broken: bool = False
    """Once a rank has left a collective by itself, no other collective can follow."""
    explain: Callable[[], UserError | None] = lambda: None
    """The error of a follower that has ended."""
    kept: list[Any] = field(default_factory=list)
    plan: TrainerPlan | None = None
    """On the leader: the settings that fit the ranks' devices."""
    must_park: bool = False
    """On the leader: True if a rank's state does not fit on its GPU beside a server that is awake."""


current = Team()


def everywhere(function: Callable[..., Result], *arguments: Any) -> Result:
    """Have every rank call it. Returns the leader's result. Only the leader's main thread may give orders."""
    return function(*arguments) if current.size == 1 else _order(function, arguments)


def on_each(function: Callable[..., Result], *arguments: Any) -> list[Result]:
    """Have every rank call it. Returns all of their results."""
    return everywhere(_call_and_collect, function, *arguments)


def keep(function: Callable[..., Result], *arguments: Any) -> Result:
    """Have every rank call it, and keep its result. In later orders, the leader's stands for each rank's own."""
    return function(*arguments) if current.size == 1 else _order(_call_and_keep, (function, *arguments))


def collect(value: Result) -> list[Result]:
    """Inside an order: every rank's value."""
    values = [value] * current.size
    if current.size > 1:
        dist.all_gather_object(values, value)
    return values


@contextmanager
def alone() -> Iterator[None]:
    """Let the leader work as a trainer of one process, on what it holds whole."""
    size, current.size = current.size, 1
    try:
        yield
    finally:
        current.size = size


class LeadersCall:
    """An argument of an order. When the ranks call it, the leader runs it, and the others wait for that."""

    def __init__(self, function: Callable[[], None] = lambda: None) -> None:
        self._function = function

    def __reduce__(self) -> tuple[Any, ...]:
        """The followers get one that only waits."""
        return LeadersCall, ()

    def __call__(self) -> None:
        if current.size == 1:
            return self._function()
        try:
            self._function()
        except Exception as error:
            collect(False)
            raise _CalledOff from error
        if not all(collect(True)):
            raise _CalledOff


def follow() -> None:
    """Carry out the leader's orders, until it dismisses this rank."""
    while order := _Reader(io.BytesIO(_pass_on(b""))).load():
        function, arguments = order
        with suppress(_CalledOff):
            function(*arguments)
            dist.barrier()


def dismiss() -> None:
    if not current.broken:
        with suppress(RuntimeError):
            _pass_on(pickle.dumps(None))


class _CalledOff(Exception):
    """Every rank leaves the order at the same place."""


def _order(function: Callable[..., Result], arguments: tuple[Any, ...]) -> Result:
    if current.broken:
        raise current.explain() or PeerFailure(
            "One of the trainer's ranks has ended", "see its log, and pass --resume", code="rank_ended"
        )
    _Writer(message := io.BytesIO()).dump((function, arguments))
    with signals_deferred():
        try:
            _pass_on(message.getvalue())
            result = function(*arguments)
            dist.barrier()
        except _CalledOff as called_off:
            raise called_off.__cause__ or called_off from None
        except BaseException as error:
            current.broken = True
            if isinstance(error, RuntimeError) and (cause := current.explain()):
                raise cause from None
            raise
    return result


def _pass_on(message: bytes) -> bytes:
    messages = [message]
    dist.broadcast_object_list(messages, src=0)
    return messages[0]


def _call_and_collect(function: Callable[..., Result], *arguments: Any) -> list[Result]:
    result = function(*arguments)
    results = [result] * current.size
    if current.size > 1:
        dist.gather_object(result, None if current.rank else results)
    return results


def _call_and_keep(function: Callable[..., Result], *arguments: Any) -> Result:
    current.kept.append(function(*arguments))
    return current.kept[-1]


class _Writer(pickle.Pickler):
    """What the ranks have kept travels as its number, under which each has its own."""

    def persistent_id(self, value: Any) -> int | None:
        if isinstance(value, int | float):  # Most of a batch.
            return None
        return next((at for at, each in enumerate(current.kept) if each is value), None)


class _Reader(pickle.Unpickler):
    def persistent_load(self, at: int) -> Any:
        return current.kept[at]
