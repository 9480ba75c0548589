"""The trainer's ranks. Rank 0 leads: it alone runs the loop and calls other roles, and it orders what all ranks run.

    learner = ranks.create(Learner, model, ...)    # Each rank makes its own.
    ranks.run(learner._apply, lr)                  # Each rank calls its own.

On one rank these are plain calls, so the trainer has one code path. docs/architecture.md has the rules.
"""

import io
import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import cloudpickle
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from grpo_trainer.base.signals import signals_deferred
from grpo_trainer.errors import PeerFailure, UserError

Result = TypeVar("Result")
_SHARED = 1
"""The place of the shared value among those that the ranks have created."""


class Ranks:
    """One rank's view of all. `Ranks()` is a trainer of one process on the CPU, and `start_ranks` adds the others.

    The default process group is gloo's, and carries orders. `mesh` carries tensors.
    """

    def __init__(self, device: torch.device | str = "cpu") -> None:
        self.rank, self.size = 0, 1
        self.device = torch.device(device)
        self.mesh: DeviceMesh | None = None
        self.broken = False
        """True once a rank has left a collective by itself, after which no other collective can follow."""
        self.explain: Callable[[], UserError | None] = lambda: None
        """Finds the error of a follower that has ended."""
        self._created: list[Any] = [self, object()]
        self._shared = b""

    def run(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Have every rank call the function, and return the leader's result. Only the leader's main thread may ask."""
        return function(*arguments) if self.size == 1 else self._order(function, arguments)

    def run_and_gather(self, function: Callable[..., Result], *arguments: Any) -> list[Result]:
        """Have every rank call the function, and return all of their results."""
        return self.run(self._call_and_gather, function, *arguments)

    def create(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Have every rank call the function and keep the result. In later orders, the leader's stands for them all."""
        return function(*arguments) if self.size == 1 else self._order(self._call_and_keep, (function, *arguments))

    def share(self, value: Result) -> Result:
        """Give every follower a copy of the value as it is now, in place of the last one. Code travels by value."""
        if self.size > 1:
            pickled = cloudpickle.dumps(value)
            if pickled != self._shared:
                self.run(self._keep_copy, pickled)
            self._created[_SHARED], self._shared = value, pickled
        return value

    def all_gather(self, value: Result) -> list[Result]:
        """Inside an order: every rank's value."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Let the leader work as a trainer of one process, on the tensors that it holds in full."""
        size, self.size = self.size, 1
        try:
            yield
        finally:
            self.size = size

    def follow(self) -> None:
        """On a follower: carry out the leader's orders, until the leader dismisses this rank."""
        while order := _OrderReader(_broadcast(b""), self._created).load():
            function, arguments = order
            function(*arguments)
            dist.barrier()

    def dismiss(self) -> None:
        """On the leader: let the followers end."""
        if not self.broken:
            with suppress(RuntimeError):
                _broadcast(pickle.dumps(None))

    def _order(self, function: Callable[..., Result], arguments: tuple[Any, ...]) -> Result:
        if self.broken:
            raise self.explain() or PeerFailure(
                "One of the trainer's ranks has ended", "see its log, and pass --resume", code="rank_ended"
            )
        _OrderWriter(message := io.BytesIO(), self._created).dump((function, arguments))
        with signals_deferred():
            try:
                _broadcast(message.getvalue())
                result = function(*arguments)
                dist.barrier()
            except BaseException as error:
                self.broken = True
                if isinstance(error, RuntimeError) and (cause := self.explain()):
                    raise cause from None
                raise
        return result

    def _call_and_gather(self, function: Callable[..., Result], *arguments: Any) -> list[Result]:
        result = function(*arguments)
        results = [result] * self.size
        if self.size > 1:
            dist.gather_object(result, None if self.rank else results)
        return results

    def _call_and_keep(self, function: Callable[..., Result], *arguments: Any) -> Result:
        self._created.append(function(*arguments))
        return self._created[-1]

    def _keep_copy(self, pickled: bytes) -> None:
        if self.rank:
            self._created[_SHARED] = pickle.loads(pickled)


def _broadcast(message: bytes) -> bytes:
    messages = [message]
    dist.broadcast_object_list(messages, src=0)
    return messages[0]


class _OrderWriter(pickle.Pickler):
    """An object that the ranks have created travels as its number, under which each rank has its own."""

    def __init__(self, file: io.BytesIO, created: list[Any]) -> None:
        super().__init__(file)
        self._numbers = {id(value): number for number, value in enumerate(created)}

    def persistent_id(self, value: Any) -> int | None:
        if id(value) not in self._numbers and isinstance(value, torch.nn.Module):
            raise TypeError(f"Each rank would get a copy of the leader's {type(value).__name__}; use Ranks.create.")
        return self._numbers.get(id(value))


class _OrderReader(pickle.Unpickler):
    def __init__(self, message: bytes, created: list[Any]) -> None:
        super().__init__(io.BytesIO(message))
        self._created = created

    def persistent_load(self, number: int) -> Any:
        return self._created[number]
