"""The errors that cross package borders."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager


class UserError(Exception):
    """A fault that the user can mend. The message is one sentence with the cause and the remedy."""

    EXIT_CODE = 2


class PeerFailure(UserError):
    """Another role has crashed, hung or gone, so the same command may well work again."""

    EXIT_CODE = 75  # EX_TEMPFAIL.


class Unsupported(UserError):
    """This engine, device or model cannot do it, and nothing is broken."""

    STATUS = 501


class OutOfMemory(UserError):
    """The trainer has run out of memory, and the same flags would do so again."""


class GraderBroken(Exception):
    """The message is the traceback from the grader's own process."""


class Refused(Exception):
    """An HTTP error: raised by a handler to answer with it, and by a client that received it."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status

    @property
    def exit_code(self) -> int:
        passing = self.status == 409 or (self.status >= 500 and self.status != Unsupported.STATUS)
        return PeerFailure.EXIT_CODE if passing else UserError.EXIT_CODE


def listed(names: Collection[str]) -> str:
    """For a message: the first few names, and a count of the rest."""
    first = list(names)[:3]
    return ", ".join(first) + (f" and {len(names) - len(first)} more" if len(names) > len(first) else "")


@contextmanager
def first_error() -> Iterator[None]:
    """Many tasks fail for one reason, which is best read alone."""
    try:
        yield
    except ExceptionGroup as failures:
        while isinstance(failures.exceptions[0], ExceptionGroup):
            failures = failures.exceptions[0]
        raise failures.exceptions[0] from None
