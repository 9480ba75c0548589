"""The two errors that cross package borders."""

USER_ERROR_EXIT_CODE = 2


class UserError(Exception):
    """A fault that the user can mend. The message is one sentence with the cause and the remedy."""


class Refused(Exception):
    """An HTTP error: raised by a handler to answer with it, and by a client that received it."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status
