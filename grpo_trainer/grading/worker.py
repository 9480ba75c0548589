"""A grading process. It speaks JSON lines, and grades on its main thread, where signals work."""

import logging
import os
import signal
import sys
from typing import Any

import msgspec

from grpo_trainer.errors import UserError
from grpo_trainer.grading.functions import failure, load_grader
from grpo_trainer.launcher.processes import signal_when_parent_dies
from grpo_trainer.wire.grading import Failure, Item


def main(specs: list[str]) -> None:
    signal_when_parent_dies(signal.SIGKILL)  # A grader that hangs would never see its pipe close.
    _start_undertaker()
    logging.getLogger("math_verify").setLevel(logging.ERROR)  # It warns that its own timeouts are off.
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # What a grader prints goes to the log.

    def reply(value: Any) -> None:
        replies.write(msgspec.json.encode(value) + b"\n")
        replies.flush()

    try:
        graders = {spec: load_grader(spec) for spec in specs}
    except Exception as error:
        return reply(Failure(str(error)) if isinstance(error, UserError) else failure(error))
    reply([spec for spec, grader in graders.items() if grader.batched])
    for line in requests:
        spec, items = msgspec.json.decode(line, type=tuple[str, list[Item]])
        try:
            reply(graders[spec].grade(items))
        except Exception as error:
            reply([failure(error)] * len(items))


def _start_undertaker() -> None:
    """A child that ends our process group, and so all that a grader started, however this process ends."""
    worker = os.getpid()
    if os.fork() == 0:
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
        signal_when_parent_dies(signal.SIGUSR1)
        while os.getppid() == worker:
            signal.sigwait([signal.SIGUSR1])
        os.killpg(worker, signal.SIGKILL)


if __name__ == "__main__":
    main(sys.argv[1:])
