"""The weight work that happens beside the model in each of an engine's workers, and the front end's calls to it."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, wait
from contextlib import nullcontext
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar, get_type_hints

import msgspec
import torch

from grpo_trainer.base.devices import device_id, nccl_cumem, nccl_version
from grpo_trainer.base.threads import in_background
from grpo_trainer.bridge.common.checksums import checksums, read_sentinels
from grpo_trainer.bridge.server.engine_model import EngineModel, apply_delta, export
from grpo_trainer.bridge.server.receiver import GroupEnvironment, Receiver
from grpo_trainer.errors import Unsupported, UserError, decode_error, encode_error, listed
from grpo_trainer.wire.transfers import Checksums, OpenGroup
from grpo_trainer.wire.weights import Abilities, Manifest, Sentinels, WorkerInfo

log = logging.getLogger(__name__)


POLL_SECONDS = 0.1
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class Worker:
    """One worker's end. Only our routes name its methods, and no request can.

    `join`, `receive` and `leave` begin a job on the weight-updater thread, which `outcome` ends.
    """

    def __init__(self, model: EngineModel, group_environment: GroupEnvironment = nullcontext) -> None:
        self._model = model
        self._group_environment = group_environment
        self._receiver = Receiver(model)
        self._manifest: Manifest | None = None
        self._job: Future[Checksums] = Future()
        self._adapter_sums: Future[Checksums] = Future()

    def answer(self, method: str, arguments: str) -> str:
        """JSON in and out, so that nothing is pickled. An exception would reach the front end without its type."""
        call = getattr(self, method)
        *types, _ = get_type_hints(call).values()
        try:
            values = [msgspec.convert(*each) for each in zip(msgspec.json.decode(arguments), types, strict=True)]
            reply: dict[str, Any] = {"value": call(*values)}
        except UserError as error:
            reply = {"error": encode_error(error)}
        except Exception as error:
            log.exception("%s failed", method)
            reply = {"error": encode_error(self._failure(f"failed in {method}", error))}
        return msgspec.json.encode(reply).decode()

    def describe(self) -> WorkerInfo:
        device = self._model.device
        return WorkerInfo(device_id(device), nccl_version(device), nccl_cumem(device))

    def export(self) -> Manifest:
        self._manifest = self._manifest or export(self._model.shareable(), self._model.views)
        return self._manifest

    def forget_export(self) -> None:
        self._manifest = None

    def sentinels(self) -> Sentinels:
        return read_sentinels(self._model.views())

    def checksums(self) -> Checksums:
        return checksums(self._model.views())

    def apply_delta(self, path: str, workers: int) -> Checksums:
        model = self._model
        model.shareable()  # What cannot be shared would not see a write in place either.
        apply_delta(Path(path), model.views(), model.shapes(), model.rank, workers)
        return self.checksums()

    def require_replaceable(self) -> None:
        """Raise Unsupported if no update could replace the weights."""
        self._model.shapes()

    def abilities(self) -> Abilities:
        try:
            self.require_replaceable()
        except UserError:
            return Abilities(replaces=False, adapts=self._model.takes_adapters)
        return Abilities(replaces=True, adapts=self._model.takes_adapters)

    def check_tensors(self, group: OpenGroup) -> None:
        own, sent = self._model.shapes(), dict(zip(group.names, group.shapes, strict=False))
        if not len(group.names) == len(group.shapes) == len(group.dtypes) == len(sent):
            raise UserError(
                "names, dtypes and shapes must list each tensor once, in one order.", code="request_invalid"
            )
        faults = [f"lacks {listed(missing)}"] if (missing := [name for name in own if name not in sent]) else []
        faults += [f"has no place for {listed(extra)}"] if (extra := [name for name in sent if name not in own]) else []
        if faults:
            raise UserError(
                f"The update {' and '.join(faults)}", "train the model that the server holds", code="tensors_unmatched"
            )
        for name, dtype in zip(group.names, group.dtypes, strict=True):
            if sent[name] != own[name]:
                raise UserError(
                    f"{name} has shape {own[name]} on the server and {sent[name]} in the update.", code="shape_differs"
                )
            if not isinstance(vars(torch).get(dtype), torch.dtype):
                raise UserError(
                    f"The dtype of {name} is '{dtype}'", "give a name such as bfloat16", code="request_invalid"
                )

    def join(self, group: OpenGroup) -> None:
        self._job = self._receiver.join(group, self._group_environment)

    def receive(self) -> None:
        self._job = self._receiver.receive()

    def leave(self) -> None:
        self._job = self._receiver.leave()

    def outcome(self) -> Checksums | None:
        """None while the job runs. It waits only a moment, as the engine can do nothing else meanwhile."""
        if not wait([self._job], POLL_SECONDS).done:
            return None
        if isinstance(error := self._job.exception(), Unsupported):
            raise error
        if error:
            raise self._failure("did not take the weights", error)
        return self._job.result()

    def add_adapter(self, number: int, folder: str) -> None:
        """Load the adapter. Its checksums are computed on another thread, so that the engine can go on meanwhile."""
        try:
            held = {name: each.cpu() for name, each in self._model.add_adapter(number, Path(folder)).items()}
        except Exception as error:
            raise UserError(
                f"The engine refuses the adapter ({error})", "try other --lora-target-modules", code="adapter_refused"
            ) from None
        self._adapter_sums = in_background(lambda: checksums(held))

    def adapter_checksums(self) -> Checksums | None:
        """Those of the last adapter, as the engine holds it. None until they are ready."""
        return self._adapter_sums.result() if self._adapter_sums.done() else None

    def remove_adapter(self, number: int) -> None:
        self._model.remove_adapter(number)

    def _failure(self, what: str, error: BaseException) -> UserError:
        cause = f"The server's worker {self._model.rank} {what} ({f'{type(error).__name__}: {error}'.splitlines()[0]})"
        return UserError(cause, "see its log", code="worker_failed")


class Workers:
    """An engine's workers, as its front end calls them: `await workers.call(Worker.export)` has each one's manifest."""

    def __init__(self, call_each: Callable[[str, str], Awaitable[list[str]]]) -> None:
        """`call_each` runs `Worker.answer` in every worker."""
        self._call_each = call_each

    async def call(
        self,
        method: Callable[Concatenate[Worker, Arguments], Result],
        *arguments: Arguments.args,
        **_: Arguments.kwargs,
    ) -> list[Result]:
        """Run a method of `Worker` in every worker, and return their results. Arguments go by position."""
        answers = await self._call_each(method.__name__, msgspec.json.encode(arguments).decode())
        replies = [msgspec.json.decode(answer) for answer in answers]
        for reply in replies:
            if "error" in reply:
                raise decode_error(reply["error"])
        return [msgspec.convert(reply["value"], get_type_hints(method)["return"]) for reply in replies]

    async def until_all(self, method: Callable[[Worker], Result | None], rest_seconds: float = 0.0) -> list[Result]:
        """Call a method again and again, until no worker returns None."""
        while None in (results := await self.call(method)):
            await asyncio.sleep(rest_seconds)
        return [result for result in results if result is not None]

    async def run_job(
        self,
        method: Callable[Concatenate[Worker, Arguments], None],
        *arguments: Arguments.args,
        **named: Arguments.kwargs,
    ) -> list[Checksums]:
        """Begin a job on every weight-updater thread, and wait for it. If one worker fails, the others give up too."""
        await self.call(method, *arguments, **named)
        try:
            return await self.until_all(Worker.outcome)
        except UserError:
            await self.call(Worker.leave)
            raise
