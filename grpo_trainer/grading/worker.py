"""A grading process. It grades on its main thread, where signals work."""

import inspect
import logging
import os
import signal
import sys
from collections.abc import Callable
from typing import Any, Protocol

import msgspec

from grpo_trainer.base.processes import signal_when_parent_dies
from grpo_trainer.base.user_code import load_function, load_name
from grpo_trainer.errors import UserError
from grpo_trainer.grading.calling import Convention, RewardFunction, Signature
from grpo_trainer.grading.failures import failure_from
from grpo_trainer.grading.graders import BUILT_IN, COMPARING
from grpo_trainer.grading.reasoning_gym import load_scorer
from grpo_trainer.grading.specs import ENVIRONMENT, MODEL, REASONING_GYM
from grpo_trainer.wire.grading import Failure, Graded, ScoreRequest
from grpo_trainer.wire.problems import Problem


class Loaded(Protocol):
    """Any kind of grader, in one shape."""

    signature: Signature

    def grade(self, request: ScoreRequest, convention: Convention) -> Graded: ...


def load_grader(spec: str, timeout_seconds: float, trust_remote_code: bool, env_args: dict[str, Any]) -> Loaded:
    if spec.startswith(MODEL):
        from grpo_trainer.grading.reward_model import RewardModel

        return RewardModel(spec.removeprefix(MODEL), trust_remote_code)
    if spec.startswith(ENVIRONMENT):
        function = _method_of(load_name(spec.removeprefix(ENVIRONMENT), "--env", ())(**env_args))
    elif spec.startswith(REASONING_GYM):
        function = load_scorer(spec.removeprefix(REASONING_GYM), env_args)
    else:
        function = BUILT_IN.get(spec) or load_function(spec, "--reward", BUILT_IN)
    if spec in COMPARING:  # Also takes the imports out of the first deadline.
        scores = [function(completion=f"\\boxed{{{each}}}", answer="18") for each in (18, 17)]
        if scores != [1, 0]:
            raise UserError(
                f"The grader {spec} fails its self-test", "reinstall this package's dependencies", code="grader_broken"
            )
    return RewardFunction(function, timeout_seconds, may_abstain=spec in BUILT_IN)


def _method_of(environment: Any) -> Callable[..., Any]:
    def problem(prompt: Any, answer: Any, _image_urls: Any = (), completion_ids: Any = None, **columns: Any) -> Problem:
        return Problem(prompt, "" if answer is None else answer, columns).showing(_image_urls)

    def reward(completion: str, prompt: Any, answer: Any, _image_urls: Any = (), **others: Any) -> Any:
        return environment.reward(problem(prompt, answer, _image_urls, **others), completion)

    def with_transcript(
        completion: str, prompt: Any, answer: Any, transcript: Any, _image_urls: Any = (), **others: Any
    ) -> Any:
        return environment.reward(problem(prompt, answer, _image_urls, **others), completion, transcript=transcript)

    return with_transcript if "transcript" in inspect.signature(environment.reward).parameters else reward


def main(specs: list[str], timeout_seconds: float, trust_remote_code: bool, env_args: dict[str, Any]) -> None:
    signal_when_parent_dies(signal.SIGKILL)  # A grader that hangs would never see its pipe close.
    _start_undertaker()
    logging.getLogger("math_verify").setLevel(logging.ERROR)  # It warns that its own timeouts are off.
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    _discard(0)
    os.dup2(2, 1)  # What a grader prints goes to the log.
    os.register_at_fork(after_in_child=lambda: _discard(requests.fileno(), replies.fileno()))

    def reply(value: Any) -> None:
        replies.write(msgspec.json.encode(value) + b"\n")
        replies.flush()

    try:
        graders = {spec: load_grader(spec, timeout_seconds, trust_remote_code, env_args) for spec in specs}
    except Exception as error:
        return reply(Failure(str(error)) if isinstance(error, UserError) else failure_from(error))
    reply([grader.signature for grader in graders.values()])
    for line in requests:
        spec, convention, request = msgspec.json.decode(line, type=tuple[str, Convention, ScoreRequest])
        try:
            reply(graders[spec].grade(request, convention))
        except Exception as error:
            reply(Graded([failure_from(error)] * len(request.items)))


def _discard(*descriptors: int) -> None:
    """Point descriptors at nothing. A grader's child must not take a request, answer one, or hold a pipe open."""
    with open(os.devnull, "r+b") as nothing:
        for descriptor in descriptors:
            os.dup2(nothing.fileno(), descriptor, inheritable=descriptor == 0)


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
    main(sys.argv[4:], float(sys.argv[1]), sys.argv[2] == "True", msgspec.json.decode(sys.argv[3]))
