"""The errors that cross package and process borders.

Each has a `code` for programs, and a `cause` and a `remedy` for people. No code reads the words of a message.
"""

import json
from collections.abc import Collection, Iterator
from contextlib import contextmanager


class ExplainedError(Exception):
    """An error whose message is one sentence: the cause, and the remedy if there is one."""

    def __init__(self, cause: object = "", remedy: str = "", *, code: str = "error") -> None:
        full_stop = "" if remedy.endswith((".", "?")) else "."
        super().__init__(f"{cause}; {remedy}{full_stop}" if remedy else cause)
        self.code, self.cause, self.remedy = code, str(cause), remedy

    def fields(self) -> dict[str, str]:
        """The error as plain values, for another process."""
        return {"code": self.code, "cause": self.cause, "remedy": self.remedy}


class UserError(ExplainedError):
    """A fault that the user can mend."""

    EXIT_CODE = 2


class PeerFailure(UserError):
    """Another role has crashed, hung or gone, so the same command may well work again."""

    EXIT_CODE = 75  # EX_TEMPFAIL.


class Unsupported(UserError):
    """This engine, device or model cannot do what was asked, and nothing is broken."""

    STATUS = 501


class OutOfMemory(UserError):
    """The trainer has run out of memory, and the same flags would do so again."""


class GraderBroken(Exception):
    """A user's grader keeps raising. The message is the traceback from the grader's own process."""


class Refused(ExplainedError):
    """An HTTP error: raised by a handler to answer with it, and by a client that received it."""

    def __init__(self, status: int, cause: str, remedy: str = "", *, code: str) -> None:
        super().__init__(cause, remedy, code=code)
        self.status = status


def exit_code_of(error: UserError | Refused) -> int:
    """75 if the same command may work later, and 2 if something has to change first."""
    if isinstance(error, UserError):
        return error.EXIT_CODE
    passing = error.status == 409 or (error.status >= 500 and error.status != Unsupported.STATUS)
    return PeerFailure.EXIT_CODE if passing else UserError.EXIT_CODE


def is_unsupported(error: BaseException) -> bool:
    """True for `Unsupported`, whether this role raised it or a peer answered with it."""
    return isinstance(error, Unsupported) or (isinstance(error, Refused) and error.status == Unsupported.STATUS)


def encode_error(error: ExplainedError) -> str:
    """One line of JSON, by which a child process or a worker hands its error to whoever started it."""
    return json.dumps(error.fields() | {"unsupported": is_unsupported(error)})


def decode_error(line: str | bytes, kind: type[UserError] = UserError) -> UserError:
    """The error that `encode_error` wrote."""
    found = json.loads(line)
    return (Unsupported if found["unsupported"] else kind)(found["cause"], found["remedy"], code=found["code"])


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
